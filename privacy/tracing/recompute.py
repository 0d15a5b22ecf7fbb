"""Keeping activation checkpointing and compiled code within the trace."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from privacy.tracing.trace import Trace

_GENERATOR = "_checkpoint_without_reentrant_generator"
_GENERATOR += "_impl" * hasattr(checkpoint, f"{_GENERATOR}_impl")  # its name from torch 2.14 on
_PLAIN_GENERATOR, _PLAIN_REENTRANT = getattr(checkpoint, _GENERATOR), checkpoint.CheckpointFunction
_traced = threading.local()


def eagerly() -> AbstractContextManager[Any]:
    """Compiled code would hide its operations on parameters, so it runs as it was written."""
    return torch.compiler.set_stance("force_eager")


def is_tracing() -> bool:
    """Whether this thread is in a traced forward pass, or is recomputing a part of one."""
    return getattr(_traced, "now", None) is not None


@contextmanager
def checkpoints_followed(trace: Trace, mark: Callable[..., Tensor]) -> Iterator[None]:
    """A region that is checkpointed in this block is traced again when the backward pass recomputes it.

    So it sees the same weights (DiSK's look-ahead), and saves the same tensors. torch's hook for this, `context_fn`,
    is the caller's to pass, which leaves replacing the two names that `checkpoint` looks up. In other threads
    they behave as before.
    """
    setattr(checkpoint, _GENERATOR, _generator)
    checkpoint.CheckpointFunction = _Reentrant  # type: ignore[misc,assignment]
    outer, _traced.now = getattr(_traced, "now", None), (trace, mark)
    try:
        yield
    finally:
        _traced.now = outer
        if outer is None:
            setattr(checkpoint, _GENERATOR, _PLAIN_GENERATOR)
            checkpoint.CheckpointFunction = _PLAIN_REENTRANT  # type: ignore[misc]


def _generator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (now := getattr(_traced, "now", None)) is None:
        return _PLAIN_GENERATOR(function, *args, **kwargs)
    start, mark = now[0].fork(now[1]), now[1]

    def again(*inputs: Any, **named: Any) -> Any:
        with checkpoints_followed(trace := start.fork(), mark), eagerly(), trace:
            return function(*inputs, **named)

    return _PLAIN_GENERATOR(again, *args, **kwargs)


class _Reentrant:
    """The reentrant form runs without gradients first, which would leave nothing to mark."""

    @staticmethod
    def apply(function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
        if getattr(_traced, "now", None) is None:
            return _PLAIN_REENTRANT.apply(function, preserve, *args)
        return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve)
