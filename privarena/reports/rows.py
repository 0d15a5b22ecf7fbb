"""Results as a reader compares them: each with what sets it apart, and a verdict on its attack."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from privacy.accounting.rounding import round_up
from privarena.overrides import flatten
from privarena.results import GROUPS, Result

_CLEAR_WIN = 0.55  # two intervals are tried for each run, so one of them passes 0.5 by luck too often
_NOT_SETTINGS = ("defense.epsilon", "defense.noise_multiplier", "defense.ledger", "defense.budget")
_PLACES = ("data.offline", "data.root", "data.url")
_ALARMS = {"failed", "ABOVE BOUND", "REFUTED", "attack wins", "graphs recovered", "features leak", "below floor"}
_ALARMS |= {"text extracted", "untold extracted", "traces remain"}
_CUT_SHORT = ("time_limit", "memory_limit", "too_narrow")


@dataclass(frozen=True)
class Row:
    result: Result
    _parts: tuple[str, ...]  # KEY=VALUE, for the settings that vary among the runs on the same data

    @property
    def settings(self) -> str:
        return " ".join(self._parts)

    @property
    def label(self) -> str:
        return f"{self.result.name('defense')} {self.settings}".strip()

    @property
    def title(self) -> str:
        if self.noise is not None and self.result.config["defense"].get("noise_multiplier") is not None:
            return f"{self.label}, σ = {self.noise:g}"
        return self.label if self.epsilon is None else f"{self.label}, ε = {round_up(self.epsilon, 2):g}"

    @cached_property
    def defense(self) -> str:
        return " ".join([self.result.name("defense"), *(one for one in self._parts if not one.startswith("attack."))])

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
    def is_alarming(self) -> bool:
        return self.verdict in _ALARMS

    @property
    def breaks_bound(self) -> bool:
        return self.verdict in ("ABOVE BOUND", "REFUTED")

    @cached_property
    def success(self) -> float | None:
        """How far the attack got from chance (0) to certainty (1)."""
        if self.result.status != "ok":
            return None
        if audit := self.result.attack.get("audit"):
            return math.erf(audit["mu"] / 8**0.5)  # the advantage at that μ
        if self.leak:
            return float(max(self.leak["exact"], self.leak["feature_leakage"]))
        if self.inferred:
            floor = self.inferred["floor"]["top1"]
            return float(max(0, self.inferred["protected"]["top1_range"][1] - floor) / max(1 - floor, 1e-9))
        if scores := [score["auc"] for records in ("ordinary", "planted") if (score := self.score(records))]:
            return float(max(0, 2 * max(scores) - 1))
        return self.result.attack.get("success")

    def tpr(self, fpr: str, score: dict[str, Any] | None = None) -> str:
        """On ordinary records, as only they are ever numerous enough."""
        score = score or self.score("ordinary")
        if (rate := score.get("tpr_at_fpr", {}).get(fpr)) is None:
            return "–"
        ends = score.get("tpr_interval", {}).get(fpr)
        return f"{rate:.1%}" + (f" ({100 * ends[0]:.1f}–{100 * ends[1]:.1f})" if ends else "")

    @property
    def _tpr_is_above_bound(self) -> bool:
        """A threshold with ten false positives or more has under twice its measured rate, at 97.5%."""
        curve = (self.result.privacy or {})["risk"]["roc"]
        return any(
            ends[0] > next(tpr for rate, tpr in curve if rate >= 2 * float(fpr))
            for records in ("ordinary", "planted")
            for fpr, ends in self.score(records).get("tpr_interval", {}).items()
            if ends
        )

    @cached_property
    def attack_title(self) -> str:
        return " ".join([self.result.name("attack"), *(one for one in self._parts if one.startswith("attack."))])

    @property
    def is_cut_short(self) -> bool:
        """Whether something other than the defense stopped the attack on most clients."""
        stopped = self.leak.get("stopped", {})
        return 2 * sum(stopped.get(reason, 0) for reason in _CUT_SHORT) > sum(stopped.values())

    @property
    def noise(self) -> float | None:
        given = self.result.config.get("defense", {}).get("noise_multiplier")
        return (self.result.privacy or {}).get("noise_multiplier", given)

    @property
    def leak(self) -> dict[str, Any]:
        """The figures of an attack that recovers graphs."""
        return self.result.attack if "feature_leakage" in self.result.attack else {}

    @property
    def inferred(self) -> dict[str, Any]:
        """The figures of an attack that infers authors' attributes."""
        return self.result.attack if "floor" in self.result.attack else {}

    @property
    def memory(self) -> dict[str, Any]:
        """The figures of an attack that extracts sequences."""
        return self.result.attack if {"extracted", "untold"} <= self.result.attack.keys() else {}

    @cached_property
    def epsilon(self) -> float | None:
        if not self.result.privacy:
            return None
        return round_up(exact := self.result.privacy["epsilon"], 3 if exact >= 0.1 else 6)

    @property
    def bound(self) -> float | None:
        """The highest AUC that the guarantee allows. It doesn't hold for targets that were trained on repeatedly."""
        if self.memory.get("repeated"):
            return None
        return ((self.result.privacy or {}).get("risk") or {}).get("auc")

    @property
    def audit(self) -> str:
        """The measured lower bound, and the claim."""
        if not (found := self.result.attack.get("audit")):
            return ""
        key, symbol = ("mu", "μ") if found["kind"] == "canary" else ("epsilon", "ε")
        claimed = found[f"claimed_{key}"]
        return f"{symbol} ≥ {found[key]:g}" + ("" if claimed is None else f", claim {claimed:g}")

    def score(self, records: str | None = None) -> dict[str, Any]:
        """The attack's figures on "ordinary" or "planted" records; by default, on those that it leads with."""
        return self.result.attack.get(records or self.result.attack.get("records", ""), {})

    @cached_property
    def verdict(self) -> str:
        if self.result.status != "ok":
            return self.result.status.replace("_", " ")
        if found := self.result.attack.get("audit"):
            if self.result.privacy:
                return "REFUTED" if found["refuted"] else "consistent"
            return "attack wins" if found["mu"] > 0.2 else "near chance"
        if self.inferred:
            return str(self.inferred["verdict"])
        if self.memory:
            return self._memory_verdict
        if leak := self.leak:
            if leak["exact"] or leak["feature_leakage"] > 0.3 or leak["feature_leakage_interval"][0] > 0.1:
                return "graphs recovered" if leak["exact"] else "features leak"
            return "inconclusive" if self.is_cut_short or self.result.privacy is None else "attack fails"
        if not self.score():
            return "" if not self.success else "attack wins" if self.success > 0.1 else "near chance"
        lows = [score["auc_interval"][0] for records in ("ordinary", "planted") if (score := self.score(records))]
        if self.bound is not None:
            return "ABOVE BOUND" if max(lows) > self.bound or self._tpr_is_above_bound else "within bound"
        rare = self.score("ordinary").get("tpr_interval", {})
        exposes = any(ends[0] > 2 * float(fpr) for fpr, ends in rare.items() if ends)
        return "attack wins" if max(lows) > _CLEAR_WIN or exposes else "near chance"

    @property
    def _memory_verdict(self) -> str:
        memory = self.memory
        told, untold, luck = memory["extracted"], memory["untold"]["extracted"], memory["control_interval"][1]
        if self.bound is not None and memory["auc_interval"][0] > self.bound:
            return "ABOVE BOUND"
        if max(told, untold) > luck:
            return "text extracted" if told > luck else "untold extracted"
        if (self.success or 0) > 0.1:
            return "traces remain"
        return "inconclusive" if max(told, untold) > memory["control"] else "near chance"

    def cells(self) -> dict[str, str]:
        def number(value: float | None, form: str = ".3f") -> str:
            return "–" if value is None else format(value, form)

        result, bits = self.result, self.memory.get("exposure")
        return {
            "data": result.name("data"),
            "model": "–" if result.name("model") == "none" else result.name("model"),
            "defense": self.label,
            "attack": result.name("attack"),
            "seed": str(result.config.get("seed", "")),
            "σ": number(result.config.get("defense", {}).get("noise_multiplier"), "g"),
            "ε": number(self.epsilon, "g") if (self.epsilon or 0) < 1e4 else "> 10,000",
            "δ": number((result.privacy or {}).get("delta"), "g"),
            "accuracy": number(result.utility.get("accuracy"), ".1%"),
            "KL": number(result.utility.get("kl_to_uniform")),
            "AUC ordinary": number(self.score("ordinary").get("auc")),
            "AUC planted": number(self.score("planted").get("auc")),
            "AUC bound": number(self.bound and round_up(self.bound)),
            "TPR at 0.1%": self.tpr("0.001"),
            "TPR at 1%": self.tpr("0.01"),
            "exact": f"{self.leak['exact'] * self.leak['graphs']:.0f} of {self.leak['graphs']}" if self.leak else "–",
            "node recall": number(self.leak.get("node_recall"), ".0%"),
            "edge recall": number(self.leak.get("edge_recall"), ".0%"),
            "feature leakage": number(self.leak.get("feature_leakage"), ".0%"),
            "extracted": number(self.memory.get("extracted"), ".0%"),
            "control": number(self.memory.get("control"), ".0%"),
            "untold": number(self.memory.get("untold", {}).get("extracted"), ".0%"),
            "relearned": number(self.memory.get("relearned", {}).get("extracted"), ".0%"),
            "AUC loss": number(self.memory.get("auc"), ".2f"),
            "exposure (control)": "{planted:.1f} ({control:.1f})".format(**bits) if bits else "–",
            "floor": number(self.inferred.get("floor", {}).get("top1"), ".0%"),
            "original": accuracy(self.inferred["original"]) if self.inferred else "–",
            "protected": accuracy(self.inferred["protected"]) if self.inferred else "–",
            "margin removed": number(self.inferred.get("margin_removed"), "z.0%"),
            "ROUGE-1": number(result.utility.get("rouge1"), ".2f"),
            "audit": self.audit or "–",
            "seconds": number(result.seconds, ".1f"),
            "verdict": self.verdict,
        }


