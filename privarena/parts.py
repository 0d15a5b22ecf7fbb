"""What the runner asks of a defense and of an attack: a defense makes a release, and an attack reads one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from privacy.accounting.audits import Audit
from privarena.data.records import Records, Source
from privarena.data.split import Data
from privarena.store import Stored

LANGUAGE_MODEL = "language model"


class Objective(Protocol):
    """What a model is trained for."""

    def check(self, model: torch.nn.Module, task: "Task") -> None: ...

    def loss(self, model: torch.nn.Module, batch: Any, device: torch.device) -> torch.Tensor: ...

    def finish(self, model: torch.nn.Module, task: "Task", folder: Path) -> dict[str, Any]:
        """Save the model, and return its utility."""

    def load(self, task: "Task", folder: Path) -> torch.nn.Module: ...


@dataclass(frozen=True)
class Task:
    """`new_model()` gives the same initial weights each time, on `device`. `title` names the job in progress bars."""

    data: Data
    new_model: Callable[[], torch.nn.Module]
    seed: int
    device: torch.device
    title: str
    release: str = ""  # the hash of the release being made
    source: Source | None = None  # for what is public about the data: its schema, and the notes on it
    # For an attack on a model: references(candidates, others, count), as in privarena/references.py.
    references: Callable[[Records, Records, int], tuple[torch.Tensor, Any]] | None = None
    objective: Objective | None = None  # None is classification
    trained: Stored | None = None  # for a defense that `follows_training`: the release of its `training` defense


@dataclass(frozen=True)
class Outcome:
    """What a release proves (None where nothing), and what it is good for."""

    privacy: dict[str, Any] | None
    utility: dict[str, Any] = field(default_factory=dict)
    preview: dict[str, Any] = field(default_factory=dict)  # for the report to draw


@dataclass(frozen=True)
class Samples:
    """Synthetic records. The method is public, so `again` runs it on any records that an attacker holds."""

    records: Records
    again: Callable[[Records], Records]


@dataclass(frozen=True)
class Sharing:
    """How a model's gradients leave their owner: through the optimizer that `make_private` returns, or bare.

    `private_steps` has the same settings, and is there if the model was trained through it.
    """

    model: torch.nn.Module
    make_private: Callable[..., tuple[Any, ...]] | None
    private_steps: Callable[..., Any] | None = None


class Defense(Protocol):
    makes: tuple[str, ...]  # the kinds of release: "model", "gradient" for a `Sharing`, "samples", "text"...

    def check(self, task: Task) -> None:
        """Raise a ValueError that names the cause if `release` couldn't work. It runs before any training.
        In a sweep, a `NotApplicableError` marks only this job, and the others run."""

    def release(self, task: Task, folder: Path) -> Outcome:
        """Write the release into the empty `folder`. With a guarantee, write nothing there that it doesn't cover,
        and save its report there as privacy.json."""

    def load(self, task: Task, folder: Path, kind: str) -> Any:
        """The release, as attacks get it."""


class Attack(Protocol):
    reads: str  # the kind of release

    def check(self, task: Task) -> None:
        """As a defense's."""

    def run(self, release: Any, task: Task) -> dict[str, Any] | Audit:
        """Attack, then score against the truth. Returns the `attack` part of result.json, or an audit's counts.
        Its key "utility", if it has one, is added to the result's."""
