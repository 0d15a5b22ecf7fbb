"""An audit's raw counts, and what they show beside a claim. An audit can refute a claim, but never prove one."""

from dataclasses import asdict, dataclass
from typing import Any

from privacy.accounting import audit_bounds as bounds
from privacy.accounting.risk import Risk
from privacy.accounting.rounding import round_down, round_up
from privacy.errors import PrivacyError, require_choice, require_count, require_positive, require_probability

MOST_CANARIES = 1_000_000


@dataclass(frozen=True)
class Trials:
    """The errors of one test for a canary gradient, in the steps without it and with it."""

    name: str
    absent: int
    false_alarms: int
    present: int
    misses: int

    def __post_init__(self) -> None:
        for errors, total in ((self.false_alarms, self.absent), (self.misses, self.present)):
            if require_count("A count of errors", errors, least=0) > require_count("A count of trials", total, least=0):
                raise PrivacyError("An audit can't have more errors than trials.")


@dataclass(frozen=True)
class CanaryAudit:
    """`trials` has one test for each parameter. `noise_multiplier` is what the optimizer claimed; 0 if nothing.

    Half of `significance` goes to all the trials pooled, which finds a small fault everywhere. The other half is shared
    among the parameters, which finds a large fault in one.
    """

    noise_multiplier: float
    trials: list[Trials]
    significance: float = 0.05
    clipping: str | None = None
    denoiser: str | None = None
    bands: int = 1

    def __post_init__(self) -> None:
        require_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        require_probability("significance", self.significance)

    @property
    def mu(self) -> float:
        """A lower bound on one step's μ, which is at most 1/σ if the claim is true."""
        return self._strongest(0.0)[0]

    @property
    def refuted(self) -> bool:
        return self.mu * self.noise_multiplier > 1

    def findings(self, delta: float, epsilon: float | None = None, risk: Risk | None = None) -> dict[str, Any]:
        mu, direct, name = self._strongest(delta)
        claimed = round_up(1 / self.noise_multiplier) if self.noise_multiplier else None
        found = {"mu": round_down(mu), "claimed_mu": claimed, "step_epsilon": round_down(direct), "where": name}
        counts = {key: value for key, value in asdict(self).items() if (key, value) != ("bands", 1)}
        return {"kind": "canary", **found, "refuted": self.refuted, "counts": counts}

    def _strongest(self, delta: float) -> tuple[float, float, str]:
        rows = [(one.absent, one.false_alarms, one.present, one.misses) for one in self.trials]
        tests = [("all trials pooled", tuple(map(sum, zip(*rows, strict=True))), self.significance / 2)]
        tests += [
            (one.name, row, self.significance / 2 / len(rows)) for one, row in zip(self.trials, rows, strict=True)
        ]
        return max(
            (*bounds.threshold_bounds(absent, alarms, present, misses, delta, level), name)
            for name, (absent, alarms, present, misses), level in tests
        )


@dataclass(frozen=True)
class OneRunAudit:
    """`guesses` holds [guesses made, guesses correct] for each number of guesses that was fixed in advance."""

    canaries: int
    guesses: list[list[int]]
    significance: float = 0.05

    def __post_init__(self) -> None:
        require_probability("significance", self.significance)
        if require_count("canaries", self.canaries) > MOST_CANARIES or not 1 <= len(self.guesses) <= 8:
            raise PrivacyError(f"An audit takes up to {MOST_CANARIES:,} canaries, and 1 to 8 numbers of guesses.")
        for made, correct in self.guesses:
            if not require_count("correct", correct, least=0) <= require_count("guesses", made) <= self.canaries:
                raise PrivacyError("An audit can't have more correct guesses than guesses, or guesses than canaries.")

    @property
    def mu(self) -> float:
        """A lower bound on μ-GDP."""
        return max(bounds.one_run_mu(*test) for test in self._tests())

    def epsilon(self, delta: float) -> float:
        """A lower bound on ε, whatever the mechanism."""
        return max(bounds.one_run_epsilon(m, r, v, delta, level) for m, r, v, level in self._tests())

    def findings(self, delta: float, epsilon: float | None = None, risk: Risk | None = None) -> dict[str, Any]:
        """The ε from μ presumes a Gaussian curve, which sampled training lacks. The verdict tests the claimed curve."""
        halves = [(m, r, v, level / 2) for m, r, v, level in self._tests()]
        refuted = epsilon is not None and any(
            bounds.one_run_epsilon(m, r, v, delta, level) > epsilon
            or (risk is not None and bounds.rejects_curve(risk.fpr, m, r, v, level))
            for m, r, v, level in halves
        )
        mu = self.mu
        found = {"epsilon": round_down(self.epsilon(delta)), "claimed_epsilon": epsilon, "mu": round_down(mu)}
        found["gaussian_epsilon"] = round_down(bounds.gaussian_epsilon(mu, delta))
        return {"kind": "one_run", **found, "refuted": bool(refuted), "counts": asdict(self)}

    def _tests(self) -> list[tuple[int, int, int, float]]:
        return [(self.canaries, made, correct, self.significance / len(self.guesses)) for made, correct in self.guesses]


Audit = CanaryAudit | OneRunAudit


def from_findings(stored: dict[str, Any]) -> Audit:
    require_choice("An audit's kind", stored["kind"], ["canary", "one_run"])
    counts = stored["counts"]
    if stored["kind"] == "one_run":
        return OneRunAudit(**counts)
    return CanaryAudit(**counts | {"trials": [Trials(**one) for one in counts["trials"]]})
