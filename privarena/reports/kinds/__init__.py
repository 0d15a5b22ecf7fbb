"""What the report says of each kind of attack and of release. A kind's module is found by its name, and holds a
`KIND`. A kind with no module, as a user's own is, shows the success, verdict and sections that it stored."""

import pkgutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from privarena.reports.rows import Row

ABOVE_BOUND = "ABOVE BOUND"
Figure = tuple[str, str]  # SVG, and its caption


@dataclass(frozen=True)
class Detail:
    """A part of the page that folds. `html` must be escaped already, and all else is plain text."""

    title: str
    lines: list[dict[str, Any]]
    text: str = ""
    html: str = ""
    is_open: bool = False
    is_first: bool = False  # it follows the answer, unfolded


class Kind:
    """Methods on `rows` get those of one model and data set that have this kind."""

    subject = ""  # heads their section, in place of the model's name
    alarms: tuple[str, ...] = ()  # its verdicts that a reader should worry about, beside "attack wins"
    terms: tuple[tuple[str, str], ...] = ()  # for the page's glossary
    shortfall = "didn't beat chance"  # what an attack that doesn't win has done
    can_prove = True  # whether any release of this kind has an ε

    def success(self, row: "Row") -> float | None:
        return row.result.success

    def verdict(self, row: "Row") -> str:
        if row.result.verdict or row.success is None:
            return row.result.verdict or ""
        return "attack wins" if row.success > 0.1 else "near chance"

    def answer(self, row: "Row") -> list[str]:
        """The sentences that the report opens with, where there is no defense to choose."""
        return []

    def leak(self, row: "Row") -> str:
        """Completes "the attack …"."""
        return f"has a success of {row.success:.0%}"

    def is_bounded(self, row: "Row") -> bool:
        """Whether the bound that ε puts on an attack's AUC applies."""
        return True

    def wins_undefended(self, row: "Row") -> bool | None:
        """Whether the attack beats chance with no defense, if this row shows that."""
        return row.is_alarming if row.is_undefended else None

    def blindness(self, row: "Row") -> str | None:
        """Why the attack would fail against this defense however much it leaked, if it would."""
        return None

    def cells(self, row: "Row") -> dict[str, str]:
        return {"success": number(row.success, ".1%")}

    def notes(self, row: "Row") -> list[str]:
        return []

    def closing_notes(self, rows: list["Row"]) -> list[str]:
        return []

    def findings(self, rows: list["Row"], section: list["Row"]) -> list[str]:
        """`section` holds the rows of every kind."""
        return []

    def figures(self, rows: list["Row"], section: list["Row"]) -> list[Figure]:
        return []

    def details(self, rows: list["Row"]) -> list[Detail]:
        return []


class OfRelease(Kind):
    def cells(self, row: "Row") -> dict[str, str]:
        return {}


@cache
def named(name: str) -> Kind:
    is_shipped = any(name == module.name for module in pkgutil.iter_modules(__path__))
    return import_module(f"{__name__}.{name}").KIND if is_shipped else Kind()


def number(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form)
