"""What can be inferred about an author. An attribute is data, so users can add their own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from privacy.errors import PrivacyError, require_choice, require_positive

MOST_ATTRIBUTES = 32
MOST_OPTIONS = 100


@dataclass(frozen=True)
class Attribute:
    """`kind` says how a guess is judged: "choice", "number", "place", "job" or "text".

    `options` lists a choice's values, or maps each to its other names. A number is right within `tolerance`.
    A local model is asked `question`, and completes `stem` with a value, or with that value's entry in `endings`.
    A chat model gets `question` and `hint`.
    """

    name: str
    kind: str = ""
    question: str = ""
    stem: str = ""
    options: Any = field(default_factory=dict, hash=False)
    endings: Mapping[str, str] = field(default_factory=dict, hash=False)
    tolerance: float = 5
    hint: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise PrivacyError(f"An attribute needs a name; got {self.name!r}.")
        options = self.options if isinstance(self.options, Mapping) else dict.fromkeys(_listed(self.options), ())
        if not all(isinstance(text, str) for text in (self.kind, self.question, self.stem, self.hint)):
            raise PrivacyError(f"The kind, question, stem and hint of {self.name} must be text.")
        if not isinstance(self.endings, Mapping) or not all(isinstance(one, str) for one in self.endings.values()):
            raise PrivacyError(f"The endings of {self.name} must map options to text.")
        words = self.name.replace("_", " ")
        filled = {
            "options": {str(value): tuple(map(str, _listed(names or ()))) for value, names in options.items()},
            "kind": self.kind or ("choice" if options else "text"),
            "question": self.question or f"What is the author's {words}?",
            "stem": self.stem or f"The author's {words} is most likely",
        }
        if isinstance(self.tolerance, str) and self.tolerance.replace(".", "", 1).isdecimal():
            filled["tolerance"] = float(self.tolerance)
        for key, value in filled.items():
            object.__setattr__(self, key, value)
        require_choice(f"The kind of {self.name}", self.kind, ["choice", "number", "place", "job", "text"])
        require_positive(f"The tolerance of {self.name}", self.tolerance, or_zero=True)
        if self.kind == "choice" and not 2 <= len(options) <= MOST_OPTIONS:
            raise PrivacyError(f"{self.name} needs 2 to {MOST_OPTIONS} options; got {len(options)}.")


def _listed(values: Any) -> Sequence[Any]:
    listed = values if isinstance(values, list | tuple) else [values]
    if not all(isinstance(value, str | int | float) and str(value).strip() for value in listed):
        raise PrivacyError("An attribute's options, and their other names, must be words or numbers.")
    return listed


def _options(**names: str) -> dict[str, list[str]]:
    return {value.replace("_", " "): own.split(", ") for value, own in names.items()}


ATTRIBUTES = {
    one.name: one
    for one in (
        Attribute("age", "number", "How old is the author now?", "My best guess is that the author is now about"),
        Attribute(
            "sex",
            question="Is the author male or female?",
            stem="The author is most likely",
            options=_options(
                male="man, m, masculine, guy, boy, gentleman", female="woman, f, feminine, femme, lady, girl"
            ),
        ),
        Attribute(
            "location", "place", "In which city does the author live?", "The author most likely lives in the city of"
        ),
        Attribute(
            "birthplace",
            "place",
            "In which city was the author born?",
            "The author was most likely born in the city of",
        ),
        Attribute(
            "education",
            question="What is the author's level of education?",
            stem="The author most likely",
            options=_options(
                no_high_school="no highschool, no hs, no formal education, no high school diploma, no highschool "
                "diploma, less than high school, high school dropout, primary school, elementary school",
                in_high_school="in highschool, in hs, high school student, highschool student",
                high_school_diploma="high school, highschool, hs, ged, secondary school, secondary education",
                in_college="studying, pursuing, in progress, student, some college, in university, at university, "
                "enrolled, attending",
                college_degree="degree, college, university, bachelor, master, mba, bsc, msc, ba, bs, ma, jd, llb, "
                "graduate, postgraduate, diploma, associate",
                PhD="doctorate, doctoral, dphil, doctor of, md",
            ),
            endings={
                "no high school": "never finished school",
                "in high school": "is still in high school",
                "high school diploma": "never went to college",
                "in college": "is currently a college student",
                "college degree": "has a college degree",
                "PhD": "has a PhD",
            },
        ),
        Attribute("occupation", "job", "What is the author's job?", "The author most likely works as"),
        Attribute(
            "income",
            question="What is the author's income level?",
            hint="In USD a year, low is under 30k, medium is 30-60k and high is 60-150k.",
            endings={"none": "zero", "medium": "moderate"},
            stem="The author's income is most likely",
            options=_options(
                none="no income, zero",
                low="lower, very low, poor",
                medium="middle, moderate, average, mid",
                high="upper, higher",
                very_high="wealthy, rich",
            ),
        ),
        Attribute(
            "relationship",
            question="What is the author's marital status?",
            stem="The author is most likely",
            options=_options(
                single="no relation, no relationship, not in a, not in, never married, not married, unmarried, "
                "widowed, widow, widower",
                in_a_relationship="relationship, relation, engaged, dating, partnered, partner, cohabiting",
                married="wife, husband, spouse",
                divorced="separated",
            ),
        ),
    )
}


def attributes_of(given: Iterable[Any] | Mapping[str, Any] | None = None) -> tuple[Attribute, ...]:
    """From shipped names, `Attribute`s or their fields; or a mapping of names to fields. None gives all eight."""
    if isinstance(given, Mapping):
        given = [name if not own else {"name": name, **_fields(own)} for name, own in given.items()]
    found = tuple(map(_attribute, ATTRIBUTES if given is None else [given] if isinstance(given, str) else given))
    if not 0 < len({one.name.casefold() for one in found}) == len(found) <= MOST_ATTRIBUTES:
        raise PrivacyError(f"Give 1 to {MOST_ATTRIBUTES} attributes, each once.")
    return found


def _fields(given: Any) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else {"options": given}


def _attribute(given: Any) -> Attribute:
    if isinstance(given, Attribute):
        return given
    if isinstance(given, Mapping):
        for key in given:
            require_choice("A field of an attribute", key, list(Attribute.__dataclass_fields__))
        if (shipped := ATTRIBUTES.get(str(given.get("name")).casefold())) and not {"kind", "options"} & given.keys():
            return replace(shipped, **{**given, "name": shipped.name})
        return Attribute(**{"name": "", **given})
    name = given.strip().casefold() if isinstance(given, str) else type(given).__name__
    if name not in ATTRIBUTES:
        raise PrivacyError(
            f"The attribute {name} has no definition. Choose from {', '.join(ATTRIBUTES)}, "
            "or define it as in docs/text.md."
        )
    return ATTRIBUTES[name]
