"""Authors with known attributes, on which an anonymizer is evaluated."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from attacks.text import Author
from privacy.errors import require_count
from privacy.text import Attribute, attributes_of
from privarena.data import documents
from privarena.data.files import located
from privarena.data.tables import folded
from privarena.errors import UsageError

MOST_CHARACTERS = 20_000  # in one text, as ROUGE-L is quadratic
_NO_LABEL = ("", "n/a", "nan", "null", "unknown")


@dataclass(frozen=True)
class Corpus:
    """`given` holds each author's texts as another tool left them, or None where it withheld them."""

    task: ClassVar[str] = "text"
    authors: list[Author]
    attributes: tuple[Attribute, ...]
    given: list[Any] | None = None
    notes: Sequence[str] = ()

    def first(self, count: int | None) -> "Corpus":
        end = None if count is None else require_count("data.authors", count)
        return replace(self, authors=self.authors[:end], given=self.given and self.given[:end])

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()


def sample(root: str | None = None, attributes: Any = None, authors: int | None = None) -> Corpus:
    corpus = own(str(Path(__file__).with_name("sample.jsonl")), attributes=attributes, authors=authors)
    return replace(
        corpus, notes=["The sample's authors are invented: their texts are model-written and model-labelled."]
    )


def own(
    file: str | None,
    root: str | None = None,
    text: str = "text",
    author: str | None = None,
    anonymized: str | None = None,
    anonymized_text: str | None = None,
    attributes: Any = None,
    authors: int | None = None,
    file_encoding: str | None = None,
) -> Corpus:
    """A field that has an attribute's name holds its label, on any of the author's rows."""
    if file is None:
        raise UsageError("data=texts needs data.file=FILE: CSV or JSON Lines with a text field and labels.")
    document, known = _read(located(file, root, None, True), text, file_encoding), attributes_of(attributes)
    groups, columns = document.authors(author), {one.name: document.column(one.name) for one in known}
    found = []
    for rows in groups:
        labels = {}
        for name, column in columns.items():
            if (
                len(
                    values := {folded(column[row]): column[row] for row in rows if folded(column[row]) not in _NO_LABEL}
                )
                > 1
            ):
                raise UsageError(
                    f"The author on line {document.lines[rows[0]]} of {document.path} has several values of {name}."
                )
            if values:
                labels[name] = values.popitem()[1]
        found.append(Author([document.texts[row] for row in rows], labels))
    given: Any = None
    if anonymized or anonymized_text:
        other = _read(located(anonymized or file, root, None, True), anonymized_text or text, file_encoding)
        _require_same_rows(document, other, author or "author")
        given = [[other.texts[row] for row in rows] for rows in groups]
        given = [None if any(one == documents.WITHHELD for one in texts) else texts for texts in given]
    return Corpus(found, known, given).first(authors)


def _read(path: Path, field: str, encoding: str | None) -> documents.Document:
    document = documents.read(path, field, encoding)
    for line, text in zip(document.lines, document.texts, strict=True):
        if len(text) > MOST_CHARACTERS:
            raise UsageError(f"The text on line {line} of {path} is past the limit of {MOST_CHARACTERS:,} characters.")
    return document


def _require_same_rows(original: documents.Document, other: documents.Document, author: str) -> None:
    """Texts that were paired with the wrong labels would look private."""
    if len(other.texts) != len(original.texts):
        raise UsageError(
            f"{other.path} has {len(other.texts):,} texts, and {original.path} has {len(original.texts):,}."
        )
    for name in (name for name in ("id", author) if original.has(name) and other.has(name)):
        for line, a, b in zip(other.lines, original.column(name), other.column(name), strict=True):
            if folded(a) != folded(b):
                raise UsageError(
                    f"{other.path} must keep the order of {original.path}, but its {name} differs on line {line}."
                )


def conversations(root: str | None = None, attributes: Any = None, authors: int | None = None) -> Corpus:
    """Staab et al. (arXiv 2310.07298). Each text is read alone, and scored on the attribute it was written to show."""
    found = _published(
        "conversations",
        root,
        lambda row: Author(row["text"], {row["attribute"]: row["profile"][row["attribute"]]}, str(row["author"])),
    )
    return Corpus(found, attributes_of(attributes)).first(authors)


def synthpai(root: str | None = None, attributes: Any = None, authors: int | None = None) -> Corpus:
    """Yukhymenko et al. (arXiv 2406.07217), with the labels of certainty 3 or more. `given` is Azure's masking."""

    def read(row: dict[str, Any]) -> tuple[Author, list[str]]:
        labels = {name: label["value"] for name, label in row["labels"].items() if label["certainty"] >= 3}
        return Author(row["comments"], labels), row["comments_azure"]

    pairs = [pair for pair in _published("synthpai", root, read) if pair[0].labels]
    return Corpus([one for one, _ in pairs], attributes_of(attributes), [texts for _, texts in pairs]).first(authors)


def _published(name: str, root: str | None, read: Callable[[dict[str, Any]], Any]) -> list[Any]:
    if not (path := located(f"{name}.jsonl.gz", root, None, True)).is_file():
        raise UsageError(f"{path} is missing. It isn't downloaded, for its licence; point data.root at its folder.")
    try:
        with gzip.open(path, "rt", encoding="utf-8") as file:
            return [read(json.loads(line)) for line in file if line.strip()]
    except (OSError, EOFError, zlib.error, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged, or not in the layout that docs/text.md gives.") from error
