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
from privarena.errors import NotApplicableError, UsageError
from privarena.federation import observed
from privarena.parts import Sharing, Task

if TYPE_CHECKING:
    from attacks.graph import Reconstruction

_SIZES = {"1-15": range(1, 16), "16-25": range(16, 26), "26+": range(26, 10**6)}
_GALLERY = 4


@dataclass(frozen=True, kw_only=True)
class _Inversion:
    """Each of `clients` holds `batch` graphs, and answers `rounds` times at the "initial" or "trained" `weights`."""

    reads: ClassVar[str] = "gradient"
    clients: int
    batch: int
    rounds: int
    weights: str
    time_limit: float
    delta: float

    def invert(self, model: nn.Module, given: dict[str, Tensor], sizes: list[int], task: Task) -> "Reconstruction":
        raise NotImplementedError

    def check(self, task: Task) -> None:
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
        model = task.new_model().eval()
        self.invert(model, {name: torch.zeros_like(one) for name, one in model.named_parameters()}, [1], task)

    def run(self, release: Sharing, task: Task) -> dict[str, Any]:
        from attacks.graph import score_batch
        from privarena.drawings import drawing

        assert task.source is not None and task.source.schema is not None  # noqa: PT018
        model = (task.new_model() if self.weights == "initial" else release.model).eval()
        scores, leaks, found, gallery = list[dict[str, Any]](), [], [], list[dict[str, Any]]()
        for start in range(0, self.clients * self.batch, self.batch):
            own = task.data.test.take(range(start, start + self.batch))
            graphs: Any = own.features
            given, noise = observed(Sharing(model, release.make_private), own, self.rounds, task.device)
            found.append(self.invert(model, given, [len(graph.x) for graph in graphs], task))
            present, named = torch.cat([graph.x for graph in graphs]).any(0), found[-1].values
            leaks.append(float(named[present].float().mean() - named[~present].float().mean().nan_to_num()))
            for truth, (guess, score) in zip(
                graphs, score_batch(graphs, found[-1].graphs, task.source.schema), strict=True
            ):
                scores.append(asdict(score) | {"size": len(truth.x)})
                if len(gallery) < _GALLERY:
                    pair = [graph and drawing(graph, task.source) for graph in (truth, guess)]
                    gallery.append({"true": pair[0], "found": pair[1], "exact": score.exact})
        epsilon = accountant.epsilon([Event(1.0, noise, self.rounds)], self.delta).epsilon
        groups = {name: [one for one in scores if one["size"] in sizes] for name, sizes in _SIZES.items()}
        return {
            **_summary(scores),
            **_mean("feature_leakage", [max(leak, 0) for leak in leaks]),
            "by_size": {name: _summary(own) for name, own in groups.items() if own},
            "stopped": dict(Counter(one.stopped for one in found)),
            "unique": float(np.mean([one.unique is True for one in found])),
            "seconds_per_client": round(float(np.mean([one.seconds for one in found])), 3),
            "update_epsilon": round_up(epsilon) if epsilon < math.inf else None,
            "gallery": gallery,
        }


@dataclass(frozen=True, kw_only=True)
class Grain(_Inversion):
    """`prior` uses what is usual in molecules, where the graphs are molecules."""

    prior: bool

    def invert(self, model: nn.Module, given: dict[str, Tensor], sizes: list[int], task: Task) -> "Reconstruction":
        from attacks.graph import MOLECULES, grain

        source: Any = task.source
        prior = MOLECULES if self.prior and source.elements else None
        return grain(model, given, source.schema, time_limit=self.time_limit, prior=prior)


@dataclass(frozen=True, kw_only=True)
class Dlg(_Inversion):
    """It alone is told the sizes of the graphs."""

    runs: int
    steps: int
    rate: float
    optimizer: str
    distance: str

    def invert(self, model: nn.Module, given: dict[str, Tensor], sizes: list[int], task: Task) -> "Reconstruction":
        from attacks.graph import dlg

        source: Any = task.source
        own = {key: getattr(self, key) for key in ("runs", "steps", "rate", "optimizer", "distance", "time_limit")}
        return dlg(model, given, source.schema, sizes, **own)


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
