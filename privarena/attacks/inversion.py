"""Gradient inversion in a run: test graphs play the clients, and what is recovered is scored against them."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from scipy.stats import binomtest, t
from torch import Tensor, nn

from privacy.accounting import accountant
from privacy.accounting.events import Event
from privacy.accounting.rounding import round_up
from privacy.errors import require_choice, require_count, require_positive
from privarena.api import Attack, AttackResult, Release, SharedGradient
from privarena.attacks.federation import LocalTraining, client_model, observed
from privarena.errors import NotApplicableError, UsageError
from privarena.tasks.classification import ModelTask

if TYPE_CHECKING:
    from attacks.graph import FeatureSchema, Reconstruction

_SIZES = {"1-15": range(1, 16), "16-25": range(16, 26), "26+": range(26, 10**6)}
_GALLERY = 4


@dataclass(frozen=True)
class ServerView:
    """What the server has: the model, the features' schema, and each client's gradient with the sizes of its graphs."""

    model: nn.Module
    schema: "FeatureSchema"
    are_molecules: bool
    clients: list[tuple[dict[str, Tensor], list[int]]]
    noise_multiplier: float = 0.0


@dataclass(frozen=True, kw_only=True)
class _Inversion(Attack):
    """Each of `clients` holds `batch` graphs, and answers `rounds` times at the "initial" or "trained" `weights`.

    `local_steps`, `local_lr`, `local_batch`, `labelled` and `dropout` are those of its `LocalTraining`.
    """

    reads: ClassVar[str] = "gradient"
    clients: int
    batch: int
    rounds: int
    weights: str
    time_limit: float
    delta: float
    local_steps: int = 1
    local_lr: float = 0.01
    local_batch: int | None = None
    labelled: float | None = None
    dropout: bool | None = None

    @property
    def _training(self) -> LocalTraining:
        return LocalTraining(self.local_steps, self.local_lr, self.local_batch, self.labelled, self.dropout)

    def invert(self, view: ServerView, given: dict[str, Tensor], sizes: list[int]) -> "Reconstruction":
        raise NotImplementedError

    def check(self, task: ModelTask) -> None:
        if task.source is None or task.source.schema is None:
            raise NotApplicableError("This attack recovers graphs, and needs a data set of them, such as data=nci.")
        require_choice("attack.weights", self.weights, ["initial", "trained"])
        require_count("attack.rounds", self.rounds)
        require_positive("attack.time_limit", self.time_limit)
        wanted = require_count("attack.clients", self.clients) * require_count("attack.batch", self.batch)
        if wanted > len(task.data.test):
            raise UsageError(
                f"attack.clients × attack.batch is {wanted}, and the clients share {len(task.data.test)} test graphs. "
                "Lower one of them, or raise data.test_size."
            )
        self._check_training()
        model = client_model(task.new_model(), self._training)
        view = ServerView(model, task.source.schema, bool(task.source.elements), [])
        self.invert(view, {name: torch.zeros_like(one) for name, one in model.named_parameters()}, [1])

    def _check_training(self) -> None:
        require_count("attack.local_steps", self.local_steps)
        require_positive("attack.local_lr", self.local_lr)
        if self.labelled is not None and require_positive("attack.labelled", self.labelled) > 1:
            raise UsageError(f"attack.labelled is a share of the nodes, 1 at most; got {self.labelled}.")
        if not isinstance(self.dropout, bool | None):
            raise UsageError(f"attack.dropout must be true, false or null; got {self.dropout!r}.")
        size = self.batch if self.local_batch is None else require_count("attack.local_batch", self.local_batch)
        if not size <= self.batch <= size * self.local_steps:
            raise UsageError(
                f"A client's attack.batch={self.batch} graphs must fill one step of attack.local_batch={size}, and all "
                f"be used within attack.local_steps={self.local_steps}. Change one of them."
            )

    def side_knowledge(self, release: Release, task: ModelTask) -> ServerView:
        source: Any = task.source
        model = (task.new_model() if self.weights == "initial" else release.content.model).eval()
        shared, clients, noise = SharedGradient(model, release.content.make_private), [], 0.0
        for own in self._clients(task):
            given, noise = observed(shared, own, self.rounds, task.device, self._training)
            clients.append((given, [len(graph.x) for graph in own.features]))
        return ServerView(client_model(model, self._training), source.schema, bool(source.elements), clients, noise)

    def guess(self, release: Release, knowledge: ServerView) -> tuple[list["Reconstruction"], float]:
        return [self.invert(knowledge, *client) for client in knowledge.clients], knowledge.noise_multiplier

    def score(self, guesses: tuple[list["Reconstruction"], float], task: ModelTask) -> AttackResult:
        from attacks.graph import score_batch, score_leak
        from privarena.attacks.drawings import drawing

        assert task.source is not None and task.source.schema is not None  # noqa: PT018
        (recovered, noise), scores, leaks, gallery = guesses, list[dict[str, Any]](), [], list[dict[str, Any]]()
        schema, parts = task.source.schema, list[dict[str, float]]()
        for own, reconstruction in zip(self._clients(task), recovered, strict=True):
            graphs: Any = own.features
            present, named = (
                schema.unstandardised(torch.cat([graph.x for graph in graphs])).any(0),
                reconstruction.values,
            )
            parts.append(asdict(score_leak(graphs, reconstruction, schema)))
            leaks.append(float(named[present].float().mean() - named[~present].float().mean().nan_to_num()))
            for truth, (guess, score) in zip(graphs, score_batch(graphs, reconstruction.graphs, schema), strict=True):
                scores.append(asdict(score) | {"size": len(truth.x)})
                if len(gallery) < _GALLERY:
                    pair = [graph and drawing(graph, task.source) for graph in (truth, guess)]
                    gallery.append({"true": pair[0], "found": pair[1], "exact": score.exact})
        epsilon = accountant.epsilon([Event(1.0, noise, self.rounds * self.local_steps)], self.delta).epsilon
        groups = {name: [one for one in scores if one["size"] in sizes] for name, sizes in _SIZES.items()}
        metrics = {
            **_summary(scores),
            **_mean("feature_leakage", [max(leak, 0) for leak in leaks]),
            "by_size": {name: _summary(own) for name, own in groups.items() if own},
            "stopped": dict(Counter(one.stopped for one in recovered)),
            "unique": float(np.mean([one.unique is True for one in recovered])),
            "likely": float(np.mean([one.likely for one in recovered])),
            "leaked": {key: float(np.mean([one[key] for one in parts])) for key in parts[0]},
            "reasons": dict(Counter(one.reason for one in recovered if one.reason).most_common()),
            "seconds_per_client": round(float(np.mean([one.seconds for one in recovered])), 3),
            "update_epsilon": round_up(epsilon) if epsilon < math.inf else None,
            "gallery": gallery,
        }
        return AttackResult("inversion", metrics=metrics)

    def _clients(self, task: ModelTask) -> list[Any]:
        return [
            task.data.test.take(range(start, start + self.batch))
            for start in range(0, self.clients * self.batch, self.batch)
        ]


@dataclass(frozen=True, kw_only=True)
class Grain(_Inversion):
    """`prior` uses what is usual in molecules, where the graphs are molecules."""

    prior: bool

    def invert(self, view: ServerView, given: dict[str, Tensor], sizes: list[int]) -> "Reconstruction":
        from attacks.graph import MOLECULES, grain

        prior = MOLECULES if self.prior and view.are_molecules else None
        client: dict[str, Any] = {"local_steps": self.local_steps, "lr": self.local_lr, "graph_count": len(sizes)}
        return grain(view.model, given, view.schema, time_limit=self.time_limit, prior=prior, **client)


@dataclass(frozen=True, kw_only=True)
class Dlg(_Inversion):
    """It alone is told the sizes of the graphs."""

    runs: int
    steps: int
    rate: float
    optimizer: str
    distance: str

    def invert(self, view: ServerView, given: dict[str, Tensor], sizes: list[int]) -> "Reconstruction":
        from attacks.graph import dlg

        own = {key: getattr(self, key) for key in ("runs", "steps", "rate", "optimizer", "distance", "time_limit")}
        return dlg(view.model, given, view.schema, sizes, local_steps=self.local_steps, lr=self.local_lr, **own)


def _summary(scores: list[dict[str, Any]]) -> dict[str, Any]:
    hits = sum(one["exact"] for one in scores)
    interval = [float(end) for end in binomtest(hits, len(scores)).proportion_ci(method="wilson")]
    found = {"graphs": len(scores), "exact": hits / len(scores), "exact_interval": interval}
    for key in [key for key in scores[0] if key not in ("exact", "size")]:
        found |= _mean(key, [one[key] for one in scores])
    return found


def _mean(key: str, values: list[float]) -> dict[str, Any]:
    """With Student's 95% interval."""
    mean, count = float(np.mean(values)), len(values)
    reach = float(t.ppf(0.975, count - 1) * np.std(values, ddof=1) / count**0.5) if count > 1 else 1.0
    return {key: mean, f"{key}_interval": [max(mean - reach, 0.0), min(mean + reach, 1.0)]}
