"""The report's plots, as SVG."""

import io
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from privarena.reports.overview import Option, Study
from privarena.reports.rows import Row

_COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a"]
_UNDEFENDED, _GUIDE = "#d55e00", "#555555"
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 10, "svg.hashsalt": "privarena"}
_MOST_LABELS, _MOST_SERIES = 10, 30

Curves = dict[str, dict[float, float]]


def utility(rows: list[Row], study: Study) -> str:
    def draw(axes: Axes) -> None:
        if study.baseline:
            axes.axhline(fmean(study.baseline[1]), color="black", label="best with no privacy")
        _against_epsilon(axes, rows, lambda row: [row.result.utility[study.measure.key]] * 3)
        axes.set_ylabel(f"test {study.measure.title}")
        if study.measure.is_share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))

    return _svg(draw)


def attack(rows: list[Row], records: str, name: str) -> str:
    def draw(axes: Axes) -> None:
        bounds: dict[float, float] = defaultdict(float)
        for row in rows:
            if row.epsilon and row.bound:
                bounds[_place(row)] = max(bounds[_place(row)], row.bound)
        if bounds:
            axes.plot(*zip(*sorted(bounds.items()), strict=True), "_-", ms=14, color="black", label="bound from ε")
        axes.axhline(0.5, color=_GUIDE, linestyle=":", label="chance")
        _against_epsilon(axes, rows, lambda row: [row.metrics[records]["auc"], *row.metrics[records]["auc_interval"]])
        axes.set_ylabel(f"attack AUC, {name}")
        axes.set_ylim(min(0.4, axes.get_ylim()[0]), 1.02)

    return _svg(draw)


def roc(rows: list[Row]) -> str:
    """The undefended runs, and the private ones at the smallest ε, with the highest of their bounds."""

    def draw(axes: Axes) -> None:
        least = min((_place(row) for row in rows if row.epsilon), default=None)
        shown = [row for row in rows if not row.epsilon or _place(row) == least]
        for colour, (label, series) in list(zip(_colours(shown), _series(shown).items(), strict=True))[
            : _MOST_LABELS - 2
        ]:
            row = max(series, key=lambda row: row.metrics["ordinary"]["auc"])
            name = f"{label}, ε = {least:g}" if row.epsilon else label
            axes.step(*zip(*row.metrics["ordinary"]["roc"], strict=True), where="post", color=colour, label=name)
        if curves := [row.result.privacy["risk"]["roc"] for row in shown if row.result.privacy and row.bound]:
            highest = map(max, zip(*curves, strict=True))
            axes.plot(*zip(*highest, strict=True), color="black", label=f"bound from ε = {least:g}")
        start = max(1e-4, 10 ** -math.ceil(math.log10(max(row.metrics["ordinary"]["non_members"] for row in rows))))
        axes.plot([start, 1], [start, 1], color=_GUIDE, linestyle=":", label="chance")
        axes.set(xscale="log", yscale="log", xlim=(start, 1), ylim=(start, 1.05))
        axes.set(xlabel="non-members wrongly accused", ylabel="members found")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
            axis.set_minor_locator(NullLocator())

    return _svg(draw)


def front(options: list[Option]) -> str:
    """Empty unless two options were both attacked and measured."""
    points = [(one, own, one.shown_utility) for one in options if (own := one.successes()) and one.shown_utility]

    def draw(axes: Axes) -> None:
        families = defaultdict(list)
        for one, *pair in points:
            families[one.rows[0].result.name("defense")].append([[fmean(own), min(own), max(own)] for own in pair])
        colours = itertools.cycle(_COLOURS)
        for (name, own), mark in zip(families.items(), itertools.cycle("osD^v")):
            x, y = np.array(own).transpose(1, 2, 0)
            colour = _UNDEFENDED if name == "none" else next(colours)
            axes.errorbar(x[0], y[0], abs(y[1:] - y[0]), abs(x[1:] - x[0]), mark, color=colour, label=name, lw=1)
        for one, successes, worths in points if len(points) <= _MOST_LABELS else ():
            level = one.title.rpartition(", ")[2] if one.epsilon else ""
            axes.annotate(level, (fmean(successes), fmean(worths)), (4, 4), textcoords="offset points", fontsize=8)
        best: list[tuple[float, float]] = []
        for success, worth in sorted((fmean(own), fmean(worths)) for _, own, worths in points):
            best += [(success, worth)] if not best or worth > best[-1][1] else []
        axes.step(*zip(*best, strict=True), where="post", color=_GUIDE, linestyle=":", zorder=0)
        axes.set(xlabel="success of the best attack", ylabel=options[0].measure.title)
        for axis in (axes.xaxis, axes.yaxis)[: 1 + options[0].measure.is_share]:
            axis.set_major_formatter(PercentFormatter(1))

    return _svg(draw) if len(points) > 1 else ""


