"""What the autograd graph of a loss shows: its marked sites, and every gradient that would go around them."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from privacy.errors import PrivacyError
from privacy.tracing.layouts import Examples
from privacy.tracing.tape import OUTPUT, Site

if TYPE_CHECKING:
    from privacy.tracing.recorder import Call

# Operations that move rows to places chosen by data, so that one batch's owners say nothing of the next's.
_ROUTING = ("Index", "Gather", "Scatter", "Sort", "Topk", "MaskedSelect", "MaskedScatter", "Take", "Put", "PackPadded")
_NEUTRAL = {"AliasBackward0", "_TapBackward", "LossScaleBackward"}
_LINEAR = {
    *(
        "Add",
        "Sub",
        "Rsub",
        "Neg",
        "Mean",
        "Sum",
        "Stack",
        "Cat",
        "ToCopy",
        "Copy",
        "Clone",
        "Alias",
        "Select",
        "Slice",
    ),
    *("View", "Reshape", "ReshapeAlias", "UnsafeView", "AsStrided", "Squeeze", "Unsqueeze", "Expand", "Repeat", "T"),
    *("Permute", "Transpose", "Unbind", "Split", "SplitWithSizes", "CopySlices", "Cumsum", "Flip"),
}
_PRODUCTS = {"Mul", "Mm", "Mv", "Dot", "Bmm"}


class Graph:
    def __init__(self, loss: Tensor) -> None:
        self.loss = loss
        self._left_out: set[Any] = set()
        self.leave_out(set())

    def leave_out(self, nodes: set[Any]) -> None:
        """From here on, the graph is without these nodes, and without whatever only they lead to."""
        self._left_out |= nodes
        self.nodes: list[Any] = list(self.until(lambda node: False))
        self.sites: list[Site] = [node.site for node in self.nodes if _site(node)]
        self.means = [node for node in self.nodes if type(node).__name__ == "RowMeanBackward"]
        self.scales = [node for node in self.nodes if type(node).__name__ == "LossScaleBackward"]
        self.leaves: list[Tensor] = [node.variable for node in self.nodes if type(node).__name__ == "AccumulateGrad"]
        self.calls: list[Call] = list(dict.fromkeys(site.call for site in self.sites if site.call))

    def pass_through_nan_to_num(self) -> None:
        """On a batch's mean, it would let one example's NaN zero every other's gradient. Clipping drops that one."""
        for node in (node for node in self.nodes if _is_scalar_nan_to_num(node)):
            node.register_hook(lambda _, gradients: gradients)

    def until(self, stop: Callable[[Any], bool]) -> Iterator[Any]:
        """The nodes from the loss back to those at which `stop` holds, and those too."""
        return _walk(self.loss.grad_fn, stop, self._left_out)

    def signature(self) -> int:
        """Equal for two steps that ran the same operations on the same parameters."""
        sites = tuple((site.name, len(site.shape)) for site in self.sites)
        return hash((tuple(type(node) for node in self.nodes), sites, tuple(call.operations for call in self.calls)))

    def loss_form(self, declared: str) -> str:
        """A name for the operations between the model's outputs and the loss, and for whether the loop made inputs."""
        region = self.until(lambda node: bool((site := _site(node)) and site.call))
        names = sorted({type(node).__name__ for node in region} - _NEUTRAL) + ["penalty"] * bool(self._left_out)
        return " ".join([declared, *names, str(all(all(call.given) for call in self.calls))])

    def has_class_weighted_mean(self) -> bool:
        unmarked = (node for node in self.nodes if type(node).__name__.startswith("NllLoss"))
        return any(node.class_weighted for node in self.means) or any(
            node._saved_reduction == 1 and node._saved_weight is not None for node in unmarked
        )

    def reductions(self) -> set[str]:
        """Those of "mean" and "sum" that the loss plainly is, or plainly has as a term."""
        found, stack = set(), [(self.loss.grad_fn, True)]
        while stack:
            node, is_whole = stack.pop()
            if node in self._left_out:
                continue
            name, criterion = type(node).__name__, getattr(node, "_saved_reduction", 0)
            if name in _NEUTRAL:
                stack.append((node.next_functions[0][0], is_whole))  # type: ignore[union-attr]
            elif name in ("AddBackward0", "SubBackward0"):
                stack += [(child, False) for child, _ in node.next_functions]  # type: ignore[union-attr]
            elif criterion == 2:
                found.add("sum")
            elif is_whole and (criterion == 1 or name in ("RowMeanBackward", "MeanBackward0")):
                found.add("mean")  # as a term, it may be one example's own
        return found

    def pooled_means(self, examples: Examples) -> list[Any]:
        """The means over rows that need their rows' owners: all but those of a loop that takes one for each example."""
        nodes, few = examples.nodes, len(self.means) < examples.count
        return [
            mean
            for mean in self.means
            if few or not mean.counted.all() or (nodes is not None and mean.counted.shape == nodes.shape)
        ]

    def frontier(self, examples: Examples) -> tuple[list[GradientEdge], set[Any]]:
        """The last tensors on the way to the loss that have rows for each example, and the nodes after them."""
        means = self.pooled_means(examples)
        edges: list[GradientEdge] = []
        after: set[Any] = set()
        stack: list[tuple[Any, int, bool]] = [(self.loss.grad_fn, 0, False)]
        while stack:
            node, slot, in_model = stack.pop()
            if node is None or node in after or node in self._left_out:
                continue
            site, shape = _site(node), edge_shape(GradientEdge(node, slot))
            is_marked = site and (site.use or (site.name == OUTPUT and shape))
            if node in means:
                edges.append(GradientEdge(*node.next_functions[0]))
            elif is_marked or (in_model and examples.layouts(shape, tuple(range(len(shape))))):
                edges.append(GradientEdge(node, slot))
            else:
                after.add(node)
                in_model = in_model or bool(site and site.name == OUTPUT)
                stack += [(child, child_slot, in_model) for child, child_slot in node.next_functions]
        return list(dict.fromkeys(edges)), after

    def routed_dims(self, after: set[Any]) -> set[bool]:
        """For each operation that moves rows by data before the frontier, whether it moves the first dimension."""
        routing = (node for node in self.nodes if type(node).__name__.startswith(_ROUTING) and node not in after)
        return {_moves_first_dim(node) for node in routing}

    def require_no_checkpoints(self) -> None:
        if any(type(node).__name__ == "CheckpointFunctionBackward" for node in self.nodes):
            raise PrivacyError(
                "Reentrant activation checkpointing around the model or the loss hides parameters from clipping. "
                "Checkpoint inside the model's forward(), with torch.utils.checkpoint.checkpoint."
            )


