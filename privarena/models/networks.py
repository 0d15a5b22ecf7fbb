"""The shipped classifiers. Each is given `shape`, that of one record's features, and the number of `classes`."""

import itertools
import math
from collections.abc import Sequence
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


class GCN(nn.Module):
    """Stock `GCNConv` layers, or `GATConv` with several `heads`; a sum or a mean over each graph; and a linear head."""

    def __init__(self, shape: Shape, classes: int, width: int, layers: int, pool: str = "sum", heads: int = 0) -> None:
        pyg = _pyg(shape)
        super().__init__()
        require_choice("model.pool", pool, ["sum", "mean"])
        widths = [shape[1], *[require_count("model.width", width)] * require_count("model.layers", layers)]
        if width % max(require_count("model.heads", heads, least=0), 1):
            raise UsageError(f"model.width={width} must be a multiple of model.heads={heads}.")
        self.convs = nn.ModuleList(
            pyg.GATConv(before, width // heads, heads) if heads else pyg.GCNConv(before, width)
            for before in widths[:-1]
        )
        self.pool = pyg.SumAggregation() if pool == "sum" else pyg.MeanAggregation()
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.head(self.pool(x, batch))


class PaperGCN(nn.Module):
    """The GCN that GRAIN attacks (arXiv 2503.01838): a readout of each node's features and state, then their mean."""

    def __init__(self, shape: Shape, classes: int, width: int) -> None:
        pyg, features = _pyg(shape), shape[1] or 0
        super().__init__()
        self.first = pyg.GCNConv(features, require_count("model.width", width), bias=False)
        self.second = pyg.GCNConv(width, width, bias=False)
        self.readout, self.pool = mlp((features + width,), classes, [width, 64]), pyg.MeanAggregation()

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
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

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        return self.pool(self.readout(self.second(F.elu(self.first(x, edge_index)), edge_index)), batch)


def _pyg(shape: Shape) -> ModuleType:
    if shape[0] is not None:
        raise UsageError("This model takes graphs, and these records aren't. Use model=mlp.")
    return import_module("torch_geometric.nn")
