"""Running the per-node parts of a user's model on candidates that are not yet a graph.

Only the convolutions are rewritten. Activations, skips, norms and readouts run as the user wrote them, on a graph
with no edges in which each convolution returns what it is handed. A probe graph then checks the two against each
other, so a model that was misread is refused.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attacks.graph.reading.convolutions import KIND, Convolution
from attacks.graph.reading.probing import BATCH, STARS, Dropout, Layers, caller, close
from attacks.graph.schema import FeatureSchema, UnattackableError

LEAST_WIDTH = 16  # of a layer whose span can test neighbourhoods
_MOST_OPEN = 64
_NO_EDGES = torch.zeros(2, 0, dtype=torch.long)
_ENDINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda logits: logits,
    torch.sigmoid,
    partial(torch.softmax, dim=1),
    partial(torch.log_softmax, dim=1),
)


@dataclass(frozen=True)
class FeatureReader:
    """A linear map whose input, in `columns`, is `scale` × the zeros and ones of x + `shift`."""

    module: Any
    columns: slice
    scale: Tensor
    shift: Tensor


class _Reached(Exception):
    pass


class Network(Layers):
    """Convolutions, a function of each node, `pooling` ("mean", "sum", or None for node labels), and a `head`.

    `depth` is the radius of the neighbourhoods that the gradient counts. A last convolution with nothing but linear
    maps up to the pooling adds none: it only scales each node, and is `folded` into the readout. Where it attends, or
    gives each node's logits, it is `open` instead: the neighbourhoods below it show, but not how many of each.
    """

    def __init__(self, model: nn.Module, schema: FeatureSchema) -> None:
        super().__init__(model, schema)
        self.model.requires_grad_(False)
        if schema.degree is None and any(conv.needs_degree for conv in self.convs):
            raise UnattackableError("A GCNConv is scaled by degrees, so the schema needs a degree field.")
        self.head = next((call.module for call in self.calls if len(call.input) != len(BATCH)), None)
        self.last = self.head or self.calls[-1].module
        if self.head is not None:
            self._require_one_head(self.head)
        self._sums: Sequence[Tensor] = ()
        self._rows: tuple[Tensor, Tensor, Tensor] = (self.probe, self.probe, BATCH)
        self._tables: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._scale: Tensor | None = None
        self._until: nn.Module | None = None
        self._reads_x = [True] * (len(self.convs) + 1)
        self._no_edge_attr = self.edge_attr(_NO_EDGES[0])
        for number, conv in enumerate(self.convs):
            conv.module.forward = partial(self._convolve, number)
        for module in filter(None, [*self.linears, *(one for conv in self.convs for one in (conv.root, conv.inner))]):
            module.forward = partial(self._apply, module, module.forward)
        self.folded: Convolution | None = None
        self.open: Convolution | None = None
        self.pooling, ends_linearly = self._verify()
        if ends_linearly:
            self._settle(self.convs[-1])
        self.depth = len(self.convs) - bool(self.folded or self.open)
        self.row_bytes = 16 * sum(call.output.shape[1] for call in self.calls) + 12 * schema.width  # for one candidate

    def _settle(self, last: Convolution) -> None:
        """Whether a last convolution that only linear maps follow is folded or open."""
        if last.mixes_edges:
            raise UnattackableError(f"{self.names[last.module]} is a GINEConv with no activation in it or after it.")
        if self.pooling:
            lacks_degrees = len(self.convs) == 2 and self.schema.degree is None
            self.open, self.folded = (last, None) if last.attends or lacks_degrees else (None, last)
        elif len(self.convs) > 2 and self.last is last.module:
            self.open = last if len(last.message.weight) <= _MOST_OPEN else None
        elif self.output.shape[1] < LEAST_WIDTH:  # with more, the last convolution's span tests neighbourhoods
            self.open = last if self.last is last.module or self.calls[-2].module is last.module else None

    def run(
        self, nodes: Tensor, index: Tensor, sums: Sequence[Tensor], scale: Tensor | None = None, until: Any = None
    ) -> Tensor:
        """For centres `nodes[index]` with the first convolutions' `sums`: the next one's input, or what is pooled.

        The model may overwrite `sums`. `scale` is each centre's total weight in a folded convolution. With a linear
        layer as `until`, the result is that layer's input.
        """
        count = len(index)
        x = nodes[index] if self._reads_x[len(sums)] else torch.full((1, 1), torch.nan).expand(count, nodes.shape[1])
        self._sums, self._rows, self._scale, self._until = sums, (x, nodes, index), scale, until
        try:
            self.call(x, _NO_EDGES, torch.arange(count), self._no_edge_attr)
        except _Reached as reached:
            return reached.args[0]
        raise UnattackableError("The model's layers depend on the graph's size.")

    def moved(self, changes: Mapping[str, Tensor], share: float) -> "Network":
        """The same, with `share` of `changes` taken off its weights."""
        self._tables, self._sums = {}, ()
        moved = copy.deepcopy(self)
        moved.call = caller(moved.model)
        for name, parameter in moved.model.named_parameters():
            parameter.data -= share * changes.get(name, 0)
        return moved

    def through_tail(self, directions: np.ndarray) -> np.ndarray:
        """Gradients at what is pooled, carried back through the linear maps that follow the last convolution."""
        count, last = len(directions), self.convs[-1]
        sums = [torch.zeros(count, conv.heads, len(conv.message.weight) // conv.heads) for conv in self.convs]
        with torch.enable_grad():
            sums[-1].requires_grad_()
            outputs = self.run(self.probe, torch.zeros(count, dtype=torch.long), [*sums[:-1], sums[-1].clone()])
            (pulled,) = torch.autograd.grad(outputs, sums[-1], torch.from_numpy(directions).float())
        return (pulled.flatten(1) if getattr(last.module, "concat", True) else pulled.sum(1)).double().numpy()

    def slopes(self, nodes: Tensor, index: Tensor, sums: Tensor, direction: Tensor | None = None) -> Tensor:
        """How each input of the second convolution moves with the first's `sums`, if each depends on one of them."""
        with torch.enable_grad():
            rows = self.run(nodes, index, [sums.requires_grad_().clone()])
            return torch.autograd.grad(rows, sums, torch.ones_like(rows) if direction is None else direction)[0]

    @property
    def acts_by_unit(self) -> bool:
        """Whether only activations and scalings of single units lie between the first two convolutions."""
        first, index, generator = self.convs[0], torch.arange(len(BATCH)), torch.Generator().manual_seed(0)
        sums = torch.randn(len(index), first.heads, len(first.message.weight) // first.heads, generator=generator)
        if self.run(self.probe, index, [sums.clone()]).numel() != sums.numel():
            return False
        direction = torch.randn(sums.shape, generator=generator)
        slopes = partial(self.slopes, self.probe, index)
        return close(slopes(sums.clone(), direction.flatten(1)), slopes(sums.clone()) * direction)

    def inner_reader(self, depth: int) -> Any:
        """The layer inside convolution `depth` - 1 that tests its neighbourhoods, where the next convolution can't."""
        is_dropped = depth == 1 and Dropout.HIDDEN in self.dropout
        return self.convs[depth - 1].inner if self.convs[depth].mixes_edges or is_dropped else None

    def readers(self, depth: int) -> list[Any]:
        """The linear maps whose input has a row for each node, which its neighbourhood of radius `depth` decides."""
        if (inner := self.inner_reader(depth)) is not None:
            return [inner]
        if self.convs[depth].mixes_edges:
            raise UnattackableError(
                f"{self.names[self.convs[depth].module]} mixes nodes with their edges, so the convolution before it "
                "needs a network of two or more linear layers."
            )
        (input,) = (call.input for call in self.calls if call.module is self.convs[depth].module)
        return [module for module, own in self._maps() if own.shape == input.shape and torch.equal(own, input)]

    def feature_readers(self) -> list[FeatureReader]:
        """The linear maps that read x, alone or at either end of their input, with each column scaled and shifted."""
        width, found = self.schema.width, []
        for module, input in self._maps():
            for columns in [slice(width), slice(-width, None)] if input.shape[1] > width else [slice(width)]:
                if (own := input[:, columns]).shape == self.bits.shape:
                    high, low = (own.gather(0, pick(self.bits, 0)[None])[0] for pick in (torch.argmax, torch.argmin))
                    if (high != low).all() and torch.allclose(own, torch.where(self.bits > 0, high, low), atol=0):
                        found.append(FeatureReader(module, columns, high - low, low))
        return found

    @torch.no_grad()
    def _require_one_head(self, head: nn.Module) -> None:
        (pooled,) = (call.input for call in self.calls if call.module is head)
        with (
            self.convs[-1].module.register_forward_hook(lambda _, __, output: 1 - 2 * output),
            head.register_forward_pre_hook(lambda *_: pooled.clone()),
        ):
            output = self.call_on_probe()
        if not close(output.reshape(self.output.shape), self.output):
            raise UnattackableError(f"The nodes reach the output by another way than through {self.names[head]}.")

    def _maps(self) -> list[tuple[nn.Module, Tensor]]:
        parts = {conv.module: filter(None, (conv.message, conv.root)) for conv in self.convs}
        return [(module, call.input) for call in self.calls for module in parts.get(call.module, [call.module])]

    def _convolve(self, number: int, x: Tensor, *_: Any, **__: Any) -> Tensor:
        conv = self.convs[number]
        if number < len(self._sums):
            output = conv.finish(self._sums[number], x)
        elif conv is self.folded and self._scale is not None:
            output = conv.finish(((x @ conv.message.weight.T) * self._scale[:, None])[:, None], x)
        else:
            raise _Reached(x)
        if conv.module is self.last:
            raise _Reached(output)
        return output

    def _apply(self, module: nn.Module, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        """Many candidates share a centre, so a layer that reads x is applied to each node once."""
        if module is self.head or module is self._until:
            raise _Reached(input)
        x, nodes, index = self._rows
        if input is x and self._tables.get(module, [None])[0] is not nodes:
            self._tables[module] = nodes, forward(nodes)
        output = self._tables[module][1][index] if input is x else forward(input)
        if module is self.last:
            raise _Reached(output)
        return output

    @torch.no_grad()
    def _verify(self) -> tuple[str | None, bool]:
        """The pooling, and whether what is pooled is linear in the last convolution's sums."""
        index, sums = torch.arange(len(BATCH) + 1) % len(BATCH), list[Tensor]()  # one more, to move batch statistics
        degrees, calls = (STARS[:, 1:] >= 0).sum(1).float(), {call.module: call for call in self.calls}
        stars = STARS.clone()
        stars[:, 1:] += KIND * self.probe_kinds(STARS[:, :1], STARS[:, 1:]) * (STARS[:, 1:] >= 0)

        def run(own: Sequence[Tensor]) -> Tensor:
            with suppress(RuntimeError, ValueError, IndexError):
                return self.run(self.probe, index, [one[index] for one in own])[:-1]
            return torch.zeros(0)

        for number, conv in enumerate(self.convs):
            name, call = self.names[conv.module], calls[conv.module]
            if not close(inputs := run(sums), call.input):
                raise UnattackableError(f"Before {name}, the model mixes nodes{self._suspects()}.")
            self._reads_x[number] = False
            self._reads_x[number] = not close(run(sums), inputs)
            sums.append(conv.gather(conv.prepare(inputs, degrees), stars))
            if not close(conv.finish(sums[-1].clone(), inputs), call.output):
                raise UnattackableError(
                    f"{name} doesn't act as a stock layer does, with no edge weights, and with only the edge "
                    "attributes that the schema's edge_fields state."
                )
        each = run(sums)
        pooling = self._pooling(each, calls[self.head].input if self.head else None)
        shift = (
            30 * sums[-1].std().clamp(min=1) * torch.randn(sums[-1].shape, generator=torch.Generator().manual_seed(0))
        )
        far = [run([*sums[:-1], sums[-1] + sign * shift]) for sign in (-1, 1)]
        return pooling, bool(((far[0] + far[1]) / 2 - each).norm() <= 1e-4 * each.norm() + 1e-6 * far[0].norm())

    def _pooling(self, each: Tensor, pooled: Tensor | None) -> str | None:
        if len(each) == len(BATCH):
            total = torch.zeros(2, each.shape[1]).index_add_(0, BATCH, each)
            for name, value in (("mean", total / BATCH.bincount()[:, None]), ("sum", total), (None, each)):
                if close(value, pooled) if pooled is not None else any(close(f(value), self.output) for f in _ENDINGS):
                    return name
        raise UnattackableError(
            f"After its last convolution, the model doesn't take a mean or a sum over each graph{self._suspects()}."
        )

    def _suspects(self) -> str:
        names = [f"{name} ({type(one).__name__})" for one, name in self.names.items() if "Norm" in type(one).__name__]
        return f". Check {names[0]}: if it used running statistics, call model.eval()" if names else ""
