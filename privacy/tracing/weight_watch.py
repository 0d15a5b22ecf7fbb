"""Noticing writes to a traced model's parameters and buffers, where data would go without noise."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from privacy.core.model_state import Values


class WeightWatch:
    """A write during a forward pass is refused. One by the loop may be harmless, like weight clipping, and is noted."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._known: Values | None = None  # as of the last step, or of the last write by the loop
        self._rewritten = self._has_stepped = False
        self._unrecorded = 0

    def remember(self) -> None:
        self._known, self._has_stepped = Values(self._module), True

    def forget(self) -> None:
        """A checkpoint has replaced the weights."""
        self._known, self._has_stepped = None, False

    @contextmanager
    def changed_by_engine(self) -> Iterator[None]:
        """Or by the loop, where it has declared that it uses no private data."""
        self._current(counts=self._has_stepped)
        try:
            yield
        finally:
            self._known = Values(self._module)

    def were_rewritten(self) -> bool:
        self._current(counts=True)
        return self._rewritten

    @contextmanager
    def forward_pass(self, *, recorded: bool) -> Iterator[None]:
        """Passes without gradients can be many and short, so most of those have only their buffers compared."""
        self._unrecorded += not recorded
        if recorded or self._unrecorded <= 2 or self._unrecorded % 256 == 0:
            before = self._current(counts=self._has_stepped)
        else:
            before = Values(self._module, buffers_only=True)
        yield
        before.require_unchanged()

    def _current(self, *, counts: bool) -> Values:
        if self._known is None or self._known.changed():
            self._rewritten |= counts and self._known is not None
            self._known = Values(self._module)
        return self._known
