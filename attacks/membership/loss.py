"""The loss attack (Yeom et al. 2018, arXiv 1709.01604)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from attacks.membership.outputs import as_logits, class_numbers


def loss_attack(logits: Any, labels: Any) -> NDArray[np.float64]:
    """Score each candidate from the model's `logits` [n, classes] and its `labels` [n]. Higher means member.

    The score is log(p / (1 − p)) for the label's probability p. It ranks candidates as the cross-entropy does, but
    doesn't round to a tie where the model is very sure, which is where the members are. Probabilities, a single logit,
    DataFrames and labels as words work too.
    """
    values = as_logits(logits)
    numbers = class_numbers(labels, logits, values.shape[1])
    if len(numbers) != len(values):
        raise ValueError(f"Expected logits [n, classes] and labels [n]; got {list(values.shape)}, {[len(numbers)]}.")
    is_label = np.arange(values.shape[1]) == numbers[:, None]
    return values[is_label] - logsumexp(np.where(is_label, -np.inf, values), axis=1)
