"""Saving a training run as it goes, so that an interrupted job resumes and spends nothing twice."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from privacy import PrivacyError, checkpoint
from privarena.errors import UsageError

_OVERHEAD = 20  # the time between two checkpoints, in multiples of the time that one takes


def read(path: Path | None) -> dict[str, Any]:
    try:
        return checkpoint.read(path, {}) if path and path.exists() else {}
    except PrivacyError as error:
        raise UsageError(
            f"{error} Restore it from a copy, or delete it to start the job afresh. The steps that it took stay "
            "charged, so a budget then needs room for a whole new run, or the run a lower epsilon."
        ) from error


def saving(
    steps: Iterable[Any], path: Path | None, state: Callable[[], dict[str, Any]], least_seconds: float
) -> Iterator[Any]:
    """`steps`, with `state()` written between them. Ctrl-C waits for the end of a step, so that none is lost."""
    if path is None:
        yield from steps
        return
    due = time.monotonic() + least_seconds
    with _deferred_interrupt() as interrupts:
        for step in steps:
            yield step
            if (started := time.monotonic()) >= due or interrupts:
                checkpoint.write(path, state(), {})
                due = (now := time.monotonic()) + max(least_seconds, _OVERHEAD * (now - started))
            if interrupts:
                raise KeyboardInterrupt
        if not least_seconds:
            checkpoint.write(path, state(), {})


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """A second Ctrl-C doesn't wait."""
    interrupts: list[int] = []

    def note(number: int, _: Any) -> None:
        interrupts.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    is_ours = threading.current_thread() is threading.main_thread()
    is_ours = is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, note)
    try:
        yield interrupts
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
