"""What is public about the records. None of it may be read off the private data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from generative.columns import Category, Column, column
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
    """`columns` maps each name to {"values": [...]} or {"min": ..., "max": ...}; docs/synthetic.md has the rest.

    A number outside its bounds counts as the nearer bound. A cell that is empty, unreadable or not among the values is
    missing. A row whose `label` or `group` is missing is left out, and so is a column that isn't listed.
    """

    def __init__(self, columns: Mapping[str, Any], *, label: str | None = None, group: str | None = None) -> None:
        if not isinstance(columns, Mapping) or not 0 < len(columns) <= MOST_COLUMNS:
            raise PrivacyError(f"columns must map 1 to {MOST_COLUMNS} names to their values or bounds.")
        self.columns = {str(name): column(str(name), spec) for name, spec in columns.items()}
        if sum(one.size for one in self.columns.values()) > MOST_CODES:
            raise PrivacyError(f"The columns have over {MOST_CODES:,} values and bins together. Use fewer.")
        self.label, self.group = self._category("label", label), self._category("group", group)
        if self.label is not None and self.label == self.group:
            raise PrivacyError("label and group must be different columns.")
        self.classes, self.groups = (
            1 if name is None else self.columns[name].size - 1 for name in (self.label, self.group)
        )
        self.others: list[Column] = [one for name, one in self.columns.items() if name not in (self.label, self.group)]
        if not self.others:
            raise PrivacyError("The schema needs a column besides the label and the group.")
        _require_few(self.classes * self.groups)

    def _category(self, role: str, name: str | None) -> str | None:
        found = next((one for one in self.columns if name and one.casefold() == name.casefold()), None)
        if name is not None and not isinstance(self.columns.get(found or ""), Category):
            listed = ", ".join(key for key, one in self.columns.items() if isinstance(one, Category))
            raise PrivacyError(
                f"{role}={name} must be one of the schema's columns with values: {listed or 'it has none'}."
            )
        return found

    def encode(self, table: pd.DataFrame, *, partial: bool = False) -> dict[str, np.ndarray]:
        """Each column's codes. With `partial`, the label and the group may be absent."""
        if not isinstance(table, pd.DataFrame):
            raise PrivacyError(f"A table must be a pandas DataFrame; got {type(table).__name__}.")
        wanted = self.others if partial else list(self.columns.values())
        if absent := [one.name for one in wanted if list(table.columns).count(one.name) != 1]:
            raise PrivacyError(f"The table must have exactly one column called {absent[0]}, as the schema lists it.")
        return {one.name: one.encode(table[one.name]) for one in wanted}

    def decode(self, codes: Mapping[str, np.ndarray], random: np.random.Generator) -> pd.DataFrame:
        return pd.DataFrame({name: one.decode(codes[name], random) for name, one in self.columns.items()})

    def spec(self) -> dict[str, Any]:
        columns = {name: one.spec() for name, one in self.columns.items()}
        return {"columns": columns, "label": self.label, "group": self.group}


def _require_few(cells: int) -> None:
    if cells > MOST_CELLS:
        raise PrivacyError(f"There are {cells} pairs of a class and a group, and the limit is {MOST_CELLS}.")
