"""What a report says about graphs that were recovered from gradients."""

from collections import defaultdict
from statistics import fmean

from privarena.reports import plots
from privarena.reports.rows import Row

_CAPTION = (
    "Exact recovery and feature leakage against the noise. The canary line is a lower bound on the advantage of an "
    "attacker who only asks whether a known record was in the batch. Shading is where GRAIN fails and the canary wins."
)
_EPSILONS = (
    "Training's ε gains from sampling. A server that knows who sent an update gets none of that, so one client's "
    "updates have an ε of their own. Each point is the highest of its runs. Below σ = 1e-6 nothing is proved."
)


def findings(rows: list[Row]) -> list[str]:
    found = []
    for attack in dict.fromkeys(row.result.name("attack") for row in rows if row.leak):
        own = [row for row in rows if row.leak and row.result.name("attack") == attack]
        best = max(own, key=lambda row: (row.leak["exact"], row.leak["node_recall"]))
        found.append(
            f"At its best ({best.title}), {attack} recovers {best.leak['exact']:.0%} of {best.leak['graphs']} graphs "
            f"exactly, and {best.leak['node_recall']:.0%} of their nodes."
        )
    if not found:
        return []
    wins = {row.attack_title for row in rows if row.leak.get("exact")}  # or the noise may not be why it fails
    failed = [
        row
        for row in rows
        if row.leak and row.attack_title in wins and row.noise and not row.leak["exact"] and not row.is_cut_short
    ]
    early = min(failed, key=lambda row: row.noise or 0, default=None)
    if early and ((epsilon := early.leak["update_epsilon"]) is None or epsilon > 100):
        proved = "nothing is proved" if epsilon is None else f"the updates that it saw have ε = {epsilon:.2g}"
        found.append(
            f"{early.result.name('attack')} fails long before the gradient is private: it recovers no graph at "
            f"σ = {early.noise:g}, where {proved}."
        )
    return [*found, "A failed reconstruction is no evidence of privacy. Only a small ε is."]


def figures(rows: list[Row]) -> list[tuple[str, str]]:
    """For each defense that was attacked at several levels of noise."""
    families = defaultdict(list)
    for row in rows:
        if row.noise:
            families[row.result.name("defense")].append(row)
    found = []
    for defense, own in families.items():
        if len({row.noise for row in own if row.leak}) > 1:
            rates, epsilons = _curves(own)
            found += [
                (plots.rates_by_noise(defense, rates), _CAPTION),
                (plots.epsilon_by_noise(defense, epsilons), _EPSILONS),
            ]
    return found


def _curves(rows: list[Row]) -> tuple[plots.Curves, plots.Curves]:
    points: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        result, attack = row.result, row.attack_title
        audit = result.attack.get("audit", {})
        values = {
            f"{attack}: exact": row.leak.get("exact"),
            f"{attack}: features": row.leak.get("feature_leakage"),
            "canary": row.success if audit.get("kind") == "canary" else None,
            "accuracy": result.utility.get("accuracy"),
            "ε of training": row.epsilon,
            "ε of one client's updates": row.leak.get("update_epsilon"),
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


def galleries(rows: list[Row]) -> list[Row]:
    """For each attack and defense, the runs at the two ends of its success."""
    families = defaultdict(list)
    for row in rows:
        if any(pair["found"] for pair in row.leak.get("gallery", [])):
            families[row.result.name("attack"), row.result.name("defense")].append(row)
    ranked = [sorted(own, key=lambda row: -row.leak["exact"] - row.leak["node_recall"]) for own in families.values()]
    return [row for own in ranked for row in (own if len(own) == 1 else (own[0], own[-1]))]