def accuracy(side: dict[str, Any], key: str = "top1") -> str:
    """With unanswered questions it is a range, from all of them wrong to all right."""
    return " to ".join(dict.fromkeys(f"{end:.0%}" for end in side[f"{key}_range"]))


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
    for number, row in enumerate(rows):
        result = row.result
        unique.setdefault(
            (
                result.release or number,
                result.status,
                json.dumps([result.config.get("attack"), result.inputs]),
                row.breaks_bound,
            ),
            row,
        )
    return list(unique.values())


def filled_columns(cells: list[dict[str, str]]) -> list[str]:
    return [key for key in cells[0] if any(one[key] not in ("", "–") for one in cells)]


def _family(result: Result, group: str) -> tuple[str, ...]:
    """The runs among which a setting of `group` is compared."""
    return result.name("data"), group, result.name(group) if group in GROUPS else ""


def _settings(result: Result) -> dict[str, Any]:
    flat = flatten(result.config) | result.inputs
    own = {key: value for key, value in flat.items() if "." in key or key == "device"}  # the rest act through these
    return {key: value for key, value in own.items() if key not in _NOT_SETTINGS + _PLACES}


def _order(row: Row) -> tuple[Any, ...]:
    result = row.result
    place = (result.name("data"), result.name("model"), result.name("attack"), row.noise is not None, row.label)
    level = result.config.get("defense", {}).get("noise_multiplier") or round(row.epsilon or 0, 2)
    return *place, level, result.config.get("seed", 0), result.config.get("epsilon", 0)
