"""The attack's budget of time and memory."""

import time


class Stop(Exception):
    """Ends the attack early. `reason` becomes the result's `stopped`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Limits:
    def __init__(self, seconds: float, memory: float) -> None:
        self._deadline, self._memory = time.perf_counter() + seconds, memory

    @property
    def expired(self) -> bool:
        return time.perf_counter() > self._deadline

    def check(self, memory: float = 0) -> None:
        """`memory` is the number of bytes that the next stage will hold."""
        if memory > self._memory:
            raise Stop("memory_limit")
        if self.expired:
            raise Stop("time_limit")
