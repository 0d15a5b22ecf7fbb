"""Calling a user's model, and watching what it does with a small probe graph."""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from attacks.graph.reading import convolutions
from attacks.graph.reading.convolutions import LINEAR, Convolution
from attacks.graph.schema import FeatureSchema, UnattackableError

STARS = torch.tensor([[0, 1, -1, -1], [1, 0, 2, 3], [2, 1, 3, -1], [3, 1, 2, 4], [4, 3, -1, -1], [5, 6, -1, -1]])
STARS = torch.cat([STARS, torch.tensor([[6, 5, 7, -1], [7, 6, -1, -1]])])
EDGES = torch.stack([STARS[:, 1:], STARS[:, :1].expand(-1, 3)])[:, STARS[:, 1:] >= 0]
BATCH = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1])


class Dropout(Enum):
    """Where a model in training mode drops entries at random."""

    INPUTS = auto()  # before the first convolution
    ATTENTION = auto()  # among the first convolution's weights
    INNER = auto()  # inside the first convolution's own network
    HIDDEN = auto()  # between the first two convolutions
    DEEP = auto()  # at each node or edge, from the second convolution on
    POOLED = auto()  # after the pooling


@dataclass(frozen=True)
class Call:
    module: Any
    input: Tensor
    output: Tensor
    edge_attr: Tensor | None = None


