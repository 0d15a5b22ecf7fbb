"""The loss attack (Yeom et al. 2018, arXiv 1709.01604)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def loss_attack(logits: Tensor | NDArray[np.floating], labels: Tensor | NDArray[np.integer]) -> NDArray[np.float64]:
    """Score each candidate from the model's `logits` [n, classes] and its `labels` [n]. Higher means member.

    The score is log(p / (1 − p)) for the label's probability p. It ranks candidates as the cross-entropy does, but
    doesn't round to a tie where the model is very sure, which is where the members are.
    """
    logits, labels = torch.as_tensor(logits), torch.as_tensor(labels)
    if logits.ndim != 2 or logits.shape[1] < 2 or labels.shape != logits.shape[:1]:
        raise ValueError(
            f"Expected logits [n, classes] and labels [n]; got {list(logits.shape)}, {list(labels.shape)}."
        )
    if not logits.isfinite().all():
        raise ValueError("The model's logits aren't finite, so the attack would measure nothing. Did training diverge?")
    values, index = logits.detach().cpu().double(), labels.cpu().long()[:, None]
    return (values.gather(1, index)[:, 0] - values.scatter(1, index, -torch.inf).logsumexp(1)).numpy()
