"""Passes of a private model on what another model made, as a GAN's generator trains through its discriminator."""

import torch
from torch import Tensor, nn

from privacy.errors import PrivacyError
from privacy.tracing import provenance
from privacy.tracing.fallback import Private
from privacy.tracing.graph import Graph
from privacy.tracing.shared import StandIn


def outside_parameters(inputs: list[Tensor], names: dict[Tensor, str]) -> list[Tensor]:
    """Those of other models that `inputs` were computed from."""
    leaves = (leaf for one in inputs if one.grad_fn is not None for leaf in Graph(one).leaves)
    found = (leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and not isinstance(leaf, Private | StandIn))
    return [leaf for leaf in dict.fromkeys(found) if leaf not in names]


def is_of_fakes_alone(graph: Graph) -> bool:
    return all(call.generator for call in graph.calls) and not any(map(provenance.mark_on, graph.nodes))


class GeneratorPasses:
    """A backward pass on fakes alone is taken for the generator's, and gives the private model nothing.

    It may have been the discriminator's, with fakes that weren't detached. Then the generator takes no step after it.
    """

    def __init__(self) -> None:
        self._versions: dict[Tensor, int] = {}

    def note(self, generator: list[Tensor]) -> None:
        self._versions = {parameter: parameter._version for parameter in generator}

    def backward(self, graph: Graph, gradient: Tensor | None, retain_graph: bool) -> None:
        self.note(generator := [parameter for call in graph.calls for parameter in call.generator])
        torch.autograd.backward(graph.loss, gradient, retain_graph=retain_graph, inputs=generator)

    def require_stepped(self) -> None:
        versions, self._versions = self._versions, {}
        if versions and all(parameter._version == version for parameter, version in versions.items()):
            raise PrivacyError(
                "A backward() on another model's output alone was taken for that model's, and gave this one no "
                "gradient. To train this one on fakes, pass fakes.detach(). After a generator's pass, call "
                "optimizer.zero_grad()."
            )
