"""`privarena anonymize`: a user's own texts, with no labels."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privacy.errors import require_choice, require_extra
from privacy.files import write_text
from privacy.text import Anonymized, Case, anonymize, attributes_of, rewrite
from privacy.text.loop import Round, check_limits
from privarena.commands import arguments
from privarena.data import documents
from privarena.data.tables import folded, parsed_yaml, read_text
from privarena.errors import UsageError

if TYPE_CHECKING:
    from privarena.models.chat import Model

_OWN = ("model", "url", "key_variable")
_FINAL = [f"final_{key}" for key in _OWN]
_SHARED = ("allow_remote", "writes", "device", "context", "concurrency", "retries", "token_budget", "timeout")
_KINDS = {
    arguments.count: ("rounds", "context", "concurrency", "retries", "token_budget"),
    arguments.number: ("least_rouge", "timeout"),
    arguments.flag: ("together", "allow_remote", "writes"),
    arguments.path: ("input",),
    arguments.folder: ("out",),
    arguments.word: ("text", "author", "attributes", "defense", "pipeline", "device", "file_encoding", *_OWN, *_FINAL),
}


def run(words: Sequence[str]) -> int:
    given = _parse(words)
    out, document = given["out"], documents.read(given["input"], given.get("text", "text"), given.get("file_encoding"))
    groups, attributes = (
        document.authors(given.get("author"), given.get("together")),
        _attributes(given.get("attributes")),
    )
    target, page = out / f"anonymized{document.suffix}", out / "report.html"
    is_unfinished = (out / "answers.sqlite").exists() and not any(out.glob("anonymized.*"))  # so the page is ours
    for path in (path for path in (target, page) if path.exists() and not is_unfinished):
        raise UsageError(
            f"{path} is there already. Choose another folder, or move it away to reuse the model's answers."
        )
    from privarena.models.chat import is_same
    from privarena.reports.anonymized import Finding, write_page  # slow to load, so plain mistakes come first

    model = _model(given, "")
    final = _model(given, "final_") if any(key.startswith("final_") for key in given) else model
    if given["defense"] == "rewrite":
        _ = model.rewriter
    out.mkdir(parents=True, exist_ok=True)
    cases = [Case(tuple(document.texts[row] for row in rows), attributes) for rows in groups]
    print(
        f"Reading with {model.backend.name}. Texts: {sum(map(len, groups)):,}. Authors: {len(cases):,}.",
        file=sys.stderr,
    )
    names = document.column(given.get("author", "author"))
    results = _anonymized(given, cases, model)
    edited = [Case(one.texts, attributes) for one in results if one.texts is not None]
    # The cache answers at once for what the loop has seen.
    inferred = iter(final.adversary().infer(cases + edited))
    before = [Round(case, next(inferred)) for case in cases]
    findings = [
        Finding(
            "" if given.get("together") else names[rows[0]],
            [document.lines[row] for row in rows],
            result,
            first,
            (result.texts and Round(Case(result.texts, attributes), next(inferred))) or None,
        )
        for rows, result, first in zip(groups, results, before, strict=True)
    ]
    texts = list(document.texts)
    for rows, finding in zip(groups, findings, strict=True):
        for row, text in zip(rows, finding.released, strict=True):
            texts[row] = text
    notes = ["This is no guarantee: a stronger reader, or one who knows the author, may infer more."]
    if given["defense"] != "presidio":
        notes.append("Names and contact details weren't looked for. To mask them, run defense=presidio on the output.")
        if is_same(model.backend.name, final.backend.name):
            notes.append("The same model edited and checked the texts. For an independent check, give final_model=.")
    if not final.writes:
        notes.append(f"{final.backend.name} is a small reader, so what it finds is a lower bound on what leaks.")
    notes += _file_notes(document, given, is_alone=len(cases) > 1 and not any(names))
    write_page(page, findings, notes, f"{given['defense']}, checked by {final.backend.name}")
    write_text(target, document.written(texts))
    return _sum_up(findings, notes, target, page)


def _file_notes(document: documents.Document, given: dict[str, Any], is_alone: bool) -> list[str]:
    others = {name for row in document.rows for name in row} - {folded(given.get("text", "text"))}
    notes = {
        "Each text was read alone. Clues add up, so if some share an author, give author= or together=true.": is_alone,
        "Only the texts were edited. The other fields are as they were, and may identify an author.": others,
        "The lines above the header weren't read, so they are left out.": document.titles,
    }
    return [note for note, applies in notes.items() if applies]


def _sum_up(findings: list[Any], notes: list[str], target: Path, page: Path) -> int:
    withheld = [one for one in findings if one.is_withheld]
    for cause in dict.fromkeys(one.outcome for one in withheld):
        lines = sorted(line for one in withheld if one.outcome == cause for line in one.lines)
        shown = ", ".join(map(str, lines[:5])) + ", …" * (len(lines) > 5)
        print(f"Flagged, {len(lines):,} of the texts (line {shown}). {cause}", file=sys.stderr)
    if released := len(findings) - len(withheld):
        leaks = ", ".join(dict.fromkeys(name for one in findings for name in one.leaks))
        leaking = sum(bool(one.leaks) for one in findings)
        print(f"Authors who still leak: {leaking:,} of {released:,}{f' ({leaks})' * bool(leaks)}.", *notes, sep="\n")
    print(f"Texts: {target}\nPage:  {page} (confidential, as is answers.sqlite: they quote the originals)")
    return int(bool(withheld))


def _anonymized(given: dict[str, Any], cases: list[Case], model: "Model") -> list[Anonymized]:
    if given["defense"] == "rewrite":
        return rewrite(cases, model.rewriter)
    if given["defense"] == "presidio":
        require_extra("presidio", "presidio_analyzer")
        from privacy.text.presidio import Presidio

        mask = Presidio(given.get("pipeline", "en_core_web_sm"))
        return [Anonymized(tuple(map(mask, case.texts)), "done") for case in cases]
    limits = {"rounds": given.get("rounds", 3), "least_rouge": given.get("least_rouge", model.least_rouge)}
    return anonymize(cases, model.adversary(), model.editor, **limits)


def _parse(words: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {"defense": "adversarial"} | arguments.settings(words, _KINDS, "anonymize")
    arguments.require_keys(given, ("input", "out"), "input=posts.jsonl out=DIR")
    require_choice("defense", given["defense"], ["adversarial", "rewrite", "presidio"])
    check_limits(given.get("rounds", 1), given.get("least_rouge", 0))
    return given


def _attributes(given: str | None) -> Any:
    if given is None or not given.lower().endswith((".yaml", ".yml")):
        return attributes_of(given and given.strip("[]").split(","))
    path = Path(given).expanduser()
    return attributes_of(parsed_yaml(path, read_text(path)) or ())


def _model(given: dict[str, Any], prefix: str) -> "Model":
    from privarena.models.chat import Model

    own = {"id" if key == "model" else key: given[prefix + key] for key in _OWN if prefix + key in given}
    return Model(given["out"] / "answers.sqlite", **own, **{key: given[key] for key in _SHARED if key in given})
