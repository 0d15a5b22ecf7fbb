"""`privarena account`: a privacy report from a plan, a ledger, an Opacus run or another report. It needs no torch."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from privacy.accounting.events import Analysis, Tuning
from privacy.files import read_json, sha256
from privarena.commands import arguments
from privarena.errors import UsageError

_PLAN_NUMBERS = ("sample_rate", "epochs", "noise_multiplier", "target_epsilon", "target_advantage", "target_tpr", "fpr")
_PLAN_COUNTS = ("dataset_size", "batch_size", "steps")
_PLAN = (*_PLAN_NUMBERS, *_PLAN_COUNTS, "sampling", "schedule", "drop_last")
_QUESTION = ("delta", "neighbours", "group_size", "accountant", "tuning_runs", "tuning_distribution")
_FILES = ("report", "ledger", "opacus")
_SAVED = ("privacy.json", "privacy.html", "privacy.md")
_CHOICES = ("sampling", "schedule", "drop_last", "neighbours", "accountant", "tuning_distribution")
_KINDS = {
    arguments.number: (*_PLAN_NUMBERS, "delta", "tuning_runs"),
    arguments.count: (*_PLAN_COUNTS, "group_size"),
    arguments.path: _FILES,
    arguments.folder: ("out",),
    lambda key, text: text.lower().replace("-one", "_one"): _CHOICES,
}


def run(words: Sequence[str]) -> int:
    given = arguments.settings(words, _KINDS, "account")
    out = given.pop("out", None)
    source = next((key for key in _FILES if key in given), None)
    if source and (extra := given.keys() - {source, *(() if source == "report" else _QUESTION)}):
        raise UsageError(f"{min(extra)} can't be combined with {source}=, which says it all.")
    if source == "report":
        folders = (given[source] / "release", given[source])
        given[source] = next((one / _SAVED[0] for one in folders if (one / _SAVED[0]).is_file()), given[source])
    if source == "report" and given[source].suffix.lower() in ("", ".html", ".md"):
        raise UsageError(f"report= takes a report's JSON copy, such as privacy.json; got {given[source]}.")
    if source and not given[source].is_file():
        raise UsageError(f"There is no file {given[source]}.")

    from privacy.accounting import opacus_history
    from privacy.accounting.ledger_store import Store
    from privacy.reporting import verify  # dp-accounting is slow to load, so mistakes come first
    from privacy.reporting.report import Report
    from privarena.commands.plans import solve

    differences: list[str] = []
    if source == "report":
        report = Report.recomputed(stored := read_json(given["report"]), str(given["report"]))
        differences = verify.differences(stored, report.to_dict())
        answer = _verdict(given["report"], differences, stored.get("versions") == report.to_dict()["versions"])
        changed, sentence = _files(given["report"], report.to_dict().get("files", {}))
        differences, answer = differences + changed, f"{answer}\n{sentence}".strip()
    else:
        delta, analysis, answer = given.get("delta", 1e-5), _analysis(given), ""
        if source == "ledger":
            contents = Store(given["ledger"]).read()
            ledger, budget = contents.ledger, contents.budget
            delta = given.get("delta", budget["delta"]) if budget else delta
            answer = f"The budget is ε = {budget['epsilon']:g} at δ = {budget['delta']:g}." if budget else ""
        elif source == "opacus":
            ledger = opacus_history.read(_opacus(given["opacus"]))
        else:
            ledger, answer = solve({key: given[key] for key in _PLAN if key in given}, delta, analysis)
        if given.get("neighbours") not in (None, "replace_one", ledger.neighbours):
            raise UsageError(f"These steps are accounted for {ledger.neighbours} neighbours, or else replace_one.")
        report = Report(ledger, delta, analysis)
    if out is not None:
        _save(report, out)
    print("\n".join(filter(None, [str(report), answer, out and f"Saved {', '.join(_SAVED)} in {out}"])))
    return int(bool(differences))


def _analysis(given: dict[str, Any]) -> Analysis:
    tuning = None
    if "tuning_runs" in given:
        tuning = Tuning(given["tuning_runs"], given.get("tuning_distribution", "logarithmic"))
    elif "tuning_distribution" in given:
        raise UsageError("tuning_distribution needs tuning_runs, the mean number of runs.")
    return Analysis.of(given.get("accountant", "pld"), given.get("neighbours"), given.get("group_size", 1), tuning)


def _opacus(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return read_json(path)
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged, or holds more than tensors and plain values, and isn't unpickled. Save the history "
            "to a .json file instead: json.dump(privacy_engine.accountant.history, file)."
        ) from error


def _verdict(path: Path, differences: list[str], same_versions: bool) -> str:
    if not differences:
        return f"Every figure in {path} matches. Its ledger, audit counts and utility are taken on trust."
    more = [f"... and {len(differences) - 20} more"] * (len(differences) > 20)
    note = [] if same_versions else ["It was made with other versions, which can move a last digit."]
    return "\n  ".join(
        [f"{path} DIFFERS from what its own ledger gives, shown above:", *differences[:20], *more, *note]
    )


def _files(report: Path, listed: dict[str, str]) -> tuple[list[str], str]:
    """The listed files that aren't as the report says, and a sentence. A statement's are in release/, beside it."""
    if not listed:
        return [], ""
    homes = (report.parent, report.parent / "release")
    inside = [name for name in listed if not Path(name).is_absolute() and ".." not in Path(name).parts]
    if not (home := next((one for one in homes if any((one / name).is_file() for name in inside)), None)):
        return [], f"The files that it is about aren't beside it, so they were NOT checked: {', '.join(listed)}."
    found = {name: sha256(home / name) for name in inside if (home / name).is_file()}
    changed = [name for name, digest in listed.items() if found.get(name) != digest]
    faults = [
        f"{home / name} {'is NOT the file that the report is about' if name in found else 'is missing'}."
        for name in changed
    ]
    others = {one.name for one in home.iterdir() if one.is_file() and not one.name.startswith((".", "privacy."))}
    unlisted = f" It says NOTHING about: {', '.join(sorted(others))}." if (others := others - listed.keys()) else ""
    return changed, "\n".join(faults) or f"The files that it lists match their hashes: {', '.join(listed)}.{unlisted}"


def _save(report: Any, out: Path) -> None:
    earlier = [out / name for name in _SAVED if (out / name).exists()]
    if earlier and ((out / _SAVED[0]) not in earlier or read_json(earlier[0]) != report.to_dict()):
        raise UsageError(f"{earlier[0]} is another report, and would be replaced. Choose another folder with out=DIR.")
    for path in (out / name for name in _SAVED if out / name not in earlier):
        report.save(path)
