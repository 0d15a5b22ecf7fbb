"""Results as a reader compares them: each with what sets it apart, and a verdict on its attack."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from privacy.accounting.ledger import BY_DIRECTED_EDGE, BY_EDGE, GRAPH_UNITS, NODE
from privacy.accounting.rounding import round_up
from privarena.reports.kinds import ABOVE_BOUND, Kind, named, number
from privarena.results import GROUPS, Result
from privarena.settings import essence, flatten

RECORD = "record"
_NOT_SETTINGS = ("defense.epsilon", "defense.noise_multiplier", "defense.ledger", "defense.budget")
# A table's further columns: each one's key, the measure of the tasks that show it, and its format.
_UTILITIES = {
    "balanced accuracy": ("balanced_accuracy", "roc_auc", ".1%"),
    "ROC AUC": ("roc_auc", "roc_auc", ".3f"),
    "calibration error": ("calibration_error", "roc_auc", ".3f"),
    "R²": ("r2", "r2", ".3f"),
    "RMSE": ("rmse", "r2", ".4g"),
}
_PLACES = ("data.offline", "data.root", "data.url")


@dataclass(frozen=True)
class Row:
    result: Result
    _parts: tuple[str, ...]  # KEY=VALUE, for the settings that vary among the runs on the same data

    @property
    def settings(self) -> str:
        return " ".join(self._parts)

    @property
    def label(self) -> str:
        return _as_typed(f"{self.result.name('defense')} {self.settings}".strip())

    @property
    def title(self) -> str:
        if self.noise is not None and self.result.config["defense"].get("noise_multiplier") is not None:
            return f"{self.label}, σ = {self.noise:g}"
        return self.label if self.epsilon is None else f"{self.label}, ε = {round_up(self.epsilon, 2):g}"

    @cached_property
    def defense(self) -> str:
        parts = (_as_typed(one) for one in self._parts if not one.startswith("attack."))
        return " ".join([self.result.name("defense"), *parts])

    @cached_property
    def option(self) -> str:
        """The same for all seeds, trials and attacks, and from the settings alone, so that a failed run has it too."""
        defense = self.result.config.get("defense", {})
        if (noise := defense.get("noise_multiplier")) is not None:
            return f"{self.defense}, σ = {noise:g}"
        has_target = defense.get("epsilon") is not None and defense.get("private", True)
        return self.defense + (f", ε = {defense['epsilon']:g}" if has_target else "")

    @property
    def is_undefended(self) -> bool:
        return self.result.name("defense") == "none"

    @property
    def kind(self) -> Kind:
        """What knows how to read the attack's figures."""
        return named(self.result.kind)

    @property
    def kinds(self) -> list[Kind]:
        return [named(name) for name in (self.result.release_kind, self.result.kind) if name]

    @property
    def metrics(self) -> dict[str, Any]:
        return self.result.attack

    @property
    def is_alarming(self) -> bool:
        return self.verdict in ("failed", "attack wins", *self.kind.alarms) or self.breaks_bound

    @property
    def breaks_bound(self) -> bool:
        return self.verdict == ABOVE_BOUND or self.result.refuted

    @cached_property
    def success(self) -> float | None:
        """How far the attack got from chance (0) to certainty (1)."""
        return self.kind.success(self) if self.result.status == "ok" else None

    @cached_property
    def attack_title(self) -> str:
        return " ".join([self.result.name("attack"), *(one for one in self._parts if one.startswith("attack."))])

    @cached_property
    def setup(self) -> tuple[str, ...]:
        """KEY=VALUE for the model and the data: all that an attack faces, apart from the defense."""
        own = {key: value for key, value in _settings(self.result).items() if key.startswith(("model.", "data."))}
        own.pop("data.file", None)  # data.contents stands for it
        return tuple(_as_typed(f"{key.removesuffix('.name')}={value}") for key, value in sorted(own.items()))

    @property
    def noise(self) -> float | None:
        given = self.result.config.get("defense", {}).get("noise_multiplier")
        return (self.result.privacy or {}).get("noise_multiplier", given)

    @cached_property
    def epsilon(self) -> float | None:
        if not self.result.privacy:
            return None
        return round_up(exact := self.result.privacy["epsilon"], 3 if exact >= 0.1 else 6)

    @cached_property
    def unit(self) -> str | None:
        """What its ε protects: a "record", or one of a graph's units. A failed run's is the one that it was to have."""
        result = self.result
        if result.privacy:
            entries = result.privacy.get("ledger", {}).get("entries", ())
            return next((GRAPH_UNITS.get(one["neighbours"], RECORD) for one in entries), RECORD)
        if result.status != "failed":
            return None
        edge = GRAPH_UNITS[BY_DIRECTED_EDGE if result.config["data"].get("directed") else BY_EDGE]
        planned = {"privarena.defenses.graphs.EdgePrivacy": edge, "privarena.defenses.graphs.NodePrivacy": NODE}
        return planned.get(result.config["defense"].get("_target_"))

    @property
    def bound(self) -> float | None:
        """The highest AUC that the guarantee allows this attack."""
        return ((self.result.privacy or {}).get("risk") or {}).get("auc") if self.kind.is_bounded(self) else None

    @cached_property
    def verdict(self) -> str:
        return self.kind.verdict(self) if self.result.status == "ok" else self.result.status.replace("_", " ")


