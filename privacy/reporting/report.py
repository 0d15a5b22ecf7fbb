"""The privacy report: every figure that follows from a ledger, and the file from which they can be recomputed."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from privacy.accounting import accountant, audits, opacus_history
from privacy.accounting.events import PLAIN, Analysis, Event, Tuning
from privacy.accounting.ledger import DeclaredEntry, Entry, Ledger, is_statistics
from privacy.accounting.risk import LEAST_FPR, Risk
from privacy.accounting.rounding import round_up
from privacy.errors import PrivacyError, require_probability
from privacy.files import read_json, write_text
from privacy.reporting import graphs, render, statement
from privacy.reporting.assumptions import assumptions

FORMAT = 1
_FPRS = (0.001, 0.01, 0.1)
_CURVE = [round(10 ** (step / 10), 6) for step in range(-40, -10)] + [step / 40 for step in range(4, 41)]
_DELTAS = (1e-9, 1e-7, 1e-5, 1e-3, 1e-2)
_STAGES = 8


@dataclass(frozen=True)
class Sweep:
    """The `releases` of the same data among which one may have been picked, and all that they ran."""

    releases: int
    events: Sequence[Event]


@lru_cache(maxsize=64)
def _best_attack(events: tuple[Event, ...], analysis: Analysis) -> dict[str, Any]:
    """The releases of a sweep often share their events. Callers must not change the result."""
    risk = Risk.of(events, analysis)
    fit = risk.gaussian()
    return {
        "advantage": round_up(risk.advantage, 4),
        "auc": round_up(risk.auc, 4),
        "tpr_at_fpr": {str(fpr): round_up(float(risk.tpr(fpr)), 5) for fpr in _FPRS},
        "gdp": fit and {"mu": round_up(fit[0]), "regret": round_up(fit[1], 4), "least_fpr": LEAST_FPR},
        "roc": [[fpr, round_up(float(risk.tpr(fpr)), 6)] for fpr in _CURVE],
    }


class Report:
    """A privacy statement. `epsilon` is rounded up, and is None where there is no guarantee.

    `basis` is "construction" if `private_steps` or `privacy.graphs` took every step, and otherwise "testing".

    Print it, or `save` it. Reports come from `PrivacyEngine.report`, `LedgerFile.report` and `Report.from_opacus`.
    """

    def __init__(
        self,
        ledger: Ledger,
        delta: float,
        analysis: Analysis = PLAIN,
        evidence: Sequence[audits.Audit] = (),
        utility: Mapping[str, float] | None = None,
        uncovered: Sequence[str] = (),
        files: Mapping[str, str] | None = None,
        about: Mapping[str, Any] | None = None,
        sweep: Sweep | None = None,
    ) -> None:
        self._about = {str(key): str(text) for key, text in (about or {}).items() if text is not None}
        self._sweep = sweep
        self._files = {str(name): str(digest) for name, digest in (files or {}).items()}
        self._uncovered = [str(one) for one in uncovered]
        self.delta = require_probability("delta", delta)
        self._ledger = Ledger.from_dict(ledger.to_dict())  # a copy, which later steps leave alone
        self._analysis = replace(analysis, replace=analysis.replace and ledger.neighbours != "replace_one")
        self._utility = {str(name): float(value) for name, value in (utility or {}).items()}
        if not all(map(math.isfinite, self._utility.values())):
            raise PrivacyError("Each utility must be a finite number.")
        if analysis.group_size > 1 and any(isinstance(one, Entry) and one.sampling.bands > 1 for one in ledger.used):
            raise PrivacyError(
                "No bound is proved here for a group under banded noise. Leave group_size out, or train with bands=1."
            )
        self._events, self.basis = self._ledger.charged(), self._ledger.basis.value
        bound = accountant.epsilon(self._events, delta, self._analysis)
        self.accountant, claimed = bound.accountant, round_up(bound.epsilon) if bound.epsilon < math.inf else None
        self._risk = None if claimed is None else Risk.of(self._events, self._analysis)
        evidence = [evidence] if isinstance(evidence, audits.Audit) else evidence
        self._audits = [audit.findings(delta, claimed, self._risk) for audit in evidence]
        self.assumptions = assumptions(self._ledger.used, self._audits, tuned=analysis.tuning is not None)
        self.epsilon = None if any(one.status == "broken" for one in self.assumptions) else claimed

    @classmethod
    def from_opacus(cls, history: Any, delta: float, *, neighbours: str | None = None, group_size: int = 1) -> "Report":
        """For a run made with Opacus: give its engine, its accountant, or the accountant's state_dict or history."""
        return cls(opacus_history.read(history), delta, Analysis.of("pld", neighbours, group_size))

    @classmethod
    def recomputed(cls, stored: Any, name: str = "The report") -> "Report":
        """From the inputs in `to_dict()`'s result: the ledger, δ, the analysis, the audits' counts and the utility."""
        try:
            if stored["format"] != FORMAT:
                raise PrivacyError(f"it has format {stored['format']!r}, and this version reads format {FORMAT}")
            ledger, given = Ledger.from_dict(stored["ledger"], "its ledger"), stored["analysis"]
            analysis = Analysis(**given | {"tuning": given["tuning"] and Tuning(**given["tuning"])})
            evidence = [*map(audits.from_findings, stored["audits"])]
            notes = (stored["utility"], stored.get("uncovered", ()), stored.get("files"))
            picked = stored.get("picked")
            sweep = picked and Sweep(picked["releases"], [Event(*one) for one in picked["events"]])
            return cls(ledger, stored["delta"], analysis, evidence, *notes, stored.get("about"), sweep)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise PrivacyError(f"{name} can't be read as a privacy report: {cause}.") from error

    def extended(
        self,
        evidence: Sequence[audits.Audit] = (),
        utility: Mapping[str, float] | None = None,
        tuning: Tuning | None = None,
        uncovered: Sequence[str] = (),
        files: Mapping[str, str] | None = None,
        about: Mapping[str, Any] | None = None,
        sweep: Sweep | None = None,
    ) -> "Report":
        """The report of the same ledger, with these audits, this utility and this tuning. `uncovered` adds to what
        was read off the data without noise, and `files` gives the SHA-256 of each file that it is about."""
        analysis = replace(self._analysis, tuning=tuning)
        uncovered = [*self._uncovered, *uncovered]
        notes = files or self._files, self._about | dict(about or {}), sweep or self._sweep
        return Report(self._ledger, self.delta, analysis, evidence, utility, uncovered, *notes)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self._json)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as .html, .md, .json or .txt, according to the file's suffix."""
        suffix, is_ledger = Path(path).suffix.lower(), False
        if suffix == ".json":
            with suppress(OSError, TypeError, PrivacyError):
                is_ledger = "reserved" in read_json(Path(path))
            if is_ledger:
                raise PrivacyError(f"{path} is a ledger, and would be lost. Save the report under another name.")
            write_text(path, self._json)
        elif suffix in render.BY_SUFFIX:
            write_text(path, render.BY_SUFFIX[suffix](statement.document(self.to_dict())))
        else:
            raise PrivacyError(f"A report is saved as .html, .md, .json or .txt, not as {Path(path).name!r}.")

    def __str__(self) -> str:
        return render.text(statement.document(self.to_dict()))

    def _repr_html_(self) -> str:
        return render.framed(render.BY_SUFFIX[".html"](statement.document(self.to_dict())))

    @cached_property
    def _json(self) -> str:
        proved = self.epsilon is not None
        figures: dict[str, Any] = {
            "epsilon": self.epsilon,
            "delta": self.delta,
            "basis": self.basis,
            "accountant": self.accountant,
            "neighbours": "replace_one" if self._analysis.replace else self._ledger.neighbours or "add_remove",
            "tier": None if self.epsilon is None else statement.tier(self.epsilon, self.delta),
            "risk": _best_attack(tuple(self._events), self._analysis) if proved and self._risk else None,
            "epsilon_by_delta": self._by_delta() if proved else [],
            "epsilon_by_steps": self._by_steps() if proved else [],
            "assumptions": [asdict(assumption) for assumption in self.assumptions],
            "warnings": self._warnings(),
            "audits": self._audits,
            "utility": self._utility,
            **({"uncovered": self._uncovered} if self._uncovered else {}),
            **({"files": self._files} if self._files else {}),
            **({"about": self._about} if self._about else {}),
            **({"picked": self._picked} if self._picked else {}),
            "analysis": asdict(self._analysis),
            "versions": {name: version(name) for name in ("privarena", "dp-accounting")},
            "ledger": self._ledger.to_dict(),
        }
        whole = {"format": FORMAT, "summary": statement.summary(figures), **figures}
        return json.dumps(whole, indent=1, ensure_ascii=False, allow_nan=False) + "\n"

    @cached_property
    def _picked(self) -> dict[str, Any] | None:
        if self._sweep is None:
            return None
        total = accountant.epsilon(self._sweep.events, self.delta, self._analysis).epsilon
        events = [list(event[:4]) for event in self._sweep.events]
        return {
            "releases": self._sweep.releases,
            "epsilon": round_up(total) if total < math.inf else None,
            "events": events,
        }

    def _by_delta(self) -> list[list[float]]:
        points = sorted({*_DELTAS, self.delta})
        found = [(delta, accountant.epsilon(self._events, delta, self._analysis).epsilon) for delta in points]
        return [[delta, round_up(epsilon)] for delta, epsilon in found if epsilon < math.inf]

    def _by_steps(self) -> list[list[float]]:
        """In the ledger's order. A shuffled epoch's cost is shown at its end, and tuning's for whole runs alone."""
        timed = [(event, entry.steps / sum(one.times for one in events))
                 for entry in self._ledger.used for events in [entry.events()] for event in events]  # fmt: skip
        size = math.ceil(sum(event.times for event, _ in timed) / (1 if self._analysis.tuning else _STAGES))
        stages: list[list[Event]] = []
        ends: list[float] = []
        room = 0
        for event, steps_per_use in timed:
            left = event.times
            while left:
                if room == 0:
                    stages, ends, room = [*stages, []], [*ends, ends[-1] if ends else 0], size
                stages[-1].append(event._replace(times=(taken := min(left, room))))
                ends[-1], left, room = ends[-1] + taken * steps_per_use, left - taken, room - taken
        found = accountant.trajectory(stages, self.delta, self._analysis) if stages else []
        return [[round(end), round_up(value)] for end, value in zip(ends, found, strict=True)]

    def _warnings(self) -> list[str]:
        entries = self._ledger.used
        found = graphs.warnings(entries)
        if self._uncovered:
            found.append(
                f"ε holds only if the following is public, as it was read off the data without noise: "
                f"{'; '.join(self._uncovered)}."
            )
        if picked := self._picked:
            total = "there is no ε at this δ" if picked["epsilon"] is None else f"the cost is ε = {picked['epsilon']:g}"
            found.append(
                f"This is one of {picked['releases']} private releases that a sweep made of the same data. If it was "
                f"picked by their results, or another is published too, {total}. No ε covers the validation records "
                "by which it was picked."
            )
        if seeded := sum(entry.noise == "seeded" for entry in entries if not is_statistics(entry)):
            shared = " If two of these runs began from the same seed, it is void against everyone." * (seeded > 1)
            found.append(f"The noise came from a fixed seed: the claim is void against anyone who knows it.{shared}")
        if self._ledger.unused():
            found.append(
                "ε includes planned steps that weren't taken: a run that releases noisy means may be stopped because "
                "of them, and such a stop saves nothing."
            )
        if any(isinstance(entry, Entry) and entry.commitment and not entry.commitment.uses for entry in entries):
            found.append("A run released noisy means and had no plan. ε holds only if its length was fixed in advance.")
        size = max((entry.dataset_size or 0 for entry in entries), default=0)
        if self.delta * size >= 1:
            found.append(f"δ is not below 1/{size}, one over the number of records, so it lets whole records leak.")
        elif self.delta * size > 0.1:
            usual = 10.0 ** -math.ceil(math.log10(10 * size))
            found.append(f"δ is not well below 1/{size}, one over the number of records. {usual:g} would be.")
        elif self.delta > statement.LARGEST_DELTA:
            found.append("δ is large. It should be well below one over the number of records, or records can leak.")
        if any(isinstance(entry, DeclaredEntry) and entry.origin == "opacus" for entry in entries):
            found.append("This holds only if Opacus ran with Poisson sampling, which its history doesn't record.")
        return found
