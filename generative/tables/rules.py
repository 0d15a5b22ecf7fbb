"""Rules between columns, and which column each one determines. A rule's text is parsed, and never evaluated."""

import copy
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from graphlib import TopologicalSorter
from typing import Any

from generative.tables.specs import named
from privacy.errors import PrivacyError

_MOST_RULES, _MOST_LETTERS = 200, 2000
_FORMS = (
    "A rule is one of: a < b (or <=, >, >=); total = a + b - c; band follows age; "
    "band = cut(age, young, 30, adult, 65, old)."
)
_COMPARISONS = {"<": "<", "<=": "<=", "≤": "<=", ">": ">", ">=": ">=", "≥": ">="}
_SIGN = r"<=|>=|==?|->|[<>≤≥+−-]|follows(?:\s+from)?\b"


@dataclass(frozen=True)
class Order:
    text: str
    low: str
    high: str
    is_strict: bool

    @property
    def columns(self) -> list[str]:
        return [self.low, self.high]


@dataclass(frozen=True)
class Sum:
    """The columns times their `signs`, and the `constant`, add up to 0."""

    text: str
    signs: dict[str, int]
    constant: Decimal

    @property
    def columns(self) -> list[str]:
        return list(self.signs)


@dataclass(frozen=True)
class Follows:
    """`target` is a function of `source`. It is learned, unless it is stated as `bands` with `cuts` between them."""

    text: str
    target: str
    source: str
    bands: tuple[str, ...] = ()
    cuts: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        return [self.source, self.target]


Rule = Order | Sum | Follows


class Rules:
    """`derived` maps each column that is computed from others to its rule, inputs first. For a column that only has to
    come after others, it gives those, with whether it must be strictly after each."""

    def __init__(self, texts: Sequence[str], names: Sequence[str]) -> None:
        self.texts = list(texts)
        self.all = [rule for text in texts for rule in _parsed(text, names)]
        self._inputs: dict[str, list[str]] = {}
        found: dict[str, Sum | Follows | dict[str, bool]] = {}
        for rule in sorted(self.all, key=lambda rule: (Follows, Sum, Order).index(type(rule))):
            if not isinstance(rule, Order):
                found[self._target(rule)] = rule
            elif isinstance(found.get(rule.high, {}), dict) and rule.high not in self.sources(rule.low):
                self._inputs.setdefault(rule.high, []).append(rule.low)
                found[rule.high] = {}  # any other order is kept by drawing again
        self.derived = {
            name: found[name] or self._before(name, found)
            for name in TopologicalSorter(self._inputs).static_order()
            if name in found
        }

    @property
    def quantities(self) -> list[str]:
        """The columns that must be numbers or dates."""
        own = (
            rule.columns[:1] if isinstance(rule, Follows) else rule.columns
            for rule in self.all
            if not isinstance(rule, Follows) or rule.cuts
        )
        return list(dict.fromkeys(itertools.chain(*own)))

    @property
    def sums(self) -> list[Sum]:
        return [rule for rule in self.all if isinstance(rule, Sum)]

    def without_gaps(self, names: Collection[str]) -> "Rules":
        """With these columns' orders kept by drawing again."""
        found = copy.copy(self)
        found.derived = {
            name: one for name, one in self.derived.items() if not (name in names and isinstance(one, dict))
        }
        return found

    def sources(self, name: str) -> set[str]:
        """The column, and all that it is computed from."""
        found, waiting = set(), [name]
        while waiting:
            found.add(last := waiting.pop())
            waiting += [one for one in self._inputs.get(last, ()) if one not in found]
        return found

    def _target(self, rule: Sum | Follows) -> str:
        """Of a sum, the total is computed. So `stay = end - start` computes `end`, and keeps the stays' lengths."""
        if isinstance(rule, Follows):
            choices = [rule.target]
        else:
            signs = list(rule.signs.values())
            choices = sorted(rule.signs, key=lambda name: signs.count(rule.signs[name]) > 1)
        for name in choices:
            inputs = [one for one in rule.columns if one != name]
            if name not in self._inputs and not any(name in self.sources(one) for one in inputs):
                self._inputs[name] = inputs
                return name
        raise PrivacyError(
            f"The rule {rule.text!r} can't be met beside the others, which already determine {choices[0]} or depend on "
            "it. Leave one of them out."
        )

    def _before(self, name: str, derived: dict[str, Any]) -> dict[str, bool]:
        """Through any chain, so that the order holds where a column in the middle is empty."""
        found: dict[str, bool] = {}
        orders, waiting = [rule for rule in self.all if isinstance(rule, Order)], [(name, False)]
        while waiting:
            high, is_strict = waiting.pop()
            for rule in orders if derived.get(high) == {} else ():
                own = is_strict or rule.is_strict
                if rule.high == high and rule.low in self._inputs[high] and found.get(rule.low, -1) < own:
                    found[rule.low] = own
                    waiting.append((rule.low, own))
        return found


