"""A column's entry in a schema, which may say everything about it or nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

from generative import discovery
from generative.columns import Column, Number, column
from generative.discovery import Spec
from generative.times import stated_zone
from privacy.errors import PrivacyError, require_choice

DATES = ("date", "timestamp")
_KEYS = ("type", "zone", "min", "max", "integer", "places", "decimal", "percent", "day_first", "missing")


def checked(name: str, spec: Any) -> Spec:
    """The entry as plain values that JSON can hold, or an error that says what is wrong with it."""
    if spec is None or (isinstance(spec, str) and spec in ("", "null", "~")):
        return {}
    if not isinstance(spec, Mapping):
        raise PrivacyError(f"The column {name} needs values, or a min and a max, or {{}} to have them learned.")
    own = {key: str(spec[key]) for key in ("type", "zone") if key in spec}
    require_choice(f"The type of {name}", own.get("type", "number"), ["category", "number", *DATES, "id"])
    if "zone" in own:
        stated_zone(name, own["zone"])
    if is_whole(spec):
        rest = {key: one for key, one in reader(name, spec).spec().items() if key in spec}
    elif unknown := set(spec) - set(_KEYS):
        raise PrivacyError(
            f"The column {name} has the key {min(map(str, unknown))}, and neither values nor a min and a max. Without "
            f"those it takes {', '.join(_KEYS)}."
        )
    else:
        rest = {key: str(one) for key, one in spec.items() if key not in own}
    kind, implied = kind_of(own | rest), kind_of(rest)
    if (implied and implied != ("date" if kind in DATES else kind)) or ("zone" in own and kind != "timestamp"):
        raise PrivacyError(f"The column {name} is a {kind}, and has keys that aren't for one.")
    if not is_whole(spec):
        discovery.reader_of(name, kind in DATES, rest)
    return own | rest


def is_whole(spec: Mapping[str, Any]) -> bool:
    return not discovery.is_open(spec)


def kind_of(spec: Mapping[str, Any]) -> str | None:
    """The type that is stated, or that the other keys imply."""
    if "type" not in spec and (found := [key for key in ("values", "zone") if key in spec]):
        return "category" if found[0] == "values" else "timestamp"
    return discovery.stated_type(spec) or ("number" if {"places", "percent"} & set(spec) else None)


def reader(name: str, spec: Mapping[str, Any]) -> Column:
    """Without both bounds, one that reads any number or any date."""
    rest = {key: one for key, one in spec.items() if key not in ("type", "zone")}
    if is_whole(rest):
        return column(name, rest)
    rest = {key: one for key, one in rest.items() if key not in ("min", "max")}
    return discovery.reader_of(name, kind_of(spec) in DATES, rest)


def bounds(name: str, spec: Mapping[str, Any]) -> tuple[float | None, float | None]:
    """Those that are stated. A date is its day's number."""
    if not (given := {key: spec[key] for key in ("min", "max") if key in spec}):
        return None, None
    own: Number = discovery.reader_of(name, kind_of(spec) in DATES, given)
    return own.bounds[0] if "min" in spec else None, own.bounds[1] if "max" in spec else None


def named(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that is `name`, if need be in another letter case."""
    alike = [one for one in names if one.casefold() == name.casefold()]
    return name if name in alike else next(iter(alike), None)
