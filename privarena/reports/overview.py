"""Every kind of attack on one scale, and each defense's settings over their seeds."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import PurePath
from statistics import fmean

from privarena.reports.rows import Row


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
            if (wins := row.kind.wins_undefended(row)) is not None:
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
        found += [
            f"On {self.data}, {one.title} does no better than guessing the commonest class. Tune lr and epochs."
            for one in self.options
            if not one.is_undefended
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
