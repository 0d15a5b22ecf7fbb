"""Noticing writes to a traced model's parameters and buffers, where data would go without noise."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from privacy.core.devices import Readback
from privacy.core.model_state import Values

_MOST_WAITING = 32  # checks, each of which holds a copy of the small tensors


class WeightWatch:
    """A write during a forward pass is refused. One by the loop may be harmless, like weight clipping, and is noted.

    On an accelerator, the answers for a step's passes come with `readback`, which the step reads before it is charged.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self.readback = module, Readback()
        self._known: Values | None = None  # as of the last look
        self.were_rewritten = self._has_stepped = False
        self._unrecorded = 0

    def remember(self) -> None:
        self._known, self._has_stepped = Values(self._module), True

    def forget(self) -> None:
        """A checkpoint has replaced the weights."""
        self._known, self._has_stepped = None, False

    @contextmanager
    def changed_by_engine(self) -> Iterator[None]:
        """Or by the loop, where it has declared that it uses no private data."""
        self.look(counts=self._has_stepped)
        try:
            yield
        finally:
            self._known = Values(self._module)

    @contextmanager
    def forward_pass(self, *, recorded: bool) -> Iterator[None]:
        """Passes without gradients can be many and short, so most of those have only their buffers compared."""
        self._unrecorded += not recorded
        if recorded or self._unrecorded <= 2 or self._unrecorded % 256 == 0:
            before = self.look(counts=self._has_stepped)
        else:
            before = Values(self._module, buffers_only=True)
        yield
        before.require_unchanged(self.readback)
        if not recorded or self.readback.waiting > _MOST_WAITING:
            self.readback.settle()

    def look(self, *, counts: bool = True) -> Values:
        """The values as of now. If it `counts`, any change since the last look is the loop's."""
        known, self._known = self._known, Values(self._module)
        if counts and known is not None:
            self.readback.when(known.differ_from(self._known), self._note_rewritten)
        return self._known

    def _note_rewritten(self) -> None:
        self.were_rewritten = True
