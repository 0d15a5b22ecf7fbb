"""A user's texts in .txt, a table or JSON Lines, read so that they can be written back with nothing else changed."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privarena.data.cells import as_text
from privarena.data.tables import SUFFIXES, folded, is_data, read_table, read_text
from privarena.errors import UsageError, suggestion

WITHHELD = "[withheld: could not be anonymized]"
_ADVICE = " Name the one with the texts, as in text=COLUMN (data.text or data.column in a run)."
_BETWEEN = re.compile(r"[\s{,:]*")


@dataclass(frozen=True)
class Document:
    """Each of `rows` maps folded field names to values. `written(texts)` is the file with those texts in it."""

    path: Path
    texts: list[str]
    rows: list[dict[str, Any]]
    lines: list[int]
    written: Callable[[Sequence[str]], str]
    titles: int = 0  # lines above a table's header, which aren't written back: nothing has read them

    @property
    def suffix(self) -> str:
        """Of the file that `written` gives."""
        return ".csv" if (own := self.path.suffix.lower()) in SUFFIXES and own != ".tsv" else own

    def column(self, name: str) -> list[str]:
        return ["" if (value := row.get(folded(name))) is None else str(value).strip() for row in self.rows]

    def has(self, name: str) -> bool:
        return any(folded(name) in row for row in self.rows)

    def authors(self, column: str | None = None, together: bool | None = None) -> list[list[int]]:
        """Each author's rows, less the blank ones. A row that names no author stands alone."""
        if column is not None and not self.has(column):
            raise UsageError(f"{self.path} has no field {column}.{suggestion(column, self.rows[0])}")
        if together is None and self.path.suffix.lower() == ".txt":
            together = True
        groups: dict[str | int, list[int]] = {}
        for row, name in enumerate(self.column(column or "author")):
            if self.texts[row].strip():
                groups.setdefault(
                    "" if together else row if together is False or not name else folded(name), []
                ).append(row)
        return list(groups.values())


def read(path: Path, field: str = "text", encoding: str | None = None) -> Document:
    readers = {".txt": _paragraphs, ".jsonl": _lines, ".ndjson": _lines}
    if (suffix := path.suffix.lower()) in SUFFIXES:
        document = _table(path, field, encoding)
    elif path.is_file() and suffix not in readers:
        raise UsageError(f"{path} must end in one of {', '.join([*readers, *SUFFIXES])}, which says how to read it.")
    elif "\0" in (contents := read_text(path, encoding)):
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    else:
        document = readers[suffix](path, contents, field)
    if not any(text.strip() for text in document.texts):
        raise UsageError(f"{path} holds no text.")
    return document


def _paragraphs(path: Path, contents: str, _: str) -> Document:
    found = list(re.finditer(r"\S.*(?:\n[^\S\n]*\S.*)*", contents))
    lines, line, done = [], 1, 0
    for one in found:
        line, done = line + contents.count("\n", done, one.start()), one.start()
        lines.append(line)
    spans = [one.span() for one in found]
    return Document(
        path, [one[0] for one in found], [{} for _ in found], lines, lambda new: _spliced(contents, spans, new)
    )


def _lines(path: Path, contents: str, field: str) -> Document:
    texts, rows, lines, spans, start = [], [], [], [], 0
    for number, line in enumerate(contents.split("\n"), 1):
        if line.strip():
            try:
                if not isinstance(json.loads(line), dict):
                    raise ValueError
                members = list(_members(line))
                row = {key: value for key, value, _ in members}
                str(row.get(folded(field))).encode()
            except (ValueError, RecursionError):
                raise UsageError(f"Line {number} of {path} is not one JSON object with valid text.") from None
            if len(own := [span for key, _, span in members if key == folded(field)]) != 1:
                hint = "" if own else suggestion(field, row)
                raise UsageError(f"Line {number} of {path} has {len(own)} fields called {field}.{hint}{_ADVICE}")
            if not isinstance(text := row[folded(field)], str | None):
                raise UsageError(
                    f"On line {number} of {path}, {field} is not a string. Give each text a line of its own."
                )
            texts.append(text or "")
            rows.append(row)
            lines.append(number)
            spans.append((start + own[0][0], start + own[0][1]))
        start += len(line) + 1

    def written(new: Sequence[str]) -> str:
        triples = zip(texts, new, spans, strict=True)
        values = [contents[slice(*span)] if a == b else json.dumps(b, ensure_ascii=False) for a, b, span in triples]
        return _spliced(contents, spans, values)

    return Document(path, texts, rows, lines, written)


def _members(line: str) -> Iterator[tuple[str, Any, tuple[int, int]]]:
    """A valid object's keys and values, with each value's place."""

    def skip(place: int) -> int:
        return found.end() if (found := _BETWEEN.match(line, place)) else place

    decoder, place = json.JSONDecoder(), skip(0)
    while line[place] == '"':
        key, place = decoder.raw_decode(line, place)
        start = line.index(":", place) + 1
        start += len(line[start : start + 1000]) - len(line[start : start + 1000].lstrip())
        value, place = decoder.raw_decode(line, start)
        yield folded(key), value, (start, place)
        place = skip(place)


def _table(path: Path, field: str, encoding: str | None) -> Document:
    """Whatever its format, it is written back as delimited text."""
    table = read_table(path, [field], _ADVICE, encoding, verbatim=True)
    place, cells, filled = table.place(field), table.rows, is_data(table).nonzero()[0].tolist()

    def written(new: Sequence[str]) -> str:
        edits, out = dict(zip(filled, new, strict=True)), io.StringIO()
        writer = csv.writer(out, delimiter=table.separator, lineterminator="\n")
        writer.writerow(table.header)
        for row, own in enumerate(cells):
            writer.writerow([*own[:place], as_text(edits[row]), *own[place + 1 :]] if row in edits else own)
        return out.getvalue()

    rows = [dict(zip(map(folded, table.header), cells[row], strict=True)) for row in filled]
    texts = [cells[row][place] for row in filled]
    return Document(path, texts, rows, table.lines[filled].tolist(), written, table.titles)


def _spliced(contents: str, spans: Sequence[tuple[int, int]], values: Sequence[str]) -> str:
    pieces, done = [], 0
    for (start, end), value in zip(spans, values, strict=True):
        pieces += [contents[done:start], value]
        done = end
    return "".join(pieces) + contents[done:]
