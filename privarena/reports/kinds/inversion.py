"""What a report says of graphs that were recovered from gradients."""

from collections import defaultdict
from statistics import fmean

from privarena.reports.kinds import Detail, Figure, Kind, number
from privarena.reports.pages import render
from privarena.reports.rows import Row

Curves = dict[str, dict[float, float]]
_LIMITS = ("time_limit", "memory_limit")
_CAPTION = (
    "Exact recovery and feature leakage against the noise. The canary line is a lower bound on the advantage of an "
    "attacker who only asks whether a known record was in the batch. Shading is where GRAIN fails and the canary wins."
)
_EPSILONS = (
    "Training's ε gains from sampling. A server that knows who sent an update gets none of that, so one client's "
    "updates have an ε of their own. Each point is the highest of its runs. Below σ = 1e-6 nothing is proved."
)


class Inversion(Kind):
    alarms = ("graphs recovered", "features leak")
    terms = (
        (
            "Exact, recall and feature leakage",
            "The share of clients' graphs that were recovered whole; of their nodes and edges; and of the feature "
            "values that were seen to occur, less the share wrongly named. Success is the higher of the first and the "
            "last. Bond orders aren't drawn.",
        ),
        (
            "Neighbourhoods",
            "The share of the clients' distinct nodes, each with its neighbours, that the attack named. They can leak "
            "where no whole graph does.",
        ),
        (
            "Update ε",
            "The ε, for each of a client's graphs, of all that the attack saw of that client: every round and every "
            "local step, with no gain from sampling. The run's ε is that of training, and doesn't cover it.",
        ),
    )

    def success(self, row: Row) -> float:
        return float(max(row.metrics["exact"], row.metrics["feature_leakage"]))

    def is_bounded(self, row: Row) -> bool:
        """The run's ε covers training, and not the updates that this attack sees."""
        return False

    def verdict(self, row: Row) -> str:
        metrics = row.metrics
        if metrics["exact"] or metrics["feature_leakage"] > 0.3 or metrics["feature_leakage_interval"][0] > 0.1:
            return "graphs recovered" if metrics["exact"] else "features leak"
        return "inconclusive" if _is_cut_short(row) or row.result.privacy is None else "attack fails"

    def cells(self, row: Row) -> dict[str, str]:
        shares = {
            key.replace("_", " "): number(row.metrics[key], ".0%")
            for key in ("node_recall", "edge_recall", "feature_leakage")
        }
        if leaked := row.metrics.get("leaked"):
            shares["neighbourhoods"] = number(leaked["neighbourhood_recall"], ".0%")
        if (epsilon := row.metrics.get("update_epsilon")) is not None:
            shares["update ε"] = str(epsilon) if epsilon < 1e4 else "> 10,000"
        return {"exact": f"{row.metrics['exact'] * row.metrics['graphs']:.0f} of {row.metrics['graphs']}"} | shares

    def notes(self, row: Row) -> list[str]:
        cut = sum(row.metrics["stopped"].get(reason, 0) for reason in _LIMITS)
        notes = [f"{row.title}: the attack hit its limit on {cut} of the clients, and may do better with more."] * bool(
            cut
        )
        if row.metrics["exact"] < 0.5 and (reasons := row.metrics.get("reasons")):
            reason, count = max(reasons.items(), key=lambda pair: pair[1])
            notes.append(f"{row.title}, for {count} of the clients: {reason}")
        return notes

    def closing_notes(self, rows: list[Row]) -> list[str]:
        failed = any(not row.metrics["exact"] for row in rows)
        return ["A reconstruction fails long before a gradient is private, so its failure is no evidence."] * failed

    def findings(self, rows: list[Row], section: list[Row]) -> list[str]:
        sentences = []
        for attack in dict.fromkeys(row.result.name("attack") for row in rows):
            own = [row for row in rows if row.result.name("attack") == attack]
            best = max(own, key=lambda row: (row.metrics["exact"], row.metrics["node_recall"]))
            sentences.append(
                f"At its best ({best.title}), {attack} recovers {best.metrics['exact']:.0%} of "
                f"{best.metrics['graphs']} graphs exactly, and {best.metrics['node_recall']:.0%} of their nodes."
            )
        wins = {row.attack_title for row in rows if row.metrics.get("exact")}  # or the noise may not be why it fails
        failed = [
            row
            for row in rows
            if row.attack_title in wins and row.noise and not row.metrics["exact"] and not _is_cut_short(row)
        ]
        early = min(failed, key=lambda row: row.noise or 0, default=None)
        if early and ((epsilon := early.metrics["update_epsilon"]) is None or epsilon > 100):
            proved = "nothing is proved" if epsilon is None else f"the updates that it saw have ε = {epsilon:.2g}"
            sentences.append(
                f"{early.result.name('attack')} fails long before the gradient is private: it recovers no graph at "
                f"σ = {early.noise:g}, where {proved}."
            )
        return [*sentences, "A failed reconstruction is no evidence of privacy. Only a small ε is."]

    def figures(self, rows: list[Row], section: list[Row]) -> list[Figure]:
        """For each defense that was attacked at several levels of noise."""
        from privarena.reports import plots

        figures = []
        for defense in dict.fromkeys(row.result.name("defense") for row in rows):
            own = [row for row in section if row.noise and row.result.name("defense") == defense]
            if len({row.noise for row in own if row.kind is self}) > 1:
                rates, epsilons = _curves(own)
                figures += [
                    (plots.rates_by_noise(defense, rates), _CAPTION),
                    (plots.epsilon_by_noise(defense, epsilons), _EPSILONS),
                ]
        return figures

    def details(self, rows: list[Row]) -> list[Detail]:
        """For each attack and defense, the runs at the two ends of its success."""
        families = defaultdict(list)
        for row in rows:
            if any(pair["found"] for pair in row.metrics.get("gallery", [])):
                families[row.result.name("attack"), row.result.name("defense")].append(row)
        ranked = [
            sorted(own, key=lambda row: -row.metrics["exact"] - row.metrics["node_recall"]) for own in families.values()
        ]
        shown = [row for own in ranked for row in (own if len(own) == 1 else (own[0], own[-1]))]
        return [
            Detail(
                f"True and recovered graphs: {row.result.name('attack')} against {row.title}",
                [],
                html=render("gallery", pairs=row.metrics["gallery"]),
                is_open=row is shown[0],
            )
            for row in shown
        ]