def rates_by_noise(defense: str, curves: Curves) -> str:
    def draw(axes: Axes) -> None:
        _against_noise(axes, defense, curves)
        exact = [own for name, own in curves.items() if name.endswith("exact")]
        wins = [noise for noise, value in curves.get("canary", {}).items() if value > 0.9]
        gap = [noise for noise in wins if all(own.get(noise) == 0 and any(own.values()) for own in exact)]
        if gap:
            axes.axvspan(gap[0] / 1.5, gap[-1] * 1.5, color=_UNDEFENDED, alpha=0.1, linewidth=0)
        axes.set(ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    return _svg(draw)


def epsilon_by_noise(defense: str, curves: Curves) -> str:
    def draw(axes: Axes) -> None:
        _against_noise(axes, defense, curves)
        axes.axhline(10, color=_GUIDE, linestyle=":", label="ε = 10")
        axes.set(yscale="log", ylabel="ε (smaller is more private)")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())

    return _svg(draw)


def marginals(columns: dict[str, dict[str, list[Any]]]) -> str:
    with matplotlib.rc_context(_STYLE | {"font.size": 8}):  # type: ignore[arg-type]
        rows = (len(columns) + 3) // 4
        figure = Figure(figsize=(10, 0.4 + 1.9 * rows), layout="constrained")
        for number, (name, shares) in enumerate(columns.items(), 1):
            axes, places = figure.add_subplot(rows, 4, number, title=name[:30]), range(len(shares["values"]))
            for kind, shift, colour in (("real", -0.2, _GUIDE), ("synthetic", 0.2, _COLOURS[0])):
                axes.bar([place + shift for place in places], shares[kind], 0.4, color=colour, label=kind)
            step = len(places) // 9 + 1
            axes.set_xticks(places[::step], [value[:10] for value in shares["values"][::step]], rotation=45, ha="right")
            axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
        return _text(figure)


def _against_noise(axes: Axes, defense: str, curves: Curves) -> None:
    for (name, points), colour in zip(curves.items(), itertools.cycle(_COLOURS)):
        axes.plot(list(points), list(points.values()), "o-", ms=4, color=colour, label=name)
    axes.set(xscale="log", xlabel=f"noise multiplier σ of {defense}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())


def _against_epsilon(axes: Axes, rows: list[Row], measure: Callable[[Row], list[float]]) -> None:
    """`measure` gives a value and its interval. A point is the mean over seeds, and its bar spans all of theirs."""
    series = _series(rows)
    for number, colour, (label, own) in zip(range(_MOST_SERIES), _colours(rows), series.items(), strict=False):
        points = defaultdict(list)
        for row in own:
            points[_place(row)].append(measure(row))
        means = {place: fmean(one[0] for one in found) for place, found in sorted(points.items())}
        if not own[0].epsilon:
            axes.axhline(means[0], color=colour, linestyle="--", label=label)
            continue
        shift = 1.025 ** (min(number, 6) - min(len(series), 6) / 2)  # so that bars don't hide each other
        axes.plot([place * shift for place in means], list(means.values()), "o-", ms=5, color=colour, label=label)
        for place, found in points.items():
            axes.vlines(place * shift, min(one[1] for one in found), max(one[2] for one in found), color=colour)
    places = sorted({_place(row) for row in rows if row.epsilon})
    axes.set(xscale="log", xlabel="ε (smaller is more private)")
    axes.set_xticks(ticks := places[:: len(places) // 8 + 1], [f"{place:g}" for place in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    if places:
        axes.set_xlim(places[0] / 1.3, places[-1] * 1.3)


def _place(row: Row) -> float:
    return float(f"{row.epsilon or 0:.3g}")


def _series(rows: list[Row]) -> dict[str, list[Row]]:
    series = defaultdict(list)
    for row in rows:
        series[row.defense].append(row)
    return series


def _colours(rows: list[Row]) -> list[str]:
    undefended = [not own[0].epsilon for own in _series(rows).values()]
    first = undefended.index(True) if any(undefended) else None
    others = iter(_COLOURS * len(undefended))
    return [_UNDEFENDED if number == first else next(others) for number in range(len(undefended))]


def _svg(draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.8, 3.9), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        handles, labels = axes.get_legend_handles_labels()
        labels = [label if len(label) <= 60 else f"{label[:59]}…" for label in labels[:_MOST_LABELS]]
        columns = max(1, min(3, 56 // max(map(len, labels))))
        figure.legend(handles[:_MOST_LABELS], labels, loc="outside lower center", ncols=columns, frameon=False)
        return _text(figure)


def _text(figure: Figure) -> str:
    """`savefig` would draw the figure twice."""
    no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    FigureCanvasSVG(figure).print_svg(text := io.StringIO(), metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]
