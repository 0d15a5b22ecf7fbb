"""What the server knows about node features."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate

from privacy.errors import require_count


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
    """

    fields: Mapping[str, int]
    degree: str | None = None
    multi_hot: Collection[str] = ()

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

    @property
    def width(self) -> int:
        return sum(self.fields.values())

    @property
    def columns(self) -> dict[str, slice]:
        ends = accumulate(self.fields.values())
        return {name: slice(end - width, end) for (name, width), end in zip(self.fields.items(), ends, strict=True)}
