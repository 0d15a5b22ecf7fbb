"""One random split of a data set, with mislabelled records planted on both sides of it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from privacy.errors import require_count
from privarena.data.records import Records, Source
from privarena.errors import UsageError


@dataclass(frozen=True)
class Data:
    """`train` is `ordinary` and `planted`. The rest is never trained on; `planted_out` is mislabelled alike."""

    train: Records
    planted: Records
    planted_out: Records
    held_out: Records
    test: Records
    classes: int

    @property
    def ordinary(self) -> Records:
        return self.train.take(range(len(self.train) - len(self.planted)))


@dataclass(frozen=True)
class Split:
    """Counts of records. `train_size` None takes all that are left; `test_size` None takes the publisher's test set.

    A number between 0 and 1 is a share of all records.
    """

    train_size: int | None = None
    test_size: int | None = None
    held_out: int = 0
    planted: int = 0

    def apply(self, source: Source, seed: int) -> Data:
        shares = {key: size for key, size in vars(self).items() if isinstance(size, float) and 0 < size < 1}
        if shares:
            return replace(
                self, **{key: max(2, round(size * len(source.records))) for key, size in shares.items()}
            ).apply(source, seed)
        if 0 < require_count("data.planted", self.planted, least=0) < 10:
            raise UsageError("data.planted must be 0, or 10 or more: fewer can't be scored.")
        official = source.test if self.test_size is None else None
        random = np.random.default_rng(seed)
        heads = int(random.binomial(2 * self.planted, 0.5))  # a fair coin for each, as a one-run audit needs
        sizes = [heads, 2 * self.planted - heads, require_count("data.held_out", self.held_out, least=0)]
        sizes.append(0 if official else require_count("data.test_size", self.test_size, least=2))
        left = len(source.records) - sum(sizes)
        wanted = max(2, left) if self.train_size is None else require_count("data.train_size", self.train_size, least=2)
        if wanted > left:
            raise UsageError(
                f"The data set has {len(source.records)} records, and the split needs {sum(sizes) + wanted}. "
                "Lower data.train_size, data.test_size, data.held_out or data.planted (which counts twice)."
                f"{source.advice}"
            )
        pieces = np.split(random.permutation(len(source.records)), np.cumsum([*sizes, wanted]))
        inside, outside, held_out, test, ordinary = (source.records.take(piece.tolist()) for piece in pieces[:-1])

        def mislabelled(records: Records) -> Records:
            if source.target:  # by a factor, which owes nothing to the other records
                return records.relabelled(records.labels * torch.from_numpy(random.choice([-1, 3], len(records))))
            shift = torch.from_numpy(random.integers(1, source.classes, len(records)))
            return records.relabelled((records.labels + shift) % source.classes)

        planted = mislabelled(inside)
        return Data(ordinary.joined(planted), planted, mislabelled(outside), held_out, official or test, source.classes)
