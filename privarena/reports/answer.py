"""The three sentences that a report opens with: which defense, what it costs, and what leaks."""

from dataclasses import dataclass
from statistics import fmean

from privarena.reports.limits import Limits
from privarena.reports.overview import Option, Study

_CLOSE = 0.01  # with no limit, a smaller ε wins if it is this near to the best


@dataclass(frozen=True)
class Answer:
    """`is_within` says whether a useful option is within the limits. `choice` is the one to take, if they can be
    ranked."""

    sentences: list[str]
    choice: Option | None
    is_within: bool


def answers_for(studies: list[Study], limits: Limits | None) -> list[Answer]:
    """One for each data set and unit of privacy."""
    return [answer(own, limits) for study in studies for own in study.by_unit()]


def answer(study: Study, limits: Limits | None) -> Answer:
    measure = study.measure
    if limits:
        allowed = [one for one in study.options if not limits.fault(one, study.won(one))]
    else:
        allowed = [
            one
            for one in study.options
            if one.epsilon is not None and not any(row.result.status == "failed" for row in one.rows)
        ]
    if sentences := next((own for one in study.options for row in one.done if (own := row.kind.answer(row))), []):
        return Answer(sentences, None, bool(allowed))
    useful, scope = (
        [one for one in allowed if not one.uselessness],
        f"within {limits}" if limits else "with a guarantee",
    )
    key = next(
        (key for key in (f"validation_{measure.key}", measure.key) if all(one.utilities(key) for one in useful)), ""
    )
    best = None
    if not allowed:
        first = f"On {study.data}, nothing is {scope}." if limits else f"On {study.data}, no run has a guarantee."
    elif not useful:
        closest = _best(allowed, measure.key, is_limited=True)
        first = f"On {study.data}, nothing {scope} can be recommended: even {closest.title} {closest.uselessness}."
    elif not key and len(useful) > 1:
        titles = "; ".join(one.title for one in useful[:20])
        first = f"On {study.data}, these are {scope}, and have no {measure.title} to be ranked by: {titles}."
    else:
        best = _best(useful, key, is_limited=bool(limits))
        deltas = [row.result.privacy["delta"] for row in best.done if row.result.privacy]
        delta = f" at δ = {max(deltas):g}" if deltas else ""
        figure = (
            f", with {'validation ' * (key != measure.key)}{measure.title} {measure.shown(best.utilities(key))}"
            if key
            else ""
        )
        first = f"On {study.data}, the best {scope} is {best.title}{delta}{figure} (run {best.done[0].result.id})."
        if best.missed:
            first = f"{first[:-1]}, but only for ranking by p_{best.missed}: it hardly ever predicts that class."
    floor = f"With no edges, test accuracy is {best.without_edges}." if best and best.without_edges else ""
    return Answer([*filter(None, [first, _cost(study, best), floor, _leak(study, best)])], best, bool(useful))


def _best(options: list[Option], key: str, *, is_limited: bool) -> Option:
    scores = [fmean(one.utilities(key) or [0]) for one in options]
    near = [
        (one, score)
        for one, score in zip(options, scores, strict=True)
        if score >= max(scores) - _CLOSE * (not is_limited)
    ]
    return min(near, key=lambda pair: (pair[0].epsilon or 0, -pair[1]))[0]


def _cost(study: Study, best: Option | None) -> str:
    if not (baseline := study.baseline) or not (
        best or any(row.result.baseline for one in study.options for row in one.done)
    ):
        return ""
    measure, (name, values) = study.measure, baseline
    strongest = f"{measure.shown(values)} for the best with no privacy ({name})"
    if not (best and best.shown_utility):
        return f"Test {measure.title} is {strongest}."
    gap = fmean(values) - fmean(best.shown_utility)
    cost = (
        f"a cost of {measure.gap(gap)}"
        if gap > 0
        else "so these test records show no cost, though there is one as a rule"
    )
    return f"Its test {measure.title} is {measure.shown(best.shown_utility)}, against {strongest}: {cost}.".replace(
        ": so", ", so"
    )


def _leak(study: Study, best: Option | None) -> str:
    rows = [row for one in study.options if one is not best and (row := one.worst)]
    exposed = max((row for row in rows if row.is_undefended), key=lambda row: row.success or 0, default=None)
    own = best.worst if best else max(rows, key=lambda row: row.success or 0, default=None)
    if own is None:
        return "No attack was run on it, so no leak was measured." if best else "No attack was run."
    target = "it" if best else "no defense" if own.is_undefended else own.option
    found = f"Against {target}, the {own.attack_title} attack {own.kind.leak(own)} ({own.verdict})"
    if best and exposed:
        found += (
            f"; with no defense, the {exposed.attack_title} attack {exposed.kind.leak(exposed)} ({exposed.verdict})"
        )
    return found + "."
