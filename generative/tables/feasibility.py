"""Whether any row could obey the rules, judged from what the schema states. It reads no data."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import date

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from generative.columns import flag
from generative.discovery import Spec
from generative.tables.rules import Follows, Order, Rule, Rules, Sum
from generative.tables.specs import DATES, bounds, kind_of, reader
from privacy.errors import PrivacyError

_LEAST_STEP = 1e-5  # between two numbers in strict order, well above the solver's tolerance


def require_possible(rules: Rules, stated: Mapping[str, Spec], group: str | None) -> None:
    for rule in rules.all:
        for name in rule.columns:
            kind = "category" if name == group else kind_of(stated[name])
            if kind == "id" or (kind == "category" and name in rules.quantities):
                raise _unmet(rule, f"{name} is {'an id' if kind == 'id' else 'a category'}, and not a number or a date")
            if kind == "timestamp" and isinstance(rule, Sum):
                raise _unmet(rule, f"{name} is a timestamp, and a sum counts whole days. Give it type: date")
        if isinstance(rule, Follows) and rule.cuts:
            _require_bands(rule, stated[rule.target], rules)
    for count, rule in enumerate(rules.all, 1):
        others = "" if count == 1 else ", or with the rules before it"
        if which_are_dates(rules.all[:count], stated, {}) is None:
            raise _unmet(rule, f"it mixes dates and numbers in a way that conflicts with their types{others}")
        if not _has_room(rules.all[:count], stated):
            raise _unmet(rule, f"it conflicts with its columns' bounds{others}")
    for name, own in rules.derived.items():
        if isinstance(own, Sum) and (limit := stated_places(name, stated[name])) is not None:
            finer = [one for one in own.columns if (stated_places(one, stated[one]) or 0) > limit]
            if finer or own.constant != round(own.constant, limit):
                raise _unmet(own, f"{name} has fewer places after the point than its parts")


def which_are_dates(rules: list[Rule], stated: Mapping[str, Spec], leads: Mapping[str, float]) -> set[str] | None:
    """The choice that fits the rules and the stated types, and of those the most votes. None if there is none.

    `leads` says by how many votes each column is a date rather than a number.
    """
    names = list(stated)
    kinds = [kind_of(stated[name]) for name in names]
    low, high = [kind in DATES for kind in kinds], [kind in (*DATES, None) for kind in kinds]
    constraints = []
    for rule in rules:
        if not isinstance(rule, Follows):
            signs = rule.signs if isinstance(rule, Sum) else {rule.low: 1, rule.high: -1}
            constraints.append(LinearConstraint([[signs.get(name, 0) for name in names]], 0, 0))
        elif rule.cuts:
            is_date = float(_is_date(rule.cuts[0]))
            constraints.append(LinearConstraint([[name == rule.source for name in names]], is_date, is_date))
    costs = [0.5 - leads.get(name, 0) for name in names]  # a tie goes to numbers
    found = milp(costs, constraints=constraints, integrality=1, bounds=Bounds(low, high))
    return set(itertools.compress(names, found.x > 0.5)) if found.success else None


def cuts_of(rule: Follows) -> list[float]:
    """A date is its day's number."""
    with suppress(ValueError):
        are_dates = _is_date(rule.cuts[0])
        found = [float(date.fromisoformat(one).toordinal() if are_dates else one) for one in rule.cuts]
        if all(map(math.isfinite, found)) and all(a < b for a, b in itertools.pairwise(found)):
            return found
    raise _unmet(rule, "between its bands must be rising numbers, or dates such as 2024-12-31")


def stated_places(name: str, spec: Spec) -> int | None:
    if kind_of(spec) in DATES or flag(name, spec, "integer"):
        return 0
    return int(spec["places"]) if "places" in spec else None


def _require_bands(rule: Follows, target: Spec, rules: Rules) -> None:
    cuts_of(rule)
    if kind_of(target) not in ("category", None) or rule.target in rules.quantities:
        raise _unmet(rule, f"bands are categories, and {rule.target} isn't one")
    if "values" in target:
        own = reader(rule.target, target)
        if unlisted := [band for band in rule.bands if own.code(band) == own.size - 1]:
            raise _unmet(rule, f"{unlisted[0]} isn't among the values of {rule.target}")


def _has_room(rules: list[Rule], stated: Mapping[str, Spec]) -> bool:
    """Whether the linear program of the orders, the sums and the bounds has a solution."""
    names, constraints = list(stated), []
    for rule in rules:
        if isinstance(rule, Sum):
            row = [rule.signs.get(name, 0) for name in names]
            constraints.append(LinearConstraint([row], -float(rule.constant), -float(rule.constant)))
        elif isinstance(rule, Order):
            row = [(name == rule.high) - (name == rule.low) for name in names]
            are_whole = all(stated_places(name, stated[name]) == 0 for name in rule.columns)
            constraints.append(LinearConstraint([row], rule.is_strict * (1 if are_whole else _LEAST_STEP), np.inf))
    low, high = np.array([bounds(name, stated[name]) for name in names], float).T
    limits = Bounds(np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high))
    return bool(milp(np.zeros(len(names)), constraints=constraints, bounds=limits).success)


def _is_date(text: str) -> bool:
    return text.count("-") == 2 and text[0] != "-"


def _unmet(rule: Rule, cause: str) -> PrivacyError:
    return PrivacyError(f"The rule {rule.text!r} can't be met: {cause}.")
