"""`privarena report`: rebuild a folder's report, pick the best defense within limits, and gate on them."""

from collections.abc import Sequence
from pathlib import Path

from privacy.errors import require_positive
from privarena import results
from privarena.commands import arguments
from privarena.errors import UsageError
from privarena.reports import publish
from privarena.reports.limits import Limits
from privarena.runner import picking, store

_KINDS = {
    arguments.number: ("max_epsilon",),
    arguments.success: ("max_success",),
    arguments.flag: ("assume_public",),
    arguments.gate: ("gate",),
    arguments.word: ("by",),
}


def run(out: Path, words: Sequence[str]) -> int:
    """Returns 1 where a gate fails."""
    given = arguments.settings(words, _KINDS, "report")
    gate, by, epsilon, success = map(given.get, ("gate", "by", "max_epsilon", "max_success"))
    if epsilon is not None:
        require_positive("max_epsilon", epsilon, or_zero=True)
    limits = None if (epsilon, success) == (None, None) else Limits(epsilon, success, given.get("assume_public", False))
    if by and by.endswith(("rmse", "_error")):
        raise UsageError("by= takes a measure of which more is better, such as r2 or roc_auc.")
    if gate and not limits:
        raise UsageError("A gate needs a limit: max_epsilon, max_success or both.")
    _check_releases(out)
    passes = publish(out, limits, by)
    if (out / "store").is_dir():
        picking.restate(out)
    return arguments.gate_status(passes[gate]) if gate else 0


def _check_releases(out: Path) -> None:
    """A release that has changed since it was made must be neither recommended nor let through a gate."""
    for path in out.absolute().rglob(results.FILE):
        sweep = path.parents[2] if path.parents[1].name == "runs" else path.parent
        if (copy := path.parent / "release").exists() and (sweep / "store").exists():
            store.checked(sweep / "store" / str(results.read(path).release), copy)
