"""Auditing any tool's synthetic table: what it gives away of the real rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from attacks.synthetic import density_attack, nearest_attack
from attacks.synthetic.tables import copied, nearest_values
from privarena.auditing import columns
from privarena.auditing.fidelity import Encoded, likeness
from privarena.auditing.findings import Candidates, Findings
from privarena.data.tables import folded
from privarena.errors import UsageError

_MOST, _MOST_GUESSED, _MOST_SEARCHED = 5000, 1500, 50_000  # real rows of each side; and synthetic ones
_MANY = 250  # different values, above which a cell may single its owner out
_MOST_COLUMNS = 12  # that are guessed, where none is named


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
    is_usable = everyone.usable(columns.row_keys(exact[is_real]), notes)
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
    alike = likeness(table, side, table.place(label) if label else len(table.names) - 1)
    return Findings(candidates, scores, rates, alike.utility, alike.sections, notes)


def _is_a_count(cells: pd.Series) -> bool:
    """Fresh ids such as 1, 2, 3 match real ones by their nature."""
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    return bool((np.diff(np.unique(numbers)) == 1).all() and not np.isnan(numbers).any())


def _sample(rows: np.ndarray, side: np.ndarray, most: int) -> np.ndarray:
    shuffled = np.random.default_rng(0).permutation(rows)
    return np.sort(np.concatenate([shuffled[side[shuffled] == own][:most] for own in (0, 1)]))
