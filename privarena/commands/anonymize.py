"""`privarena anonymize`: a user's own texts, with no labels."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privacy.errors import require_choice, require_extra
from privacy.files import write_text
from privacy.text import Anonymized, Case, Inference, anonymize, attributes_of, mask, rewrite
from privacy.text.loop import Round, check_limits
from privacy.text.masking import PLACEHOLDER
from privacy.text.names import NameTagger
from privacy.text.vocabulary import CUES
from privarena.commands import arguments
from privarena.data import documents
from privarena.data.tables import folded, parsed_yaml, read_text
from privarena.errors import UsageError

if TYPE_CHECKING:
    from privarena.models.chat import Model

_OWN = ("model", "url", "key_variable")
_FINAL = [f"final_{key}" for key in _OWN]
_SERVER = ("context", "concurrency", "retries", "token_budget", "thinking_tokens")
_SHARED = ("allow_remote", "writes", "device", "timeout", *_SERVER)
_LOCAL_CONTEXT = 2048  # tokens; a small reader's gradients over more would take the memory past 10 GB
_KINDS = {
    arguments.count: ("rounds", *_SERVER),
    arguments.number: ("least_rouge", "timeout"),
    arguments.flag: ("together", "allow_remote", "writes", "mask", "fail_on_leak"),
    arguments.path: ("input",),
    arguments.folder: ("out",),
    arguments.word: (
        *("text", "author", "attributes", "defense", "pipeline", "name_model", "device", "file_encoding"),
        *(*_OWN, *_FINAL),
    ),
}


def run(words: Sequence[str]) -> int:
    given = _parse(words)
    out, document = given["out"], documents.read(given["input"], given.get("text", "text"), given.get("file_encoding"))
    groups = document.authors(given.get("author"), given.get("together"))
    has_reader = given["defense"] != "mask" or any(key in given for key in (*_OWN, *_FINAL))
    attributes = _attributes(given.get("attributes")) if has_reader or "attributes" in given else ()
    target, page = out / f"anonymized{document.suffix}", out / "report.html"
    is_unfinished = (out / "answers.sqlite").exists() and not any(out.glob("anonymized.*"))  # so the page is ours
    for path in (path for path in (target, page) if path.exists() and not is_unfinished):
        reuse = " to reuse the model's answers" * (out / "answers.sqlite").exists()
        raise UsageError(f"{path} is there already. Choose another folder, or move it away{reuse}.")
    from privarena.reports.anonymized import Finding, write_page  # slow to load, so plain mistakes come first

    model = _model(given, "") if has_reader else None
    final = _model(given, "final_") if any(key in given for key in _FINAL) else model
    defend = _defense(given, model)
    reader = f"Reading with {model.backend.name}. " if model else ""
    print(f"{reader}Texts: {sum(map(len, groups)):,}. Authors: {len(groups):,}.", file=sys.stderr)
    texts = _masked(document.texts, given)  # first, so that no server is sent what it finds
    out.mkdir(parents=True, exist_ok=True)
    cases = [Case(tuple(texts[row] for row in rows), attributes) for rows in groups]
    results, names = defend(cases), document.column(given.get("author", "author"))
    findings = [
        Finding(
            "" if given.get("together") else names[rows[0]],
            [document.lines[row] for row in rows],
            result,
            *rounds,
            given=tuple(document.texts[row] for row in rows),
            defense=given["defense"],
        )
        for rows, result, rounds in zip(groups, results, _checked(cases, results, final), strict=True)
    ]
    notes = [_masking_note(given, document.texts, texts), *_reading_notes(given, model, final, findings)]
    notes += _file_notes(document, given, is_alone=has_reader and len(cases) > 1 and not any(names))
    for rows, finding in zip(groups, findings, strict=True):
        for row, text in zip(rows, finding.released, strict=True):
            texts[row] = text
    write_page(page, findings, notes, given["defense"] + (f", checked by {final.backend.name}" if final else ""))
    write_text(target, document.written(texts))
    return _sum_up(findings, notes, target, page, given.get("fail_on_leak", False))


def _masked(texts: Sequence[str], given: dict[str, Any]) -> list[str]:
    if not given["mask"] or given["name_model"] == "none":
        return mask(texts, None) if given["mask"] else list(texts)
    require_extra("text", "transformers")
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    return mask(texts, NameTagger(given["name_model"]))


def _checked(cases: list[Case], results: list[Anonymized], model: "Model | None") -> list[tuple[Round, Round | None]]:
    """What is inferred before and after. The cache answers at once for what the loop has seen."""
    edited = [Case(one.texts, case.attributes) for case, one in zip(cases, results, strict=True) if one.texts]
    distinct = list(dict.fromkeys(cases + edited))
    unread = [{one.name: Inference("ok") for one in case.attributes} for case in distinct]
    answers = model.reader.infer(distinct) if model else unread
    rounds = {case.texts: Round(case, own) for case, own in zip(distinct, answers, strict=True)}
    return [
        (rounds[case.texts], rounds[one.texts] if one.texts else None) for case, one in zip(cases, results, strict=True)
    ]


def _masking_note(given: dict[str, Any], originals: Sequence[str], masked: Sequence[str]) -> str:
    if not given["mask"]:
        return "With mask=false, names, addresses and numbers were left to the defense, which may have kept them."
    before, after = (
        Counter(kind for text in own for kind, _ in PLACEHOLDER.findall(text)) for own in (originals, masked)
    )
    counts = ", ".join(f"{count:,} {kind}" for kind, count in (after - before).most_common()) or "nothing"
    if given["name_model"] == "none":
        return f"Masked: {counts}. With name_model=none, most names were left: only those after a title were found."
    return f"Masked: {counts}. Some identifiers may have been missed, so read the texts before you publish them."


def _reading_notes(
    given: dict[str, Any], model: "Model | None", final: "Model | None", findings: list[Any]
) -> list[str]:
    if model is None or final is None:
        note = "No model read the texts, and clues to the author's age, town, job and so on are all still there."
        return [note + " Only common wordings that state them outright were looked for." * ("attributes" in given)]
    from privarena.models.chat import is_same

    in_parts = sum(any(own.parts > 1 for own in one.before.inferences.values()) for one in findings)
    cued = [one.name for one in findings[0].before.case.attributes if one.name in CUES]
    notes = {
        "This is no guarantee: a stronger reader, or one who knows the author, may infer more.": True,
        "An edit can shift the sense or read badly, so compare the texts on the page.": (
            given["defense"] in ("adversarial", "rewrite")
        ),
        "The same model edited and checked the texts. For an independent check, give final_model=.": (
            given["defense"] in ("adversarial", "rewrite") and is_same(model.backend.name, final.backend.name)
        ),
        f"{final.backend.name} is a small reader, so what it finds is a lower bound on what leaks.": not final.writes,
        f"It was asked about {', '.join(cued)} only where the texts hold a listed word on that subject.": (
            cued and not final.writes
        ),
        f"Authors whose texts were read in parts: {in_parts:,}. Clues that add up across parts are missed, so raise "
        "context= if the model allows it.": in_parts,
    }
    return [note for note, applies in notes.items() if applies]


def _file_notes(document: documents.Document, given: dict[str, Any], is_alone: bool) -> list[str]:
    others = {name for row in document.rows for name in row} - {folded(given.get("text", "text"))}
    notes = {
        "Each text was read alone. Clues add up, so if some share an author, give author= or together=true.": is_alone,
        "Only the texts were edited. The other fields are as they were, and may identify an author.": others,
        "The lines above the header weren't read, so they are left out.": document.titles,
    }
    return [note for note, applies in notes.items() if applies]


def _sum_up(findings: list[Any], notes: list[str], target: Path, page: Path, fails_on_leak: bool) -> int:
    withheld = [one for one in findings if one.is_withheld]
    for cause in dict.fromkeys(one.outcome for one in withheld):
        lines = [line for one in withheld if one.outcome == cause for line in one.lines]
        print(f"Flagged, {len(lines):,} of the texts (line {_listed(lines)}). {cause}", file=sys.stderr)
    leaking = [one for one in findings if one.leaks]
    if released := len(findings) - len(withheld):
        leaks = ", ".join(dict.fromkeys(name for one in leaking for name in one.leaks))
        if findings[0].before.case.attributes:
            print(f"Authors found to still leak: {len(leaking):,} of {released:,}{f' ({leaks})' * bool(leaks)}.")
        if unchecked := Counter(name for one in findings for name in one.unchecked):
            counts = ", ".join(f"{name} {count:,}" for name, count in unchecked.items())
            print(f"Authors not checked, as no reader made a guess: {counts}.")
        print(*notes, sep="\n")
    cache = ", as is answers.sqlite" * page.with_name("answers.sqlite").exists()
    print(f"Texts: {target}\nPage:  {page} (confidential{cache}: the originals are quoted there)")
    if fails_on_leak and leaking:
        listed = _listed([line for one in leaking for line in one.lines])
        print(f"Failed, as fail_on_leak=true: leaks were found (line {listed}). The page lists them.", file=sys.stderr)
    return int(bool(withheld or (fails_on_leak and leaking)))


def _listed(lines: list[int]) -> str:
    return ", ".join(map(str, sorted(lines)[:5])) + ", …" * (len(lines) > 5)


def _defense(given: dict[str, Any], model: "Model | None") -> Callable[[list[Case]], list[Anonymized]]:
    if given["defense"] == "mask" or model is None:
        return lambda cases: [Anonymized(case.texts, "done") for case in cases]
    if given["defense"] == "rewrite":
        return partial(rewrite, editor=model.rewriter)
    if given["defense"] == "presidio":
        require_extra("presidio", "presidio_analyzer")
        from privacy.text.presidio import Presidio

        presidio = Presidio(given.get("pipeline", "en_core_web_sm"))
        return lambda cases: [Anonymized(tuple(map(presidio, case.texts)), "done") for case in cases]
    limits: dict[str, Any] = {"least_rouge": model.least_rouge}
    limits |= {key: given[key] for key in ("rounds", "least_rouge") if key in given}
    return partial(anonymize, adversary=model.reader, editor=model.editor, **limits)


def _parse(words: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {"defense": "adversarial", "mask": True, "name_model": NameTagger.name}
    given |= arguments.settings(words, _KINDS, "anonymize")
    arguments.require_keys(given, ("input", "out"), "input=posts.jsonl out=DIR")
    require_choice("defense", given["defense"], ["adversarial", "rewrite", "presidio", "mask"])
    if given["defense"] == "mask" and not given["mask"]:
        raise UsageError("defense=mask with mask=false would change nothing. Leave one of them out.")
    if given["defense"] == "mask" and given.get("fail_on_leak") and not given.keys() & {"attributes", *_OWN, *_FINAL}:
        raise UsageError("With defense=mask, fail_on_leak=true has nothing to check. Give attributes=all or model=.")
    check_limits(given.get("rounds", 1), given.get("least_rouge", 0))
    return given


def _attributes(given: str | None) -> Any:
    if given == "all":
        return attributes_of()
    if given is None or not given.lower().endswith((".yaml", ".yml")):
        return attributes_of(given and given.strip("[]").split(","))
    path = Path(given).expanduser()
    return attributes_of(parsed_yaml(path, read_text(path)) or ())


def _model(given: dict[str, Any], prefix: str) -> "Model":
    from privarena.models.chat import Model

    own = {"id" if key == "model" else key: given[prefix + key] for key in _OWN if prefix + key in given}
    if "url" not in own and not given.get("writes"):
        given = {"context": _LOCAL_CONTEXT} | given
    return Model(given["out"] / "answers.sqlite", **own, **{key: given[key] for key in _SHARED if key in given})
