"""Rounding that never flatters: bounds from above go up, and bounds from below go down."""

import math
from decimal import ROUND_CEILING, Decimal


def round_up(value: float, places: int = 3) -> float:
    if not math.isfinite(value):
        return value
    return float(Decimal(repr(float(value))).scaleb(places).to_integral_value(ROUND_CEILING).scaleb(-places))


def round_down(value: float, places: int = 3) -> float:
    return 0.0 - round_up(-value, places)


def shown(value: float) -> str:
    """Every digit of a rounded value, where :g would round it again."""
    return f"{value:.12g}"
