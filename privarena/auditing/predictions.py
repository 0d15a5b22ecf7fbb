"""Auditing a classifier or a regression from its outputs on members and non-members."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_expit, softmax

from attacks.membership import attributes, lira_attack, loss_attack, quantile_attack, rmia_attack
from attacks.membership.outputs import LEAST_LOGIT, as_logits, residual_logits, unsaturated
from generative.columns import is_blank, spelling
from privarena.auditing import columns
from privarena.auditing.findings import Candidates, Findings
from privarena.data.tables import Table, folded
from privarena.errors import UsageError
from privarena.tasks.utility import measures

_MEMBER = dict.fromkeys(["1", "y", "t", "member", "in", "train", "training"], True)
_MEMBER |= dict.fromkeys(["0", "n", "f", "non-member", "non_member", "nonmember", "out", "test", "holdout"], False)
_MOST_GROUPS, _MOST_VALUES = 200, 20


@dataclass
class Outputs:
    """`values` are logits [n, classes] with `labels` as their columns' numbers; or, with no `classes`, a regression's
    predictions and targets. Each of the `references` has the same form, and `inside` says what each was trained on."""

    values: np.ndarray
    labels: np.ndarray
    classes: list[str]
    references: list[np.ndarray] = field(default_factory=list)
    inside: list[np.ndarray] = field(default_factory=list)

    def take(self, rows: np.ndarray) -> "Outputs":
        parts = ([one[rows] for one in own] for own in (self.references, self.inside))
        return Outputs(self.values[rows], self.labels[rows], self.classes, *parts)

    def evidence(self, values: np.ndarray, *, signed: bool = False) -> tuple[np.ndarray, np.ndarray]:
        if self.classes:
            return values, self.labels
        scale = np.abs(self.values - self.labels).mean() or 1.0
        return residual_logits((values - self.labels) / scale, signed=signed), np.zeros(len(values), int)


def audited(
    predictions: Any,
    label: str,
    member: str,
    group: str | None = None,
    id: str | None = None,
    drop: str | Sequence[str] | None = None,
    sensitive: str | None = None,
    references: Any = (),
    file_encoding: str | None = None,
) -> Findings:
    whole = columns.table(predictions, "predictions", [label, member, group, id, sensitive], file_encoding)
    names, notes = columns.texts(whole.frame([label])[label]), list[str]()
    is_labelled = ~pd.Series(names).map({one: is_blank(one) for one in set(names)}).to_numpy(bool)
    if not is_labelled.all():
        notes.append(f"{(~is_labelled).sum():,} rows have no {label}, and are left out.")
    kept = set(columns.others(whole, drop, []))
    outputs, used = _outputs(
        replace(whole, header=[one * (one in kept) for one in whole.header]), label, names, is_labelled
    )
    for number, one in enumerate(references.split(",") if isinstance(references, str) else references, 1):
        own = columns.table(one, f"reference {number}", [], file_encoding)
        labels = [columns.texts(own.frame([label])[label])] if folded(label) in map(folded, own.header) else []
        if len(own.cells) != len(whole.cells) or any(
            [*map(spelling, one)] != [*map(spelling, names)] for one in labels
        ):
            raise UsageError(f"{own.path} must have the rows of {whole.path}, in the same order.")
        outputs.references.append(_outputs(own, label, names, is_labelled, outputs)[0].values)
        outputs.inside.append(
            _marks(own, member) if folded(member) in map(folded, own.header) else np.zeros(len(names), bool)
        )
    frame = whole.frame(columns.others(whole, drop, [label, member, id, *used]))
    roles = {role: whole.frame([name])[name] for role, name in (("group", group), ("id", id)) if name}
    candidates = candidates_of(_marks(whole, member), frame, whole.lines, outputs, roles).take(is_labelled)
    secret = None if sensitive is None else (sensitive, whole.frame([sensitive])[sensitive][is_labelled])
    return attacked(candidates, outputs.take(is_labelled), notes, secret)


def candidates_of(
    is_member: np.ndarray,
    inputs: pd.DataFrame | np.ndarray,
    places: np.ndarray,
    outputs: Outputs,
    roles: dict[str, Any],
) -> Candidates:
    """The label is their last feature. `roles` may hold the cells of the "group" and the "id"."""
    matrix, names = columns.features(inputs)[:2] if isinstance(inputs, pd.DataFrame) else (inputs, [])
    slices = {"class": np.array(outputs.classes)[outputs.labels]} if outputs.classes else {}
    if "group" in roles:
        slices["group"] = columns.texts(roles["group"]).astype(str)
        if len(set(slices["group"])) > _MOST_GROUPS:
            raise UsageError(f"group has over {_MOST_GROUPS} values, which is the limit. Give a column of categories.")
    owners = columns.texts(roles["id"]).astype(str) if "id" in roles else None
    if owners is not None and (owners == "").any():
        raise UsageError(f"{(owners == '').sum():,} rows have no id.")
    names = [*names, "the label"] if len(names) == matrix.shape[1] else []
    return Candidates(is_member, np.column_stack([matrix, outputs.labels]), names, places, slices, owners)


def attacked(
    candidates: Candidates,
    outputs: Outputs,
    notes: list[str],
    secret: tuple[str, pd.Series] | None = None,
    ask: Callable[[Any], np.ndarray] | None = None,
) -> Findings:
    """`ask(value)` gives the model's outputs with that value in place of every record's `secret`."""
    own = np.column_stack([candidates.features, outputs.values])
    kept = candidates.usable(columns.row_keys(own), notes)
    candidates, outputs = candidates.take(kept), outputs.take(kept)
    if candidates.features.shape[1] < 2:
        notes.append("With no features, the quantile attack is weak, and members and non-members can't be compared.")
    given, is_member = outputs.evidence(outputs.values), candidates.is_member
    scores = {"loss": unsaturated(loss_attack(*given))}
    inputs = candidates.features[:, :-1] if outputs.classes else candidates.features
    scores["quantile"] = quantile_attack(*given, inputs, ~is_member, owners=candidates.owners)
    found = Findings(
        candidates, scores | _with_references(outputs, notes), utility=_utility(outputs, ~is_member), notes=notes
    )
    if secret:
        name, cells = secret[0], secret[1][kept]
        numeric = columns.numbers(name, cells) if cells.nunique() > _MOST_VALUES else None
        truth = columns.codes(cells) + 1 if numeric is None else columns.binned(numeric, 5)
        if not 2 <= len(values := np.unique(truth)) <= 10 * _MOST_VALUES:
            raise UsageError(f"sensitive={name} must be a number, or have 2 to {10 * _MOST_VALUES} values.")
        if ask:
            typical = [cells[truth == one].sort_values().iloc[(truth == one).sum() // 2] for one in values]
            likelihoods = np.stack([log_expit(loss_attack(*outputs.evidence(ask(one)[kept]))) for one in typical])
            guesses = values[attributes.likeliest_values(likelihoods, np.bincount(truth)[values] / len(truth))]
        else:
            is_other = [folded(one) != folded(name) for one in candidates.names]
            others = np.column_stack([candidates.features[:, is_other], scores["loss"]])
            guesses = attributes.imputed_values(others, truth, candidates.owners)
        found.rates[f"guessing {name}"] = candidates.compared(guesses == truth)
    return found


def _with_references(outputs: Outputs, notes: list[str]) -> dict[str, np.ndarray]:
    if not outputs.references:
        return {}
    if (inside := np.array(outputs.inside)).all(0).any():
        raise UsageError("Each row must be left out of some reference model's training, and some are in all of them.")

    def given(signed: bool = False) -> list[Any]:
        references = [outputs.evidence(one, signed=signed)[0] for one in outputs.references]
        return [*outputs.evidence(outputs.values, signed=signed), references, inside]

    found = {"rmia": rmia_attack(*given(), slope=None if inside.any() else 0.3)}
    is_online = bool(inside.any(0).all() and inside.sum(0).max() > 1)
    if (~inside).sum(0).max() > 1:
        return found | {"lira": lira_attack(*given(is_online), online=is_online)}
    notes.append("LiRA was left out: it needs rows that two reference models or more never saw.")
    return found


def _utility(outputs: Outputs, rows: np.ndarray) -> dict[str, Any]:
    """On the non-members."""
    if not outputs.classes:
        return measures.errors(outputs.values[rows], outputs.labels[rows])
    chances = softmax(outputs.values[rows], axis=1)
    return measures.overall(chances, chances.argmax(1), outputs.labels[rows])


def _marks(whole: Table, member: str) -> np.ndarray:
    cells = pd.Series(columns.texts(whole.frame([member])[member]))
    if odd := [one for one in cells.unique() if spelling(one) not in _MEMBER]:
        raise UsageError(
            f"{member} in {whole.path} must be 1 or 0, true or false, or train or test; one cell is {odd[0]!r}."
        )
    return cells.map({one: _MEMBER[spelling(one)] for one in cells.unique()}).to_numpy(bool)


def _outputs(
    whole: Table, label: str, names: np.ndarray, is_labelled: np.ndarray, like: Outputs | None = None
) -> tuple[Outputs, list[str]]:
    """And the columns that the model computed. A class with no column has a probability of 0, or if there is only one
    column, the rest."""

    def read(name: str) -> np.ndarray:
        values = columns.numbers(name, whole.frame([name])[name])
        if values is None or np.isnan(values[is_labelled]).any():
            line = whole.lines[0 if values is None else np.flatnonzero(np.isnan(values) & is_labelled)[0]]
            raise UsageError(f"{name} must hold a number in every row, and doesn't on line {line} of {whole.path}.")
        return np.where(is_labelled, values, 0)

    present = sorted(set(names[is_labelled]), key=spelling) if len(set(names)) <= 10_000 else []
    spelled, by_prefix = {spelling(one): one for one in present}, {}
    for prefix in ("logit_", "p_"):
        own = {name: name[len(prefix) :] for name in whole.header if name.lower().startswith(prefix)}
        by_prefix[prefix] = own if any(spelling(one) in spelled for one in own.values()) else {}
    used = [name for own in by_prefix.values() for name in own] + [
        one for one in whole.header if folded(one) == "prediction"
    ]
    if not (given := by_prefix["logit_"] or by_prefix["p_"]):
        target = columns.numbers(label, pd.Series(names))
        if not used or target is None or len(set(target[is_labelled])) <= 2 or np.isnan(target[is_labelled]).any():
            raise UsageError(
                f"{whole.path} needs a column p_CLASS or logit_CLASS for each value of {label}, such as "
                f"p_{next(iter(present), 'yes')}; or for a regression, a numeric {label} and a column prediction."
            )
        return Outputs(read(used[0]), np.nan_to_num(target), []), used
    values = {spelled.get(spelling(one), one): read(name) for name, one in given.items()}
    is_logit, classes = bool(by_prefix["logit_"]), like.classes if like else [*dict.fromkeys([*present, *values])]
    if not is_logit and not all(((one >= 0) & (one <= 1 + 1e-6)).all() for one in values.values()):
        raise UsageError(
            f"The columns {', '.join(given)} of {whole.path} must be probabilities from 0 to 1. Drop any other."
        )
    if len(values) == 1 and len(classes) == 2:
        (only,) = values.values()
        values = dict.fromkeys(classes, 0 * only if is_logit else (1 - only).clip(0)) | values
    absent = [one for one in present if one not in values]
    if absent and not like and (unmatched := [one for one in values if one not in present]):
        raise UsageError(
            f"{whole.path} has no column for the class {absent[0]}, and one for {unmatched[0]}, which no row has. "
            f"Name the columns as {label} names the classes."
        )
    if len(classes) < 2 or (not like and np.isin(names, absent).mean() > 0.05):
        raise UsageError(f"{whole.path} has no column for the class {next(iter(absent), 'other than ' + classes[0])}.")
    table = np.column_stack([values.get(one, np.full(len(names), LEAST_LOGIT * is_logit)) for one in classes])
    if not is_logit and (table.sum(1)[is_labelled] > 1.05).any():
        raise UsageError(
            f"The columns {', '.join(given)} of {whole.path} add up to more than 1. Drop any that is a feature."
        )
    with np.errstate(divide="ignore"):
        logits = as_logits(
            np.where(is_labelled[:, None], table if is_logit else np.log(table), -1).clip(LEAST_LOGIT, 1e9) - 2
        )
    numbers = pd.Series(names).map({one: place for place, one in enumerate(classes)}).fillna(0).to_numpy(int)
    return Outputs(logits, numbers, classes), used