def listed(rules: Any) -> list[str]:
    rules = [rules] if isinstance(rules, str) else rules
    if not isinstance(rules, Sequence) or not all(isinstance(one, str) for one in rules):
        raise PrivacyError(f"rules must be a list of texts, in quotes if they hold a colon or a comma. {_FORMS}")
    if len(rules) > _MOST_RULES or any(len(one) > _MOST_LETTERS for one in rules):
        raise PrivacyError(f"There can be {_MOST_RULES} rules at most, of {_MOST_LETTERS:,} characters each.")
    return [one.strip() for one in rules if one.strip()]


def _parsed(text: str, names: Sequence[str]) -> list[Rule]:
    if cut := re.fullmatch(r"([^=]+)=\s*cut\s*\((.*)\)", text, re.IGNORECASE):
        return [_cut(text, cut[1], cut[2], names)]
    tokens = list(_tokens(text, names))
    terms, signs = tokens[::2], [str(one).lower().split()[0] for one in tokens[1::2]]
    columns = [one for one in terms if isinstance(one, str)]
    if len(set(columns)) < len(columns):
        raise PrivacyError(f"The rule {text!r} names a column twice. {_FORMS}")
    if len(columns) < 2:
        raise PrivacyError(
            f"The rule {text!r} needs two columns. To bound one, give it a min or a max in the schema. {_FORMS}"
        )
    if len(columns) == len(terms) and signs in (["follows"], ["->"]):
        target, source = columns if signs == ["follows"] else columns[::-1]
        return [Follows(text, target, source)]
    if len(columns) == len(terms) and all(sign in _COMPARISONS for sign in signs):
        pairs = zip(itertools.pairwise(columns), (_COMPARISONS[sign] for sign in signs), strict=True)
        return [Order(text, *(pair if "<" in sign else pair[::-1]), "=" not in sign) for pair, sign in pairs]
    if sum(sign in ("=", "==") for sign in signs) != 1 or not set(signs) <= {"=", "==", "+", "-", "−"}:
        raise PrivacyError(f"The rule {text!r} can't be read. {_FORMS}")
    side, found, constant = 1, {}, Decimal(0)
    for sign, term in zip(["+", *signs], terms, strict=True):
        side = -1 if "=" in sign else side
        own = side * (-1 if sign in "-−" else 1)
        if isinstance(term, str):
            found[term] = own
        else:
            constant += own * term
    return [Sum(text, found, constant)]


def _tokens(text: str, names: Sequence[str]) -> Iterator[str | Decimal]:
    """Columns or numbers, with a sign between each two. The longest name wins, so names may hold spaces and hyphens."""
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    term = re.compile(
        rf"""\s*(?:(["'`]?)({known})\1|(-?\d{{1,15}}(?:\.\d{{1,9}})?))\s*(?:({_SIGN})|$)""", re.IGNORECASE
    )
    place = 0
    while found := term.match(text, place):
        yield (named(found[2], names) or found[2]) if found[2] is not None else Decimal(found[3])
        if not found[4]:
            return
        yield found[4]
        place = found.end()
    word = re.split(_SIGN, text[place:])[0].strip()
    cause = f"{word!r} is no column. The columns are {', '.join(names)}." if word else "a column is missing from it."
    raise PrivacyError(f"The rule {text!r} can't be read: {cause} {_FORMS}")


def _cut(text: str, target: str, arguments: str, names: Sequence[str]) -> Follows:
    source, *rest = [one.strip() for one in next(csv.reader([arguments], skipinitialspace=True))] or [""]
    columns = [named(one.strip().strip("\"'`"), names) for one in (target, source)]
    if not (columns[0] and columns[1]) or columns[0] == columns[1]:
        raise PrivacyError(f"The rule {text!r} needs two different columns. The columns are {', '.join(names)}.")
    if len(rest) < 3 or len(rest) % 2 == 0 or not all(rest):
        raise PrivacyError(f"The rule {text!r} needs its bands, with where each starts before it. {_FORMS}")
    return Follows(text, columns[0], columns[1], tuple(rest[::2]), tuple(rest[1::2]))
