"""The biased image sets of PFGuard's paper, made from any set of square images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from privacy.errors import require_positive
from privarena.data.records import Records, Source
from privarena.errors import UsageError


@dataclass(frozen=True)
class Bias:
    """Of `classes` (all by default), the `rare` one is `ratio` times scarcer. A share is `rotated` by 90°, as group 1.

    Only training is biased. The test set keeps its classes' sizes, and has half its images rotated.
    """

    classes: Sequence[int] | None = None
    rare: int | None = None
    ratio: float = 1
    rotated: float = 0

    def apply(self, source: Source) -> Source:
        shape, classes = source.records.shape, list(self.classes or range(source.classes))
        if len(shape) != 3 or shape[1] != shape[2]:
            raise UsageError("data.bias needs square images, as in data=digits, mnist or fashion_mnist.")
        if not (2 <= len(set(classes)) == len(classes) and set(classes) <= set(range(source.classes))):
            raise UsageError(f"data.bias.classes must be two or more different classes below {source.classes}.")
        if self.rare not in (None, *classes) or require_positive("data.bias.ratio", self.ratio) < 1:
            raise UsageError("data.bias.rare must be one of its classes, and data.bias.ratio at least 1.")
        if require_positive("data.bias.rotated", self.rotated, or_zero=True) >= 1:
            raise UsageError("data.bias.rotated is a share, below 1.")
        random, train, test = np.random.default_rng(0), source.records, source.test
        if test is None:
            order = random.permutation(len(train)).tolist()
            train, test = train.take(order[len(order) // 4 :]), train.take(order[: len(order) // 4])

        def biased(records: Records, ratio: float, rotated: float) -> Records:
            labels = records.labels.numpy()
            is_kept = np.isin(labels, classes) & ((labels != self.rare) | (random.random(len(labels)) < 1 / ratio))
            images, turned = records.tensor[is_kept], torch.from_numpy(random.random(is_kept.sum()) < rotated)
            images[turned] = images[turned].rot90(1, (2, 3))
            return Records(
                images, torch.tensor(list(map(classes.index, labels[is_kept]))), turned.long() if rotated else None
            )

        train, test = biased(train, self.ratio, self.rotated), biased(test, 1, 0.5 if self.rotated else 0)
        return replace(source, records=train, classes=len(classes), test=test, is_biased=True)
