"""Many prompts in one sequence, as trees of tokens in which each token sees only its ancestors.

Prompts share whatever they start with, so a text is read once for all its questions, and there is no padding.
"""

import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

ROOT = -1
_STRIDE = 320  # tokens in one forward pass: enough to multiply at full speed, and few enough to keep attention cheap


class Forest:
    def __init__(self, network: Any) -> None:
        self._network, self._cache = network, cast(Any, DynamicCache())
        self._tokens: list[int] = []
        self._parents: list[int] = []
        self._depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._next: dict[int, Tensor] = {}
        self._read = 0
        self._keyword = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"

    def __len__(self) -> int:
        return len(self._tokens)

    def fork(self) -> "Forest":
        """A forest that grows apart from this one, and needn't read again what this one has read."""
        other = copy.copy(self)
        for name in ("_tokens", "_parents", "_depths", "_children", "_next", "_cache"):
            setattr(other, name, copy.copy(getattr(self, name)))
        other._cache.layers = [copy.copy(layer) for layer in self._cache.layers]  # whose tensors are never changed
        return other

    def grow(self, node: int, tokens: Iterable[int], *, shared: bool = True) -> list[int]:
        """The path from `node` on through `tokens`, with `node` first."""
        path = [node]
        for token in tokens:
            if not shared or (child := self._children.get((path[-1], token))) is None:
                child = len(self)
                self._tokens.append(token)
                self._parents.append(path[-1])
                self._depths.append(0 if path[-1] == ROOT else self._depths[path[-1]] + 1)
                if shared:
                    self._children[path[-1], token] = child
            path.append(child)
        return path

    def read(self, wanted: Iterable[int]) -> None:
        """Run the network over the new tokens, and keep the log-probabilities that follow the `wanted` ones."""
        nodes = sorted(set(wanted))
        while self._read < len(self):
            stop = len(self) if len(self) - self._read < 1.5 * _STRIDE else self._read + _STRIDE
            with torch.no_grad():
                self._forward(stop, self._mask(stop), [node for node in nodes if self._read <= node < stop])

    def read_with_gradient(self, wanted: Iterable[int]) -> Tensor:
        """As `read`. Returns the bias on attention, [new tokens, all tokens], to differentiate by."""
        mask = self._mask(len(self)).requires_grad_()
        with torch.enable_grad():
            self._forward(len(self), mask, sorted(set(wanted)))
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        return mask

    def after(self, node: int) -> Tensor:
        return self._next[node]

    def likelihood(self, path: Sequence[int], tokens: Sequence[int]) -> Tensor:
        return torch.stack([self._next[node][token] for node, token in zip(path, tokens, strict=True)]).sum()

    def _mask(self, stop: int) -> Tensor:
        sees = np.zeros((stop - self._read, stop), bool)
        for row, node in enumerate(range(self._read, stop)):
            while node != ROOT and (node < self._read or node == self._read + row):
                sees[row, node], node = True, self._parents[node]
            if node != ROOT:
                sees[row] |= sees[node - self._read]
        mask = torch.zeros(sees.shape, dtype=self._network.dtype)
        return mask.masked_fill_(~torch.from_numpy(sees), torch.finfo(mask.dtype).min).to(self._network.device)

    def _forward(self, stop: int, mask: Tensor, wanted: list[int]) -> None:
        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=mask.device)

        logits = self._network(
            input_ids=tensor(self._tokens[self._read : stop])[None],
            position_ids=tensor(self._depths[self._read : stop])[None],
            attention_mask=mask[None, None],
            use_cache=True,
            logits_to_keep=tensor(wanted) - self._read,
            **{self._keyword: self._cache},
        ).logits[0]
        self._next.update(zip(wanted, logits.float().log_softmax(-1), strict=True))
        self._read = stop
