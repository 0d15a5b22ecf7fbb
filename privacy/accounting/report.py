"""The privacy statement of a ledger: the guarantee, the mechanism, and what is assumed."""

import json
import math
import os
from dataclasses import asdict, dataclass
from decimal import ROUND_CEILING, Decimal
from importlib.metadata import version
from pathlib import Path
from typing import Any

from privacy.accounting import accountant, render
from privacy.accounting.assumptions import Assumption, assumptions
from privacy.accounting.ledger import Entry, Ledger
from privacy.accounting.risk import Risk
from privacy.errors import PrivacyError
from privacy.files import write_text

FORMAT = 1
_FPRS = (0.001, 0.01, 0.1)
_CURVE = [round(10 ** (step / 10), 6) for step in range(-40, -10)] + [step / 40 for step in range(4, 41)]
_NEIGHBOURS = {"add_remove": "adding or removing one {}", "zero_out": "replacing one {}'s gradient by zero"}


def round_up(value: float, places: int = 3) -> float:
    if not math.isfinite(value):
        return value
    return float(Decimal(repr(value)).scaleb(places).to_integral_value(ROUND_CEILING).scaleb(-places))


@dataclass(frozen=True)
class Report:
    """A privacy statement. `epsilon` is rounded up, and is None where there is no guarantee."""

    epsilon: float | None
    delta: float
    accountant: str
    assumptions: list[Assumption]
    _risk: Risk | None
    _ledger: Ledger

    @classmethod
    def of(cls, ledger: Ledger, delta: float, method: str = "pld") -> "Report":
        ledger = Ledger.from_dict(ledger.to_dict())  # a copy, which later steps leave alone
        bound = accountant.epsilon(ledger.events(), delta, method)
        found = assumptions(ledger.used)
        if math.isinf(bound.epsilon) or any(assumption.status == "broken" for assumption in found):
            return cls(None, delta, bound.accountant, found, None, ledger)
        return cls(round_up(bound.epsilon), delta, bound.accountant, found, Risk.of(ledger.events()), ledger)

    def to_dict(self) -> dict[str, Any]:
        risk = self._risk and {
            "advantage": round_up(self._risk.advantage, 4),
            "auc": round_up(self._risk.auc, 4),
            "tpr_at_fpr": {str(fpr): round_up(float(self._risk.tpr(fpr)), 5) for fpr in _FPRS},
            "roc": [[fpr, round_up(float(self._risk.tpr(fpr)), 6)] for fpr in _CURVE],
        }
        return {
            "format": FORMAT,
            "epsilon": self.epsilon,
            "delta": self.delta,
            "accountant": self.accountant,
            "versions": {"dp-accounting": version("dp-accounting")},
            "risk": risk,
            "assumptions": [asdict(assumption) for assumption in self.assumptions],
            "warnings": self._warnings(),
            "ledger": self._ledger.to_dict(),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as .html, .md, .json or .txt, according to the file's suffix."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            write_text(path, json.dumps(self.to_dict(), indent=2, ensure_ascii=False, allow_nan=False) + "\n")
        elif suffix in render.BY_SUFFIX:
            write_text(path, render.BY_SUFFIX[suffix](self._document()))
        else:
            raise PrivacyError(f"A report is saved as .html, .md, .json or .txt, not as {Path(path).name!r}.")

    def __str__(self) -> str:
        return render.text(self._document())

    def _warnings(self) -> list[str]:
        entries, found = self._ledger.used, []
        if any(entry.noise == "seeded" for entry in entries):
            found.append("The noise came from a fixed seed: the claim is void against anyone who knows that seed.")
        size = max((entry.sampling.dataset_size for entry in entries), default=0)
        if self.delta * size >= 1:
            found.append(
                f"δ is not below 1/{size}, one over the number of records, so it allows whole records to leak."
            )
        return found

    def _document(self) -> render.Document:
        entries = self._ledger.used
        if self.epsilon is not None:
            headline = f"ε = {self.epsilon:g} at δ = {self.delta:g}"
        else:
            broken = [assumption.detail for assumption in self.assumptions if assumption.status == "broken"]
            headline = "No privacy guarantee. " + (broken[0] if broken else "At least one step added no noise.")
        guarantee = [
            ("Accountant", f"{self.accountant} (dp-accounting {version('dp-accounting')})"),
            ("Covered", "every noisy gradient, optimizer state and set of weights from the steps below"),
            (
                "Not covered",
                "losses and metrics computed on the private data, statistics used to preprocess it, the choice of "
                "settings by looking at results, the size of the data set and of each batch, and any other run",
            ),
            ("Trust", "whoever runs the training sees the raw data"),
        ]
        if entries:
            guarantee.insert(
                0, ("Protects against", _NEIGHBOURS[entries[0].sampling.neighbours].format(entries[0].unit))
            )
        sections = {"Guarantee": guarantee}
        if risk := self.to_dict()["risk"]:
            sections["The best possible membership attack"] = [
                *(
                    (f"At {100 * float(fpr):g}% false positives", f"finds at most {100 * tpr:.3f}% of members")
                    for fpr, tpr in risk["tpr_at_fpr"].items()
                ),
                ("Advantage (TPR − FPR)", f"at most {risk['advantage']:g}"),
            ]
        for number, entry in enumerate(entries, 1):
            sections[f"What ran ({number} of {len(entries)})" if len(entries) > 1 else "What ran"] = _mechanism(entry)
        sections["Assumptions"] = [(item.claim, f"{item.status}: {item.detail}") for item in self.assumptions]
        return render.Document("Privacy report", headline, self._warnings(), sections)


def _mechanism(entry: Entry) -> list[tuple[str, str]]:
    def span(values: list[float]) -> str:
        return f"{values[0]:.6g}" if len(set(values)) == 1 else f"{min(values):.6g} to {max(values):.6g}"

    sampling = entry.sampling
    if sampling.scheme == "poisson":
        batches = f"Poisson, at rate {sampling.batch_size}/{sampling.dataset_size} = {sampling.rate:.6g}"
    else:
        batches = f"shuffled, {len(entry.events())} epochs of {sampling.dataset_size} records, with no amplification"
    return [
        ("Sampling", batches),
        ("Steps", str(entry.steps)),
        ("Noise multiplier", span([segment.noise_multiplier for segment in entry.segments])),
        ("Clipping", f"{entry.clipping}, to norm {span([segment.max_grad_norm for segment in entry.segments])}"),
        ("Denoiser", f"{entry.denoiser}, which neither adds nor costs privacy" if entry.denoiser else "none"),
    ]
