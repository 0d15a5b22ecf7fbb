"""`privarena audit`: attack a model's predictions, a fine-tuned language model or a synthetic table."""

from collections.abc import Sequence

from privarena.commands import arguments

_KINDS = {
    arguments.path: ("predictions", "members", "non_members", "synthetic", "real", "holdout"),
    arguments.word: ("model", "base", "label", "member", "group", "id", "sensitive", "text", "device", "file_encoding"),
    arguments.names: ("drop", "references"),
    arguments.gate: ("gate",),
    arguments.count: ("length",),
    arguments.success: ("max_success",),
    arguments.folder: ("out",),
}


def run(words: Sequence[str]) -> int:
    """Returns 1 where a gate fails."""
    given = arguments.settings(words, _KINDS, "audit")
    arguments.require_keys(given, ["out"], "predictions=scores.csv label=y member=in_training out=DIR")
    gate, limit = given.pop("gate", None), given.pop("max_success", None)
    from privarena import auditing
    from privarena.reports._summary import Summary
    from privarena.reports.limits import Limits

    result = auditing.audit(**given)  # which writes the page
    summary = Summary(given["out"], None if limit is None else Limits(success=limit))
    summary.show()
    print(f"The most exposed records: {given['out'] / 'exposed.csv'}. All of these files are confidential.")
    if gate is None and limit is None:
        return 0
    return arguments.gate_status(result.verdict == "near chance" if limit is None else summary.passes["any"])
