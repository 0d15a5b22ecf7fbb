"""Every kind of attack on one scale, and each defense's settings over their seeds."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from privarena.reports.rows import RECORD, Row, data_title
from privarena.reports.utility import Measure
from privarena.reports.utility import spread as spread
from privarena.results import Result

_ACCURACY = Measure("accuracy")


@dataclass(frozen=True)
class Option:
    """One way to protect one data set: the runs that differ only in their seed, trial and attack."""

    title: str
    rows: list[Row]
    measure: Measure = _ACCURACY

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

    @property
    def unit(self) -> str | None:
        return next((row.unit for row in self.rows if row.unit), None)

    def utilities(self, key: str) -> list[float]:
        return list(
            {row.result.release: row.result.utility[key] for row in self.done if key in row.result.utility}.values()
        )

    @property
    def shown_utility(self) -> list[float]:
        return self.utilities(self.measure.key)

    @property
    def without_edges(self) -> str:
        """For the nodes of one graph, the accuracy that is their floor."""
        return _ACCURACY.shown(own) if (own := self.utilities("no_edges_accuracy")) else ""

    @property
    def uselessness(self) -> str | None:
        """Why it isn't known to beat guessing, if it isn't."""
        lows = {key: fmean(own) for key in ("roc_auc_low", "r2_low") if (own := self.utilities(key))}
        majority, accuracy = self.utilities("majority_accuracy"), self.utilities("accuracy")
        if lows.get("r2_low", 1) <= 0:
            return "does no better than guessing the mean, as far as the test records can tell"
        by_accuracy = majority and accuracy and (self.measure == _ACCURACY or "roc_auc_low" not in lows)
        if lows.get("roc_auc_low", 1) <= 0.5 or (by_accuracy and fmean(accuracy) <= fmean(majority)):
            return "does no better than guessing the commonest class, as far as the test records can tell"
        return None

    @property
    def missed(self) -> str:
        """A class that it hardly ever predicts, where the others' numbers hide that."""
        recalls = defaultdict(list)
        for row in (row for row in self.done if row.result.measure == "roc_auc"):
            for name, recall in row.result.utility.get("accuracy_by_class", {}).items():
                recalls[name].append(recall)
        return next((name for name, own in recalls.items() if fmean(own) < 0.1), "")

    @property
    def worst(self) -> Row | None:
        """The run whose attack did best."""
        return max(
            (row for row in self.done if row.success is not None), key=lambda row: row.success or 0, default=None
        )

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
    def measure(self) -> Measure:
        return self.options[0].measure

    @property
    def baseline(self) -> tuple[str, list[float]] | None:
        """The name and the test figures of the best that was had with no guarantee."""
        found, key = defaultdict[str, dict[Any, float]](dict), self.measure.key
        for one in self.options:
            for row in one.done:
                if key in (own := row.result.baseline):
                    found[row.result.name("model")][row.result.config.get("seed"), own["name"]] = own[key]
        named = [(" or ".join(sorted({name for _, name in own})), list(own.values())) for own in found.values()]
        named += [
            (f"defense={one.title}", one.shown_utility)
            for one in self.options
            if one.is_undefended and one.shown_utility
        ]
        return max(named, key=lambda pair: fmean(pair[1]), default=None)

    def by_unit(self) -> list["Study"]:
        """One for each unit of privacy, since an edge's ε and a node's can't be ranked, or stand in for each other."""
        units = [*dict.fromkeys(one.unit for one in self.options if one.unit)]
        if units in ([], [RECORD]):
            return [self]
        return [
            Study(
                f"{self.data}, with the {unit} as the unit of privacy",
                [one for one in self.options if one.unit in (unit, None)],
            )
            for unit in units
        ]

    def cost(self, option: Option) -> str:
        if not (self.baseline and option.shown_utility):
            return "–"
        return self.measure.gap(fmean(self.baseline[1]) - fmean(option.shown_utility))

    @property
    def attacks(self) -> list[str]:
        return list(
            dict.fromkeys(row.attack_title for one in self.options for row in one.rows if row.attack_title != "none")
        )

    def won(self, option: Option | None = None) -> dict[str, bool]:
        """For each attack that was run with no defense, whether it beat chance there: on the model and the data of
        `option`, or on every one if none is given. A win on one model says nothing of the attack's power on another."""
        setups = {row.setup for one in ([option] if option else self.options) for row in one.rows}
        return {
            attack: all(own.get(setup, False) for setup in setups)
            for attack, own in self._wins.items()
            if setups & own.keys()
        }

    @cached_property
    def _wins(self) -> dict[str, dict[tuple[str, ...], bool]]:
        """By attack and then by setup."""
        found: dict[str, dict[tuple[str, ...], bool]] = defaultdict(dict)
        for row in (row for one in self.options for row in one.done if row.success is not None):
            if (wins := row.kind.wins_undefended(row)) is not None:
                found[row.attack_title][row.setup] = found[row.attack_title].get(row.setup, False) or wins
        return found

    def _described(self, setup: tuple[str, ...]) -> str:
        """The data's name, with what sets this setup apart from the others."""
        own = [part for part in setup if any(part not in one.rows[0].setup for one in self.options)]
        if models := [part for part in own if part.startswith("model=")]:  # its name stands for its settings
            is_alone = len({one.rows[0].setup for one in self.options if models[0] in one.rows[0].setup}) == 1
            own = [part for part in own if not (is_alone and part.startswith("model."))]
        return f"{self.data} with {' '.join(own)}" if own else self.data

    def flags(self) -> list[str]:
        found = [
            f"On {self.data}, {row.attack_title} did better against {one.title} than its ε allows. "
            "Don't rely on that guarantee."
            for one in self.options
            for row in one.done
            if row.breaks_bound
        ]
        shortfalls = {row.attack_title: row.kind.shortfall for one in self.options for row in one.done}
        found += [
            f"On {self._described(setup)}, attack={attack} {shortfalls[attack]} with no defense, so its failure "
            "against one is no evidence."
            for attack, own in self._wins.items()
            for setup, wins in own.items()
            if not wins
        ]
        for one in self.options:
            if (cause := one.uselessness) and one.is_undefended:
                found.append(f"On {self.data}, the undefended model {cause}. Try other features, lr or epochs.")
            elif cause:
                found.append(f"On {self.data}, {one.title} {cause}.")
            elif missed := one.missed:
                found.append(
                    f"On {self.data}, {one.title} predicts under a tenth of the records of class {missed}. Use its "
                    "probabilities with a threshold of your own, or defense.class_weight=balanced."
                )
        return list(dict.fromkeys(found))

    def matrix(self) -> list[tuple[str, str, list[tuple[str, str, bool]]]]:
        """For each option: its title, its utility, and for each attack a figure, a verdict and whether it alarms."""
        lines, attacks = [], self.attacks
        for one in self.options:
            cells = defaultdict(list)
            for row in one.rows:
                cells[row.attack_title].append(row)
            lines.append(
                (one.title, self.measure.shown(one.shown_utility), [_cell(cells[attack]) for attack in attacks])
            )
        return lines


