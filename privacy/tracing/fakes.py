"""Passes of a private model on what another model made, as a GAN's generator trains through its discriminator."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from privacy.core import nested
from privacy.errors import PrivacyError
from privacy.tracing import provenance
from privacy.tracing.batches import IssuedBatches
from privacy.tracing.fallback import Private
from privacy.tracing.graph import Graph, saved_by
from privacy.tracing.shared import StandIn
from privacy.tracing.tracked import Tracked

OUTSIDE_PARAMETER = (
    "A trainable parameter of shape {} is in the loss, but not in the module, so its gradient can't be clipped. Make "
    "it a part of the module, or freeze it. If it is a generator's, detach the fakes on which this "
    "model trains, and train the generator on inputs and labels that you draw yourself."
)
_GOT_BATCH = (
    "Another model is being trained through the private one on a private batch, such as on its labels. Its gradient "
    "carries no noise, so ε doesn't cover it. Draw a generator's inputs and labels yourself."
)
_GOT_SIZE = (
    "Another model is being trained through the private one on as many inputs as each batch has records. That number "
    "is secret, so ε doesn't cover that model. For a generator's own step, draw a fixed number of new fakes."
)
_REPORTED = "A generator, or other model trained through this one"
_UNSEEN = "ε covers it only if it saw nothing of the batches, not even their sizes, which the engine can't always tell"
_SEEN = "ε doesn't cover it: it was seen to get private batches or their sizes"
_COINCIDENCES = 2  # a fixed number of fakes is the batch's size now and then


@dataclass(frozen=True)
class Origin:
    """Of a pass's inputs: the parameters of other models that made them, and whether a private batch went in too."""

    parameters: list[Tensor]
    has_batch: bool

    @classmethod
    def of(cls, inputs: list[Tensor], names: Callable[[], dict[Tensor, str]], draws: IssuedBatches) -> "Origin":
        graphs = [Graph(one) for one in inputs if one.grad_fn is not None and not isinstance(one, Tracked)]
        leaves = (leaf for graph in graphs for leaf in graph.leaves if isinstance(leaf, nn.Parameter))
        own = names() if graphs else {}
        found = [leaf for leaf in dict.fromkeys(leaves) if not isinstance(leaf, Private | StandIn) and leaf not in own]
        nodes = [node for graph in graphs for node in graph.nodes]
        is_marked = any(provenance.mark_on(node) == provenance.USES_BATCH for node in nodes)
        has_batch = is_marked or any(map(provenance.is_followed, inputs))
        return cls([*found], has_batch or (bool(found) and any(_has_saved_batch(node, draws) for node in nodes)))

    @property
    def generator(self) -> list[Tensor]:
        return [] if self.has_batch else self.parameters


def _has_saved_batch(node: Any, draws: IssuedBatches) -> bool:
    """`Variable(x)` and `torch.tensor(x)` aren't followed, but a layer saves its input."""
    try:
        return any(map(draws.has_copy, nested.operands(saved_by(node))))
    except RuntimeError:  # a backward pass has freed them
        return False


def is_of_fakes_alone(graph: Graph) -> bool:
    if not all(call.generator for call in graph.calls):
        return False
    if any(map(provenance.mark_on, graph.nodes)):
        raise PrivacyError(
            "This loss is on another model's output, and uses the private batch too, so that model's gradient would "
            "carry no noise. Draw a generator's inputs and labels yourself. To train this model, pass fakes.detach()."
        )
    return True


class GeneratorPasses:
    """A backward pass on fakes alone is taken for the generator's, and gives the private model nothing.

    It may have been the discriminator's, with fakes that weren't detached. Then the generator takes no step after it.
    """

    def __init__(self) -> None:
        self._versions: dict[Tensor, int] = {}
        self.were_seen = False
        self.settings: dict[str, str] = {}  # for the report
        self.sizes_are_secret = False
        self._sizes: set[int] = set()  # of passes that were as large as their batch

    def saw(self, *, batch: bool = False, size: int | None = None) -> None:
        """A pass that trains another model, perhaps on a private batch, or on inputs of its `size`."""
        self.were_seen = True
        self.settings.setdefault(_REPORTED, _UNSEEN)
        self._sizes |= {size} if size and self.sizes_are_secret else set()
        if batch or (size and len(self._sizes) > _COINCIDENCES):
            self.settings[_REPORTED] = _SEEN
            warnings.warn(_GOT_BATCH if batch else _GOT_SIZE, stacklevel=2)

    def note(self, generator: list[Tensor]) -> None:
        self._versions = {parameter: parameter._version for parameter in generator}

    def backward(self, graph: Graph, gradient: Tensor | None, retain_graph: bool) -> None:
        self.note(generator := [parameter for call in graph.calls for parameter in call.generator])
        self.saw(size=graph.calls[0].draw.examples.count)
        torch.autograd.backward(graph.loss, gradient, retain_graph=retain_graph, inputs=generator)

    def require_stepped(self) -> None:
        versions, self._versions = self._versions, {}
        if versions and all(parameter._version == version for parameter, version in versions.items()):
            raise PrivacyError(
                "A backward() on another model's output alone was taken for that model's, and gave this one no "
                "gradient. To train this one on fakes, pass fakes.detach(). After a generator's pass, call "
                "optimizer.zero_grad()."
            )
