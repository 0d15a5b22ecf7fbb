"""`privarena audit`: attack a model's predictions, a fine-tuned language model or a synthetic table."""

from collections.abc import Sequence

from privacy.errors import require_choice, require_positive
from privarena.commands import arguments
from privarena.errors import UsageError

_KINDS = {
    arguments.path: ("predictions", "members", "non_members", "synthetic", "real", "holdout"),
    arguments.word: (
        "model",
        "base",
        "label",
        "member",
        "group",
        "id",
        "drop",
        "sensitive",
        "references",
        "text",
        "device",
        "file_encoding",
        "gate",
    ),
    arguments.count: ("length",),
    arguments.number: ("max_success",),
    arguments.folder: ("out",),
}


def run(words: Sequence[str]) -> int:
    """Returns 1 where a gate fails."""
    given = arguments.settings(words, _KINDS, "audit")
    arguments.require_keys(given, ["out"], "predictions=scores.csv label=y member=in_training out=DIR")
    gate, limit = given.pop("gate", None), given.pop("max_success", None)
    require_choice("gate", gate or "any", ["any", "all"])
    if limit is not None and require_positive("max_success", limit, or_zero=True) > 1:
        raise UsageError("max_success is a fraction from 0 to 1.")
    from privarena import auditing, reports
    from privarena.reports.limits import Limits

    result = auditing.audit(**given)
    passes = reports.publish(given["out"], None if limit is None else Limits(success=limit))["any"]
    print(f"The most exposed records: {given['out'] / 'exposed.csv'}. All of these files are confidential.")
    if gate is None and limit is None:
        return 0
    passes = passes if limit is not None else result.verdict == "near chance"
    print(f"The gate {'passes' if passes else 'FAILS'}.")
    return int(not passes)
