"""Which defenses are known to be within a limit, and the best of them."""

from dataclasses import dataclass
from statistics import fmean

from privacy.accounting.ledger import Ledger
from privarena.reports.overview import Option, Study, spread

_UTILITIES = {"validation_accuracy": "validation accuracy", "accuracy": "accuracy", "rouge1": "ROUGE-1"}


@dataclass(frozen=True)
class Limits:
    epsilon: float | None = None
    success: float | None = None
    assume_public: bool = False

    def __str__(self) -> str:
        parts = [] if self.epsilon is None else [f"ε ≤ {self.epsilon:g}"]
        return " and ".join(parts + ([] if self.success is None else [f"attack success ≤ {100 * self.success:g}%"]))

    def fault(self, option: Option, won: dict[str, bool]) -> str | None:
        """Why the option isn't known to be within the limits. What wasn't measured never passes."""
        if any(row.result.status == "failed" for row in option.rows):
            return "a run failed"
        if not option.done:
            return "none of its runs was applicable"
        if any(row.breaks_bound for row in option.done):
            return "an attack broke its bound"
        if self.epsilon is not None:
            if option.epsilon is None:
                return "it has no guarantee"
            claims = [row.result.privacy or {} for row in option.done]
            entries = [(one, claim["delta"]) for claim in claims for one in Ledger.from_dict(claim["ledger"]).used]
            if any(entry.noise == "seeded" for entry, _ in entries):
                return "its noise came from a fixed seed"
            if any(delta * (entry.dataset_size or 0) >= 1 for entry, delta in entries):
                return "its δ lets whole records leak"
            if not self.assume_public and any(claim.get("uncovered") for claim in claims):
                return "its ε needs facts that were read off the data to be public (if so, add assume_public=true)"
            if option.epsilon > self.epsilon:
                return f"its ε is {option.epsilon:g}"
        if self.success is not None:
            if max(option.successes(), default=0) > self.success:
                return f"an attack's success is {max(option.successes()):.1%}"
            if not any(won.get(row.attack_title) and row.verdict != "inconclusive" for row in option.done):
                remedy = "try attack=lira or data.canaries=100" if won else "add that to the sweep"
                return f"it faced no attack that wins against defense=none ({remedy})"
        return None

    def judge(self, study: Study) -> tuple[list[str], list[bool]]:
        """Sentences on the best option and on those that are out; and whether each defended one is within."""
        won, options = study.won(), study.options
        faults = [self.fault(one, won) for one in options]
        within = [one for one, fault in zip(options, faults, strict=True) if not fault]
        found = [f"On {study.data}, nothing is within {self}."]
        if within:
            key = next((key for key in _UTILITIES if all(one.utilities(key) for one in within)), "")
            best = max(within, key=lambda one: fmean(one.utilities(key) or [0]))
            figure = f", with {_UTILITIES[key]} {spread(best.utilities(key))}" if key else ""
            deltas = [row.result.privacy["delta"] for row in best.done if row.result.privacy]
            delta = f" at δ = {max(deltas):g}" if deltas else ""
            found = [f"On {study.data}, the best within {self} is {best.title}{delta}{figure}."]
            if not key and len(within) > 1:
                titles = "; ".join(one.title for one in within[:20])
                found = [f"On {study.data}, these are within {self}, and have no accuracy to be ranked by: {titles}."]
            if plain := [fmean(own) for one in options if one.is_undefended and (own := one.utilities(key))]:
                found[0] += f" With no defense it is {max(plain):.1%}."
            found[0] += f" Its first run is {best.done[0].result.id}." if key or len(within) == 1 else ""
        judged = [(one, fault) for one, fault in zip(options, faults, strict=True) if not (fault and one.is_undefended)]
        found += [f"Ruled out: {one.title}, as {fault}." for one, fault in judged if fault][:20]
        return found, [not fault for _, fault in judged]
