"""What is public about the records. None of it may be read off the private data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from generative.columns import Category, Column, Number
from generative.tables.feasibility import require_possible
from generative.tables.rules import Rules, listed
from generative.tables.specs import checked, is_whole, kind_of, named, reader
from privacy.errors import PrivacyError, require_count

MOST_CELLS, MOST_COLUMNS, MOST_CODES, MOST_PIXELS = 200, 64, 2000, 3 * 64 * 64


@dataclass(frozen=True)
class ImageSchema:
    """Images of `shape` (channels, height, width), with values within `pixels`. Classes and groups count from 0."""

    shape: tuple[int, ...]
    classes: int = 1
    groups: int = 1
    pixels: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        shape = tuple(require_count("Each side of shape", side) for side in self.shape)
        if len(shape) != 3 or not 4 <= math.prod(shape) <= MOST_PIXELS:
            raise PrivacyError(
                f"shape must be (channels, height, width), with 4 to {MOST_PIXELS:,} values; got {shape}."
            )
        if len(self.pixels) != 2 or not -math.inf < self.pixels[0] < self.pixels[1] < math.inf:
            raise PrivacyError(f"pixels must be the lowest and the highest value; got {self.pixels!r}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "pixels", tuple(map(float, self.pixels)))
        _require_few(require_count("classes", self.classes) * require_count("groups", self.groups))

    def encode(self, images: ArrayLike | Tensor) -> Tensor:
        """Pixels from 0 to 1."""
        given = images.detach().cpu() if isinstance(images, Tensor) else torch.from_numpy(np.array(images, np.float32))
        given = given[:, None] if given.ndim == 3 else given
        if given.shape[1:] != self.shape:
            raise PrivacyError(
                f"Expected images of shape [n, {', '.join(map(str, self.shape))}]; got {list(given.shape)}."
            )
        low, high = self.pixels
        if not ((low <= given) & (given <= high)).all():
            raise PrivacyError(f"Some pixels aren't between {low:g} and {high:g}. Set pixels to their public range.")
        return (given.float() - low).div_(high - low)

    def decode(self, images: Tensor) -> Tensor:
        low, high = self.pixels
        return images.mul(high - low).add_(low).clamp_(low, high)

    def spec(self) -> dict[str, Any]:
        return vars(self)


class TableSchema:
    """What is public about a table. Whatever it leaves open is learned with noise, within the generator's ε.

    Args:
        columns: maps each name to {"values": [...]}, to {"min": ..., "max": ...}, or to as much as is known, which may
            be nothing. docs/synthetic.md lists the keys. Columns that it doesn't name are left out; None keeps all.
        label: the column that models will predict. Its links to the others get more of the budget.
        group: the column of the groups to be fair to. A row with no group or no class is left out.
        rules: such as "admitted < discharged", "total = casual + registered" or "band follows age". Every row that is
            drawn obeys them. They are parsed, and never evaluated.

    `columns` then holds the columns whose values or bounds are all stated, and `stated` what was said of each.
    """

    def __init__(
        self,
        columns: Mapping[str, Any] | None = None,
        *,
        label: str | None = None,
        group: str | None = None,
        rules: Sequence[str] = (),
    ) -> None:
        if columns is not None and not (isinstance(columns, Mapping) and 0 < len(columns) <= MOST_COLUMNS):
            raise PrivacyError(
                f"A table can have 1 to {MOST_COLUMNS} columns. Name those to keep in a schema's columns, which maps "
                "each to what is known of it."
            )
        self.stated = {str(name): checked(str(name), spec) for name, spec in (columns or {}).items()}
        self.columns = {name: reader(name, spec) for name, spec in self.stated.items() if is_whole(spec)}
        if sum(one.size for one in self.columns.values() if isinstance(one, Number)) > MOST_CODES:
            raise PrivacyError(f"The columns have over {MOST_CODES:,} bins together. Use fewer.")
        self.label, self.group, self.rules = self._named("label", label), self._named("group", group), listed(rules)
        if self.label is not None and self.label == self.group:
            raise PrivacyError("label and group must be different columns.")
        if self.group in self.stated and kind_of(self.stated[self.group]) not in ("category", None):
            raise PrivacyError(f"group={group} must be a category. Give it values, or leave its type open.")
        self.classes, self.groups = (
            own.size - 1 if isinstance(own := self.columns.get(name or ""), Category) else 1
            for name in (self.label, self.group)
        )
        self.others: list[Column] = [one for name, one in self.columns.items() if name not in (self.label, self.group)]
        _require_few(self.classes * self.groups)
        if self.stated:
            if all(name in (self.label, self.group) or kind_of(own) == "id" for name, own in self.stated.items()):
                raise PrivacyError("The schema needs a column besides the label, the group and any ids.")
            require_possible(Rules(self.rules, list(self.stated)), self.stated, self.group)

    def _named(self, role: str, name: str | None) -> str | None:
        if name is None or not self.stated:
            return name
        usable = [one for one, spec in self.stated.items() if kind_of(spec) != "id"]
        if (found := named(name, usable)) is None:
            raise PrivacyError(
                f"{role}={name} must be one of the columns in use: {', '.join(usable)}. A schema keeps only those that "
                "it lists, so add it there."
            )
        return found

    def of(self, table: pd.DataFrame) -> "TableSchema":
        """With the table's own columns, if it names none. Their names are taken to be public."""
        if not isinstance(table, pd.DataFrame):
            raise PrivacyError(f"A table must be a pandas DataFrame; got {type(table).__name__}.")
        if self.stated:
            return self
        return TableSchema({name: {} for name in table}, label=self.label, group=self.group, rules=self.rules)

    def encode(self, table: pd.DataFrame, *, partial: bool = False) -> dict[str, np.ndarray]:
        """The codes of each of `columns`. With `partial`, the label and the group may be absent."""
        self.of(table)
        wanted = self.others if partial else list(self.columns.values())
        require_columns(table, [one.name for one in wanted])
        return {one.name: one.encode(table[one.name]) for one in wanted}

    def decode(self, codes: Mapping[str, np.ndarray], random: np.random.Generator) -> pd.DataFrame:
        return pd.DataFrame({name: one.decode(codes[name], random) for name, one in self.columns.items()})

    def spec(self) -> dict[str, Any]:
        return {"columns": self.stated or None, "label": self.label, "group": self.group, "rules": self.rules}


def require_columns(table: pd.DataFrame, names: Sequence[str]) -> None:
    if absent := [name for name in names if list(table.columns).count(name) != 1]:
        raise PrivacyError(f"The table must have exactly one column called {absent[0]}, and its name must be text.")


def _require_few(cells: int) -> None:
    if cells > MOST_CELLS:
        raise PrivacyError(f"There are {cells} pairs of a class and a group, and the limit is {MOST_CELLS}.")
