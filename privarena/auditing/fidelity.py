"""How much a synthetic table is like the real one. These figures come from real rows, with no noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata

from generative import fidelity
from privarena.api import Section
from privarena.auditing import columns
from privarena.data.tables import folded, table_of
from privarena.errors import UsageError

_LEAST_ROWS, MOST_ROWS = 20, 40_000  # of each table, that are compared with no holdout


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


@dataclass(frozen=True)
class Likeness:
    """`sections` are of the whole table, each column and any pairs. `by_column` has the total variation from the real
    rows of the synthetic ones and of the holdout, the worst column first."""

    utility: dict[str, Any]
    sections: list[Section]
    by_column: dict[str, tuple[float, float]]


def likeness(table: Encoded, side: np.ndarray, label: int | None) -> Likeness:
    """`side` is 0 for a real row, 1 for one of the holdout, and 2 for a synthetic one."""
    codes, utility, sections, by_column = table.codes(12), dict[str, Any](), [], {}
    orders = ((1, "column", "each column"), (2, "pair", "the 10 worst pairs of columns"))
    for order, key, title in orders[: len(table.names)]:
        held, made = (fidelity.distances(codes[side == 0], codes[side == own], order) for own in (1, 2))
        worst = sorted(made, key=made.__getitem__, reverse=True)[: None if order == 1 else 10]
        named = {own: " and ".join(table.names[place] for place in own) for own in worst}
        utility[f"{key}_distance"] = float(np.mean(list(made.values())))
        utility[f"distance_by_{key}"] = {named[own]: made[own] for own in worst}
        if order == 1:
            by_column = {named[own]: (made[own], held[own]) for own in worst}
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
    ours, theirs = (
        None if label is None else fidelity.usefulness(one, held_out, label, table.is_category[label])
        for one in (synthetic, real)
    )
    if ours and theirs and label is not None:
        utility |= {"trained_on_synthetic": ours[1], "trained_on_real": theirs[1]}
        test = f"{ours[0]} on the holdout of a model of {table.names[label]} that is trained on it"
        lines.append({"test": test, "synthetic": f"{ours[1]:.3f}", "real": f"{theirs[1]:.3f}"})
    overall = Section("Fidelity of the whole table", "The models are gradient boosting.", lines)
    return Likeness(utility, [overall, *sections], by_column)


def likeness_in_halves(real: pd.DataFrame, synthetic: pd.DataFrame, label: str | None) -> Likeness | None:
    """With half of the real rows in the holdout's place. None if there is too little to compare."""
    if min(len(real), len(synthetic)) < _LEAST_ROWS:
        return None
    some = [one.sample(min(len(one), MOST_ROWS), random_state=0)[list(real)] for one in (real, synthetic)]
    side = np.append(np.arange(len(some[0])) % 2, np.full(len(some[1]), 2))
    frame = pd.concat([table_of(one, "table").frame(list(real)).astype(object) for one in some], ignore_index=True)
    if not (table := Encoded(*columns.features(frame))).names:
        return None
    return likeness(table, side, table.names.index(label) if label in table.names else None)
