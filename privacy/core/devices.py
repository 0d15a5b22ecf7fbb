"""What a step does differently on an accelerator, where each read makes the host wait for all queued work."""

from collections.abc import Callable

import torch
from torch import Tensor

NO_MPS = (
    "is on Apple's MPS, which has no float64. Clipping needs that to add up each record's norm. Train on the CPU, with "
    "model.cpu(), or on CUDA."
)


def chunk_values(device: torch.device) -> int:
    """How many values to work on at once: what fits a CPU's cache, or enough to keep an accelerator busy."""
    return 1 << 19 if device.type == "cpu" else 1 << 25


class Readback:
    """Lets the checks of a step share one read from the device. On the CPU, each is answered at once."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[], None]]] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def when(self, condition: Tensor | bool, action: Callable[[], None]) -> None:
        """Call `action` if `condition` holds, no later than the next `read` or `settle`."""
        if isinstance(condition, Tensor) and not condition.is_cpu:
            self._waiting.append((condition, action))
        elif condition:
            action()

    def read(self, values: Tensor) -> Tensor:
        """The vector `values` on the host, after any action that is due."""
        if not (waiting := self._waiting):
            return values.cpu()
        conditions = torch.stack([condition.to(values.device) for condition, _ in waiting])
        found = torch.cat([values, conditions]).cpu()
        due = [action for holds, (_, action) in zip(found[len(values) :].tolist(), waiting, strict=True) if holds]
        self._waiting, warned = [], None  # only now, since the wait for the device is where an interrupt comes
        for action in due:
            try:
                action()
            except Warning as warning:  # one that is set to be an error must not hide a later refusal
                warned = warning
        if warned:
            raise warned
        return found[: len(values)]

    def settle(self) -> None:
        if self._waiting:
            self.read(torch.empty(0, device=self._waiting[0][0].device))
