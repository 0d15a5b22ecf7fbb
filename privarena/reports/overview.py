"""Every kind of attack on one scale, and each defense's settings over their seeds: the matrix and the choice."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from privarena.reports.rows import Row

_UTILITIES = {"validation_accuracy": "validation accuracy", "accuracy": "accuracy", "rouge1": "ROUGE-1"}


@dataclass(frozen=True)
class Option:
    """One way to protect one data set: the runs that differ only in their seed, trial and attack."""

    title: str
    rows: list[Row]

    @property
    def done(self) -> list[Row]:
        return [row for row in self.rows if row.result.status == "ok"]

    @property
    def is_undefended(self) -> bool:
        return self.rows[0].is_undefended

    @property
    def epsilon(self) -> float | None:
        """The highest of its runs', or None if any has no guarantee."""
        found = [None if row.breaks_bound else row.epsilon for row in self.done]
        return None if None in found else max(filter(None, found), default=None)

    def utilities(self, key: str) -> list[float]:
        return list(
            {row.result.release: row.result.utility[key] for row in self.done if key in row.result.utility}.values()
        )

    @property
    def shown_utility(self) -> list[float]:
        return self.utilities("accuracy") or self.utilities("rouge1")

    def successes(self) -> list[float]:
        """For each release, that of the attack that did best."""
        found = defaultdict(list)
        for row in self.done:
            if row.success is not None:
                found[row.result.release].append(row.success)
        return list(map(max, found.values()))


@dataclass(frozen=True)
class Study:
    """The options for one data set."""

    data: str
    options: list[Option]

    @property
    def attacks(self) -> list[str]:
        return list(
            dict.fromkeys(row.attack_title for one in self.options for row in one.rows if row.attack_title != "none")
        )

    def won(self) -> dict[str, bool]:
        """For each attack that was run with no defense, whether it beat chance there."""
        found: dict[str, bool] = {}
        for row in (row for one in self.options for row in one.done if row.success is not None):
            if row.is_undefended or row.inferred:
                wins = row.inferred.get("margin_removed") is not None if row.inferred else row.is_alarming
                found[row.attack_title] = found.get(row.attack_title, False) or wins
        return found

    def flags(self) -> list[str]:
        found = [
            f"On {self.data}, {row.attack_title} did better against {one.title} than its ε allows. "
            "Don't rely on that guarantee."
            for one in self.options
            for row in one.done
            if row.breaks_bound
        ]
        found += [
            f"On {self.data}, {attack} didn't beat chance with no defense, so its failure against one is no evidence."
            for attack, wins in self.won().items()
            if not wins
        ]
        return list(dict.fromkeys(found))

    def matrix(self) -> list[tuple[str, str, list[tuple[str, str, bool]]]]:
        """For each option: its title, its utility, and for each attack a figure, a verdict and whether it alarms."""
        lines, attacks = [], self.attacks
        for one in self.options:
            cells = defaultdict(list)
            for row in one.rows:
                cells[row.attack_title].append(row)
            lines.append((one.title, spread(one.shown_utility), [_cell(cells[attack]) for attack in attacks]))
        return lines


def studies(rows: list[Row]) -> list[Study]:
    grouped: dict[str, dict[tuple[str, str], list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        grouped[row.result.name("data")][row.result.name("model"), row.option].append(row)
    found = []
    for data, own in grouped.items():
        several = len({model for model, _ in own}) > 1
        options = [Option(f"{model}, {title}" if several else title, runs) for (model, title), runs in own.items()]
        found.append(Study(data, sorted(options, key=lambda one: (not one.is_undefended, one.epsilon is not None))))
    return found


def spread(values: list[float]) -> str:
    if not values:
        return "–"
    return f"{fmean(values):.1%}" + (f" ({100 * min(values):.1f}–{100 * max(values):.1f})" if len(values) > 1 else "")


def _cell(rows: list[Row]) -> tuple[str, str, bool]:
    if not rows:
        return "", "", False
    worst = max(rows, key=lambda row: (row.breaks_bound, row.is_alarming, row.success or 0))
    return spread([row.success for row in rows if row.success is not None]), worst.verdict, worst.is_alarming


@dataclass(frozen=True)
class Limits:
    epsilon: float | None = None
    success: float | None = None

    def __str__(self) -> str:
        parts = [] if self.epsilon is None else [f"ε ≤ {self.epsilon:g}"]
        return " and ".join(parts + ([] if self.success is None else [f"attack success ≤ {100 * self.success:g}%"]))

    def fault(self, option: Option, won: dict[str, bool]) -> str | None:
        """Why the option isn't known to be within the limits. What wasn't measured never passes."""
        if any(row.result.status == "failed" for row in option.rows) or not option.done:
            return "a run failed"
        if any(row.breaks_bound for row in option.done):
            return "an attack broke its bound"
        if self.epsilon is not None:
            if option.epsilon is None:
                return "it has no guarantee"
            if any(
                "fixed seed" in one for row in option.done for one in (row.result.privacy or {}).get("warnings", [])
            ):
                return "its noise came from a fixed seed"
            if option.epsilon > self.epsilon:
                return f"its ε is {option.epsilon:g}"
        if self.success is not None:
            if max(option.successes(), default=0) > self.success:
                return f"an attack's success is {max(option.successes()):.1%}"
            if not any(won.get(row.attack_title) and row.verdict != "inconclusive" for row in option.done):
                return "no attack that wins against defense=none gave a conclusive result on it"
        return None

    def judge(self, study: Study) -> tuple[list[str], list[bool]]:
        """Sentences on the best option and on those that are out; and whether each defended one is within."""
        won, options = (
            study.won(),
            [one for one in study.options if any(row.result.status != "not_applicable" for row in one.rows)],
        )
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
        judged = [(one, fault) for one, fault in zip(options, faults, strict=True) if not (fault and one.is_undefended)]
        found += [f"Past the limit: {one.title}, as {fault}." for one, fault in judged if fault][:20]
        return found, [not fault for _, fault in judged]