def edge_shape(edge: GradientEdge) -> torch.Size:
    return torch.Size(edge.node._input_metadata[edge.output_nr].shape)


def inputs_of(node: Any) -> list[GradientEdge]:
    return [GradientEdge(child, slot) for child, slot in node.next_functions if child is not None]


def saved_by(node: Any) -> list[Any]:
    return [getattr(node, name) for name in _saved_names(node.__class__)]


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_")]


def operation(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def is_linear(node: Any) -> bool:
    """In what it differentiates. A custom function is given the benefit of the doubt: only its curvature is tested."""
    name = operation(node)
    if name == "Div":
        return all(child is None for child, _ in node.next_functions[1:])
    if _is_scalar_nan_to_num(node):
        return True
    return name in _LINEAR or (name in _PRODUCTS and len(inputs_of(node)) < 2) or isinstance(node, BackwardCFunction)


def _is_scalar_nan_to_num(node: Any) -> bool:
    return type(node).__name__ == "NanToNumBackward0" and not node._input_metadata[0].shape


def _site(node: Any) -> Site | None:
    return node.site if type(node).__name__ == "_TapBackward" else None


def _walk(root: Any, stop: Callable[[Any], bool], left_out: set[Any]) -> Iterator[Any]:
    seen, stack = {None, root, *left_out}, [] if root is None else [root]
    while stack:
        yield (node := stack.pop())
        if not stop(node):
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    stack.append(child)


def _moves_first_dim(node: Any) -> bool:
    if hasattr(type(node), "_saved_dim"):
        ndim = len(node._input_metadata[0].shape)
        return node._saved_dim in (0, -ndim, 2**64 - ndim)  # negative dimensions come back unsigned
    if type(node).__name__ == "IndexBackward0":
        first = node._saved_indices[0]
        in_order = torch.arange(node._saved_self_sym_sizes[0])
        return first is not None and (first.dtype == torch.bool or not torch.equal(first.flatten().cpu(), in_order))
    return True
