"""The attack's budget of time and memory."""

import time


class Stop(Exception):
    """Ends the attack early. `reason` becomes the result's `stopped`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Limits:
    clock = staticmethod(time.perf_counter)

    def __init__(self, seconds: float, memory: float) -> None:
        self._deadline, self._memory = self.clock() + seconds, memory

    @property
    def expired(self) -> bool:
        return self.clock() > self._deadline

    def check(self, memory: float = 0) -> None:
        """`memory` is the number of bytes that the next stage will hold."""
        if memory > self._memory:
            raise Stop("memory_limit")
        if self.expired:
            raise Stop("time_limit")
