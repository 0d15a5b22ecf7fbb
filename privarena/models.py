"""The shipped classifiers. Each is given `shape`, that of one record's features, and the number of `classes`."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor, nn

from privacy.errors import require_count
from privarena.errors import UsageError

Shape = tuple[int | None, ...]  # a graph's is (None, features of a node)


def mlp(shape: Shape, classes: int, hidden: Sequence[int]) -> nn.Module:
    if None in shape:
        raise UsageError("model=mlp takes records of a fixed size, and these are graphs. Use model=gcn.")
    widths = [math.prod(filter(None, shape)), *(require_count("Each of model.hidden", width) for width in hidden)]
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], classes))


def cnn(shape: Shape, classes: int) -> nn.Module:
    """The tanh network of Tramèr and Boneh (arXiv 2011.11660)."""
    if tuple(shape) != (1, 28, 28):
        raise UsageError("model=cnn takes grey images of 28 × 28 pixels. Use model=mlp, or model=gcn for graphs.")
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, classes)),
    )


class GCN(nn.Module):
    """Stock `GCNConv` layers, a sum over each graph's nodes, and a linear head."""

    def __init__(self, shape: Shape, classes: int, width: int, layers: int) -> None:
        if shape[0] is not None:
            raise UsageError("model=gcn takes graphs, and these records aren't. Use model=mlp.")
        from torch_geometric.nn import GCNConv, SumAggregation

        super().__init__()
        widths = [shape[1], *[require_count("model.width", width)] * require_count("model.layers", layers)]
        self.convs = nn.ModuleList(GCNConv(*pair) for pair in itertools.pairwise(widths))
        self.pool, self.head = SumAggregation(), nn.Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.head(self.pool(x, batch))
