"""The baselines that optimise a relaxed graph: DLG (arXiv 1906.08935) and TabLeak (arXiv 2210.01785)."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch_geometric.data import Data

from attacks.graph.limits import Limits
from attacks.graph.reading.convolutions import Convolution
from attacks.graph.reading.gradients import checked
from attacks.graph.reading.probing import Layers
from attacks.graph.reconstruction import Reconstruction
from attacks.graph.replay import Client, Replay
from attacks.graph.schema import FeatureSchema, UnattackableError
from privacy.errors import require_choice, require_count, require_positive

MOST_NODES = 500


def dlg(
    model: nn.Module,
    gradients: Mapping[str, Tensor],
    schema: FeatureSchema,
    sizes: Sequence[int],
    *,
    runs: int = 1,
    steps: int = 300,
    rate: float = 0.3,
    optimizer: str = "adam",
    distance: str = "cosine",
    time_limit: float = 60,
    local_steps: int = 1,
    lr: float | None = None,
) -> Reconstruction:
    """Fit soft features, edges and labels to `gradients` under a cross-entropy, then round them.

    Unlike `grain`, it must be told the number of nodes in each graph, `sizes`. With several `runs` it is TabLeak: their
    nodes are aligned, and the median is taken. `stopped` is "no_fit" or "time_limit", since it proves nothing.

    With several `local_steps`, `gradients` is the weights that the client was sent less those it returned. That is
    matched as one gradient, taken halfway along those steps. Only the squared distance needs their learning rate, `lr`.
    """
    started, limits = time.perf_counter(), Limits(require_positive("time_limit", time_limit), float("inf"))
    require_choice("optimizer", optimizer, ["adam", "lbfgs"])
    require_choice("distance", distance, ["cosine", "squared"])
    require_positive("rate", rate)
    if not 0 < sum(require_count("Each of sizes", size) for size in sizes) <= MOST_NODES:
        raise ValueError(f"sizes must add up to between 1 and {MOST_NODES} nodes.")
    if getattr(schema, "edge_fields", None):
        raise UnattackableError("The baselines don't recover edge features. GRAIN does.")
    if require_count("local_steps", local_steps) > 1 and lr is None and distance == "squared":
        raise ValueError("After local steps, distance='squared' needs their lr. Give it, or use distance='cosine'.")
    scale = 1 if lr is None or local_steps == 1 else local_steps * require_positive("lr", lr)
    halfway = Replay(model, gradients, schema, Client(local_steps, lr, len(sizes))).halfway()
    relaxed, tries = _Relaxed(Layers(halfway, schema), gradients, scale, schema, sizes, distance), []
    for seed in range(require_count("runs", runs)):
        tries.append(relaxed.fit(seed, require_count("steps", steps), rate, optimizer, limits))
        if limits.expired:
            break
    _, best, _ = min(tries, key=lambda one: one[0])
    apart = 1e6 * (relaxed.batch[:, None] != relaxed.batch)
    orders = [linear_sum_assignment(torch.cdist(best, x) + apart)[1] for _, x, _ in tries]
    x = torch.stack([x[order] for (_, x, _), order in zip(tries, orders, strict=True)]).median(0).values
    links = torch.stack([a[order][:, order] for (*_, a), order in zip(tries, orders, strict=True)]).median(0).values
    for name, part in schema.columns.items():
        own = x[:, part]
        x[:, part] = own > 0.5 if name in schema.multi_hot else F.one_hot(own.argmax(1), own.shape[1])
    graphs = [
        Data(x=schema.standardised(x[own]), edge_index=(links[own][:, own] > 0.5).nonzero().T)
        for own in torch.arange(len(x)).split(list(sizes))
    ]
    stopped = "time_limit" if limits.expired else "no_fit"
    nodes, labels = x.unique(dim=0, return_inverse=True)
    stars = {(int(own), *labels[near > 0.5].sort().values.tolist()) for own, near in zip(labels, links, strict=True)}
    seconds = time.perf_counter() - started
    return Reconstruction(stopped, x.any(0), schema.standardised(nodes), sorted(stars), graphs, seconds=seconds)


class _Relaxed:
    def __init__(
        self,
        layers: Layers,
        gradients: Mapping[str, Tensor],
        scale: float,
        schema: FeatureSchema,
        sizes: Sequence[int],
        distance: str,
    ) -> None:
        self._layers, self._schema, self._distance = layers, schema, distance
        given = checked(layers, gradients)
        self._parameters = [parameter.requires_grad_() for parameter in given]
        self._target = torch.cat([one.flatten() for one in given.values()]).float() / scale
        bias = given.get(getattr(layers.calls[-1].module, "bias", None), torch.zeros(1)).float()  # type: ignore[arg-type]
        bias = torch.cat([-bias, bias]) if len(bias) == 1 and bias.any() else bias
        self._hint = -3 * F.normalize(bias, dim=0)  # the last bias's gradient is lowest at the label (iDLG)
        self.batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(list(sizes)))
        self._allowed = (self.batch[:, None] == self.batch).fill_diagonal_(False)
        self._links = self._allowed.float()
        for conv in layers.convs:
            conv.module.forward = partial(self._convolve, conv)

    def _convolve(self, conv: Convolution, x: Tensor, *_: Any, **__: Any) -> Tensor:
        senders, count = conv.prepare(x, self._links.sum(1)), len(x)
        members = torch.cat([torch.arange(count)[:, None], torch.arange(count).expand(count, -1)], 1)
        weights = conv.weights(senders.keys[members], F.pad(self._links, (1, 0), value=1))
        sums = weights[..., :1] * senders.messages + weights[..., 1:] @ senders.messages
        return conv.finish(sums.transpose(0, 1), x)

    def _outputs(self, features: Tensor, links: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._schema.columns.items()
        x = torch.cat(
            [
                features[:, p].sigmoid() if name in self._schema.multi_hot else features[:, p].softmax(1)
                for name, p in parts
            ],
            1,
        )
        self._links = (links + links.T).sigmoid() * self._allowed
        logits = self._layers.call(self._schema.standardised(x), torch.zeros(2, 0, dtype=torch.long), self.batch)
        logits = logits.unsqueeze(-1).flatten(1)
        return x, logits if logits.shape[1] > 1 else F.pad(logits, (1, 0))

    def fit(self, seed: int, steps: int, rate: float, kind: str, limits: Limits) -> tuple[float, Tensor, Tensor]:
        """The least distance reached, and the soft features and edges there."""
        draw, count = partial(torch.randn, generator=torch.Generator().manual_seed(seed)), len(self.batch)
        features, links = (
            draw(count, self._schema.width),
            0.3 * draw(count, count) - 0.5 * torch.tensor(count / 2).log(),
        )
        for name in self._schema.multi_hot:
            features[:, self._schema.columns[name]] -= 4
        labels = 0.1 * draw(self._outputs(features, links)[1].shape) + self._hint
        free = [one.requires_grad_() for one in (features, links, labels)]
        if self._distance == "cosine" and len(labels) == 1 and self._hint.any():
            free.pop()  # the label only scales one graph's gradient, so rounding errors alone would move it
        optimizer = torch.optim.Adam(free, rate) if kind == "adam" else torch.optim.LBFGS(free, rate, max_iter=1)
        best = (float("inf"), features.detach(), links.detach())

        @torch.enable_grad()
        def closure() -> Tensor:
            nonlocal best
            x, logits = self._outputs(features, links)
            loss = F.cross_entropy(logits, labels.softmax(1))
            own = torch.autograd.grad(loss, self._parameters, create_graph=True, materialize_grads=True)
            flat = torch.cat([one.flatten() for one in own])
            if self._distance == "cosine":
                gap = 1 - F.cosine_similarity(flat, self._target, 0, 1e-20)
            else:
                gap = (flat - self._target).square().sum() / (self._target.square().sum() or 1)
            if gap.item() < best[0]:
                best = (gap.item(), x.detach(), self._links.detach())
            optimizer.zero_grad()
            gap.backward(inputs=free)
            return gap

        for _ in range(steps):
            if not optimizer.step(closure).isfinite() or limits.expired:
                break
        return best
