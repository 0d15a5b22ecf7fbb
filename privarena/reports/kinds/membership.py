"""What a report says of membership attacks."""

from functools import lru_cache
from typing import Any

from scipy.stats import norm

from attacks.membership.scoring import auc_interval
from privarena.reports.kinds import ABOVE_BOUND, Detail, Figure, Kind, number
from privarena.reports.rows import Row

_CLEAR_WIN = 0.55  # two intervals are tried for each run, so one of them passes 0.5 by luck too often
_NAMES = {"ordinary": "ordinary records", "planted": "canaries"}  # as results.json has them, and as the page does
_CAPTIONS = {
    "planted": "Canaries have a wrong label, so fitting one takes memorising it. Bars are 95% intervals.",
    "ordinary": "Ordinary records are harder to tell apart, since a good model also fits those it never saw.",
}
_MOST_TABLES, _MOST_CURVES = 20, 6


class Membership(Kind):
    terms = (
        (
            "AUC",
            "How often the attack ranks a training record above one that wasn't trained on. Its success is "
            "2 × AUC − 1, on the most exposed of ordinary records, canaries, and any class or group that is above "
            "chance after allowing for how many were tried.",
        ),
        (
            "TPR at 0.1%, 1% and 10%",
            "The share of ordinary training records that the attack finds while wrongly accusing that share of others, "
            "with a 95% interval. It takes 10,000, 1,000 and 100 non-members, and is left out with fewer.",
        ),
    )

    def success(self, row: Row) -> float:
        return float(max(0, 2 * self.most_exposed(row)[1] - 1))

    def most_exposed(self, row: Row) -> tuple[str, float]:
        """Which records, and the AUC on them."""
        found = {_NAMES[records]: row.metrics[records]["auc"] for records in _NAMES if records in row.metrics}
        found |= {name: auc for name, (auc, low) in _slices(row).items() if low > 0.5}
        return max(found.items(), key=lambda pair: pair[1])

    def leak(self, row: Row) -> str:
        return "reaches an AUC of {1:.2f} on {0}".format(*self.most_exposed(row))

    def verdict(self, row: Row) -> str:
        lows = [score["auc_interval"][0] for score in _scores(row)]
        if (tried := row.metrics.get("tried", 1)) > 1:  # it is the best of several attacks
            lows = [
                _low_end(one["auc"], low, one["members"], one["non_members"], tried)
                for one, low in zip(_scores(row), lows, strict=True)
            ]
        lowest = max(lows + [low for _, low in _slices(row).values()])
        if row.bound is not None:
            return ABOVE_BOUND if lowest > row.bound or _tpr_is_above_bound(row) else "within bound"
        rare = row.metrics["ordinary"].get("tpr_interval", {})
        exposes = any(ends[0] > 2 * float(fpr) for fpr, ends in rare.items() if ends)
        return "attack wins" if lowest > _CLEAR_WIN or exposes else "near chance"

    def cells(self, row: Row) -> dict[str, str]:
        """Rates are of ordinary records, as only they are ever numerous enough."""
        return {
            "AUC ordinary": number(row.metrics["ordinary"]["auc"]),
            "AUC canaries": number(row.metrics.get("planted", {}).get("auc")),
            "AUC most exposed": "{1:.3f} ({0})".format(*worst)
            if (worst := self.most_exposed(row))[0] in _slices(row)
            else "–",
            "TPR at 0.1%": _tpr(row.metrics["ordinary"], "0.001"),
            "TPR at 1%": _tpr(row.metrics["ordinary"], "0.01"),
        }

    def findings(self, rows: list[Row], section: list[Row]) -> list[str]:
        sentences = []
        if undefended := [row for row in rows if row.epsilon is None]:
            worst = max(undefended, key=self.success)
            sentences.append(
                f"With no guarantee ({worst.label}), the {worst.result.name('attack')} attack reaches an AUC of "
                f"{self.most_exposed(worst)[1]:.2f} on {self.most_exposed(worst)[0]}, where 0.5 is chance and 1 is "
                "certainty about who was in the training set."
            )
        if private := [row for row in rows if row.bound]:
            above = sum(row.verdict == ABOVE_BOUND for row in private)
            sentences.append(
                f"Against the private runs it reaches {max(self.most_exposed(row)[1] for row in private):.2f} at most. "
                + (
                    f"In {above} of {len(private)} it is above the bound that ε allows: don't rely on those guarantees."
                    if above
                    else "In none of them is it measurably above the bound that ε allows."
                )
            )
        if any("planted" in row.metrics for row in rows):
            sentences.append("The canaries' wrong labels lower the accuracy, most of all where they are memorised.")
        return sentences

    def figures(self, rows: list[Row], section: list[Row]) -> list[Figure]:
        from privarena.reports import plots

        figures, attacks = [], list(dict.fromkeys(row.attack_title for row in rows))
        for records, caption in _CAPTIONS.items():
            ranked = sorted((row.metrics[records]["auc"], at) for at, row in enumerate(rows) if records in row.metrics)
            if best := sorted({rows[at].result.release: at for _, at in ranked}.values()):
                which = " Each model is shown under its best attack." * (len(attacks) > 1)
                figures.append((plots.attack([rows[at] for at in best], records, _NAMES[records]), caption + which))
        for attack in attacks[:_MOST_CURVES]:
            caption = (
                f"The {attack} attack at every threshold, on ordinary records in each defense's worst run. The bound "
                "holds on average, so a sample can stray above it."
            )
            figures.append((plots.roc([row for row in rows if row.attack_title == attack]), caption))
        return figures

    def details(self, rows: list[Row]) -> list[Detail]:
        """For each defense, by class and by group, the run in which an attack did best."""
        details = []
        for part in ("class", "group"):
            split = (row for row in rows if row.metrics.get(f"by_{part}"))
            best = {row.option: row for row in sorted(split, key=self.success)}
            for row in list(best.values())[:_MOST_TABLES]:
                lines = [
                    {
                        part: name,
                        "members": one["members"],
                        "non-members": one["non_members"],
                        "AUC": "{:.3f} ({:.3f}–{:.3f})".format(one["auc"], *one["auc_interval"]),
                        **{f"TPR at {100 * float(fpr):g}%": _tpr(one, fpr) for fpr in one["tpr_at_fpr"]},
                    }
                    for name, one in row.metrics[f"by_{part}"].items()
                ]
                details.append(Detail(f"By {part}: {row.attack_title} against {row.option}", lines))
        return details


