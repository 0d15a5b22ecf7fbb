"""Auditing any tool's synthetic table: what it gives away of the real rows, and how much it is like them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata

from attacks.synthetic import density_attack, nearest_attack
from attacks.synthetic.tables import copied, nearest_values
from generative import fidelity
from privarena.api import Section
from privarena.auditing import columns
from privarena.auditing.findings import Candidates, Findings
from privarena.data.tables import folded
from privarena.errors import UsageError

_MOST, _MOST_GUESSED, _MOST_SEARCHED = 5000, 1500, 50_000  # real rows of each side; and synthetic ones
_MANY = 250  # different values, above which a cell may single its owner out
_MOST_COLUMNS = 12  # that are guessed, where none is named


@dataclass(frozen=True)
class Encoded:
    """The rows of several tables under one encoding, as `values` [n, columns] with NaN for a missing cell."""

    values: np.ndarray
    names: list[str]
    is_category: list[bool]

    def codes(self, bins: int) -> np.ndarray:
        pairs = zip(self.values.T, self.is_category, strict=True)
        return np.column_stack(
            [np.nan_to_num(one + 1).astype(int) if is_so else columns.binned(one, bins) for one, is_so in pairs]
        )

    def points(self) -> torch.Tensor:
        """For distances: numbers by rank, and categories one-hot."""
        parts = []
        for one, is_category in zip(self.values.T, self.is_category, strict=True):
            own = np.nan_to_num(one, nan=-1 if is_category else -np.inf)
            parts.append(
                0.7 * (own[:, None] == np.unique(own)[:30]) if is_category else 2 * rankdata(own)[:, None] / len(own)
            )
        return torch.from_numpy(np.hstack(parts, dtype=np.float32))

    def place(self, name: str) -> int:
        if folded(name) not in (names := [*map(folded, self.names)]):
            raise UsageError(f"{name} is dropped, or has no value that repeats.")
        return names.index(folded(name))


def audited(
    synthetic: Any,
    real: Any,
    holdout: Any,
    label: str | None = None,
    group: str | None = None,
    id: str | None = None,
    drop: str | Sequence[str] | None = None,
    sensitive: str | None = None,
    file_encoding: str | None = None,
) -> Findings:
    given = {"real": real, "holdout": holdout, "synthetic": synthetic}
    tables = [columns.table(one, name, [label, group, sensitive], file_encoding) for name, one in given.items()]
    names, notes = columns.others(tables[0], drop, [id]), list[str]()
    for other in tables[1:]:
        own = [one for one in other.header if one and folded(one) not in map(folded, tables[0].header)]
        if absent := [one for one in names if folded(one) not in map(folded, other.header)]:
            raise UsageError(
                f"The columns don't match: {other.path} lacks {', '.join(absent)}. "
                f"Rename them, or give drop={','.join(absent)}."
            )
        notes += [f"The column {one} is only in {other.path}, and is ignored." for one in own]
    frame = pd.concat([one.frame(names).astype(object) for one in tables], ignore_index=True)
    side, table = np.repeat(range(3), [len(one.cells) for one in tables]), Encoded(*columns.features(frame))
    if len(table.names) < 2:
        raise UsageError("An audit needs two columns or more that are numbers, dates or categories.")
    if unused := [one for one in names if one not in table.names]:
        notes.append(f"No value repeats in {', '.join(unused)}, so only copies of their cells are looked for.")
    is_real, is_made = side < 2, side == 2
    splits = {part: table.place(name) for part, name in (("class", label), ("group", group)) if name}
    splits = {part: one for part, one in splits.items() if pd.Series(table.values[:, one]).nunique() <= 200}
    slices = {part: columns.texts(frame[table.names[one]])[is_real].astype(str) for part, one in splits.items()}
    owners = np.concatenate([one.column(id) for one in tables[:2]]) if id else None
    everyone = Candidates(
        side[is_real] == 0,
        *columns.features(frame[is_real])[:2],  # which owe nothing to the synthetic rows
        np.concatenate([one.lines for one in tables[:2]]),
        slices,
        owners,
    )
    exact = np.column_stack([pd.factorize(one)[0] + 1 for one in table.values.T])
    is_usable = everyone.usable(columns.row_keys(pd.DataFrame(exact[is_real])), notes)
    rows = _sample(np.flatnonzero(is_usable), side, _MOST)
    candidates, made = (
        everyone.take(rows),
        np.random.default_rng(0).permutation(np.flatnonzero(is_made))[:_MOST_SEARCHED],
    )
    if len(rows) < is_usable.sum() or len(made) < is_made.sum():
        notes.append(
            f"Distances are from at most {_MOST:,} real and holdout rows each, to {_MOST_SEARCHED:,} synthetic ones."
        )

    coarse, fine, points = table.codes(12), table.codes(40), table.points()
    scores = {"density": density_attack(coarse[is_made], coarse[rows])}
    scores["nearest"] = nearest_attack(*((points[own], torch.zeros(len(own))) for own in (made, rows)))
    hits = {"rows that are copied": copied(exact[is_made], exact[is_real])}
    hits["rows that are nearly copied"] = copied(fine[is_made], fine[is_real], but_one=True)
    for name in [*names, *([id] if id and folded(id) in map(folded, tables[2].header) else [])]:
        cells = pd.Series(
            columns.texts(
                frame[name] if name in names else pd.Series([one for own in tables for one in own.column(name)])
            )
        )
        if cells[is_real].nunique() > min(_MANY, is_real.sum() / 2) and not _is_a_count(cells[is_made]):
            hits[f"cells of {name} that are copied"] = (
                cells[is_real].isin(cells[is_made]) & (cells[is_real] != "")
            ).to_numpy()
    secrets = [table.place(sensitive)] if sensitive else list(range(len(table.names)))[-_MOST_COLUMNS:]
    asked, tried = _sample(rows, side, _MOST_GUESSED), len(hits) + len(secrets)
    rates = {name: everyone.take(is_usable).compared(own[is_usable], tried) for name, own in hits.items()}
    for secret, nearest in zip(secrets, nearest_values(fine[made], fine[asked], secrets).T, strict=True):
        is_right = coarse[made[nearest], secret] == coarse[asked, secret]
        rates[f"guessing {table.names[secret]}"] = everyone.take(asked).compared(is_right, tried)
    utility, sections = likeness(table, side, table.place(label) if label else len(table.names) - 1)
    return Findings(candidates, scores, rates, utility, sections, notes)


def likeness(table: Encoded, side: np.ndarray, label: int) -> tuple[dict[str, Any], list[Section]]:
    """`side` is 0 for a real row, 1 for one of the holdout, and 2 for a synthetic one."""
    codes, utility, sections = table.codes(12), dict[str, Any](), []
    for order, key, title in ((1, "column", "each column"), (2, "pair", "the 10 worst pairs of columns")):
        held, made = (fidelity.distances(codes[side == 0], codes[side == own], order) for own in (1, 2))
        worst = sorted(made, key=made.__getitem__, reverse=True)[: None if order == 1 else 10]
        named = {own: " and ".join(table.names[place] for place in own) for own in worst}
        utility[f"{key}_distance"] = float(np.mean(list(made.values())))
        utility[f"distance_by_{key}"] = {named[own]: made[own] for own in worst}
        lines = [{key: named[own], "synthetic": f"{made[own]:.3f}", "holdout": f"{held[own]:.3f}"} for own in worst]
        text = "Total variation from the real rows, from 0 (alike) to 1. The holdout shows what chance gives."
        sections.append(Section(f"Fidelity of {title}", text, lines))
    real, held_out, synthetic = (table.values[side == own] for own in range(3))
    utility["detection_auc"] = fidelity.detection(held_out, synthetic)
    lines = [
        {
            "test": "AUC of a classifier that tells it from the holdout",
            "synthetic": f"{utility['detection_auc']:.3f}",
            "real": "0.5",
        }
    ]
    ours, theirs = (fidelity.usefulness(one, held_out, label, table.is_category[label]) for one in (synthetic, real))
    if ours and theirs:
        utility |= {"trained_on_synthetic": ours[1], "trained_on_real": theirs[1]}
        test = f"{ours[0]} on the holdout of a model of {table.names[label]} that is trained on it"
        lines.append({"test": test, "synthetic": f"{ours[1]:.3f}", "real": f"{theirs[1]:.3f}"})
    return utility, [Section("Fidelity of the whole table", "Both models are gradient boosting.", lines), *sections]


def _is_a_count(cells: pd.Series) -> bool:
    """Fresh ids such as 1, 2, 3 match real ones by their nature."""
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    return bool((np.diff(np.unique(numbers)) == 1).all() and not np.isnan(numbers).any())


def _sample(rows: np.ndarray, side: np.ndarray, most: int) -> np.ndarray:
    shuffled = np.random.default_rng(0).permutation(rows)
    return np.sort(np.concatenate([shuffled[side[shuffled] == own][:most] for own in (0, 1)]))
