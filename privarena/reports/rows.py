"""Results as a reader compares them: each with what sets it apart, and a verdict on its attack."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from privacy.accounting.rounding import round_up
from privarena.overrides import flatten
from privarena.results import GROUPS, Result

_CLEAR_WIN = 0.55  # two intervals are tried for each run, so one of them passes 0.5 by luck too often
_NOT_SETTINGS = ("defense.epsilon", "defense.noise_multiplier", "defense.ledger", "defense.budget")
_PLACES = ("data.offline", "data.root", "data.url")
_CUT_SHORT = ("time_limit", "memory_limit", "too_narrow")


@dataclass(frozen=True)
class Row:
    result: Result
    settings: str  # those that vary among the runs with the same data, model, defense and attack

    @property
    def label(self) -> str:
        return f"{self.result.name('defense')} {self.settings}".strip()

    @property
    def title(self) -> str:
        if self.noise is not None and self.result.config["defense"].get("noise_multiplier") is not None:
            return f"{self.label}, σ = {self.noise:g}"
        return self.label if self.epsilon is None else f"{self.label}, ε = {round_up(self.epsilon, 2):g}"

    @property
    def attack_title(self) -> str:
        return " ".join(
            [self.result.name("attack"), *(one for one in self.settings.split() if one.startswith("attack."))]
        )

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
    def epsilon(self) -> float | None:
        if not self.result.privacy:
            return None
        return round_up(exact := self.result.privacy["epsilon"], 3 if exact >= 0.1 else 6)

    @property
    def bound(self) -> float | None:
        """The highest AUC that the guarantee allows."""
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

    @property
    def verdict(self) -> str:
        if self.result.status != "ok":
            return self.result.status.replace("_", " ")
        if found := self.result.attack.get("audit"):
            if self.result.privacy:
                return "REFUTED" if found["refuted"] else "consistent"
            return "attack wins" if found["mu"] > 0.2 else "near chance"
        if self.inferred:
            return str(self.inferred["verdict"])
        if leak := self.leak:
            if leak["exact"] or leak["feature_leakage"] > 0.3 or leak["feature_leakage_interval"][0] > 0.1:
                return "graphs recovered" if leak["exact"] else "features leak"
            return "inconclusive" if self.is_cut_short or self.result.privacy is None else "attack fails"
        if not self.score():
            return ""
        lows = [score["auc_interval"][0] for records in ("ordinary", "planted") if (score := self.score(records))]
        if self.bound is not None:
            return "ABOVE BOUND" if max(lows) > self.bound else "within bound"
        return "attack wins" if max(lows) > _CLEAR_WIN else "near chance"

    def cells(self) -> dict[str, str]:
        def number(value: float | None, form: str = ".3f") -> str:
            return "–" if value is None else format(value, form)

        result = self.result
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
            "exact": f"{self.leak['exact'] * self.leak['graphs']:.0f} of {self.leak['graphs']}" if self.leak else "–",
            "node recall": number(self.leak.get("node_recall"), ".0%"),
            "edge recall": number(self.leak.get("edge_recall"), ".0%"),
            "feature leakage": number(self.leak.get("feature_leakage"), ".0%"),
            "floor": number(self.inferred.get("floor", {}).get("top1"), ".0%"),
            "original": accuracy(self.inferred["original"]) if self.inferred else "–",
            "protected": accuracy(self.inferred["protected"]) if self.inferred else "–",
            "margin removed": number(self.inferred.get("margin_removed"), ".0%"),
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
    families = defaultdict(list)
    for result in results:
        families[tuple(map(result.name, GROUPS))].append(result)
    rows = []
    for family in families.values():
        settings = [_settings(result) for result in family]
        keys = dict.fromkeys(key for one in settings for key in one)
        varying = [key for key in keys if len({json.dumps(one.get(key)) for one in settings}) > 1]
        for result, own in zip(family, settings, strict=True):
            rows.append(
                Row(
                    result,
                    " ".join(
                        f"{key.removeprefix('defense.').removeprefix('optimizer.')}={own.get(key)}" for key in varying
                    ),
                )
            )
    return sorted(rows, key=_order)


def distinct(rows: list[Row]) -> list[Row]:
    """Without the repeats of a run that a swept setting doesn't reach, such as `none` at each ε."""
    unique: dict[Any, Row] = {}
    for number, row in enumerate(rows):
        result = row.result
        unique.setdefault((result.release or number, result.status, json.dumps(result.config.get("attack"))), row)
    return list(unique.values())


def filled_columns(cells: list[dict[str, str]]) -> list[str]:
    return [key for key in cells[0] if any(one[key] not in ("", "–") for one in cells)]


def _settings(result: Result) -> dict[str, Any]:
    flat = flatten(result.config)
    own = {key: value for key, value in flat.items() if "." in key or key == "device"}  # the rest act through these
    return {key: value for key, value in own.items() if key not in _NOT_SETTINGS + _PLACES}


def _order(row: Row) -> tuple[Any, ...]:
    result = row.result
    place = (result.name("data"), result.name("model"), result.name("attack"), row.noise is not None, row.label)
    level = result.config.get("defense", {}).get("noise_multiplier") or round(row.epsilon or 0, 2)
    return *place, level, result.config.get("seed", 0), result.config.get("epsilon", 0)
