"""The quantile attack (Bertran et al. 2023, arXiv 2307.03694), which needs no reference model; and the test that it
and every other audit rest on, that members and non-members are alike."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from attacks.membership.loss import loss_attack
from attacks.membership.outputs import Array, as_array, as_logits, class_numbers, unsaturated

_FOLDS, _MOST_FITTED = 5, 30_000
FEWEST = 20  # known non-members


def quantile_attack(logits: Any, labels: Any, features: Any, is_known_outside: Any, *, owners: Any = None) -> Array:
    """By how many deviations the model's confidence in a record exceeds what non-members like it get.

    The mean and the deviation are learned from `features` [n, d], which may hold NaN, on the records that are known not
    to be members. Each record is scored by models that were fitted without it, or any other record of its owner's.
    """
    numbers = class_numbers(labels, logits, classes := as_logits(logits).shape[1])
    odds, known = unsaturated(loss_attack(logits, labels)), np.asarray(is_known_outside, bool)
    rows = filled(np.column_stack([as_array(features).reshape(len(odds), -1), numbers]))
    if known.shape != odds.shape or known.sum() < FEWEST:
        raise ValueError(f"The quantile attack needs a mark for each record, and {FEWEST} known non-members or more.")
    signs = (
        2.0 * numbers - 1 if classes == 2 and numbers.any() else np.ones(len(odds))
    )  # so that both classes teach one function
    scores = np.empty(len(odds))
    for fitted, scored in folds(len(odds), owners, known):
        halves = np.array_split(fitted, 3)
        means = [_regressor(len(fitted)).fit(rows[own], (signs * odds)[own]) for own in _all_but_each(halves)]
        # The spread is learned from errors on records that the mean didn't see.
        expected = np.concatenate(
            [signs[own] * mean.predict(rows[own]) for mean, own in zip(means, halves, strict=True)]
        )
        errors = np.abs(odds[fitted] - expected) + 1e-3 * odds[fitted].std() + 1e-12
        spread = _regressor(len(fitted), loss="gamma", max_iter=40, max_leaf_nodes=6)
        spread.fit(np.column_stack([rows[fitted], expected]), errors)
        expected = signs[scored] * np.mean([mean.predict(rows[scored]) for mean in means], 0)
        scores[scored] = (odds[scored] - expected) / spread.predict(np.column_stack([rows[scored], expected]))
    return scores


def separation(features: Any, is_member: Any, *, owners: Any = None) -> Array:
    """Scores from a classifier that tells members from the others by `features` alone, each from one that wasn't fitted
    on it. If their AUC is above chance, so may any attack's be with no leak."""
    rows, truth = filled(as_array(features).reshape(len(is_member), -1)), np.asarray(is_member, bool)
    scores = np.full(len(truth), 0.5)
    for fitted, scored in folds(len(truth), owners, np.ones(len(truth), bool), 3):
        if len(set(truth[fitted])) == 2:
            model = HistGradientBoostingClassifier(max_iter=40, max_leaf_nodes=10, early_stopping=False, random_state=0)
            found = model.fit(rows[fitted], truth[fitted]).decision_function(rows[scored])
            scores[scored] = (rankdata(found) - 0.5) / len(found)
    return scores


def filled(rows: np.ndarray) -> np.ndarray:
    """With a value below all others for NaN. Boosting fails on a column that is all NaN in some fold."""
    return np.nan_to_num(rows.astype(np.float64), nan=-1e30, posinf=1e30, neginf=-1e30)


def folds(count: int, owners: Any, is_usable: NDArray[np.bool_], parts: int = _FOLDS) -> Iterator[tuple[Any, Any]]:
    """For each fold, the usable records outside it, in a random order, and its own."""
    random = np.random.default_rng(0)
    people = np.arange(count) if owners is None else np.unique(np.asarray(owners), return_inverse=True)[1]
    fold, order = random.permutation(people.max() + 1)[people] % parts, random.permutation(count)
    for number in np.unique(fold):
        yield order[(is_usable & (fold != number))[order]][:_MOST_FITTED], np.flatnonzero(fold == number)


def _all_but_each(parts: list[np.ndarray]) -> list[np.ndarray]:
    return [np.concatenate(parts[:place] + parts[place + 1 :]) for place in range(len(parts))]


def _regressor(count: int, **settings: Any) -> HistGradientBoostingRegressor:
    size = {"max_iter": int(np.clip(count // 20, 20, 120)), "max_leaf_nodes": 15, "learning_rate": 0.12}
    return HistGradientBoostingRegressor(**size | settings, early_stopping=False, random_state=0)
