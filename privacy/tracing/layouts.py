"""The ways in which a batch's examples can lie in a tensor."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from privacy.core.pairs import RaggedSampleIndex
from privacy.core.sample_index import SampleAxis, SampleIndex


def rows_of(example: int, axis: SampleAxis, tensor: Tensor) -> Tensor:
    """`tensor`, with the rows of every other example set to zero."""
    return tensor.where(axis.along(axis.samples.index == example, tensor.ndim).to(tensor.device), 0)


@dataclass(frozen=True)
class Layout:
    """A rule that gives the owners in any batch."""

    dim: int
    pattern: str


@dataclass(eq=False)
class Examples:
    """What the loader knows of a batch: how many examples it has and, for graphs, whose nodes and edges are whose."""

    count: int
    nodes: Tensor | None = None
    edge_index: Tensor | None = None
    packed: list[Tensor] = field(default_factory=list)  # for each packed sequence, the example of each of its rows
    _owners: dict[tuple[str, int], SampleIndex | None] = field(default_factory=dict)

    def rows(self, layout: Layout, shape: torch.Size) -> SampleAxis | None:
        """The owners under `layout`, or None if a tensor of this shape can't have it."""
        key = (layout.pattern, shape[layout.dim])
        if key not in self._owners:
            self._owners[key] = self._build(*key)
        owners = self._owners[key]
        return None if owners is None else SampleAxis(layout.dim, owners)

    def layouts(self, shape: torch.Size, dims: tuple[int, ...]) -> list[Layout]:
        """Every layout that the sizes allow. Which of them is true takes a probe."""
        patterns = ["blocks", "interleaved"] + ([] if self.nodes is None else ["nodes", "edges", "edges and loops"])
        patterns += [f"packed {number}" for number in range(len(self.packed))]
        return [layout for dim in dims for name in patterns if self.rows(layout := Layout(dim, name), shape)]

    def _build(self, pattern: str, size: int) -> SampleIndex | None:
        if pattern in ("blocks", "interleaved"):
            fits = size > 0 and size % self.count == 0
            return SampleIndex(self.count, size, interleaved=pattern == "interleaved") if fits else None
        if pattern.startswith("packed"):
            indices = self.packed[int(pattern.split()[1]) :][:1]
            return RaggedSampleIndex(self.count, indices[0]) if indices and len(indices[0]) == size else None
        if self.nodes is None:
            return None
        index = self.nodes
        if pattern != "nodes":
            if self.edge_index is None:
                return None
            source, target = self.edge_index
            index = (
                self.nodes[source] if pattern == "edges" else torch.cat([self.nodes[source[source != target]], index])
            )
        return RaggedSampleIndex(self.count, index) if len(index) == size else None
