"""Reading a user's model, and running its per-node parts on candidates that are not yet a graph.

Only the convolutions are rewritten. Activations, skips, norms and readouts run as the user wrote them, on a graph
with no edges in which each convolution returns what it is handed. A probe graph then checks the two against each
other, so a model that was misread is refused.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from attacks.graph.reading import convolutions
from attacks.graph.reading.convolutions import LINEAR, Convolution
from attacks.graph.schema import FeatureSchema, UnattackableError

_STARS = torch.tensor([[0, 1, -1, -1], [1, 0, 2, 3], [2, 1, 3, -1], [3, 1, 2, 4], [4, 3, -1, -1], [5, 6, -1, -1]])
_STARS = torch.cat([_STARS, torch.tensor([[6, 5, 7, -1], [7, 6, -1, -1]])])
_EDGES = torch.stack([_STARS[:, 1:], _STARS[:, :1].expand(-1, 3)])[:, _STARS[:, 1:] >= 0]
_BATCH = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1])
_MOST_OPEN = 64
_ENDINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda logits: logits,
    torch.sigmoid,
    partial(torch.softmax, dim=1),
    partial(torch.log_softmax, dim=1),
)


@dataclass(frozen=True)
class Call:
    module: Any
    input: Tensor
    output: Tensor


class _Reached(Exception):
    pass


def caller(model: nn.Module) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The model as a function of (x, edge_index, batch). It may take no batch, or one `Data` with all three."""
    taken = inspect.signature(model.forward).parameters
    if "batch" in taken and list(taken).index("batch") > 2:
        return lambda x, edges, batch: model(x, edges, batch=batch)
    if len(taken) == 2 and all(one.kind is not one.VAR_POSITIONAL for one in taken.values()):
        return lambda x, edges, batch: model(x, edges)
    if len(taken) == 1 and all(one.kind is not one.VAR_POSITIONAL for one in taken.values()):
        return lambda x, edges, batch: model(Data(x=x, edge_index=edges, batch=batch))
    return model


