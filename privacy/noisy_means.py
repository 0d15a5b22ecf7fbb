"""Noisy means of a number that each record has, such as its loss, for logging and early stopping."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor, nn

from privacy.core.clipping import ClippedTotal
from privacy.core.fetch import Stack
from privacy.core.per_record import PerRecordLoss, Point, as_loss
from privacy.core.randomness import Source
from privacy.errors import PrivacyError, require_count, require_probability


@dataclass(frozen=True)
class NoisyMean:
    """The mean over the training records of `function(model, batch)`, released with noise at every step.

    It is taken on each step's own sample, one record or user at a time, and before the weights move. It is paid for
    with more noise on the gradient, so ε is what it would be without it.

    Args:
        low: smaller numbers count as this. A narrow range means less noise.
        high: larger numbers count as this. A NaN counts as the middle of the range.
        function: gives a tensor of one number. In `private_steps` it defaults to the loss, which takes no further pass.
        share: of each step's privacy budget. 0.02 adds 1% to the gradient's noise.
        window: how many of the latest steps are averaged; by default, an epoch's.
    """

    low: float
    high: float
    function: Callable[..., Tensor] | None = None
    share: float = 0.02
    window: int | None = None

    def __post_init__(self) -> None:
        are_numbers = isinstance(self.low, Real) and isinstance(self.high, Real)
        if not (are_numbers and 0 < self.high - self.low < math.inf):
            raise PrivacyError(f"NoisyMean needs a finite low below its high; got {self.low!r} and {self.high!r}.")
        require_probability("A NoisyMean's share", self.share)
        if self.window is not None:
            require_count("A NoisyMean's window", self.window)
        if self.function is not None:
            as_loss(self.function)


class RunningMean:
    """The statistic behind one `NoisyMean`."""

    remedy = "Lower the share of each NoisyMean."

    def __init__(self, settings: NoisyMean, steps_per_epoch: int) -> None:
        self.settings, self._half = settings, (settings.high - settings.low) / 2
        self.numbers: list[Tensor] = []  # of this step's units so far, with no noise
        self._latest: deque[float] = deque(maxlen=settings.window or steps_per_epoch)

    @property
    def value(self) -> float:
        mean = sum(self._latest) / len(self._latest) if self._latest else math.nan
        return self.settings.low + self._half * (1 + mean)

    def noise_multiplier(self, of_step: float) -> float:
        return of_step / math.sqrt(self.settings.share)

    def values(self, total: ClippedTotal) -> Tensor:
        numbers, self.numbers = [torch.empty(0), *self.numbers], []
        return (torch.cat([one.cpu().double() for one in numbers]) - self.settings.low) / self._half - 1

    def receive(self, mean: float) -> None:
        self._latest.append(mean)


class NoisyMeans(dict[str, RunningMean]):
    def __init__(self, given: Mapping[str, NoisyMean] | None, steps_per_epoch: int) -> None:
        super().__init__({name: RunningMean(one, steps_per_epoch) for name, one in (given or {}).items()})

    def latest(self) -> dict[str, float]:
        return {name: one.value for name, one in self.items()}

    def start_step(self, losses: list[Tensor]) -> None:
        """`losses` is the list that will get this step's losses."""
        for one in self.values():
            one.numbers = [] if one.settings.function else losses

    def measure(self, stacks: list[Stack], module: nn.Module, parameters: list[Tensor], secret: Source) -> None:
        """Call each function on the units of `stacks`, which are a part of the step's sample."""
        for one in self.values():
            if function := one.settings.function:
                point = Point({parameter: parameter for parameter in parameters})
                one.numbers += PerRecordLoss(module, function, [point], secret).values(stacks)
