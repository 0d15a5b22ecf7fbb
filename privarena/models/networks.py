"""The shipped classifiers. Each is given `shape`, that of one record's features, and the number of `classes`."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privacy.errors import require_choice, require_count, require_positive
from privarena.errors import UsageError

Shape = tuple[int | None, ...]  # a graph's is (None, features of a node)


def mlp(shape: Shape, classes: int, hidden: Sequence[int]) -> nn.Module:
    if None in shape:
        raise UsageError("model=mlp takes records of a fixed size, and these are graphs. Use model=gcn.")
    widths = [math.prod(filter(None, shape)), *(require_count("Each of model.hidden", width) for width in hidden)]
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], classes))


class _Standardise(nn.Module):
    """Each grey image by its own mean and deviation. The result has channels last, where pooling is much faster."""

    def forward(self, images: Tensor) -> Tensor:
        return F.layer_norm(images, images.shape[1:]).view(-1, *images.shape[2:], 1).permute(0, 3, 1, 2)


def cnn(
    shape: Shape, classes: int, standardise: bool = False, gains: Sequence[float] | None = None, edges: bool = False
) -> nn.Module:
    """The tanh network of Tramèr and Boneh (arXiv 2011.11660). `gains` multiply its four layers' initial weights.

    With `edges`, the first layer starts as edge detectors, which owe nothing to any data, and needn't be learnt.
    """
    if tuple(shape) != (1, 28, 28):
        raise UsageError("model=cnn takes grey images of 28 × 28 pixels. Use model=mlp, or model=gcn for graphs.")
    if gains is not None and len(gains) != 4:
        raise UsageError(f"model.gains needs a number for each of the 4 layers; got {gains}.")
    model = nn.Sequential(
        *[_Standardise()] * standardise,
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, classes)),
    )
    for layer, gain in zip((one for one in model if [*one.parameters()]), gains or (), strict=False):
        for parameter in layer.parameters():
            parameter.data.mul_(require_positive("Each of model.gains", gain))
    if edges:
        next(model.parameters()).data.copy_(_edge_filters())
    return model


def _edge_filters() -> Tensor:
    """Odd Gabor filters, 6 fine and 8 coarse, and a blob of each sign."""
    offsets = torch.arange(8) - 3.5
    radii, filters = offsets[:, None] ** 2 + offsets**2, []
    for width, frequency, angles in ((1.1, 1.9, torch.arange(6) / 6), (2.2, 0.8, torch.arange(8) / 4)):
        for angle in math.pi * angles:
            along = angle.cos() * offsets[:, None] + angle.sin() * offsets
            filters.append(torch.exp(-radii / (2 * width**2)) * (frequency * along).sin())
    filters += [sign * torch.exp(-radii / (2 * 1.5**2)) for sign in (1, -1)]
    return 1.5 * F.normalize(torch.stack(filters).flatten(1)).view(16, 1, 8, 8)


class _Residual(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(before, width, 1, stride)
        self.body = nn.Sequential(
            *(nn.GroupNorm(4, before), nn.ReLU(), nn.Conv2d(before, width, 3, stride, 1, bias=False)),
            *(nn.GroupNorm(4, width), nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1, bias=False)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


def resnet(shape: Shape, classes: int, width: int, blocks: int) -> nn.Module:
    """A pre-activation ResNet with GroupNorm: three stages of `blocks` blocks, each stage twice as wide as the last."""
    if len(shape) != 3 or shape[0] is None:
        raise UsageError("model=resnet takes images. Use model=mlp, or model=gcn for graphs.")
    if require_count("model.width", width) % 4:
        raise UsageError(f"model.width={width} must be a multiple of 4, the number of groups.")
    widths = [width, *(width * 2**stage for stage in range(3) for _ in range(require_count("model.blocks", blocks)))]
    return nn.Sequential(
        nn.Conv2d(shape[0], width, 4, 2, 1),
        *itertools.starmap(_Residual, itertools.pairwise(widths)),
        *(nn.GroupNorm(4, 4 * width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, classes)),
    )


class _Convolutions(nn.Module):
    """Each of `convs` with a ReLU and any dropout after it; a pooling; and a head."""

    convs: nn.ModuleList
    pool: nn.Module
    head: nn.Module
    dropout: float
    edge_dim: int | None

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        _check_edges(self.edge_dim, edge_attr)
        for conv in self.convs:
            x = conv(x, edge_index, edge_attr).relu()
            x = F.dropout(x, self.dropout, self.training) if self.dropout else x
        return self.head(self.pool(x, batch))


class GCN(_Convolutions):
    """Stock `GCNConv` layers, or `GATConv` with several `heads`; a sum or a mean over each graph; and a linear head.

    `dropout` follows each layer. With `edge_dim`, the attention reads that many features of each edge.
    """

    def __init__(
        self,
        shape: Shape,
        classes: int,
        width: int,
        layers: int,
        pool: str = "sum",
        heads: int = 0,
        dropout: float = 0.0,
        edge_dim: int | None = None,
    ) -> None:
        pyg = _pyg(shape)
        super().__init__()
        widths = [shape[1], *[require_count("model.width", width)] * require_count("model.layers", layers)]
        _check_attention(width, heads, edge_dim)
        self.convs = nn.ModuleList(
            pyg.GATConv(before, width // heads, heads, edge_dim=edge_dim) if heads else pyg.GCNConv(before, width)
            for before in widths[:-1]
        )
        self.dropout, self.edge_dim, self.pool = _rate(dropout), edge_dim, _pooling(pyg, pool)
        self.head = nn.Linear(width, classes)


class GINE(_Convolutions):
    """`GINEConv` layers (Hu et al., arXiv 1905.12265), which add each edge's features to what is sent along it.

    With `encoder`, a linear layer first takes the nodes' features to `width`. `dropout` follows each layer.
    """

    def __init__(
        self,
        shape: Shape,
        classes: int,
        width: int,
        layers: int,
        edge_dim: int,
        pool: str = "mean",
        encoder: bool = True,
        dropout: float = 0.0,
    ) -> None:
        pyg, features, width = _pyg(shape), shape[1] or 0, require_count("model.width", width)
        super().__init__()
        self.edge_dim = require_count("model.edge_dim", edge_dim)
        self.encoder = nn.Linear(features, width) if encoder else nn.Identity()
        widths = [width if encoder else features, *[width] * (require_count("model.layers", layers) - 1)]
        self.convs = nn.ModuleList(
            pyg.GINEConv(nn.Sequential(nn.Linear(before, width), nn.ReLU(), nn.Linear(width, width)), edge_dim=edge_dim)
            for before in widths
        )
        self.dropout, self.pool, self.head = _rate(dropout), _pooling(pyg, pool), nn.Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        return super().forward(self.encoder(x), edge_index, batch, edge_attr)


class StockGNN(nn.Module):
    """PyG's own `GCN`, or its `GAT` with several `heads`, which end in no activation; a pooling; and a linear head."""

    def __init__(
        self,
        shape: Shape,
        classes: int,
        width: int,
        layers: int,
        pool: str = "mean",
        heads: int = 0,
        dropout: float = 0.0,
        edge_dim: int | None = None,
    ) -> None:
        pyg, sizes = _pyg(shape), (require_count("model.width", width), require_count("model.layers", layers))
        super().__init__()
        _check_attention(width, heads, edge_dim)
        kind = partial(pyg.GAT, heads=heads, edge_dim=edge_dim) if heads else pyg.GCN
        self.body, self.edge_dim = kind(shape[1], *sizes, dropout=_rate(dropout)), edge_dim
        self.pool, self.head = _pooling(pyg, pool), nn.Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        _check_edges(self.edge_dim, edge_attr)
        return self.head(self.pool(self.body(x, edge_index, edge_attr=edge_attr), batch))


