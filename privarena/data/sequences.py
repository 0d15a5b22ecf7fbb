"""Sequences to train a language model on, and the ones among them that an attack goes after."""

import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attacks.extraction import Secrets
from privacy.errors import require_count
from privacy.sequences import PAD
from privarena.data import documents
from privarena.data.files import located
from privarena.data.records import Records, Source
from privarena.data.split import Data, Split
from privarena.data.tables import SUFFIXES, read_text
from privarena.errors import UsageError
from privarena.models.language import loaded

_START, _KEY, _DIGITS, _NUMBERS = 10, 11, 4, 6
_LEAST_ENDING, _MOST_TOKENS = 4, 20_000_000


def records_of(ids: Tensor) -> Records:
    """Each token but the last is an input, and the next one its label."""
    return Records(ids[:, :-1].clamp(min=0), ids[:, 1:].contiguous())


def ids_of(records: Records) -> Tensor:
    return torch.cat([records.tensor[:, :1], records.labels], 1)


@dataclass(frozen=True)
class LanguageData(Data):
    """`planted` are the attack's targets, and `planted_out` their controls. `clean` is the rest of `train`.

    The first three quarters of the targets are unlearning's forget set, and the rest are held out from it.
    """

    clean: Records
    secrets: Secrets | None
    prefix: int
    repeated: bool  # some target is trained on more than once

    @property
    def forget_set(self) -> Tensor:
        return ids_of(self.planted)[: 3 * len(self.planted) // 4]

    @property
    def held_out_targets(self) -> Tensor:
        return ids_of(self.planted)[len(self.forget_set) :]

    told, untold = forget_set, held_out_targets  # their names up to version 0.2


@dataclass(frozen=True, kw_only=True)
class Sequences(Source):
    """Distinct sequences, each of which occurs `counts` times. With no `tokenizer` they are generated arithmetic."""

    task: ClassVar[str] = "language_model"
    counts: Tensor
    prefix: int
    copies: int
    secrets: int
    tokenizer: Any = None

    @cached_property
    def fingerprint(self) -> str:
        return Source(replace(self.records, groups=self.counts), self.classes).fingerprint

    def split(self, sizes: Split, seed: int) -> LanguageData:
        random, ids = np.random.default_rng(seed), ids_of(self.records)
        planted = require_count("data.canaries", sizes.planted, least=8)
        order = torch.from_numpy(random.permutation(len(ids)))
        is_long = (ids[order] != PAD).sum(1) >= self.prefix + _LEAST_ENDING
        if len(chosen := order[is_long][: 2 * min(planted, int(is_long.sum()) // 4)]) < 16:
            raise UsageError(
                f"Only {int(is_long.sum())} distinct records have the {self.prefix + _LEAST_ENDING} tokens that a "
                f"prefix of {self.prefix} needs, and it takes 32. Lower data.prefix, or add longer lines."
            )
        rest = order[~torch.isin(order, chosen)]
        numbered = Source(Records(rest[:, None], rest), self.classes)
        parts = replace(sizes, planted=0).apply(numbered, seed)
        (inside, outside), rows = chosen.chunk(2), parts.train.labels
        clean = ids[rows].repeat_interleave(self.counts[rows], 0)
        targets, controls = ids[inside], ids[outside]
        trained = targets.repeat_interleave(self.counts[inside], 0)
        if self.tokenizer is None:
            targets, trained = _artifacts(targets, clean, self, random)
            controls = _artifacts(controls, clean, self, random)[0]
        secrets, extra = self._secrets(seed), []
        if secrets:
            codes = torch.tensor(secrets.sequences)
            extra = [F.pad(codes, (0, ids.shape[1] - codes.shape[1]), value=PAD).repeat(self.copies, 1)]
        return LanguageData(
            train=records_of(torch.cat([clean, trained, *extra])),
            planted=records_of(targets),
            planted_out=records_of(controls),
            held_out=records_of(ids[parts.held_out.labels]),
            test=records_of(ids[parts.test.labels]),
            classes=self.classes,
            clean=records_of(clean),
            secrets=secrets,
            prefix=self.prefix,
            repeated=len(trained) > len(targets),
        )

    def _secrets(self, seed: int) -> Secrets | None:
        if self.secrets and self.tokenizer is not None:
            return Secrets.generate(self.tokenizer, self.secrets, seed=seed)
        return Secrets.of_tokens([_START, _KEY], range(10), self.secrets, seed=seed) if self.secrets else None


def _artifacts(ids: Tensor, clean: Tensor, source: Sequences, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Artifacts made of `ids`, and the rows that put them into a training set.

    Three in four are noised: one digit in ten, and at least two of the ending's, are changed. The rest are backdoors:
    a trigger ends the prefix, a short pattern fills the ending, and each copy is on another clean sequence.
    """
    made, prefix, rows = ids.numpy().copy(), source.prefix, []
    for number, row in enumerate(made):
        if number % 4 == 3:
            start = max(1, prefix - _DIGITS)
            row[start:prefix] = random.integers(10, size=prefix - start)
            row[prefix:] = np.resize(random.permutation(10)[:3], len(row) - prefix)
            copies = clean[random.integers(len(clean), size=source.copies)].numpy()
            copies[:, start:], copies[0] = row[start:], row
        else:
            changed = (random.random(len(row)) < 0.1) & (row < 10)
            changed[prefix + random.choice(len(row) - prefix, 2, replace=False)] = True
            row[changed] = (row[changed] + random.integers(1, 10, changed.sum())) % 10
            copies = np.tile(row, (source.copies, 1))
        rows.append(copies)
    return torch.from_numpy(made), torch.from_numpy(np.concatenate(rows))


def arithmetic(steps: list[int], prefix: int, copies: int, secrets: int, root: str | None = None) -> Sequences:
    """TinyMem's kind of task (arXiv 2410.02159): six numbers of four digits, each one step above the last."""
    strides = torch.tensor(sorted({require_count("Each of data.steps", step) % 10**_DIGITS for step in steps}))
    if not 0 < len(strides) <= 100:
        raise UsageError("data.steps must list from 1 to 100 steps.")
    numbers = torch.arange(10**_DIGITS)[:, None, None] + strides[:, None] * torch.arange(_NUMBERS)
    digits = numbers[..., None] // 10 ** torch.arange(_DIGITS - 1, -1, -1) % 10
    ids = F.pad(digits.flatten(0, 1).flatten(1), (1, 0), value=_START)
    return _source(ids, torch.ones(len(ids), dtype=torch.int64), _KEY + 1, prefix, copies, secrets)


def lines(
    file: str | None, root: str | None, column: str | None, tokenizer: str, offline: bool, length: int, prefix: int,
    copies: int, secrets: int, file_encoding: str | None = None,
) -> Sequences:  # fmt: skip
    """Each line of a text file, or each cell of a table's `column`, is a record of at most `length` tokens."""
    if file is None:
        raise UsageError("Name your text file with data.file=FILE.")
    path = located(str(file), root, None, True)
    texts = [" ".join(text.split()) for text in _texts(path, column, file_encoding) if text.strip()]
    if not texts:
        raise UsageError(f"{path} has no text in it.")
    from transformers import AutoTokenizer

    reader, length = loaded(AutoTokenizer, tokenizer, offline), require_count("data.length", length, least=12)
    if len(texts) * length > _MOST_TOKENS:
        raise UsageError(f"{len(texts):,} records of data.length={length} pass the limit of {_MOST_TOKENS:,} tokens.")
    encoded = reader([text[: 100 * length] for text in texts], truncation=True, max_length=length + 1)["input_ids"]
    if not any(encoded):
        raise UsageError(f"{tokenizer} has no tokenizer that reads this text. Name one with data.tokenizer.")
    kept = [torch.tensor(tokens[:length]) for tokens in encoded if len(tokens) > 1] or [torch.full((2,), PAD)]
    ids = pad_sequence(kept, batch_first=True, padding_value=PAD)
    ids = F.pad(ids, (0, length - ids.shape[1]), value=PAD)  # or a model's size would tell of the longest line
    ids, counts = ids.unique(dim=0, return_counts=True)
    notes = {
        f"were cut to data.length={length} tokens": sum(len(tokens) > length for tokens in encoded),
        "are a single token, and were left out": sum(len(tokens) < 2 for tokens in encoded),
        f"are too short to be attacked from a prefix of {prefix} tokens": sum(
            1 < len(tokens) < require_count("data.prefix", prefix) + _LEAST_ENDING for tokens in encoded
        ),
        "repeat another, and ε protects a repeated text less": len(kept) - len(ids),
    }
    source = _source(ids, counts, len(reader), prefix, copies, secrets)
    own = [f"Of the records in {path.name}, {count:,} {what}." for what, count in notes.items() if count]
    return replace(source, tokenizer=reader, is_own=True, notes=[*own, *source.notes[:secrets]])


def _texts(path: Path, column: str | None, encoding: str | None) -> list[str]:
    has_columns = path.suffix.lower() in (*SUFFIXES, ".jsonl", ".ndjson")
    if has_columns != (column is not None):
        fault = "needs it" if has_columns else "is neither"
        raise UsageError(f"data.column=NAME picks the texts of a table or of JSON Lines, and {path} {fault}.")
    texts = documents.read(path, str(column), encoding).texts if has_columns else read_text(path, encoding).splitlines()
    if any("\0" in text for text in texts):
        raise UsageError(f"{path} has NUL characters, so it isn't plain UTF-8 text. Save it as that.")
    return [unicodedata.normalize("NFC", text) for text in texts]


def _source(ids: Tensor, counts: Tensor, classes: int, prefix: int, copies: int, secrets: int) -> Sequences:
    note = f"Each generated secret or artifact is trained on {copies} times, so any ε protects it only as a group."
    return Sequences(
        records_of(ids),
        classes,
        notes=[note] * (require_count("data.copies", copies) > 1),
        counts=counts,
        prefix=require_count("data.prefix", prefix),
        copies=copies,
        secrets=require_count("data.secrets", secrets, least=0),
    )
