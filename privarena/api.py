"""The five interfaces of a run. For a `Task`, a `Defense` makes a `Release`, which an `Attack` reads to give an
`AttackResult`. docs/own.md has an example of each."""

import hashlib
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from privacy.files import read_json

if TYPE_CHECKING:
    import torch

    from privacy import Report
    from privacy.accounting.audits import Audit
    from privarena.data.records import Records

LANGUAGE_MODEL, TEXT = "language model", "text"  # kinds of release, beside "model", "gradient" and "samples"


@dataclass(frozen=True)
class Setup:
    """What the runner gives the function that `data.task` names, to build a task from.

    Attributes:
        source: what `data._target_` returned. It has a `fingerprint` of its contents, and `notes` for the result.
        sizes: those of `data.train_size`, `test_size`, `held_out` and `planted` that are set.
        new_model: builds `model`, with the same weights each time. Keywords reach its function if it asks for them.
        title: names the job in progress bars.
        store: a confidential folder for caches.
        model: its config.
    """

    source: Any
    sizes: dict[str, Any]
    new_model: Callable[..., "torch.nn.Module"]
    seed: int
    device: "torch.device"
    title: str
    store: Path
    model: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Task:
    """The data, the loss and the measures of utility. The runner sets these three fields while a release is made.

    Attributes:
        release: the hash of that release.
        progress: a path for a checkpoint. It outlives an interruption, and is deleted once the release is whole.
        release_of: given the key of another defense inside this one's config, its release, made once and shared.
    """

    holds: ClassVar[str] = "data of another kind"  # completes "data=NAME holds …", for parts that don't fit
    measure: ClassVar[str | None] = None  # the utility by which releases are ranked; higher is better
    release: str = ""
    progress: Path | None = None
    release_of: Callable[[str], "Stored"] | None = None

    def accepts(self, kind: str) -> bool:
        """Whether a release of this kind makes sense for the task."""
        return True

    def undefended(self, training: "Defense") -> "Defense | None":
        """What `defense=none` is here, if anything. `training` is ordinary training with the config's settings."""
        return None

    def baseline(self, epochs: int) -> dict[str, Any] | None:
        """The `name` and the utility of a strong result with no privacy, against which the cost is measured."""
        return None

    def as_released(self, folder: Path) -> "Task":
        """The task as the release in `folder` sees it, where a release settles how records are encoded."""
        return self

    def with_training_data(self, data: Any) -> "Task | None":
        """This task with an attacker's `data` in place of the private data, or with none at all for None. Without
        that, no release can be made again."""
        return None


@dataclass(frozen=True)
class Outcome:
    """What a release proves, and what it is good for. `privacy` is None with no guarantee. Otherwise the runner fills
    it in from the release's privacy.json, so `{}` will do."""

    privacy: dict[str, Any] | None
    utility: dict[str, Any] = field(default_factory=dict)
    preview: dict[str, Any] = field(default_factory=dict)  # for the report to draw


@dataclass(frozen=True)
class Stored:
    """A release on disk: its `folder`, and its outcome."""

    folder: Path
    privacy: dict[str, Any] | None
    utility: dict[str, Any]
    seconds: float
    preview: dict[str, Any] = field(default_factory=dict)

    def claim(self) -> "Report":
        from privacy import Report

        return Report.recomputed(read_json(self.folder / "privacy.json"))


class Defense:
    """Makes a release from a task's private data.

    Attributes:
        makes: the kinds of release that `load` gives.
        repeatable: False if `fit` doesn't learn from the task's data, as when it loads weights from elsewhere.
        presented_as: the module of `reports.kinds` that has more to say about its releases, if any.
    """

    makes: ClassVar[tuple[str, ...]]
    repeatable: ClassVar[bool] = True
    presented_as: ClassVar[str] = ""

    def on(self, task: Any) -> "Defense":
        """The defense that this one stands for on `task`: as a rule, itself."""
        return self

    def files(self) -> Sequence[str | Path]:
        """The files and folders that it reads. A change to one makes a new release."""
        return ()

    def check(self, task: Any) -> None:
        """Raise a ValueError that names the cause if `fit` couldn't work. It runs before any training. In a sweep, a
        `NotApplicableError` marks only this job, and the others run."""

    def fit(self, task: Any, folder: Path) -> Outcome:
        """Write the release into the empty `folder`. With a guarantee, write nothing there that it doesn't cover, and
        save its report there as privacy.json."""
        raise NotImplementedError

    def load(self, task: Any, folder: Path, kind: str) -> Any:
        """The content of the release, as attacks get it."""
        raise NotImplementedError

    def release(self, task: Any, folder: Path) -> Outcome:
        """The name of `fit` up to version 0.2."""
        return self.fit(task, folder)