def _scores(row: Row) -> list[dict[str, Any]]:
    return [row.metrics[records] for records in _NAMES if records in row.metrics]


def _slices(row: Row) -> dict[str, tuple[float, float]]:
    """Each class's and group's AUC, with a low end that holds for all of them together (Bonferroni)."""
    found = {
        f"{part} {name}": one for part in ("class", "group") for name, one in row.metrics.get(f"by_{part}", {}).items()
    }
    tried = len(found) * row.metrics.get("tried", 1)
    return {
        name: (one["auc"], _low_end(one["auc"], one["auc_interval"][0], one["members"], one["non_members"], tried))
        for name, one in found.items()
    }


@lru_cache(maxsize=4096)
def _low_end(auc: float, low: float, members: int, non_members: int, tried: int) -> float:
    widened = auc - (auc - low) * float(norm.isf(0.025 / tried) / norm.isf(0.025))
    return min(widened, auc_interval(auc, members, non_members, 0.05 / tried)[0])


def _tpr(score: dict[str, Any], fpr: str) -> str:
    if (rate := score.get("tpr_at_fpr", {}).get(fpr)) is None:
        return "–"
    ends = score.get("tpr_interval", {}).get(fpr)
    return f"{rate:.1%}" + (f" ({100 * ends[0]:.1f}–{100 * ends[1]:.1f})" if ends else "")


def _tpr_is_above_bound(row: Row) -> bool:
    """A threshold with ten false positives or more has under twice its measured rate, at 97.5%."""
    curve = (row.result.privacy or {})["risk"]["roc"]
    return any(
        ends[0] > next(tpr for rate, tpr in curve if rate >= 2 * float(fpr))
        for score in _scores(row)
        for fpr, ends in score.get("tpr_interval", {}).items()
        if ends
    )


KIND = Membership()
