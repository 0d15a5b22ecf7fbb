"""Parts that were written for version 0.2, and results that it stored, in today's interfaces."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from privarena.api import Attack, AttackResult, Defense, Outcome, Release

# A result had no kind. Only the whole of a shipped attack's figures is taken for that attack's.
_FIGURES = {
    "membership": {"auc", "records", "ordinary"},
    "inversion": {"graphs", "exact", "feature_leakage", "feature_leakage_interval", "stopped", "update_epsilon"},
    "attribute": {"floor", "original", "protected", "adversary", "attributes", "same_model"},
    "extraction": {"extracted", "untold", "control_interval", "auc_interval", "prefix"},
}


def kind_of(metrics: dict[str, Any]) -> str:
    if isinstance(audit := metrics.get("audit"), dict) and {"kind", "counts", "refuted"} <= audit.keys():
        return "audit"
    return next((kind for kind, keys in _FIGURES.items() if keys <= metrics.keys()), "own" if metrics else "")


def described(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields that a result of version 0.2 lacks."""
    metrics, utility = stored.get("attack", {}), stored.get("utility", {})
    signs = {"synthetic": stored.get("preview"), "anonymized": "withheld" in utility}
    signs["unlearned"] = "unlearning_seconds" in utility
    return {
        "kind": (kind := kind_of(metrics)),
        "success": metrics.get("success"),
        "refuted": kind == "audit" and metrics["audit"]["refuted"],
        "release_kind": next((name for name, sign in signs.items() if sign), ""),
    }


def defense(part: Any) -> Defense:
    return part if isinstance(part, Defense) and type(part).release is Defense.release else _Defense(part)


def attack(part: Any, references: Callable[[Any, int], Any]) -> Attack:
    return part if isinstance(part, Attack) and type(part).run is Attack.run else _Attack(part, references)


class _Defense(Defense):
    """It has `release` in place of `fit`."""

    def __init__(self, part: Any) -> None:
        self._part = part
        vars(self).update(
            {
                name: getattr(part, name)
                for name in ("makes", "check", "load", "repeatable", "files", "presented_as")
                if hasattr(part, name)
            }
        )

    def fit(self, task: Any, folder: Path) -> Outcome:
        if getattr(self._part, "follows_training", False) and task.release_of:
            task = replace(task, trained=task.release_of("training"))
        return (self._part.release if hasattr(self._part, "release") else self._part.fit)(task, folder)


class _Attack(Attack):
    """It has one method, `run`, which gets the whole task."""

    def __init__(self, part: Any, references: Callable[[Any, int], Any]) -> None:
        self._part, self._references = part, references
        vars(self).update(reads=part.reads, check=part.check)

    def attempt(self, release: Release, task: Any) -> AttackResult:
        if release.remake and hasattr(task, "references"):
            task = replace(task, references=self._references(release.remake, len(task.data.train)))
        if not isinstance(metrics := self._part.run(release.content, task), dict):
            return AttackResult("audit", audit=metrics)
        utility = metrics.pop("utility", {})
        return AttackResult(kind_of(metrics), metrics.get("success"), metrics=metrics, utility=utility)
