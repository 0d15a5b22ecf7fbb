"""Which defenses are known to be within a limit."""

from dataclasses import dataclass

from privacy.accounting.ledger import GRAPH_UNITS, Ledger
from privarena.reports.overview import Option, Study


@dataclass(frozen=True)
class Limits:
    epsilon: float | None = None
    success: float | None = None
    assume_public: bool = False

    def __str__(self) -> str:
        parts = [] if self.epsilon is None else [f"ε ≤ {self.epsilon:g}"]
        return " and ".join(parts + ([] if self.success is None else [f"attack success ≤ {100 * self.success:g}%"]))

    def fault(self, option: Option, won: dict[str, bool]) -> str | None:
        """Why the option isn't known to be within the limits, where `won` is `Study.won(option)`. What wasn't
        measured never passes."""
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
            records = max(claim.get("records", 0) for claim in claims)  # of a graph, whose ledger can't hold it
            if any(delta * max(entry.dataset_size or 0, records) >= 1 for entry, delta in entries):
                return "its δ lets whole records leak"
            if not self.assume_public and any(claim.get("uncovered") for claim in claims):
                return "its ε needs facts that were read off the data to be public (if so, add assume_public=true)"
            if option.epsilon > self.epsilon:
                return f"its ε is {option.epsilon:g}"
        if self.success is not None:
            if (worst := option.worst) and (worst.success or 0) > self.success:
                return f"an attack's success is {worst.success:.1%}"
            seeing = [row for row in option.done if not row.kind.blindness(row)]
            if not any(won.get(row.attack_title) and row.verdict != "inconclusive" for row in seeing):
                if blindness := next(filter(None, (row.kind.blindness(row) for row in option.done)), None):
                    return blindness
                if any(row.verdict == "inconclusive" and row.kind.answer(row) for row in option.done):
                    return "its audit is inconclusive"
                stronger = (
                    "attack=canary_edges" if option.unit in GRAPH_UNITS.values() else "attack=lira or data.canaries=100"
                )
                remedy = f"try {stronger}" if won else "add that to the sweep, with the same model and data settings"
                return f"it faced no attack that wins against defense=none ({remedy})"
        return None

    def judge(self, study: Study) -> tuple[list[str], list[bool]]:
        """Sentences on the options that are out; and whether each defended one is within."""
        faults = [(one, self.fault(one, study.won(one))) for one in study.options]
        judged = [(one, fault) for one, fault in faults if not (fault and one.is_undefended)]
        return [f"Ruled out: {one.title}, as {fault}." for one, fault in judged if fault][:20], [
            not fault for _, fault in judged
        ]
