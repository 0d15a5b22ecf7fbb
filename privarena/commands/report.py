"""`privarena report`: rebuild a folder's report, pick the best defense within limits, and gate on them."""

from collections.abc import Sequence
from pathlib import Path

from privacy.errors import require_choice, require_positive
from privarena import results
from privarena.commands import arguments
from privarena.errors import UsageError
from privarena.reports import publish
from privarena.reports.limits import Limits
from privarena.runner import picking, store


def run(out: Path, words: Sequence[str]) -> int:
    """Returns 1 where a gate fails."""
    kinds = {
        arguments.number: ["max_epsilon", "max_success"],
        arguments.flag: ["assume_public"],
        arguments.word: ["gate", "by"],
    }
    given = arguments.settings(words, kinds, "report")
    gate, is_public = given.pop("gate", None), given.pop("assume_public", False)
    by = given.pop("by", None)
    limits = {key.removeprefix("max_"): require_positive(key, limit, or_zero=True) for key, limit in given.items()}
    if limits.get("success", 0) > 1:
        raise UsageError("max_success is a fraction from 0 to 1.")
    if by and by.endswith(("rmse", "_error")):
        raise UsageError("by= takes a measure of which more is better, such as r2 or roc_auc.")
    if gate is not None:
        require_choice("gate", gate, ["any", "all"])
        if not limits:
            raise UsageError("A gate needs a limit: max_epsilon, max_success or both.")
    _check_releases(out)
    passes = publish(out, Limits(limits.get("epsilon"), limits.get("success"), is_public) if limits else None, by)
    if (out / "store").is_dir():
        picking.restate(out)
    if gate is not None:
        print(f"The gate {'passes' if passes[gate] else 'FAILS'}.")
    return int(gate is not None and not passes[gate])


def _check_releases(out: Path) -> None:
    """A release that has changed since it was made must be neither recommended nor let through a gate."""
    for path in out.absolute().rglob(results.FILE):
        sweep = path.parents[2] if path.parents[1].name == "runs" else path.parent
        if (copy := path.parent / "release").exists() and (sweep / "store").exists():
            store.checked(sweep / "store" / str(results.read(path).release), copy)