def studies(rows: list[Row], by: str | None = None) -> list[Study]:
    """`by` is the utility to compare, in place of the one that suits the task."""
    grouped: dict[tuple[str, str], dict[tuple[str, str], list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        name = data_title(row.result)
        grouped[name, row.result.inputs.get("data.contents", "")][row.result.name("model"), row.option].append(row)
    found, versions = [], Counter(name for name, _ in grouped)
    for (name, contents), own in grouped.items():
        data = name if versions[name] == 1 else f"{name} (contents {contents})"
        several = len({model for model, _ in own}) > 1
        measure = Measure(by or _suitable([row.result for runs in own.values() for row in runs]))
        options = [
            Option(f"{model}, {title}" if several else title, runs, measure) for (model, title), runs in own.items()
        ]
        found.append(Study(data, sorted(options, key=lambda one: (not one.is_undefended, one.epsilon is not None))))
    return sorted(found, key=lambda study: all(one.epsilon is None for one in study.options))


def _suitable(results: list[Result]) -> str:
    """One that every release has, if there is one."""
    utilities, stated = (
        [one.utility for one in results if one.utility],
        Counter(one.measure for one in results if one.measure),
    )
    keys = [*(key for key, _ in stated.most_common()), "accuracy", "rouge1"]
    return max(keys, key=lambda key: sum(key in one for one in utilities))


def _cell(rows: list[Row]) -> tuple[str, str, bool]:
    if not rows:
        return "", "", False
    worst = max(rows, key=lambda row: (row.breaks_bound, row.is_alarming, row.success or 0))
    return spread([row.success for row in rows if row.success is not None]), worst.verdict, worst.is_alarming
