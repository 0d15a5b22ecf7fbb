"""One curve as SVG. Loading matplotlib would take a third of the time that a whole report may."""

import math
from dataclasses import dataclass
from html import escape

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 340, 14, 196


@dataclass(frozen=True)
class Chart:
    """`listed` holds the points that stand for the curve where it can't be drawn."""

    title: str
    x_label: str
    y_label: str
    points: list[list[float]]
    listed: list[list[float]]
    log_x: bool = False
    log_y: bool = False
    diagonal: bool = False


class _Axis:
    def __init__(self, values: list[float], log: bool, start: int, end: int) -> None:
        self._log, self._start, self._end = log, start, end
        if log:
            low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
            stride = (high - low) // 5 + 1
            self.ticks = [10.0**power for power in range(high, low - 1, -stride)]
            self._low, self._high = float(low), float(max(high, low + 1))
        else:
            rough = (max(values) or 1) / 4
            unit = 10 ** math.floor(math.log10(rough))
            step = next(unit * size for size in (1, 2, 2.5, 5, 10) if unit * size >= rough)
            self.ticks = [step * count for count in range(max(1, math.ceil(max(values) / step - 1e-9)) + 1)]
            self._low, self._high = 0.0, self.ticks[-1]

    def __call__(self, value: float) -> str:
        share = ((math.log10(value) if self._log else value) - self._low) / (self._high - self._low)
        return f"{self._start + share * (self._end - self._start):.1f}"


def svg(chart: Chart) -> str:
    xs, ys = (list(values) for values in zip(*chart.points, strict=True))
    x, y = _Axis(xs, chart.log_x, _LEFT, _RIGHT), _Axis(ys + xs * chart.diagonal, chart.log_y, _BOTTOM, _TOP)
    parts = [f'<svg viewBox="0 0 366 240" role="img" aria-label="{escape(chart.title)}" font-size="11" fill="#55606e">']
    for tick in x.ticks:
        parts.append(f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#e4e8ed"/>')
        parts.append(f'<text x="{x(tick)}" y="{_BOTTOM + 16}" text-anchor="middle">{tick:g}</text>')
    for tick in y.ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#e4e8ed"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>')
    if chart.diagonal:
        ends = f"M{x(xs[0])} {y(xs[0])}L{x(xs[-1])} {y(xs[-1])}"
        parts.append(f'<path d="{ends}" stroke="#55606e" stroke-dasharray="2 3"/>')
    line = " ".join(f"{x(across)},{y(up)}" for across, up in chart.points)
    return "".join([
        *parts,
        f'<polyline points="{line}" fill="none" stroke="#0072b2" stroke-width="2"/>',
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="232" text-anchor="middle">{escape(chart.x_label)}</text>',
        f'<text transform="translate(12 105) rotate(-90)" text-anchor="middle">{escape(chart.y_label)}</text></svg>',
    ])  # fmt: skip
