"""Every kind of attack on one scale, and each defense's settings over their seeds: the matrix and the choice."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import PurePath
from statistics import fmean

from privarena.reports.rows import Row

_VOID = {"fixed seed": "its noise came from a fixed seed", "whole records leak": "its δ lets whole records leak"}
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
        found += [
            f"On {self.data}, the undefended model does no better than guessing the commonest class, so it can't show "
            "what privacy costs. Scale the features, or tune lr and epochs."
            for one in self.options
            if one.is_undefended
            and (majority := one.utilities("majority_accuracy"))
            and max(one.shown_utility) <= max(majority)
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
    grouped: dict[tuple[str, str], dict[tuple[str, str], list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        name = PurePath(str(row.result.config["data"].get("file") or row.result.name("data"))).name
        grouped[name, row.result.inputs.get("data.contents", "")][row.result.name("model"), row.option].append(row)
    found, versions = [], Counter(name for name, _ in grouped)
    for (name, contents), own in grouped.items():
        data = name if versions[name] == 1 else f"{name} (contents {contents})"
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
            for sign, cause in _VOID.items():
                if any(sign in warning for claim in claims for warning in claim.get("warnings", [])):
                    return cause
            if not self.assume_public and any(claim.get("uncovered") for claim in claims):
                return "its ε needs facts that were read off the data to be public (if so, add assume_public=true)"
            if option.epsilon > self.epsilon:
                return f"its ε is {option.epsilon:g}"
        if self.success is not None:
            if max(option.successes(), default=0) > self.success:
                return f"an attack's success is {max(option.successes()):.1%}"
            if not any(won.get(row.attack_title) and row.verdict != "inconclusive" for row in option.done):
                return "it faced no attack that wins against defense=none (try attack=lira or data.planted=100)"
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
            if plain := [fmean(own) for one in options if one.is_undefended and (own := one.utilities(key))]:
                found[0] += f" With no defense it is {max(plain):.1%}."
            found[0] += f" Its first run is {best.done[0].result.id}."
        judged = [(one, fault) for one, fault in zip(options, faults, strict=True) if not (fault and one.is_undefended)]
        found += [f"Ruled out: {one.title}, as {fault}." for one, fault in judged if fault][:20]
        return found, [not fault for _, fault in judged]
