"""How good a model's predictions are, overall and by class and group."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from attacks.membership.scoring import auc_interval

Names = Mapping[str, Sequence[str]]
_BINS = 10  # of the calibration error, each with as many records


def of_classifier(
    chances: np.ndarray, guesses: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, names: Names
) -> dict[str, Any]:
    """`chances` is [records, classes]. A figure that these records can't give is left out."""
    present, found = np.unique(labels).tolist(), overall(chances, guesses, labels)
    named = {str((names.get("class") or range(chances.shape[1]))[one]): one for one in present}
    found["majority_accuracy"] = float(np.bincount(labels).max() / len(labels))
    found["accuracy_by_class"] = {name: float((guesses[labels == one] == one).mean()) for name, one in named.items()}
    found["share_by_class"] = {name: float((labels == one).mean()) for name, one in named.items()}
    found["mean_probability_by_class"] = {name: float(chances[:, one].mean()) for name, one in named.items()}
    if len(present) > 1:
        found["roc_auc_by_class"] = {name: _auc(chances[:, one], labels == one) for name, one in named.items()}
        sizes = [(int((labels == one).sum()), int((labels != one).sum())) for one in present]
        lows = [
            auc_interval(auc, *size)[0] for auc, size in zip(found["roc_auc_by_class"].values(), sizes, strict=True)
        ]
        found["roc_auc_low"] = float(np.mean(lows))
    return found | _by_group(overall, (chances, guesses, labels), groups, names)


def overall(chances: np.ndarray, guesses: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """ROC AUC is the mean over the classes, each against the rest. With two classes, the calibration error is that of
    the second's probability, and with more that of the likeliest's."""
    present, is_right = np.unique(labels), guesses == labels
    found = {"accuracy": float(is_right.mean())}
    found["balanced_accuracy"] = float(np.mean([is_right[labels == one].mean() for one in present]))
    if len(present) > 1:
        found["roc_auc"] = float(np.mean([_auc(chances[:, one], labels == one) for one in present]))
    asked = np.ones_like(labels) if chances.shape[1] == 2 else chances.argmax(1)
    stated = chances[np.arange(len(labels)), asked]
    gaps = np.array_split((stated - (labels == asked))[stated.argsort(kind="stable")], _BINS)
    return found | {"calibration_error": float(sum(abs(one.sum()) for one in gaps) / len(labels))}


def of_regressor(values: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, names: Names) -> dict[str, Any]:
    found = errors(values, labels)
    if "r2" in found:
        gains = ((labels - labels.mean()) ** 2 - (labels - values) ** 2) / labels.var()
        found["r2_low"] = float(gains.mean() - 1.96 * gains.std() / np.sqrt(len(gains)))
    return found | _by_group(errors, (values, labels), groups, names)


def errors(values: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    squared = float(np.mean((values - labels) ** 2))
    return {"rmse": squared**0.5} | ({"r2": 1 - squared / float(labels.var())} if labels.var() else {})


def _auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    count = int(is_positive.sum())
    return float((rankdata(scores)[is_positive].mean() - (count + 1) / 2) / (len(scores) - count))


def _by_group(measure: Any, columns: tuple[np.ndarray, ...], groups: np.ndarray | None, names: Names) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for group in [] if groups is None else np.unique(groups).tolist():
        for key, value in measure(*(one[groups == group] for one in columns)).items():
            found.setdefault(f"{key}_by_group", {})[str(names["group"][group] if names.get("group") else group)] = value
    return found
