"""The batches that a private loader has handed out. Each pays for one step, once."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, strided
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core import nested
from privacy.core.sampler import BatchPosition
from privacy.errors import PrivacyError
from privacy.tracing import packed, provenance
from privacy.tracing.layouts import Examples

if TYPE_CHECKING:
    from privacy.tracing.penalty import Penalty

NO_FRESH_BATCH = (
    "The model got no fresh batch from the loader that make_private returned, and the accounting holds only for "
    "those. Iterate over that loader rather than the old one, and take one step for each batch. Train on public "
    "data inside `with optimizer.public():`."
)
TWO_BATCHES = (
    "Gradients from two batches were gathered for one step. A record can be in both, which the accounting doesn't "
    "cover. Step after each batch (or zero_grad() to drop it); to save memory, raise the batch size and split batches "
    "with BatchMemoryManager."
)


@dataclass(eq=False)
class IssuedBatch:
    examples: Examples
    place: BatchPosition
    followed: provenance.Followed
    placeholder: bool  # the sample was empty, and the loop was given a record that must contribute nothing
    padded: bool = False  # the shape of an example depends on the others in its batch
    users: Tensor | None = None  # each example's user, numbered from 0, where users are the unit
    parts_tell_size: bool = False  # the number of parts of its batch follows the secret size of that
    spent: bool = False
    guessed: bool = False  # the model's inputs fitted another waiting batch as well
    held: list[tuple[Tensor, int]] = field(default_factory=list)  # its tensors and their versions, until it is spent
    records: list[int] = field(default_factory=list)  # their indices in the data set
    identity: object = field(default_factory=object)  # shared with its reissue for a comparison
    copy: Any = None  # of the batch as it was issued, if its step is to be compared with the validated loss
    penalty: "Penalty | None" = None  # the validated loss's, from before the loop read any value of this batch

    def spend(self) -> None:
        self.spent = True
        self.let_go()

    def let_go(self) -> None:
        self.held, self.copy, self.penalty = [], None, None
        self.followed.end()

    def gave(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the batch's, a view of one, or a copy on any device and of any type."""
        if tensor.layout != strided:
            return False
        intact = [own for own, version in self.held if own._version == version]
        same = self.followed.with_copies(intact)
        return any(own.untyped_storage() is tensor.untyped_storage() for own in same) or any(
            own.numel() == tensor.numel() and own.to(tensor).flatten().equal(tensor.detach().flatten())
            for own in intact
        )

    def fits(self, inputs: list[Tensor], batch_dim: int) -> bool:
        nodes = self.examples.nodes
        return any(
            (tensor.ndim > batch_dim and tensor.shape[batch_dim] == self.examples.count)
            or (nodes is not None and tensor.shape[:1] == nodes.shape)
            or packed.are_batch_sizes(tensor, inputs, self.examples.count)
            for tensor in inputs
        ) or (batch_dim == 0 and len(self.widths(inputs)) > 1)

    def widths(self, inputs: list[Tensor]) -> set[int]:
        """The batch's size, and any larger one at which every input is one of the batch's, flattened."""
        larger = {len(tensor) for tensor in inputs if tensor.ndim and len(tensor) % self.examples.count == 0}
        return {self.examples.count} | {
            width for width in larger if all(self._flattened(one) for one in inputs if one.shape[:1] == (width,))
        }

    def _flattened(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the batch's with its first two dimensions joined, as several views of each are."""
        return any(
            own.ndim > 1
            and len(own) == self.examples.count
            and tensor.shape == (len(own) * own.shape[1], *own.shape[2:])
            and own.to(tensor).flatten(0, 1).allclose(tensor.detach(), rtol=0, atol=0, equal_nan=True)
            for own, _ in self.held
        )


class IssuedBatches:
    def __init__(self, hide_generators: Callable[[bool], None] = lambda _: None, *, banded: bool = False) -> None:
        self.hide_generators = hide_generators  # to be called before a forward pass on a draw
        self._by_storage = WeakIdKeyDictionary()
        self._latest: deque[IssuedBatch] = deque(maxlen=2)  # a loop may fetch one batch ahead
        self._banded = banded
        self._seen_ahead = self._guessed_ahead = False  # that the loop fetches a batch before the last one's step
        self._shared = WeakIdKeyDictionary()  # memory that more than one batch has used, such as a constant's
        self.open_passes: dict[int, IssuedBatch] = {}  # by epoch, the latest batch of each pass that hasn't ended
        self.keeps_copies: Callable[[], bool] = lambda: False

    def issue(
        self, batch: Any, count: int, place: BatchPosition, *, placeholder: bool = False, padded: bool = False
    ) -> IssuedBatch:
        examples = _examples(batch, count)
        copy = nested.replace(nested.copied(batch), torch.clone) if self.keeps_copies() else None
        draw = IssuedBatch(examples, place, provenance.Followed(), placeholder, padded, copy=copy)
        for tensor in nested.tensors(batch):
            if tensor.layout == strided and not tensor.is_inference():
                if self._by_storage.get(tensor.untyped_storage(), draw) is not draw:
                    self._shared[tensor.untyped_storage()] = True
                self._by_storage[tensor.untyped_storage()] = draw
                draw.held.append((tensor, tensor._version))
        if len(self._latest) == self._latest.maxlen:
            self._latest[0].let_go()  # or one that is never stepped on would stay alive
        draw.followed.begin(batch)
        self.open_passes[place.epoch] = draw
        self._latest.append(draw)
        return draw

    def let_go(self) -> None:
        provenance.follow_past_steps(False)
        for draw in self._latest:
            draw.let_go()

    def has_issued(self) -> bool:
        return bool(self._latest)

    def waiting(self) -> list[IssuedBatch]:
        return [draw for draw in self._latest if not draw.spent]

    def size_shared_by(self, inputs: list[Tensor], batch_dim: int) -> int | None:
        """That of the latest batch to have had its step, if `inputs` have it too."""
        spent = [draw for draw in self._latest if draw.spent][-1:]
        return next((draw.examples.count for draw in spent if draw.fits(inputs, batch_dim)), None)

    def gave_only_once(self, tensor: Tensor) -> bool:
        """Whether `tensor` is in the memory of a batch, which no constant shares."""
        return self.source(tensor) is not None and tensor.untyped_storage() not in self._shared

    def has_copy(self, tensor: Tensor) -> bool:
        """Whether `tensor` is in a batch's memory, or has a waiting one's features. Labels can agree by chance."""
        is_features = tensor.is_floating_point() and tensor.ndim > 1 and tensor.shape[1:].numel() > 1
        return self.gave_only_once(tensor) or (is_features and any(draw.gave(tensor) for draw in self._latest))

    def source(self, tensor: Tensor) -> IssuedBatch | None:
        return self._by_storage.get(tensor.untyped_storage()) if tensor.layout == strided else None

    def match(self, inputs: list[Tensor], batch_dim: int) -> IssuedBatch | str:
        """The draw that a forward pass on `inputs` belongs to, or why there is none.

        The loader's own tensors are known by their memory. Copies are known by their values. Once the loop has
        transformed them, the inputs are taken for an unspent batch of their size.
        """
        exact = list(dict.fromkeys(filter(None, map(self.source, inputs))))[:1]
        if len({self.source(one) for one in inputs if self.gave_only_once(one)}) > 1:
            return TWO_BATCHES
        recent = [draw for draw in reversed(self._latest) if draw.place.epoch == self._latest[-1].place.epoch]
        fresh = [draw for draw in exact or recent if not draw.spent]
        if not fresh:
            return NO_FRESH_BATCH
        fitting = [draw for draw in fresh if draw.fits(inputs, batch_dim)]
        if not fitting:
            return (
                f"One call of the model got no input with the batch's size along dimension {batch_dim}. For a "
                "discriminator, draw as many fakes as the batch has records, len(x). Don't join fakes or views into "
                "one input, where their order can't be known: call the model once for each augmented view, and once "
                "for the fakes. Otherwise, pass it the whole batch from the loader that make_private returned. To save "
                "memory, use BatchMemoryManager. If examples lie along dimension 1, set batch_first=False."
            )
        if len(fitting) > 1:
            given = {draw: sum(map(draw.gave, inputs)) for draw in fitting}
            fitting = [draw for draw in fitting if given[draw] == max(given.values())]
        if len(fitting) > 1:
            return self._guess(*fitting)
        self._seen_ahead |= fitting == recent[1:]
        return fitting[0]

    def has_companion(self, draw: IssuedBatch) -> bool:
        """Whether another pass runs beside `draw`'s, as in zip(loader, loader), with a batch that awaits its step."""
        others = (latest for epoch, latest in self.open_passes.items() if epoch != draw.place.epoch)
        return draw.place.epoch in self.open_passes and any(one.held for one in others)

    def _guess(self, later: IssuedBatch, earlier: IssuedBatch) -> IssuedBatch | str:
        """The earlier was skipped, unless it opens the pass or the loop fetches ahead."""
        # A wrong guess would let a record count twice.
        order_counts = self._banded or later.parts_tell_size or max(later.place.parts, earlier.place.parts) > 1
        if later.placeholder != earlier.placeholder or (order_counts and not self._seen_ahead):
            return (
                "Two batches are waiting, and there is no telling which one the model got. Step on each in turn, or "
                "leave the batch as it is and transform it in the data set or the model."
            )
        self._guessed_ahead |= earlier.place.batch == 0
        found = earlier if self._seen_ahead or self._guessed_ahead else later
        found.guessed = True
        return found


def _examples(batch: Any, count: int) -> Examples:
    graph = next(iter(nested.graphs(batch)), None)
    if graph is None:
        return Examples(count, packed=[*map(packed.sample_index, packed.sequences(batch, count))])
    if hasattr(type(graph), "node_types"):
        raise PrivacyError("Heterogeneous graphs (HeteroData) aren't supported. Convert them with to_homogeneous().")
    nodes, edge_index = graph.batch, graph.edge_index
    if nodes is None or getattr(graph, "num_graphs", None) != count:
        raise PrivacyError(
            "A batch of graphs must be a PyG Batch with one graph for each record: use PyG's DataLoader."
        )
    if edge_index is not None and not nodes[edge_index[0]].equal(nodes[edge_index[1]]):
        raise PrivacyError("An edge joins two graphs of a batch. Check that each graph's edge_index fits its nodes.")
    return Examples(count, nodes.cpu().clone(), None if edge_index is None else edge_index.cpu().clone())
