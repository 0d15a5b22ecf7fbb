"""The parts of a gradient that the attack reads."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.linalg import orth
from torch import Tensor

from attacks.graph.reading.convolutions import LINEAR
from attacks.graph.reading.network import LEAST_WIDTH, Network
from attacks.graph.reading.probing import Dropout, Layers
from attacks.graph.reading.spans import Span
from attacks.graph.schema import UnattackableError

WEIGHT_ROUNDING = 3.5e-8  # of one float32 step, relative to the weights


def checked(layers: Layers, gradients: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
    """By parameter, in float64. Parameters with no gradient are left out, and so are a state dict's buffers."""
    if not isinstance(gradients, Mapping):
        raise TypeError(
            "gradients must map parameter names to tensors: {n: p.grad for n, p in model.named_parameters()}."
        )
    parameters, found = dict(layers.model.named_parameters()), dict[Tensor, Tensor]()
    buffers = dict(layers.model.named_buffers())
    for name, gradient in gradients.items():
        if name in buffers:
            continue
        if name not in parameters:
            raise ValueError(f"The model has no parameter {name!r}. It has {', '.join(parameters)}.")
        if gradient is None:
            continue
        if not isinstance(gradient, Tensor) or gradient.shape != parameters[name].shape:
            raise ValueError(f"The gradient of {name} must be a tensor of shape {list(parameters[name].shape)}.")
        if not gradient.isfinite().all():
            raise ValueError(f"The gradient of {name} is not finite.")
        found[parameters[name]] = gradient.detach().cpu().double()
    if not found:
        raise ValueError("gradients holds no tensor. Call backward() first.")
    return found


class Gradients:
    """After several `steps`, they are a difference of weights, and carry the rounding of those."""

    def __init__(self, network: Network, gradients: Mapping[str, Tensor], steps: int = 1) -> None:
        self._network, self._given, self._spans = network, checked(network, gradients), dict[int, Span]()
        self._steps, names = steps, network.names
        if len(network.convs) < 2:
            raise UnattackableError("The model has one convolution, and the attack needs a second one's gradient.")
        if network.depth > 1 and sum(len(one.weight) for one in network.readers(1)) < LEAST_WIDTH:
            narrow = network.inner_reader(1) or network.convs[1].module
            raise UnattackableError(
                f"{names[narrow]} has {len(network.readers(1)[0].weight)} outputs, too few to test neighbourhoods."
            )
        self.last_convolution = self.of(network.convs[network.depth - 1].message)
        for module in [*(one for depth in range(1, network.depth) for one in network.readers(depth)), network.last]:
            if isinstance(module, LINEAR):
                self.of(module)

    def of(self, module: Any) -> np.ndarray:
        if module.weight not in self._given:
            raise UnattackableError(f"There is no gradient for {self._network.names[module]}.weight.")
        return self._given[module.weight].numpy()

    def rounding(self, module: Any) -> float:
        """In one entry of its gradient."""
        size = float(module.weight.square().mean().sqrt()) if self._steps > 1 else 0.0
        return WEIGHT_ROUNDING * self._steps**0.5 * size

    def span(self, depth: int) -> Span:
        """The span of the nodes' states after `depth` convolutions."""
        if depth not in self._spans:
            readers = self._network.readers(depth)
            self._spans[depth] = Span.of(
                np.concatenate([self.of(one) for one in readers]), rounding=max(map(self.rounding, readers))
            )
        return self._spans[depth]

    def edge_kinds(self) -> Tensor:
        """Whether each kind of edge may occur: a column of edge_attr that is 0 at every edge gets no gradient."""
        network = self._network
        given = [self._given[one.weight] for one in network.edge_readers if one.weight in self._given]
        occurs = torch.cat([torch.zeros(1, network.edge_kinds.shape[1]), *given]).any(0)
        fields = [own | ~own.any() for own in occurs.split(list(network.schema.edge_fields.values()))]
        return ~network.edge_kinds[:, ~torch.cat(fields)].any(1)

    @cached_property
    def noise(self) -> float:
        """In one entry."""
        return (self.span(1) if self._network.depth > 1 else self._first_span).noise

    @property
    def _first_span(self) -> Span:
        first = self._network.convs[0].message
        return Span.of(self.of(first), zeros_count=True, rounding=self.rounding(first))

    @cached_property
    def errors(self) -> np.ndarray:
        """An orthonormal basis for the loss's gradients at the output of the head, or of the last layer."""
        last, conv = self._network.last, self._network.convs[-1]
        if not isinstance(last, LINEAR):
            if self._network.depth > 1 or conv.inner is not None or (conv.attends and not self._has_bias_of(conv)):
                return np.eye(self._network.calls[-1].output.shape[1])
            last = conv.message
        gradient = self.of(last)
        if last is conv.message and conv.attends:  # attention adds directions of its own, which the bias doesn't get
            gradient = self._given[conv.module.bias].numpy()[:, None]
        left, values, _ = np.linalg.svd(gradient, full_matrices=False)
        noise = max(1.3 * self.noise, self.rounding(last))
        floor = max(1e-5 * values[0], noise * sum(side**0.5 for side in gradient.shape))
        return left[:, : max(1, (values > floor).sum())].T

    def _has_bias_of(self, conv: Any) -> bool:
        """Whether that bias's gradient is the one direction there is, as for two classes."""
        bias = self._given.get(conv.module.bias)
        return bias is not None and len(bias) <= 2 and bool(bias.any())

    def at_pooling(self, network: Network) -> np.ndarray:
        """Those gradients, carried back through `network`'s head. Dropout before it shows as columns of zeros."""
        if network.head is None:
            return self.errors
        kept = self.of(self._network.head).any(0) if Dropout.POOLED in network.dropout else 1
        return self.errors @ network.head.weight.double().numpy() * kept

    @property
    def directions(self) -> np.ndarray:
        """Those gradients, carried back to what is pooled, or to what an open convolution reads."""
        return self.into_last_convolution() if self._network.open else self.at_pooling(self._network)

    def into_last_convolution(self, *, main: bool = False) -> np.ndarray:
        """An orthonormal basis for the loss's gradients at the input of a convolution that only linear maps follow.

        The `main` ones are those that there would be if attention were even, and fixed.
        """
        network, conv = self._network, self._network.convs[-1]
        rows = np.concatenate([one.weight.double().numpy() for one in (conv.message, conv.root) if one is not None])
        if network.pooling or network.depth == 1:
            outputs = network.through_tail(self.at_pooling(network))
            heads = np.split(rows[: len(conv.message.weight)], conv.heads)
            each = np.split(outputs, conv.heads, 1) if getattr(conv.module, "concat", True) else [outputs] * conv.heads
            parts = [
                np.vstack([own, side.numpy().T]) @ weight
                for own, side, weight in zip(each, conv.side_channels(), heads, strict=True)
            ]
            parts = [sum(part[: len(outputs)] for part in parts)] if main else parts
            rows = np.concatenate(parts + ([] if conv.root is None else [outputs @ conv.root.weight.double().numpy()]))
        return orth(rows.T, rcond=1e-6).T

    @property
    def head_bias(self) -> np.ndarray | None:
        """The gradient of the head's bias, in that basis."""
        bias = self._network.head and self._given.get(self._network.head.bias)
        return None if bias is None else self.errors @ bias.numpy()