class PaperGCN(nn.Module):
    """The GCN that GRAIN attacks (arXiv 2503.01838): a readout of each node's features and state, then their mean."""

    def __init__(self, shape: Shape, classes: int, width: int) -> None:
        pyg, features = _pyg(shape), shape[1] or 0
        super().__init__()
        self.first = pyg.GCNConv(features, require_count("model.width", width), bias=False)
        self.second = pyg.GCNConv(width, width, bias=False)
        self.readout, self.pool = mlp((features + width,), classes, [width, 64]), pyg.MeanAggregation()

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        _check_edges(None, edge_attr)
        state = self.second(self.first(x, edge_index).relu(), edge_index)
        return self.pool(self.readout(torch.cat([x, state], 1)), batch)


class PaperGAT(nn.Module):
    """That paper's GAT: two heads, joined and then averaged, with linear skips."""

    def __init__(self, shape: Shape, classes: int, width: int) -> None:
        pyg = _pyg(shape)
        super().__init__()
        self.first = pyg.GATConv(shape[1], require_count("model.width", width), heads=2, residual=True)
        self.second = pyg.GATConv(2 * width, width, heads=2, concat=False, residual=True)
        self.readout, self.pool = mlp((width,), classes, [width, 64]), pyg.MeanAggregation()

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        _check_edges(None, edge_attr)
        return self.pool(self.readout(self.second(F.elu(self.first(x, edge_index)), edge_index)), batch)


def _pooling(pyg: ModuleType, pool: str) -> nn.Module:
    require_choice("model.pool", pool, ["sum", "mean"])
    return pyg.SumAggregation() if pool == "sum" else pyg.MeanAggregation()


def _rate(dropout: float) -> float:
    if require_positive("model.dropout", dropout, or_zero=True) >= 1:
        raise UsageError(f"model.dropout is the share of entries that are dropped, below 1; got {dropout}.")
    return float(dropout)


def _check_attention(width: int, heads: int, edge_dim: int | None) -> None:
    if width % max(require_count("model.heads", heads, least=0), 1):
        raise UsageError(f"model.width={width} must be a multiple of model.heads={heads}.")
    if edge_dim is not None and require_count("model.edge_dim", edge_dim) and not heads:
        raise UsageError("A GCN reads no features of edges. Use model=gine2, or model=gat2 with model.edge_dim.")


def _check_edges(edge_dim: int | None, edge_attr: Tensor | None) -> None:
    if edge_attr is None and edge_dim is not None:
        raise UsageError("This model reads features of edges, and these have none. For molecules, set data.bonds=true.")
    if edge_attr is not None and (wanted := edge_attr.shape[1]) != edge_dim:
        raise UsageError(
            f"Each edge has {wanted} features. Use model=gine2 or model=gat2, with model.edge_dim={wanted}."
        )


def _pyg(shape: Shape) -> ModuleType:
    if shape[0] is not None:
        raise UsageError("This model takes graphs, and these records aren't. Use model=mlp.")
    return import_module("torch_geometric.nn")
