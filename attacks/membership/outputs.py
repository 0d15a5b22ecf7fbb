"""A model's outputs and labels as people have them, in the one form that the attacks read."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[np.float64]
LEAST_LOGIT = -745.0  # the logarithm of the least positive float


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def as_logits(outputs: Any) -> Array:
    """[n, classes], from logits, log-probabilities or probabilities, or from those of the second of two classes.

    Values from 0 to 1 are probabilities if each row sums to 1, or if there is one column.
    """
    try:
        values = as_array(outputs).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError("The outputs must be numbers: logits or probabilities, with a row for each record.") from error
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"Expected logits [n, classes]; got {list(values.shape)}.")
    if np.isnan(values).any() or np.isposinf(values).any() or np.isneginf(values).all(1).any():
        raise ValueError("The model's logits aren't finite, so the attack would measure nothing. Did training diverge?")
    is_within = ((values >= 0) & (values <= 1)).all()
    if values.shape[1] == 1:
        values = np.hstack([1 - values if is_within else np.zeros_like(values), values])
    if is_within and np.abs(values.sum(1) - 1).max(initial=0) < 0.011 * values.shape[1] ** 0.5:  # they may be rounded
        with np.errstate(divide="ignore"):
            values = np.log(values)
    return np.where(np.isneginf(values), LEAST_LOGIT, values)


def class_names(outputs: Any) -> list[str]:
    """Those of a DataFrame's columns, which may be written as p_CLASS or logit_CLASS. Other outputs have none."""
    return [str(one).removeprefix("p_").removeprefix("logit_") for one in getattr(outputs, "columns", ())]


def class_numbers(labels: Any, outputs: Any, classes: int) -> NDArray[np.int64]:
    """Each label's column of `outputs`: by a DataFrame's column names, as a number, or else in sorted order."""
    given = as_array(labels)
    given = given[:, 0] if given.ndim == 2 and given.shape[1] == 1 else given
    if given.ndim != 1:
        raise ValueError(f"Expected labels [n]; got {list(given.shape)}.")
    distinct, places = np.unique(given.astype(str) if given.dtype == object else given, return_inverse=True)
    names = class_names(outputs)
    if len(names) == classes and set(map(str, distinct)) <= set(names):
        return np.array([names.index(str(one)) for one in distinct], np.int64)[places]
    if distinct.dtype.kind in "biuf" and np.isin(distinct, range(classes)).all():
        return given.astype(np.int64)
    if len(distinct) != classes:
        raise ValueError(
            f"The labels have {len(distinct)} values, and the outputs {classes} columns. Give each label as its "
            "column's number, or the outputs as a DataFrame whose columns are the classes."
        )
    return places.astype(np.int64)


def widened(logits: Array, seen: NDArray[np.int64], classes: int) -> Array:
    """The logits of a model that has columns only for the classes that it has `seen`."""
    if logits.shape[1] == classes:
        return logits
    if logits.shape[1] != len(seen):
        raise ValueError(
            f"A reference has {logits.shape[1]} columns, where there are {classes} classes and it was trained on "
            f"{len(seen)} of them. Give it a column for each class."
        )
    whole = np.full((len(logits), classes), LEAST_LOGIT)
    whole[:, seen] = logits
    return whole


def residual_logits(residuals: Any, *, signed: bool = False) -> Array:
    """A regression's residuals r as the logits of two classes, the first of which is the label. Its log-odds are r if
    `signed`, and otherwise −ln r², which is a probability of 1/(1 + r²)."""
    values = as_array(residuals).astype(np.float64)
    odds = values if signed else -np.log(np.maximum(values**2, 1e-18))
    return np.stack([odds - 2, np.full_like(odds, -2)], -1)  # below 0, so that they can't pass for probabilities


def unsaturated(odds: Array) -> Array:
    """Probabilities of exactly 0 or 1 give log-odds that depend only on the constant that was added before the
    logarithm, and would swamp any mean or spread. This moves them to just beyond the others, and keeps the order."""
    odds = odds.copy()
    for side in (1, -1):
        ends = side * odds
        is_extreme = ends > ends.max(initial=0) - 1.2
        rest = ends[~is_extreme].max(initial=0)
        if is_extreme.sum() > 1 and ends.max() > 6 and (gap := ends[is_extreme].min() - rest) > 2:
            odds[is_extreme] -= side * (gap - 1)
    return odds
