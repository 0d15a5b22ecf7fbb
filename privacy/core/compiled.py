"""Per-sample gradients from a compiled graph.

The loss runs once under `vmap`, as in any step, and the operations of its forward and backward passes are recorded.
`torch.compile` turns those into fused kernels, which give the factors of each unit's gradient. Norms, clipping and
noise are not compiled, but the compiler is trusted to keep the units' rows apart.

Every unit takes the one graph, which is recorded on a fixed record at the start of a step, and holds nothing of that
record but its shapes. So the function that gives a unit its gradient depends on no other, even if the loss has changed.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from privacy.core import nested
from privacy.core.clipping import BatchGradients
from privacy.core.factors import Dense, Factor, Lookup, Outer, Patches
from privacy.core.fetch import Stack, fetch
from privacy.core.per_record import PerRecordLoss, Point
from privacy.core.randomness import TORCH_WORDS, Source, seed_torch
from privacy.core.sample_index import SampleAxis, SampleIndex
from privacy.core.sampler import Sampler
from privacy.core.vectorized import Regroup, Vectorized, is_limit_of_vmap
from privacy.errors import PrivacyError

_MARGIN = 1.5  # deviations of the batch's size that the graph has room for. About one batch in 15 needs a second pass.
_SHAPES = (
    "compile=True needs records that are all tensors of one shape, and as many for each user. Pad them in the data "
    "set, and drop fields such as string ids. For graphs, leave compile out."
)
_CHANGED = (
    "The loss no longer does what it did when it was compiled. It may read a Python number that has changed or a "
    "tensor that was replaced, or draw from Python's or NumPy's generator. Keep such a number in a tensor that you "
    "change in place, or leave compile out."
)


@dataclass
class _Graph:
    """Gives the losses of a full stack of units, and then the tensors of `factors`, in order."""

    module: GraphModule
    factors: list[
        tuple[Tensor, Callable[..., Factor], int]
    ]  # a parameter, what makes a factor, and of how many tensors
    gain: float | Tensor
    run: Callable[..., list[Tensor]] = field(init=False)
    settings: list[Any] = field(init=False)  # the model's, when this was last known to be its graph

    def is_same(self, other: "_Graph") -> bool:
        own, others = ([*one.module.parameters(), *one.module.buffers()] for one in (self, other))
        return self.module.code == other.module.code and all(
            a is b or (a.shape == b.shape and a.allclose(b, 0, 0, equal_nan=True))
            for a, b in zip(own, others, strict=True)
        )


class Graphs:
    """Those of one run: a graph for each mode of the model. `most` is the limit on the units in memory."""

    def __init__(self, sampler: Sampler, most: int | None, backend: str) -> None:
        self.sampler, self.backend, self.known = sampler, backend, dict[Hashable, _Graph]()
        expected = sampler.sampling.batch_size / sampler.ranks.size
        is_fixed = sampler.sampling.scheme == "shuffle" and sampler.ranks.size == 1
        variance = 0 if is_fixed else expected * (1 - sampler.sampling.rate / sampler.ranks.size)
        self.size = math.ceil(min(expected + _MARGIN * math.sqrt(variance), most or math.inf))
        self.example: Stack | None = None

    def example_for(self, secret: Source) -> Stack:
        if self.example is None:
            loader, first = self.sampler.loader, self.sampler.records_of(np.array([0]))
            (self.example,) = fetch(loader.dataset, loader.collate_fn, first, secret)
        if type(self.example) is not Stack or self.example.count is None:
            raise PrivacyError(_SHAPES)
        return self.example


class CompiledLoss(PerRecordLoss):
    """Call `prepare` first."""

    def prepare(self, graphs: Graphs, *, compares: bool) -> None:
        """Take the graph for the model's present mode. With `compares`, or if the model has been given another
        number or tensor, check that the loss still does the same."""
        self._example, self._size, device = graphs.example_for(self._secret), graphs.size, self._device.type
        mode = (
            *(layer.training for layer in self._module.modules()),
            *((id(one), one.dtype, one.device) for one in self._parameters),
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        )
        settings = _settings(self._module)
        if mode not in graphs.known:
            graphs.known[mode] = graph = self._record()
            # Inductor's own generator has a short seed, so dropout is left to torch's.
            options: Any = {"fallback_random": True} if graphs.backend == "inductor" else None
            graph.run = torch.compile(
                graph.module.forward, fullgraph=True, dynamic=False, backend=graphs.backend, options=options
            )
        elif (compares or settings != graphs.known[mode].settings) and not graphs.known[mode].is_same(self._record()):
            raise PrivacyError(_CHANGED)
        self._graph = graphs.known[mode]
        self._graph.settings = settings

    def gradients(self, stacks: list[Stack]) -> Iterator[tuple[BatchGradients, bool]]:
        if any(one.outline != self._example.outline for one in stacks):
            raise PrivacyError(_SHAPES)
        for stack in stacks:  # there is at most one
            for start in range(0, stack.count or 0, self._size):
                count = min(self._size, (stack.count or 0) - start)
                yield self._replay(self._filled(stack, start, count), count), start + count == stack.count

    def _filled(self, stack: Stack, start: int, count: int) -> list[Tensor]:
        """The last unit is repeated up to the graph's size. The factors of those copies are dropped."""
        members = torch.arange(self._size).clamp(max=count - 1) + start
        return [one[members].contiguous().to(self._device) for one in nested.tensors(stack.batch)]

    def _replay(self, batch: list[Tensor], count: int) -> BatchGradients:
        gradients, seed = BatchGradients(self._graph.gain), self._secret.words(TORCH_WORDS)
        for point in self._points:
            seed_torch(seed)  # every point sees the same dropout masks
            weight = torch.full((), point.weight, dtype=torch.float64, device=self._device)
            with (
                torch.no_grad(),
                torch.autocast(self._device.type, enabled=False),
                torch.compiler.set_stance("default"),
            ):
                outputs = self._graph.run([*point.values.values()], batch, weight)
            kept = (one[: len(one) // self._size * count] for one in outputs)
            losses = next(kept)
            for parameter, make, tensors in self._graph.factors:
                gradients.add(parameter, make(count, *itertools.islice(kept, tensors)))
        self.losses.append(losses)
        return gradients

    def _record(self) -> _Graph:
        from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

        gradients, factors = BatchGradients(1.0), list[tuple[Tensor, Callable[..., Factor], int]]()

        def step(values: list[Tensor], batch: list[Tensor], weight: Any) -> list[Tensor]:
            point = Point(dict(zip(self._parameters, values, strict=True)), weight)
            losses = self._at_point(
                point, nested.filled(self._example.batch, batch), self._size, gradients, [], _Recorded
            )
            outputs = [losses.detach()]
            for parameter, held in gradients.parameters.items():
                for make, tensors in map(_parts, held.factors):
                    factors.append((parameter, make, len(tensors)))
                    outputs += tensors
            return outputs

        weight = torch.ones((), dtype=torch.float64, device=self._device)
        try:
            with self.isolated():
                module = make_fx(step)([*self._points[0].values.values()], self._filled(self._example, 0, 1), weight)
            _require_no_size_from_values(module)
        except PrivacyError:
            raise
        except (Exception, Regroup) as error:
            if isinstance(error, Regroup) and error.parts:
                raise PrivacyError(
                    "The records' gradients would take too much memory in one compiled graph. Pass "
                    f"max_physical_batch_size={len(error.parts[0])}, or less."
                ) from error
            if not (is_limit_of_vmap(error) or "tracing" in str(error)):  # the loss would fail without compile too
                raise
            raise PrivacyError(
                "compile=True needs a loss that torch.vmap can run, and that reads no value of a tensor, as an `if` "
                f"does. Leave compile out. {str(error).partition(chr(10))[0]}"
            ) from error
        module.graph.eliminate_dead_code()
        module.recompile()
        return _Graph(module, factors, gradients.gain)


class _Recorded(Vectorized):
    """A graph has no branches. So the units are never parted, and there is no need to watch for draws."""

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self._run_or_fail(func, args, kwargs)

    def common(self, values: Tensor) -> Any:
        raise Regroup("It branches on a record's values.")


def _require_no_size_from_values(module: GraphModule) -> None:
    """Python can read such a size unseen, and the example's would then be in every unit's gradient."""
    from_inputs = set[Any]()
    for node in module.graph.nodes:
        if node.op == "placeholder" or from_inputs.intersection(node.all_input_nodes):
            from_inputs.add(node)
            is_dynamic = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
            if is_dynamic and node.target is not torch.ops.aten.index.Tensor:  # vmap refuses a unit's own mask there
                raise Regroup(f"The size of the result of {node.target} depends on a record's values.")


def _settings(module: nn.Module) -> list[Any]:
    """The numbers that its layers hold, and which tensors. A graph has the ones of its recording built in."""
    return [
        (name, id(value) if isinstance(value, Tensor) else value)
        for layer in module.modules()
        for held in (vars(layer), layer._parameters, layer._buffers)
        for name, value in held.items()
        if type(value) in nested.PLAIN or isinstance(value, Tensor)
    ]


def _parts(factor: Factor) -> tuple[Callable[..., Factor], list[Tensor]]:
    """A function `make(count, *tensors)` of such factors, and this one's tensors. Under `vmap`, the units lie in order
    along the first dimension of each."""

    def rows(count: int, tensor: Tensor) -> SampleAxis:
        return SampleAxis(0, SampleIndex(count, len(tensor)))

    if isinstance(factor, Dense):
        return lambda _, values: Dense(values), [factor.values]
    if isinstance(factor, Lookup):
        size = factor.table_rows
        return lambda n, ids, values: Lookup(rows(n, ids).samples, ids, values, size), [factor.ids, factor.values]
    if isinstance(factor, Patches):
        window = factor.window
        return lambda n, left, image: Patches(left, image, window, rows(n, left)), [factor.left, factor.image]
    assert isinstance(factor, Outer)
    return lambda n, left, right: Outer(left, right, rows(n, left)), [factor.left, factor.right]
