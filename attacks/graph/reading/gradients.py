"""The parts of a gradient that the attack reads."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import orth
from torch import Tensor

from attacks.graph.reading.convolutions import LINEAR
from attacks.graph.reading.network import Layers, Network
from attacks.graph.reading.spans import Span
from attacks.graph.schema import UnattackableError

_LEAST_WIDTH = 16


def checked(layers: Layers, gradients: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
    """By parameter, in float64. Parameters with no gradient are left out."""
    if not isinstance(gradients, Mapping):
        raise TypeError(
            "gradients must map parameter names to tensors: {n: p.grad for n, p in model.named_parameters()}."
        )
    parameters, found = dict(layers.model.named_parameters()), dict[Tensor, Tensor]()
    for name, gradient in gradients.items():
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
    def __init__(self, network: Network, gradients: Mapping[str, Tensor]) -> None:
        self._network, self._given, self._spans = network, checked(network, gradients), dict[int, Span]()
        names, last = network.names, network.convs[-1]
        if not (readers := network.feature_readers()):
            raise UnattackableError(
                "No linear layer reads x as it is, so the schema doesn't describe any layer's input."
            )
        if network.folded and network.depth < 2:
            raise UnattackableError(
                f"Nothing but linear maps lies between {names[last.module]} and the pooling, so its gradient holds "
                "only one sum over the nodes. With an activation there, or a third convolution, it can be attacked."
            )
        if network.depth < 2:
            raise UnattackableError("The model has one convolution, and the attack needs a second one's gradient.")
        if sum(len(one.weight) for one in network.readers(1)) < _LEAST_WIDTH:
            second = network.convs[1]
            raise UnattackableError(
                f"{names[second.module]} has {len(second.message.weight)} outputs, too few to test neighbourhoods."
            )
        self.features = np.concatenate([self._of(module)[:, columns] for module, columns in readers])
        self.last_convolution = self._of(network.convs[network.depth - 1].message)
        if network.open and network.pooling and (last.root or self._pooled.shape[1] != len(last.message.weight)):
            raise UnattackableError(f"{names[last.module]} has a skip or averaged heads, and no activation after it.")
        for module in [*(one for depth in range(1, network.depth) for one in network.readers(depth)), network.last]:
            if isinstance(module, LINEAR):
                self._of(module)

    def _of(self, module: Any) -> np.ndarray:
        if module.weight not in self._given:
            raise UnattackableError(f"There is no gradient for {self._network.names[module]}.weight.")
        return self._given[module.weight].numpy()

    def span(self, depth: int) -> Span:
        """The span of the nodes' states after `depth` convolutions."""
        if depth not in self._spans:
            self._spans[depth] = Span.of(np.concatenate([self._of(one) for one in self._network.readers(depth)]))
        return self._spans[depth]

    @cached_property
    def _errors(self) -> np.ndarray:
        """An orthonormal basis for the loss's gradients at the output of the head, or of the last layer."""
        if not isinstance(last := self._network.last, LINEAR):
            return np.eye(self._network.calls[-1].output.shape[1])
        left, values, _ = np.linalg.svd(gradient := self._of(last), full_matrices=False)
        floor = max(1e-5 * values[0], 1.3 * self.span(1).noise * sum(side**0.5 for side in gradient.shape))
        return left[:, : max(1, (values > floor).sum())].T

    @property
    def _pooled(self) -> np.ndarray:
        head: Any = self._network.head
        return self._errors if head is None else self._errors @ head.weight.double().numpy()

    @property
    def directions(self) -> np.ndarray:
        """Those gradients, carried back to what is pooled, or to what an open convolution reads."""
        if not (conv := self._network.open):
            return self._pooled
        rows = np.concatenate([one.weight.double().numpy() for one in (conv.message, conv.root) if one is not None])
        if self._network.pooling:
            heads = zip(
                np.split(self._pooled, conv.heads, 1), conv.side_channels(), np.split(rows, conv.heads), strict=True
            )
            rows = np.concatenate([np.vstack([pooled, side.numpy().T]) @ weight for pooled, side, weight in heads])
        return orth(rows.T).T

    @property
    def head_bias(self) -> np.ndarray | None:
        """The gradient of the head's bias, in that basis."""
        bias = self._network.head and self._given.get(self._network.head.bias)
        return None if bias is None else self._errors @ bias.numpy()
