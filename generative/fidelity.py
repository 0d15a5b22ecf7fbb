"""How much a synthetic table is like the real one. These figures come from real rows, with no noise."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import cross_val_predict

_MOST_ROWS, _MOST_PAIRED = 20_000, 40


def distances(real: np.ndarray, other: np.ndarray, order: int) -> dict[tuple[int, ...], float]:
    """The total variation between two tables of codes, for each column or each pair of the first 40."""
    both, found = np.concatenate([real, other]).astype(np.int64), {}
    for columns in itertools.combinations(
        range(both.shape[1] if order == 1 else min(both.shape[1], _MOST_PAIRED)), order
    ):
        cells = pd.factorize(both[:, columns[0]] * (both[:, columns[-1]].max() + 1) + both[:, columns[-1]])[0]
        shares = [np.bincount(part, minlength=cells.max() + 1) / len(part) for part in np.split(cells, [len(real)])]
        found[columns] = float(np.abs(shares[0] - shares[1]).sum() / 2)
    return found


def detection(real: np.ndarray, synthetic: np.ndarray) -> float:
    """The AUC of gradient boosting that tells the two apart, where 0.5 is best. Give real rows that the generator never
    saw: against those that it copied, cross-validation would do worse than chance."""
    size = min(len(real), len(synthetic), _MOST_ROWS // 2)
    rows, truth = np.concatenate([_some(real, size), _some(synthetic, size)]), np.arange(2 * size) < size
    model = HistGradientBoostingClassifier(max_iter=60, early_stopping=False, random_state=0)
    return float(
        roc_auc_score(
            truth, cross_val_predict(model, np.nan_to_num(rows, nan=-1e30), truth, cv=3, method="decision_function")
        )
    )


def usefulness(train: np.ndarray, test: np.ndarray, label: int, is_category: bool) -> tuple[str, float] | None:
    """The measure and the score, on `test`, of gradient boosting that learns the column `label` from `train`."""
    train, test = (_some(one[~np.isnan(one[:, label])], _MOST_ROWS) for one in (train, test))
    (x, y), (new_x, new_y) = (
        (np.nan_to_num(np.delete(one, label, 1), nan=-1e30), one[:, label]) for one in (train, test)
    )
    if min(len(set(y)), len(set(new_y))) < 2 or not x.shape[1] or (is_category and len(set(y)) > 30):
        return None
    settings: dict[str, Any] = {"max_iter": 60, "early_stopping": False, "random_state": 0}
    if not is_category:
        return "R²", float(r2_score(new_y, HistGradientBoostingRegressor(**settings).fit(x, y).predict(new_x)))
    model = HistGradientBoostingClassifier(**settings).fit(x, y)
    if len(set(new_y)) == 2 and max(new_y) in model.classes_:
        return "ROC AUC", float(
            roc_auc_score(new_y, model.predict_proba(new_x)[:, list(model.classes_).index(max(new_y))])
        )
    return "balanced accuracy", float(balanced_accuracy_score(new_y, model.predict(new_x)))


def _some(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.random.default_rng(0).permutation(len(rows))[:count]]