class Layers:
    """A copy of a model, with its convolutions and linear layers in the order in which a probe graph met them."""

    def __init__(self, model: nn.Module, schema: FeatureSchema) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
        if not isinstance(schema, FeatureSchema):
            raise TypeError(f"schema must be FeatureSchema(fields, degree=...); got {type(schema).__name__}.")
        self.model = copy.deepcopy(model).cpu().float()
        self.call = caller(self.model)
        self.names = {module: name for name, module in self.model.named_modules()}
        read = {
            one: convolutions.read(name, one) for one, name in self.names.items() if isinstance(one, MessagePassing)
        }
        inside = {part for conv in read for part in conv.modules()}
        self.linears = [one for one in self.names if isinstance(one, LINEAR) and one not in inside]
        self.probe = (torch.rand(len(_BATCH), schema.width, generator=torch.Generator().manual_seed(0)) < 0.5).float()
        for conv in read:
            if getattr(conv, "cached", False):
                raise UnattackableError(f"{self.names[conv]} has cached=True, so it ignores the graph it is given.")
        self.calls, self.output = self._trace([*read, *self.linears])
        self.convs: list[Convolution] = [read[call.module] for call in self.calls if call.module in read]
        if not self.convs:
            raise UnattackableError("The model has no PyG convolution.")
        if len({call.module for call in self.calls}) < len(self.calls):
            raise UnattackableError("The model calls one of its layers twice, and shared weights can't be read.")

    @torch.no_grad()
    def _trace(self, watched: list[nn.Module]) -> tuple[list[Call], Tensor]:
        calls: list[Call] = []

        def note(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
            calls.append(Call(module, (args[0] if args else kwargs["x"]).clone(), output.clone()))

        try:
            with torch.random.fork_rng(devices=[]):
                first = self.call(self.probe.clone(), _EDGES, _BATCH)
                hooks = [module.register_forward_hook(note, with_kwargs=True) for module in watched]
                output = self.call(self.probe.clone(), _EDGES, _BATCH)
            is_repeatable = close(first, output)
        except Exception as error:
            raise UnattackableError(
                f"model(x, edge_index, batch) gave no tensor for an x of the schema's {self.probe.shape[1]} columns "
                f"({type(error).__name__}: {error})."
            ) from error
        for hook in hooks:
            hook.remove()
        if not output.isfinite().all():
            raise UnattackableError("The model's output is not finite.")
        if not is_repeatable:
            raise UnattackableError("The model is random, as with dropout. If the client used none, call model.eval().")
        return calls, output[:, None] if output.ndim == 1 else output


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
        self.head = next((call.module for call in self.calls if len(call.input) != len(_BATCH)), None)
        self.last = self.head or self.calls[-1].module
        if self.head is not None:
            self._require_one_head(self.head)
        self._sums: Sequence[Tensor] = ()
        self._rows: tuple[Tensor, Tensor, Tensor] = (self.probe, self.probe, _BATCH)
        self._tables: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._scale: Tensor | None = None
        self._reads_x = [True] * (len(self.convs) + 1)
        for number, conv in enumerate(self.convs):
            conv.module.forward = partial(self._convolve, number)
        for module in filter(None, [*self.linears, *(conv.root for conv in self.convs)]):
            module.forward = partial(self._apply, module, module.forward)  # type: ignore[method-assign]
        self.folded: Convolution | None = None
        self.pooling = self._verify()
        self.open: Convolution | None = None
        last = self.convs[-1]
        gives_logits = not self.pooling and last.module is self.last and len(last.message.weight) <= _MOST_OPEN
        if len(self.convs) > 2 and (gives_logits or (self.folded and last.attends)):
            self.open, self.folded = last, None
        self.depth = len(self.convs) - bool(self.folded or self.open)
        self.row_bytes = 16 * sum(call.output.shape[1] for call in self.calls) + 12 * schema.width  # for one candidate

    def run(self, nodes: Tensor, index: Tensor, sums: Sequence[Tensor], scale: Tensor | None = None) -> Tensor:
        """For centres `nodes[index]` with the first convolutions' `sums`: the next one's input, or what is pooled.

        The model may overwrite `sums`. `scale` is each centre's total weight in a folded convolution.
        """
        count = len(index)
        x = nodes[index] if self._reads_x[len(sums)] else torch.full((1, 1), torch.nan).expand(count, nodes.shape[1])
        self._sums, self._rows, self._scale = sums, (x, nodes, index), scale
        try:
            self.call(x, torch.zeros(2, 0, dtype=torch.long), torch.arange(count))
        except _Reached as reached:
            return reached.args[0]
        raise UnattackableError("The model's layers depend on the graph's size.")

    def readers(self, depth: int) -> list[Any]:
        """The linear maps that read the input of convolution number `depth`."""
        (input,) = (call.input for call in self.calls if call.module is self.convs[depth].module)
        return [module for module, own in self._maps() if own.shape == input.shape and torch.equal(own, input)]

    def feature_readers(self) -> list[tuple[nn.Module, slice]]:
        """The linear maps that read x itself, alone or at either end of their input, and its columns there."""
        width = self.probe.shape[1]
        return [
            (module, columns)
            for module, input in self._maps()
            for columns in ([slice(width), slice(-width, None)] if input.shape[1] > width else [slice(width)])
            if input[:, columns].shape == self.probe.shape and torch.equal(input[:, columns], self.probe)
        ]

    @torch.no_grad()
    def _require_one_head(self, head: nn.Module) -> None:
        (pooled,) = (call.input for call in self.calls if call.module is head)
        with (
            self.convs[-1].module.register_forward_hook(lambda _, __, output: 1 - 2 * output),
            head.register_forward_pre_hook(lambda *_: pooled.clone()),
        ):
            output = self.call(self.probe.clone(), _EDGES, _BATCH)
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
        if module is self.head:
            raise _Reached(input)
        x, nodes, index = self._rows
        if input is x and self._tables.get(module, [None])[0] is not nodes:
            self._tables[module] = nodes, forward(nodes)
        output = self._tables[module][1][index] if input is x else forward(input)
        if module is self.last:
            raise _Reached(output)
        return output

    @torch.no_grad()
    def _verify(self) -> str | None:
        index, sums = torch.arange(len(_BATCH) + 1) % len(_BATCH), list[Tensor]()  # one more, to move batch statistics
        degrees, calls = (_STARS[:, 1:] >= 0).sum(1).float(), {call.module: call for call in self.calls}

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
            sums.append(conv.gather(conv.prepare(inputs, degrees), _STARS))
            if not close(conv.finish(sums[-1], inputs), call.output):
                raise UnattackableError(
                    f"{name} doesn't act as a stock layer does, with no edge weights or attributes."
                )
        each = run(sums)
        pooling = self._pooling(each, calls[self.head].input if self.head else None)
        shift = 30 * torch.randn(sums[-1].shape, generator=torch.Generator().manual_seed(0))
        far = [run([*sums[:-1], sums[-1] + sign * shift]) for sign in (-1, 1)]
        if pooling and close((far[0] + far[1]) / 2, each):
            self.folded = self.convs[-1]
        return pooling

    def _pooling(self, each: Tensor, pooled: Tensor | None) -> str | None:
        if len(each) == len(_BATCH):
            total = torch.zeros(2, each.shape[1]).index_add_(0, _BATCH, each)
            for name, value in (("mean", total / _BATCH.bincount()[:, None]), ("sum", total), (None, each)):
                if close(value, pooled) if pooled is not None else any(close(f(value), self.output) for f in _ENDINGS):
                    return name
        raise UnattackableError(
            f"After its last convolution, the model doesn't take a mean or a sum over each graph{self._suspects()}."
        )

    def _suspects(self) -> str:
        names = [f"{name} ({type(one).__name__})" for one, name in self.names.items() if "Norm" in type(one).__name__]
        return f". Check {names[0]}: if it used running statistics, call model.eval()" if names else ""


def close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= 1e-4 * other.norm() + 1e-7)
