"""PyG's convolutions in one form: finish(Σ weight × message of a member), over a centre and its neighbours.

A star is a row of `members`: the centre's index, then its neighbours', padded with -1. Where edges have features, a
neighbour's entry also holds the kind of its edge, as index + kind × `KIND`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg

from attacks.graph.schema import UnattackableError

LINEAR = (nn.Linear, pyg.Linear)
KIND = 1 << 24


@dataclass(frozen=True)
class Senders:
    """What a convolution needs of the nodes that it reads."""

    inputs: Tensor  # [rows, in], with a row for each node, or for each node and kind of edge
    messages: Tensor  # [heads, rows, out]
    keys: Tensor  # [nodes, ...], which decide the weights


class Convolution:
    """A sum or a mean over the neighbours, with the centre weighted by `own`.

    Attributes:
        edge_map: the linear map that it applies to `edge_attr`, if any.
        edges: the `edge_attr` that it gets for each kind of edge, if it reads any.
        mixes_edges: whether `message` reads a function of a node and its edge, and not the node as it is.
        inner: the last of any further linear maps in the layer. It reads a function of one star.
    """

    heads, own, needs_degree, attends, mixes_edges = 1, 0.0, False, False, False
    edge_map: Any = None
    edges: Tensor | None = None
    inner: Any = None

    def __init__(self, module: Any, message: Any, root: Any = None) -> None:
        self.module, self.message, self.root = module, message, root
        self._is_mean = module.aggr == "mean"

    def prepare(self, inputs: Tensor, degrees: Tensor) -> Senders:
        messages = F.linear(inputs, self.message.weight).unflatten(1, (self.heads, -1)).transpose(0, 1).contiguous()
        return Senders(inputs, messages, self._keys(messages, degrees))

    def _keys(self, messages: Tensor, degrees: Tensor) -> Tensor:
        return degrees

    def weights(self, keys: Tensor, present: Tensor) -> Tensor:
        """[heads, stars, members], from the members' keys and how far each is present."""
        others = present[:, 1:]
        others = others / others.sum(1, keepdim=True).clamp(min=1) if self._is_mean else others
        return torch.cat([torch.full_like(present[:, :1], self.own), others], 1)[None]

    def sent(self, degrees: Tensor, present: Tensor) -> Tensor:
        """The total weight that each centre gets, in its own star and its neighbours'."""
        shares = present[:, 1:] / degrees[:, 1:].clamp(min=1) if self._is_mean else present[:, 1:]
        return self.own + shares.sum(1)

    def gather(self, senders: Senders, members: Tensor, values: Tensor | None = None) -> Tensor:
        """[stars, heads, width]: the weighted sums of the messages, or of other `values` [nodes, width]."""
        index, weights = self._weighted(senders, members.clamp(min=0), (members >= 0).float())
        tables = senders.messages if values is None else [values] * self.heads
        sums = [
            F.embedding_bag(index, table, per_sample_weights=own.to(table.dtype), mode="sum")
            for table, own in zip(tables, weights, strict=True)
        ]
        return sums[0][:, None] if self.heads == 1 else torch.stack(sums, 1)

    def _weighted(self, senders: Senders, members: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's row of `senders`, and its weights."""
        index = members & (KIND - 1)
        return index, self.weights(senders.keys[index], present)

    def _mapped_edges(self) -> Tensor:
        assert self.edges is not None
        return self.edges if self.edge_map is None else F.linear(self.edges, self.edge_map.weight, self.edge_map.bias)

    def finish(self, sums: Tensor, inputs: Tensor) -> Tensor:
        """The layer's output, from `gather`'s and the centres' own inputs."""
        out = self._merge(sums)
        for bias in (self.message.bias, getattr(self.module, "bias", None)):
            out = out if bias is None else out + bias
        return out if self.root is None else out + self.root(inputs)

    def _merge(self, sums: Tensor) -> Tensor:
        return sums.flatten(1)

    def side_channels(self) -> Tensor:
        """[heads, out, k]: directions in which the message's gradient also gets terms from the weights."""
        return torch.zeros(self.heads, len(self.message.weight) // self.heads, 0)


class _Normalised(Convolution):
    needs_degree = True

    def weights(self, keys: Tensor, present: Tensor) -> Tensor:
        scales = (keys + 1).rsqrt()
        return (scales * scales[:, :1] * present)[None]

    def sent(self, degrees: Tensor, present: Tensor) -> Tensor:
        return self.weights(degrees, present)[0].sum(1)


class _Attention(Convolution):
    attends = True

    def __init__(self, module: Any) -> None:
        super().__init__(module, module.lin, module.res)
        self.heads, self.edge_map = module.heads, module.lin_edge

    def _keys(self, messages: Tensor, degrees: Tensor) -> Tensor:
        return (messages @ self.side_channels()).transpose(0, 1)  # [nodes, heads, (as source, as target)]

    def weights(self, keys: Tensor, present: Tensor) -> Tensor:
        scores = F.leaky_relu(keys[..., 0] + keys[:, :1, :, 1], self.module.negative_slope).permute(2, 0, 1)
        raised = scores.masked_fill(present == 0, -torch.inf).softmax(2) * present
        return raised / raised.sum(2, keepdim=True)

    def _weighted(self, senders: Senders, members: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """An edge adds to its source's score. The loop at the centre is given the mean of the centre's edges."""
        if self.edges is None:
            return super()._weighted(senders, members, present)
        scores = (self._mapped_edges().unflatten(1, (self.heads, -1)) * self.module.att_edge).sum(2)
        added = scores[members[:, 1:] // KIND] * present[:, 1:, None]
        loop = added.sum(1, keepdim=True) / present[:, 1:].sum(1).clamp(min=1)[:, None, None]
        if not isinstance(fill := self.module.fill_value, str):
            own = F.linear(torch.ones(self.edges.shape[1]) * fill, self.edge_map.weight).view(self.heads, -1)
            loop = (own * self.module.att_edge).sum(2).expand_as(loop)
        keys = senders.keys[index := members & (KIND - 1)]
        keys[..., 0] += torch.cat([loop, added], 1)
        return index, self.weights(keys, present)

    def _merge(self, sums: Tensor) -> Tensor:
        return sums.flatten(1) if self.module.concat else sums.mean(1)

    def side_channels(self) -> Tensor:
        return torch.stack([self.module.att_src[0], self.module.att_dst[0]], 2)


class _Isomorphism(Convolution):
    """The first layer of GIN's network is linear, so it can go before the sum."""

    def __init__(self, module: Any, linears: list[Any]) -> None:
        super().__init__(module, linears[0])
        self.own, self.inner = 1 + module.eps.item(), linears[-1] if len(linears) > 1 else None

    def finish(self, sums: Tensor, inputs: Tensor) -> Tensor:
        first = super().finish(sums, inputs)
        self.message.forward = lambda _: first
        try:
            return self.module.nn(inputs)
        finally:
            del self.message.forward


class _IsomorphismWithEdges(_Isomorphism):
    """GINE (Hu et al. 2020): a neighbour sends ReLU(its features + its edge's), which is listed for each kind."""

    mixes_edges = True

    def __init__(self, module: Any, linears: list[Any]) -> None:
        super().__init__(module, linears)
        self.edge_map = module.lin

    def prepare(self, inputs: Tensor, degrees: Tensor) -> Senders:
        return super().prepare(torch.cat([inputs, *(inputs + self._mapped_edges()[:, None]).relu()]), degrees)

    def _weighted(self, senders: Senders, members: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        index, weights = super()._weighted(senders, members, present)
        index[:, 1:] += (1 + members[:, 1:] // KIND) * len(senders.keys)
        return index, weights


def read(name: str, module: Any) -> Convolution:
    found: Convolution | None = None
    if isinstance(module, pyg.GCNConv) and module.normalize and module.add_self_loops:
        found = _Normalised(module, module.lin)
    elif isinstance(module, pyg.GATConv) and module.add_self_loops and module.lin is not None:
        found = _Attention(module)
    elif isinstance(module, pyg.SAGEConv) and module.root_weight and not (module.project or module.normalize):
        found = Convolution(module, module.lin_l, module.lin_r)
    elif isinstance(module, pyg.GraphConv):
        found = Convolution(module, module.lin_rel, module.lin_root)
    elif isinstance(module, pyg.GINConv | pyg.GINEConv) and isinstance(module.nn, nn.Module):
        linears = [one for one in module.nn.modules() if isinstance(one, LINEAR)]
        kind = _Isomorphism if isinstance(module, pyg.GINConv) else _IsomorphismWithEdges
        found = kind(module, linears) if linears else None
    if found is None or module.aggr not in ("add", "sum", "mean"):
        raise UnattackableError(
            f"{name} is a {type(module).__name__} that can't be read. These can, with a sum or a mean and each "
            "node's own features: GCNConv, GATConv, SAGEConv, GraphConv, GINConv and GINEConv."
        )
    return found