def caller(model: nn.Module) -> Callable[..., Tensor]:
    """The model as a function of (x, edge_index, batch, edge_attr=None).

    It may take no batch, or one `Data` with them all. `edge_attr` goes by that name, or else in third place.
    """
    taken = inspect.signature(model.forward).parameters
    count = 0 if any(one.kind is one.VAR_POSITIONAL for one in taken.values()) else len(taken)
    is_named = "batch" in taken and list(taken).index("batch") > 2

    def call(x: Tensor, edges: Tensor, batch: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        if count == 1:
            return model(Data(x=x, edge_index=edges, edge_attr=edge_attr, batch=batch))
        if edge_attr is None:
            if is_named:
                return model(x, edges, batch=batch)
            return model(x, edges) if count == 2 else model(x, edges, batch)
        if "edge_attr" in taken and ("batch" in taken or count == 3):
            return model(x, edges, edge_attr=edge_attr, **{"batch": batch} if "batch" in taken else {})
        return model(x, edges, edge_attr) if count == 3 else model(x, edges, edge_attr, batch)

    return call


class _Watch(TorchFunctionMode):
    """Hands `note` each tensor that dropout is applied to, and the rate."""

    def __init__(self, note: Callable[[Tensor, float], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            self._note(args[0], kwargs["p"])
        return func(*args, **kwargs or {})


class Layers:
    """A copy of a model with its dropout off, and its convolutions and linear layers in the order of their calls.

    Attributes:
        bits, probe: the probe's features as zeros and ones, and as the model is given them.
        dropout: the rate at each place that has it.
        edge_kinds: the rows of `edge_attr` that are thought possible.
        edge_readers: the linear maps that read `edge_attr` as it is.
    """

    def __init__(self, model: nn.Module, schema: FeatureSchema) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
        if not isinstance(schema, FeatureSchema):
            raise TypeError(f"schema must be FeatureSchema(fields, degree=...); got {type(schema).__name__}.")
        self.model, self.schema = copy.deepcopy(model).cpu().float(), schema
        self.call = caller(self.model)
        self.names = {module: name for name, module in self.model.named_modules()}
        read = {
            one: convolutions.read(name, one) for one, name in self.names.items() if isinstance(one, MessagePassing)
        }
        for conv in read:
            if getattr(conv, "cached", False):
                raise UnattackableError(f"{self.names[conv]} has cached=True, so it ignores the graph it is given.")
        inside = {part for conv in read for part in conv.modules()}
        linears = [one for one in self.names if isinstance(one, LINEAR) and one not in inside]
        self.bits = (torch.rand(len(BATCH), schema.width, generator=torch.Generator().manual_seed(0)) < 0.5).float()
        self.bits[0] = self.bits[0].where((self.bits != self.bits[0]).any(0), 1 - self.bits[0])  # so each column varies
        self.probe, self.edge_kinds = schema.standardised(self.bits), schema.edge_kinds
        self.dropout: dict[Dropout, float] = {}
        calls, self.output = self._trace(list(read), linears)
        self.calls = [call for call in calls if not (schema.edge_fields and len(call.input) == EDGES.shape[1])]
        self.linears = [call.module for call in self.calls if call.module not in read]
        self.convs: list[Convolution] = [read[call.module] for call in self.calls if call.module in read]
        if not self.convs:
            raise UnattackableError("The model has no PyG convolution.")
        if len({call.module for call in self.calls}) < len(self.calls):
            raise UnattackableError("The model calls one of its layers twice, and shared weights can't be read.")
        self.edge_readers = self._read_edges(calls) if schema.edge_fields else []

    def probe_kinds(self, one: Tensor, other: Tensor) -> Tensor:
        """The kind of the probe's edge between these nodes."""
        return (one * other + 3 * (one + other)) % len(self.edge_kinds)

    def edge_attr(self, kinds: Tensor) -> Tensor | None:
        return self.edge_kinds[kinds] if self.schema.edge_fields else None

    def call_on_probe(self) -> Tensor:
        return self.call(self.probe.clone(), EDGES, BATCH, self.edge_attr(self.probe_kinds(*EDGES)))

    def _recorded(self, watched: list[Any], run: Callable[[], Tensor]) -> tuple[list[Call], Tensor]:
        calls: list[Call] = []

        def note(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
            edge_attr = args[2] if len(args) > 2 else kwargs.get("edge_attr")
            calls.append(Call(module, (args[0] if args else kwargs["x"]).clone(), output.clone(), edge_attr))

        with ExitStack() as hooks:
            for module in watched:
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            return calls, run()

    @torch.no_grad()
    def _trace(self, convs: list[Any], linears: list[Any]) -> tuple[list[Call], Tensor]:
        try:
            with torch.random.fork_rng(devices=[]):
                first = self._without_dropout(convs)
                calls, output = self._recorded([*convs, *linears], self.call_on_probe)
            is_repeatable = close(first, output)
        except Exception as error:
            takes = "x, edge_index, edge_attr, batch" if self.schema.edge_fields else "x, edge_index, batch"
            hint = "" if self.schema.edge_fields else " If it takes edge features, state the schema's edge_fields."
            raise UnattackableError(
                f"model({takes}) gave no tensor for an x of the schema's {self.probe.shape[1]} columns "
                f"({type(error).__name__}: {error}).{hint}"
            ) from error
        if not output.isfinite().all():
            raise UnattackableError("The model's output is not finite.")
        if not is_repeatable:
            raise UnattackableError(
                "The model is random in another way than by dropout that follows self.training, such as dropped edges. "
                "If the client had that off, call model.eval(); in a run, set attack.dropout=false."
            )
        return calls, output[:, None] if output.ndim == 1 else output

    def _without_dropout(self, convs: list[Any]) -> Tensor:
        """Notes where there is dropout, switches it off, and returns the output. Norms stay in the mode they had."""
        steps: list[None] = []  # one as each convolution starts, and one as it ends

        def note(dropped: Tensor, rate: float) -> None:
            place = {0: Dropout.INPUTS, 1: Dropout.INNER, 2: Dropout.HIDDEN}.get(len(steps), Dropout.DEEP)
            if len(dropped) == BATCH.max() + 1:
                place = Dropout.POOLED
            elif place is Dropout.INNER and len(dropped) != len(BATCH):
                place = Dropout.ATTENTION
            self.dropout[place] = 1 - (1 - rate) * (1 - self.dropout.get(place, 0))

        with ExitStack() as hooks:
            for conv in convs:
                hooks.enter_context(conv.register_forward_pre_hook(lambda *_: steps.append(None)))
                hooks.enter_context(conv.register_forward_hook(lambda *_: steps.append(None)))
            with _Watch(note):
                output = self.call_on_probe()
        if not self.dropout:
            return output
        for module in self.names:
            module.training = module.training and hasattr(module, "running_mean")
        return self.call_on_probe()

    @torch.no_grad()
    def _read_edges(self, calls: list[Call]) -> list[Any]:
        """Tells each convolution what it gets for each kind of edge, after any encoder."""
        kinds, edge_attr = torch.arange(len(self.edge_kinds)), self.edge_kinds[self.probe_kinds(*EDGES)]
        edges = torch.stack([kinds * 0, kinds * 0 + 1])
        each = self._recorded(
            [conv.module for conv in self.convs],
            lambda: self.call(self.probe.clone(), edges, BATCH, self.edge_attr(kinds)),
        )[0]
        for conv, call in zip(self.convs, each, strict=True):
            conv.edges = call.edge_attr if conv.mixes_edges or conv.edge_map is not None else None
        if all(conv.edges is None for conv in self.convs):
            raise UnattackableError("No convolution reads edge_attr, so leave edge_fields out of the schema.")
        if self.convs[0].edges is None:
            raise UnattackableError("The first convolution reads no edge_attr, and a later one does.")
        readers = [
            conv.edge_map for conv in self.convs if conv.edges is not None and close(conv.edges, self.edge_kinds)
        ]
        return [*filter(None, readers), *(call.module for call in calls if close(call.input, edge_attr))]

    def keep_edge_kinds(self, kept: Tensor) -> None:
        self.edge_kinds = self.edge_kinds[kept]
        for conv in self.convs:
            conv.edges = None if conv.edges is None else conv.edges[kept]


def close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= 1e-4 * other.norm() + 1e-7)
