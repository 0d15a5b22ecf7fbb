"""A quick look at stars, through some of the first convolution's units only.

Where a plain activation follows that convolution, a unit can be computed without the others. Those that are on for
about half of all stars tell the most, and a few dozen more than the span has dimensions are enough to steer a climb.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.graph.neighbourhoods.colours import Level

_FAR = 64.0  # where either activation has a slope of 1


class Screen:
    """Over stars of `level`'s nodes. `sample` holds typical ones, padded."""

    def __init__(self, level: Level, sample: np.ndarray) -> None:
        self._level, self._conv, self._activation = level, level.network.convs[0], None
        members, rows = torch.from_numpy(sample), level.rows_of(sample)
        sums = self._conv.gather(level.senders, members)
        if rows.numel() != sums.numel():
            return
        before = sums.flatten(1) + self._offsets_of(members[:, 0])
        for activation in (torch.relu_, F.elu_):
            if (activation(before.clone()) - rows).norm() <= 1e-3 * rows.norm():
                self._activation = activation
        spread = (before.mean(0).abs() / (before.std(0) + 1e-20)).view(self._conv.heads, -1)
        self._order = spread.argsort(1)
        self._offsets = self._offsets_of(torch.arange(len(level.nodes)))
        self._tables: dict[int, tuple[np.ndarray, Callable[[np.ndarray], Tensor]]] = {}

    def _offsets_of(self, nodes: Tensor) -> Tensor:
        """What is added to a centre's sums before the activation: biases, and any skip."""
        network, far = self._level.network, torch.full((len(nodes), *self._level.senders.messages.shape[::2]), _FAR)
        return network.run(self._level.nodes, nodes, [far], until=network.inner_reader(1)) - _FAR

    def narrowed(self, count: int) -> tuple[np.ndarray | slice, Callable[[np.ndarray], Tensor]]:
        """About `count` units, and what gives the rows of padded stars there. It is all, if few can be spared."""
        level, activation, heads = self._level, self._activation, self._conv.heads
        if activation is None or count > 0.7 * self._order.numel():
            return slice(None), level.rows_of
        if (count := -(-count // (16 * heads)) * 16) in self._tables:
            return self._tables[count]
        own = self._order[:, :count]
        units = (own + self._order.shape[1] * torch.arange(heads)[:, None]).flatten()
        messages = torch.stack([table[:, kept] for table, kept in zip(level.senders.messages, own, strict=True)])
        senders, offsets = replace(level.senders, messages=messages), self._offsets[:, units]
        is_shared = bool((offsets == offsets[0]).all())

        def rows_of(stars: np.ndarray) -> Tensor:
            members = torch.from_numpy(stars)
            sums = self._conv.gather(senders, members).flatten(1)
            return activation(sums.add_(offsets[0] if is_shared else offsets[members[:, 0]]))

        self._tables = {count: (units.numpy(), rows_of)}
        return self._tables[count]
