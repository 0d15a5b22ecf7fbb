"""Attribute inference: guessing a record's sensitive value from its others. It shows a leak only as far as it does
better on members than on non-members, since much can be guessed of anyone (Yeom et al. 2018, arXiv 1709.01604)."""

from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

from attacks.membership.quantile import folds
from attacks.membership.scoring import is_above


def likeliest_values(log_likelihoods: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Fredrikson et al. 2014. `log_likelihoods` [values, n] is that of each record's label when the model is given each
    value in its place, and `shares` is how common each value is. These only break near ties, as an overfitted model's
    likelihoods differ little."""
    return (log_likelihoods + 0.01 * np.log(shares + 1e-9)[:, None]).argmax(0)


def imputed_values(others: np.ndarray, values: np.ndarray, owners: Any = None) -> np.ndarray:
    """Where the model can't be asked: from a forest that is fitted on other records, with the model's outputs among the
    `others`."""
    rows, guesses = np.nan_to_num(others.astype(np.float32), nan=-1e9, posinf=1e9, neginf=-1e9), np.empty_like(values)
    for fitted, scored in folds(len(values), owners, np.ones(len(values), bool), 3):
        forest = ExtraTreesClassifier(40, min_samples_leaf=3, random_state=0)
        guesses[scored] = forest.fit(rows[fitted], values[fitted]).predict(rows[scored])
    return guesses


def compared(is_hit: np.ndarray, is_member: np.ndarray, tried: int = 1) -> dict[str, Any]:
    """The rate among members and among the others. `lead` is the first's excess as a share of the most that is
    possible, and 0 unless it is beyond chance at 1%, over all that were `tried`."""
    rates, counts = [float(is_hit[side].mean()) for side in (is_member, ~is_member)], np.bincount(is_member).tolist()
    is_clear = is_above(rates[0], counts[1], rates[1], counts[0], 0.01 / tried)
    return {
        "members": rates[0],
        "non_members": rates[1],
        "lead": (rates[0] - rates[1]) / (1 - rates[1]) if is_clear else 0.0,
    }