@dataclass(frozen=True)
class Remake:
    """Runs the defense again on data that the attacker holds. That is charged to no ledger.

    `task` has no training data, and `folder` is a confidential place that all attacks on the release share.
    """

    defense: Defense
    task: Any
    kind: str
    folder: Path
    insecure_seed: int | None = field(default=None, repr=False)

    def __call__(self, data: Any, name: str) -> Any:
        """The content of a release of `data`. Each `name` gets noise of its own, even from a fixed seed."""
        task = replace(self.task.with_training_data(data), release=f"{self.task.release} {name}")
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            reseed(self.insecure_seed, task.release)
            self.defense.fit(task, Path(scratch))
            return self.defense.load(task, Path(scratch), self.kind)


@dataclass(frozen=True)
class Release:
    """What an attacker gets: a model, a shared gradient, samples or texts; its privacy report, if any; and a way to
    make another, if there is one."""

    kind: str
    content: Any
    report: "Report | None" = None
    remake: Remake | None = None


@dataclass(frozen=True)
class Samples:
    """Synthetic records. The method is public, so `again` runs it on any records that an attacker holds."""

    records: "Records"
    again: Callable[["Records"], "Records"]


@dataclass(frozen=True)
class SharedGradient:
    """How a model's gradients leave their owner: through the optimizer that `make_private` returns, or bare.

    `private_steps` has the same settings, and is there if the model was trained through it. `across_steps`
    holds the keywords that training added to them, which mean nothing for one step: bands and an adaptive bound.
    """

    model: "torch.nn.Module"
    make_private: Callable[..., tuple[Any, ...]] | None
    private_steps: Callable[..., Any] | None = None
    across_steps: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Section:
    """A part of the report. All of it is shown as plain text, and the `rows` share their keys."""

    title: str
    text: str = ""
    rows: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class AttackResult:
    """What an attack measured.

    Attributes:
        kind: a name for this sort of result. For one in `reports.kinds`, that module gives the success and verdict.
        success: how far it got, from 0 at chance to 1 at certainty.
        verdict: by default, "attack wins" above a success of 0.1, and otherwise "near chance".
        metrics: the `attack` part of result.json. Those that are single values also go into results.csv.
        sections: for report.html.
        audit: counts to set beside the release's claim. If they refute it, the release is withdrawn.
        utility: figures to add to the release's.
    """

    kind: str
    success: float | None = None
    verdict: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    sections: Sequence[Section] = ()
    audit: "Audit | None" = None
    utility: dict[str, Any] = field(default_factory=dict)


class Attack:
    """Guesses from a release and from stated side knowledge, and is then scored against the truth.

    Attributes:
        reads: the kind of release.
        needs_remake: if so, it is not applicable to a release that can't be made again.
    """

    reads: ClassVar[str]
    needs_remake: ClassVar[bool] = False

    def check(self, task: Any) -> None:
        """As a defense's."""

    def side_knowledge(self, release: Release, task: Any) -> Any:
        """All that the attacker is told beside the release, such as the candidates in a random order."""
        return None

    def guess(self, release: Release, knowledge: Any) -> Any:
        """The attack itself. It doesn't get the task."""
        raise NotImplementedError

    def score(self, guesses: Any, task: Any) -> AttackResult:
        raise NotImplementedError

    def attempt(self, release: Release, task: Any) -> AttackResult:
        return self.score(self.guess(release, self.side_knowledge(release, task)), task)

    def run(self, content: Any, task: Any) -> "dict[str, Any] | Audit":
        """The interface up to version 0.2."""
        remake = getattr(getattr(task, "references", None), "remake", None)
        result = self.attempt(Release(self.reads, content, remake=remake), task)
        return result.audit or result.metrics | ({"utility": result.utility} if result.utility else {})


def reseed(insecure_seed: int | None, purpose: str) -> None:
    """A user's defense may draw its noise from torch's global generator, which the published seed must not fix."""
    import torch

    given = secrets.token_bytes(8) if insecure_seed is None else f"{insecure_seed} {purpose}".encode()
    torch.manual_seed(int.from_bytes(hashlib.sha256(given).digest()[:7]))
