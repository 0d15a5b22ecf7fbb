"""Places, written as "city, region, country" with any part left out."""

import re
from functools import cache

from attacks.text.words import Words, holds, words

_ALIASES = {
    "united states": "united states of america, usa, us, america",
    "united kingdom": "uk, great britain, britain",
    "united arab emirates": "uae",
    "netherlands": "holland",
    "turkey": "turkiye",
    "russia": "russian federation",
    "czechia": "czech republic",
    "new york": "new york city, nyc, manhattan, brooklyn",
    "washington": "washington dc, dc",
    "los angeles": "la",
    "rio de janeiro": "rio",
    "mumbai": "bombay",
    "delhi": "new delhi",
    "beijing": "peking",
    "kyiv": "kiev",
    "munich": "munchen",
    "vienna": "wien",
    "lisbon": "lisboa",
    "rome": "roma",
    "zurich": "zuerich",
    "bengaluru": "bangalore",
}
_NAMES = {words(alias): words(name) for name, aliases in _ALIASES.items() for alias in aliases.split(", ")}
_FILLER = {"the", "of", "in", "near", "greater", "area", "likely", "possibly", "probably", "somewhere"}
_NATIONS = ("england", "scotland", "wales", "northern ireland")


def compare(truth: str, guess: str) -> str:
    true, guessed = _parts(truth), _parts(guess)
    if not true or not guessed:
        return "wrong"
    true_country, country = _country(true), _country(guessed)
    if (
        true_country and country and true_country != country and not (true[0] == guessed[0] in (true_country, country))
    ):  # London, Canada
        return "wrong"
    if true[0] in guessed or (true[0] == country) or _is_within(guessed[0], true[0]):
        return "correct"
    is_coarser = guessed[0] in true or guessed[0] == true_country
    return "less_precise" if is_coarser else "wrong"


def _is_within(guess: Words, true: Words) -> bool:
    """As "central Zurich" or "Zurich Switzerland"; but New York isn't York, nor Mexico Mexico City."""
    return holds(guess, true) and not holds(guess, ("new", *true))


def _parts(text: str) -> list[Words]:
    parts = [
        tuple("saint" if word == "st" else word for word in words(part) if word not in _FILLER)
        for part in re.split(r"[,()]| - ", text)
    ]
    return [_NAMES.get(part, part) for part in parts if part]


def _country(parts: list[Words]) -> Words | None:
    return _countries().get(parts[-1])


@cache
def _countries() -> dict[Words, Words]:
    import pycountry

    def plain(name: str) -> Words:
        return _parts(name)[0]

    found = {plain(name): plain("uk") for name in _NATIONS}
    for region in pycountry.subdivisions:
        if region.country_code in ("US", "CA", "AU"):
            found[plain(region.name)] = plain(region.country.name)
    for country in pycountry.countries:
        name = plain(getattr(country, "common_name", country.name))
        found[name] = name
    return {name: country for name, country in found.items() if name != ("georgia",)}  # a state and a country