def data_title(result: Result) -> str:
    """The name of the user's file, or else that of the data set."""
    return PurePath(str(result.config["data"].get("file") or result.name("data"))).name


def cells_of(rows: list[Row]) -> list[dict[str, str]]:
    """A line of a table for each row. All have the same keys."""
    own = [{key: cell for kind in row.kinds for key, cell in kind.cells(row).items()} for row in rows]
    blank = dict.fromkeys((key for cells in own for key in cells), "–")
    return [
        {
            "data": (result := row.result).name("data"),
            "model": "–" if result.name("model") == "none" else result.name("model"),
            "defense": row.label,
            "attack": result.name("attack"),
            "seed": str(result.config.get("seed", "")),
            "σ": number(result.config.get("defense", {}).get("noise_multiplier"), "g"),
            "ε": number(row.epsilon, "g") if (row.epsilon or 0) < 1e4 else "> 10,000",
            "δ": number((result.privacy or {}).get("delta"), "g"),
            "accuracy": number(result.utility.get("accuracy"), ".1%"),
            **{
                title: number(result.utility.get(key) if result.measure == wanted else None, form)
                for title, (key, wanted, form) in _UTILITIES.items()
            },
            **blank | cells,
            "AUC bound": number(row.bound and round_up(row.bound)),
            "seconds": number(result.seconds, ".1f"),
            "verdict": row.verdict,
        }
        for row, cells in zip(rows, own, strict=True)
    ]


def kinds_of(rows: list[Row]) -> list[tuple[Kind, list[Row]]]:
    """Each kind of release and of attack among `rows`, with those that have it."""
    present = dict.fromkeys(kind for row in rows for kind in row.kinds)
    return [(kind, [row for row in rows if kind in row.kinds]) for kind in present]


def rows_of(results: list[Result]) -> list[Row]:
    """In reading order: undefended runs first, then by defense and ε."""
    settings = [_settings(result) for result in results]
    values: dict[tuple[str, ...], set[str]] = defaultdict(set)
    families = Counter(_family(result, group) for result in results for group in (*GROUPS, "device"))
    counts: Counter[tuple[str, ...]] = Counter()
    for result, own in zip(results, settings, strict=True):
        for key, value in own.items():
            values[place := (*_family(result, key.partition(".")[0]), key)].add(json.dumps(value))
            counts[place] += 1
    varying = {place for place, seen in values.items() if len(seen) > 1 or counts[place] < families[place[:-1]]}
    rows = [
        Row(
            result,
            tuple(
                f"{key.removeprefix('defense.').removeprefix('optimizer.')}={value}"
                for key, value in own.items()
                if (*_family(result, key.partition(".")[0]), key) in varying
            ),
        )
        for result, own in zip(results, settings, strict=True)
    ]
    return sorted(rows, key=_order)


def distinct(rows: list[Row]) -> list[Row]:
    """Without the repeats of a run that a swept setting doesn't reach, such as `none` at each ε."""
    unique: dict[Any, Row] = {}
    for place, row in enumerate(rows):
        result = row.result
        unique.setdefault(
            (
                result.release or place,
                result.status,
                json.dumps([result.config.get("attack"), result.inputs]),
                row.breaks_bound,
            ),
            row,
        )
    return list(unique.values())


def filled_columns(cells: list[dict[str, str]]) -> list[str]:
    return [key for key in cells[0] if any(one.get(key, "") not in ("", "–") for one in cells)]


def _as_typed(settings: str) -> str:
    """With the name that the docs use for a key that is stored under an earlier one."""
    return settings.replace("data.planted=", "data.canaries=")


def _family(result: Result, group: str) -> tuple[str, ...]:
    """The runs among which a setting of `group` is compared."""
    return result.name("data"), group, result.name(group) if group in GROUPS else ""


def _settings(result: Result) -> dict[str, Any]:
    flat = flatten(essence(result.config)) | result.inputs
    own = {key: value for key, value in flat.items() if "." in key or key == "device"}  # the rest act through these
    return {key: value for key, value in own.items() if key not in _NOT_SETTINGS + _PLACES}


def _order(row: Row) -> tuple[Any, ...]:
    result = row.result
    place = (result.name("data"), result.name("model"), result.name("attack"), row.noise is not None, row.label)
    level = result.config.get("defense", {}).get("noise_multiplier") or round(row.epsilon or 0, 2)
    return *place, level, result.config.get("seed", 0), result.config.get("epsilon", 0)
