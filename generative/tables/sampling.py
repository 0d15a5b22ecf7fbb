"""Drawing rows from a fitted mixture, also given some columns' values. It reads no record, and costs no privacy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from generative.columns import is_blank
from generative.tables.layout import GAP, VALUE, Layout, Variable
from generative.tables.mixture import Mixture
from generative.tables.rules import Follows
from generative.tables.specs import named
from privacy.errors import PrivacyError

_PILOT, _BATCH, _MOST_TRIED = 20_000, 500_000, 20_000_000  # rows
_STRONG = 0.7  # the rank correlation from which two variables are also linked within their bins


@dataclass(frozen=True)
class RowGenerator:
    """`shares` says how often each pair of a bin of the `label` and one of the `group` is drawn."""

    layout: Layout
    mixture: Mixture
    label: str | None
    group: str | None
    shares: np.ndarray
    notes: list[str]

    @cached_property
    def _chances(self) -> dict[Variable, np.ndarray]:
        """Each component's distribution over the bins that may be drawn."""
        pairs = zip(self.layout.bins.items(), self.mixture.parts, strict=True)
        allowed = {variable: (own.astype(float) + 1e-30) * (bins.masses > 0) for (variable, bins), own in pairs}
        return {variable: own / own.sum(1, keepdims=True) for variable, own in allowed.items()}

    @property
    def cell_shape(self) -> tuple[int, ...]:
        return tuple(self.layout.bins[name, VALUE].width if name else 1 for name in (self.label, self.group))

    @cached_property
    def cell_chances(self) -> np.ndarray:
        """[components, pairs of a label and a group]"""
        ones = np.ones((len(self.mixture.weights), 1))
        labels, groups = (self._chances[name, VALUE] if name else ones for name in (self.label, self.group))
        return (labels[:, :, None] * groups[:, None]).reshape(len(ones), -1)

    def sample(self, count: int, given: Mapping[str, Any], random: np.random.Generator) -> pd.DataFrame:
        """Rows that break a rule or a bound, or that lack a given value that is computed, are drawn again."""
        fixed, shares, is_within_range = self._fixed(given), self.shares.ravel(), False
        if self.layout.rules.all:  # so that drawing again doesn't change the shares
            ticks, cells, is_valid = self._drawn(_PILOT, shares, {}, np.random.default_rng(0))
            is_usual = is_valid & self._is_in_range(ticks)
            is_within_range = is_usual.sum() > is_valid.sum() / 2 and not fixed
            kept = np.bincount(cells, is_usual if is_within_range else is_valid, len(shares))
            shares = shares * ((np.bincount(cells, minlength=len(shares)) + 1) / (kept + 1)).clip(1, 100)
        batches, found, tried = [], 0, 0
        while found < count:
            size = min(math.ceil((count - found) * (tried + 1) / (found + 1)) + 100 * bool(tried), _BATCH)
            ticks, _, is_valid = self._drawn(size, shares, fixed, random)
            is_valid &= self._is_in_range(ticks) if is_within_range else True
            batches.append({name: own[is_valid][: count - found] for name, own in ticks.items()})
            found, tried = found + int(is_valid.sum()), tried + size
            if found < count and tried >= _BATCH and count * tried / (found + 1) > max(_MOST_TRIED, 5 * count):
                raise self._too_rare(fixed, found, tried)
        columns = {}
        for name, field in self.layout.fields.items():
            if field.kind == "id":
                columns[name] = pd.Series(np.arange(1, count + 1))
            else:
                own = np.concatenate([batch.pop(name) for batch in batches])
                columns[name] = field.written(own, may_be_empty=self.layout.bins[name, VALUE].draws_empty)
        return pd.DataFrame(columns)

    def _drawn(
        self, count: int, shares: np.ndarray, fixed: Mapping[str, float], random: np.random.Generator
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Each column's ticks, each row's cell, and whether it is valid."""
        layout, given = self.layout, {name: np.array([one]) for name, one in fixed.items()}
        known = {
            variable: int(bins.encode(layout.part(given, variable))[0])
            for variable, bins in layout.bins.items()
            if variable[0] in fixed and variable[1] != GAP and (variable[1] == VALUE or given[variable[0]] >= 0)
        }
        joint = self.cell_chances * self.mixture.weights[:, None]
        joint *= shares / joint.sum(0).clip(1e-300)
        roles = dict(zip([(self.label, VALUE), (self.group, VALUE)], np.indices(self.cell_shape), strict=True))
        for variable, code in known.items():
            joint *= roles[variable].ravel() == code if variable in roles else self._chances[variable][:, [code]]
        if not joint.sum() > 0:
            raise self._too_rare(fixed, 0, 0)
        cells = _stratified(joint.sum(0)[None], np.zeros(count, int), random)
        components = _stratified(joint.T, cells, random)
        parts: dict[Variable, np.ndarray] = {}
        scores: dict[Variable, np.ndarray] = {}
        for variable, bins in layout.bins.items():
            if variable in known or variable in roles:
                codes = np.full(count, known[variable]) if variable in known else roles[variable].ravel()[cells]
            else:
                codes = _stratified(self._chances[variable], components, random)
            partner, correlation = self._partners.get(variable, (variable, 0.0))
            positions = _positions(codes, self._levels(variable), scores.get(partner), correlation, random)
            if variable in known:
                parts[variable] = np.repeat(layout.part(given, variable), count)
            else:
                parts[variable] = bins.decode(codes, positions)
            if any(variable == one for one, _ in self._partners.values()):
                levels = self._levels(variable)
                scores[variable] = np.nan_to_num(ndtri(levels[codes] + positions * np.diff(levels)[codes]), posinf=0)
        drawn = {name: layout.joined(parts, name) for name, part in layout.bins if part == VALUE}
        drawn |= {name: np.full(count, one) for name, one in fixed.items()}
        ticks, is_valid = layout.completed(drawn, parts), np.ones(count, bool)
        for rule in layout.rules.all:
            is_valid &= True if isinstance(rule, Follows) else ~layout.broken(rule, ticks)
        for name in layout.rules.derived:
            low, high = layout.fields[name].bounds
            is_valid &= ~((ticks[name] < low) | (ticks[name] > high))
            if name in fixed:
                is_valid &= (ticks[name] == drawn[name]) | np.isnan(drawn[name])
            elif (name, VALUE) in roles:
                is_valid &= (
                    layout.bins[name, VALUE].encode(layout.part(ticks, (name, VALUE)))
                    == (roles[name, VALUE].ravel()[cells])
                )
        return ticks, cells, is_valid

    def _is_in_range(self, ticks: Mapping[str, np.ndarray]) -> np.ndarray:
        """Whether each computed column is within the range that was learned for it."""
        found = np.ones(len(next(iter(ticks.values()))), bool)
        for name in self.layout.rules.derived:
            value, (low, high) = self.layout.part(ticks, (name, VALUE)), self.layout.bins[name, VALUE].range
            found &= ~((value < low) | (value > high))
        return found

    def _levels(self, variable: Variable) -> np.ndarray:
        """The quantile at which each bin starts, and 1. The bin of the empty cells has no extent."""
        bins = self.layout.bins[variable]
        masses = np.bincount(bins.codes[:-1], bins.counts[:-1], bins.width)
        return np.append(0, np.cumsum(masses) / masses.sum()).clip(1e-9, 1 - 1e-9)

    @cached_property
    def _partners(self) -> dict[Variable, tuple[Variable, float]]:
        """For each variable with a strong link to an earlier one: that one, and their normal scores' correlation."""
        ordered = [variable for variable, bins in self.layout.bins.items() if bins.is_ordered and bins.width > 2]
        means, squares, present, explained = (np.zeros((len(ordered), len(self.mixture.weights))) for _ in range(4))
        for place, variable in enumerate(ordered):
            sizes = np.diff(levels := self._levels(variable))
            own = -np.diff(np.exp(-(ndtri(levels) ** 2) / 2)) / math.sqrt(2 * math.pi) / sizes.clip(1e-12)
            means[place], squares[place], present[place] = (
                np.stack([own, own**2, sizes > 0]) @ self._chances[variable].T
            )
            explained[place] = sizes @ own**2  # binning weakens a correlation by the root of this
        spreads = (squares * explained * self.mixture.weights) @ present.T
        links = np.tril((means * self.mixture.weights) @ means.T / np.sqrt(spreads * spreads.T).clip(1e-12), -1)
        best = {place: int(np.abs(own).argmax()) for place, own in enumerate(links) if np.abs(own).max() > _STRONG}
        return {ordered[a]: (ordered[b], float(links[a, b].clip(-0.9995, 0.9995))) for a, b in best.items()}

    def _fixed(self, given: Mapping[str, Any]) -> dict[str, float]:
        found = {}
        for key, value in given.items():
            usable = [name for name, one in self.layout.fields.items() if one.kind != "id"]
            if (name := named(str(key), usable)) is None:
                raise PrivacyError(f"{key} is given, and isn't one of the columns: {', '.join(usable)}.")
            field, bins = self.layout.fields[name], self.layout.bins[name, VALUE]
            if field.kind == "category":  # so that a value that it doesn't know isn't taken for a rare one
                field = type(field)(name, field.kind, {"values": field.spec["values"]})
            tick = field.read(pd.Series([value], dtype=object))
            if np.isnan(tick[0]) and (pd.isna(value) or is_blank(str(value))):
                if not bins.draws_empty:
                    raise PrivacyError(f"{name} is given as empty, and the generator has no empty cells there.")
            elif field.kind == "category" and not bins.drawn[bins.intervals(tick)[0]] * (tick[0] >= 0):
                values = [str(one) for one, count in zip(field.spec["values"], bins.counts, strict=False) if count]
                listed = ", ".join(values[:20]) + ", …" * (len(values) > 20)
                raise PrivacyError(f"{name}={value} is given, and isn't among the generator's values: {listed}.")
            elif not bins.range[0] <= tick[0] // self.layout.per_value(name) <= bins.range[1]:
                low, high = field.written(np.array(bins.range) * self.layout.per_value(name), may_be_empty=False)
                raise PrivacyError(f"{name}={value} is given, and must be a {field.kind} from {low} to {high}.")
            found[name] = float(tick[0])
        ticks = {name: np.array([one]) for name, one in found.items()}
        for rule in (rule for rule in self.layout.rules.all if set(rule.columns) <= set(found)):
            if isinstance(rule, Follows):
                is_broken = np.abs(self.layout.functions[rule.target](ticks[rule.source]) - ticks[rule.target]) > 0
            else:
                is_broken = self.layout.broken(rule, ticks)
            if is_broken[0]:
                raise PrivacyError(f"The given values break the rule {rule.text!r}. Change one, or leave it out.")
        return found

    def _too_rare(self, fixed: Mapping[str, float], found: int, tried: int) -> PrivacyError:
        if computed := [name for name in fixed if name in self.layout.rules.derived]:
            remedy = (
                f"A rule computes {computed[0]}, so give the columns that it comes from instead, or draw fewer rows."
            )
        elif fixed:
            remedy = "Give fewer values, or commoner ones."
        else:
            remedy = "State the bounds of the rules' columns in a schema, or raise epsilon."
        seen = f": {found:,} of {tried:,} did" if tried else ""
        return PrivacyError(
            f"Too few of the generator's rows fit the {'given values' if fixed else 'rules'}{seen}. {remedy}"
        )


def _stratified(chances: np.ndarray, which: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A draw from `chances[which[i]]` for each i. Those of one distribution are spread evenly over its quantiles."""
    order, sizes = np.argsort(which + random.random(len(which)) / 2), np.bincount(which, minlength=len(chances))
    own, levels = which[order], np.empty(len(which))
    ranks = np.arange(len(which)) - (np.cumsum(sizes) - sizes)[own]
    levels[order] = (ranks + random.uniform(1e-3, 1 - 1e-3, len(sizes))[own]) / sizes[own]
    ends = np.cumsum(chances, 1)
    ends = ends / ends[:, -1:].clip(1e-300) + np.arange(len(chances))[:, None]
    return np.searchsorted(ends.ravel(), which + levels, "right") - which * chances.shape[1]


def _positions(
    codes: np.ndarray, levels: np.ndarray, partner: np.ndarray | None, correlation: float, random: np.random.Generator
) -> np.ndarray:
    """Where each row lies within its bin, evenly from 0 to 1. With a `partner`'s normal scores, the rows of a bin are
    ranked by a draw from the Gaussian copula, which keeps each variable's own distribution."""
    positions = random.random(len(codes))
    if partner is None:
        return positions
    centre, spread = correlation * partner, math.sqrt(1 - correlation**2)
    low, high = ndtri(levels)[codes], ndtri(levels)[codes + 1]
    start, end = (ndtr((one - centre) / spread).clip(1e-15, 1 - 1e-15) for one in (low, high))
    scores = (centre + spread * ndtri(start + random.random(len(codes)) * (end - start))).clip(low, high)
    found = np.empty(len(codes))
    found[np.lexsort((centre, scores, codes))] = positions[np.lexsort((positions, codes))]
    return found
