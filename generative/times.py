"""A timestamp's time of day and its zone."""

import re
from functools import cache

from privacy.errors import PrivacyError

DAY = 86_400
_ZONE = r"(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?"
_TIME = re.compile(
    rf"(?:T|,?\s+)(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?\s?([AP]M)?\s?(?P<zone>{_ZONE})(?:\s?[A-Z]{{2,5}})?$",
    re.IGNORECASE,
)


def split_time(text: str) -> tuple[str, int | None, int | None]:
    """The text of the date, any seconds since midnight, and any offset from UTC in minutes. A zone's name other than
    UTC, such as EST, is ignored, as several zones share each."""
    if len(text) > 80 or not (found := _TIME.search(text)):
        return text, None, None
    hour, minute, second, half = int(found[1]), int(found[2]), int(found[3] or 0), found[4]
    if hour > (12 if half else 23) or minute > 59 or second > 60:
        return text, None, None
    hour = hour % 12 + 12 * (half.upper() == "PM") if half else hour
    return text[: found.start()], 3600 * hour + 60 * minute + min(second, 59), _offset(found["zone"])


def stated_zone(name: str, zone: object) -> int:
    if (offset := _offset(str(zone))) is None:
        raise PrivacyError(f"The zone of {name} must be UTC, or an offset in quotes such as '+01:00'; got {zone!r}.")
    return offset


@cache
def _offset(zone: str) -> int | None:
    if not zone or not (found := re.fullmatch(_ZONE, zone, re.IGNORECASE)):
        return None
    minutes = 60 * int(found["hours"] or 0) + int(found["minutes"] or 0)
    return None if minutes > 14 * 60 else -minutes if found["sign"] == "-" else minutes