def _is_cut_short(row: Row) -> bool:
    """Whether something other than the defense stopped the attack on most clients."""
    stopped = row.metrics["stopped"]
    return 2 * sum(stopped.get(reason, 0) for reason in (*_LIMITS, "too_narrow")) > sum(stopped.values())


def _curves(rows: list[Row]) -> tuple[Curves, Curves]:
    points: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        result, attack = row.result, row.attack_title
        audit, own = row.metrics["audit"] if result.kind == "audit" else {}, row.metrics if row.kind is KIND else {}
        values = {
            f"{attack}: exact": own.get("exact"),
            f"{attack}: features": own.get("feature_leakage"),
            "canary": row.success if audit.get("kind") == "canary" else None,
            "accuracy": result.utility.get("accuracy"),
            "ε of training": row.epsilon,
            "ε of one client's updates": own.get("update_epsilon"),
        }
        for name, value in values.items():
            if value is not None:
                points[name][row.noise or 0].append(value)
    curves = {
        name: {noise: max(own[noise]) if name.startswith("ε") else fmean(own[noise]) for noise in sorted(own)}
        for name, own in points.items()
    }
    rates = {name: curves.pop(name) for name in sorted(curves, reverse=True) if not name.startswith("ε")}
    return rates, curves


KIND = Inversion()
