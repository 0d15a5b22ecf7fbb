"""The client's side of a round, which the server can run on a graph that it has guessed."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from attacks.graph.reading.gradients import WEIGHT_ROUNDING, checked
from attacks.graph.reading.network import Network
from attacks.graph.reading.probing import Layers
from attacks.graph.schema import FeatureSchema

_MOST_POINTS = 5


@dataclass(frozen=True)
class Client:
    """What the server knows of the client: it takes `steps` of SGD at `lr`, and holds so many `graphs`."""

    steps: int
    lr: float | None
    graphs: int


class Replay:
    """`given` is a gradient or, after several steps, the weights before them less those after."""

    def __init__(self, model: nn.Module, given: Mapping[str, Tensor], schema: FeatureSchema, client: Client) -> None:
        self._model, self._named, self._schema, self.client = model, given, schema, client
        self.steps, self._lr = client.steps, client.lr

    @cached_property
    def _layers(self) -> Layers:
        return Layers(self._model, self._schema)

    @cached_property
    def _given(self) -> dict[str, Tensor]:
        given = checked(self._layers, self._named)
        return {name: given[one].float() for name, one in self._layers.model.named_parameters() if one in given}

    def halfway(self) -> nn.Module:
        """The model at about the mean of the weights at which the client took its gradients."""
        if self.steps == 1:
            return self._model
        moved, share = copy.deepcopy(self._model).cpu().float(), (1 - 1 / self.steps) / 2
        for name, parameter in moved.named_parameters():
            parameter.data -= share * self._given.get(name, 0)
        return moved

    @cached_property
    def middle(self) -> Network:
        return Network(self.halfway(), self._schema)

    @cached_property
    def path(self) -> list[Network]:
        """The model at points among those weights, which are taken to lie evenly on a line."""
        if self.steps == 1:
            return [self.middle]
        count = min(self.steps, _MOST_POINTS)
        shares = (np.arange(count) + 0.5) / count - 0.5 / self.steps
        return [self.middle.moved(self._given, share - (1 - 1 / self.steps) / 2) for share in shares]

    @property
    def is_possible(self) -> bool:
        """Whether what the client sends follows from its graph."""
        return not self.middle.dropout and (self.steps == 1 or self._lr is not None)

    @torch.enable_grad()
    def of(self, graph: Data) -> dict[str, Tensor]:
        """What a client with this one graph would have sent."""
        parameters = {name: one for name, one in self._layers.model.named_parameters() if name in self._given}
        before = {name: one.requires_grad_().detach().clone() for name, one in parameters.items()}

        def output() -> Tensor:
            batch = torch.zeros(len(graph.x), dtype=torch.long)
            return self._layers.call(graph.x.clone(), graph.edge_index, batch, graph.edge_attr).flatten()

        def gradient(value: Tensor) -> tuple[Tensor, ...]:
            return torch.autograd.grad(value, list(parameters.values()), retain_graph=True, materialize_grads=True)

        def move(changes: Mapping[str, Tensor]) -> None:
            for name, one in parameters.items():
                one.data = before[name] - changes.get(name, 0)

        first = output()
        if self._lr is None or self.steps == 1:  # whatever the loss, it is a mix of the outputs' gradients
            each = torch.stack([_flat(gradient(one)) for one in first], 1).double()
            mix = torch.linalg.lstsq(each, _flat(tuple(self._given.values())).double()[:, None], driver="gelsd")[0]
            return dict(zip(parameters, gradient(first @ mix[:, 0].float()), strict=True))
        move(self._given)
        label = (_logits(output()) - _logits(first)).argmax()  # the class that the steps made likelier
        move({})
        for _ in range(self.steps):
            for one, own in zip(parameters.values(), gradient(F.cross_entropy(_logits(output()), label)), strict=True):
                one.data.add_(own, alpha=-self._lr)
        changes = {name: before[name] - one.detach() for name, one in parameters.items()}
        move({})
        return changes

    def gap(self, sent: dict[str, Tensor]) -> float:
        """How far `sent` is from what was given, as a multiple of what rounding could explain."""
        given, weights = _flat(tuple(self._given.values())), _flat(tuple(self._layers.model.parameters())).detach()
        rounding = 2e-5 * given.norm() + (self.steps > 1) * 2 * WEIGHT_ROUNDING * self.steps**0.5 * weights.norm()
        return float((_flat(tuple(sent.values())) - given).norm() / rounding)


def _flat(tensors: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([one.flatten() for one in tensors])


def _logits(output: Tensor) -> Tensor:
    return output if len(output) > 1 else F.pad(output, (1, 0))
