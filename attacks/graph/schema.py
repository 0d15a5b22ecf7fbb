"""What the server knows about the features of nodes and edges."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, product

import torch
from torch import Tensor

from privacy.errors import require_count

MOST_EDGE_KINDS = 256


class UnattackableError(ValueError):
    """The attack doesn't apply to a model or a schema. That is no evidence of privacy."""

    def __str__(self) -> str:
        return f"{self.args[0]} The attack was not run, so this says nothing about what the gradient leaks."


@dataclass(frozen=True)
class FeatureSchema:
    """A node's features are the `fields` side by side, in this order. Each is one-hot, and has the given width.

    Args:
        degree: the field whose value i means that the node has i neighbours. A GCN needs one.
        multi_hot: fields in which any number of columns may be 1, such as a bag of words.
        edge_fields: the one-hot fields of `edge_attr`, such as a bond's order. Both directions of an edge share them.
        mean: a number for each column, if the model is given (x - mean) / std.
        std: the same, where 0 stands for 1.
    """

    fields: Mapping[str, int]
    degree: str | None = None
    multi_hot: Collection[str] = ()
    edge_fields: Mapping[str, int] = field(default_factory=dict)
    mean: Sequence[float] | Tensor | None = field(default=None, repr=False)
    std: Sequence[float] | Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.fields, Mapping) or not self.fields:
            raise ValueError(f"fields must map each field's name to its width; got {self.fields!r}.")
        widths = {name: require_count(f"The width of {name!r}", width) for name, width in self.fields.items()}
        object.__setattr__(self, "fields", widths)
        many = (self.multi_hot,) if isinstance(self.multi_hot, str) else tuple(self.multi_hot)
        object.__setattr__(self, "multi_hot", many)
        for name in (*many, *([] if self.degree is None else [self.degree])):
            if name not in widths:
                raise ValueError(f"There is no field {name!r}. The fields are {', '.join(map(repr, widths))}.")
        if self.degree in many:
            raise ValueError(f"{self.degree!r} holds the degree, so it must be one-hot.")
        if not isinstance(self.edge_fields, Mapping):
            raise ValueError(f"edge_fields must map each field's name to its width; got {self.edge_fields!r}.")
        widths = {name: require_count(f"The width of {name!r}", width) for name, width in self.edge_fields.items()}
        object.__setattr__(self, "edge_fields", widths)
        if (kinds := math.prod(widths.values())) > MOST_EDGE_KINDS:
            raise ValueError(f"edge_fields combine into {kinds} kinds of edge, and the limit is {MOST_EDGE_KINDS}.")
        for name in ("mean", "std"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, self._per_column(name, given))

    def _per_column(self, name: str, given: Sequence[float] | Tensor) -> tuple[float, ...]:
        wanted = f"{name} must hold a finite number for each of the {self.width} columns of x"
        try:
            numbers = torch.as_tensor(given, dtype=torch.float32).flatten()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{wanted}.") from error
        if len(numbers) != self.width or not numbers.isfinite().all() or (name == "std" and (numbers < 0).any()):
            raise ValueError(wanted + ", and none below 0" * (name == "std") + ".")
        return tuple((numbers.where(numbers != 0, 1) if name == "std" else numbers).tolist())

    @property
    def width(self) -> int:
        return sum(self.fields.values())

    @property
    def columns(self) -> dict[str, slice]:
        ends = accumulate(self.fields.values())
        return {name: slice(end - width, end) for (name, width), end in zip(self.fields.items(), ends, strict=True)}

    @property
    def edge_kinds(self) -> Tensor:
        """Every row that `edge_attr` may hold. With no `edge_fields` there is one, of no columns."""
        choices = product(*(torch.eye(width) for width in self.edge_fields.values()))
        return torch.stack([torch.cat([torch.zeros(0), *rows]) for rows in choices])

    def standardised(self, x: Tensor) -> Tensor:
        """Rows of zeros and ones, as the model is given them."""
        x = x if self.mean is None else x - x.new_tensor(self.mean)
        return x if self.std is None else x / x.new_tensor(self.std)

    def unstandardised(self, x: Tensor) -> Tensor:
        """The zeros and ones behind rows that the model is given."""
        if self.mean is None and self.std is None:
            return x
        return (x * x.new_tensor(self.std or 1.0) + x.new_tensor(self.mean or 0.0) > 0.5).float()
