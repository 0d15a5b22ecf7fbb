"""Running a forward pass again under the conditions of the first."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


class RandomState:
    """The global generators that a model may draw on, for dropout and the like."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        torch.cuda.set_rng_state_all(self._cuda)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the global generators as they were. How far records move them would tell of those records."""
    before = RandomState()
    try:
        yield
    finally:
        before.restore()


class Conditions:
    """The random state and autocast setting at the start of a forward pass."""

    def __init__(self, device: str) -> None:
        self._random, self._device = RandomState(), device
        self.autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    @contextmanager
    def again(self) -> Iterator[None]:
        """Gradients are on, so the same operations run, but nothing is kept for a backward pass."""
        with ExitStack() as stack:
            stack.enter_context(generators_kept())
            self._random.restore()
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
            stack.enter_context(torch.autocast(self._device, self.autocast, enabled=self.autocast is not None))
            yield
