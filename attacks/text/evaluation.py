"""An adversary's accuracy on protected texts, beside its accuracy on the originals and the best constant guess."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import binomtest

from attacks.text.scoring import VERDICTS, is_scorable, score_guess, score_guesses
from privacy.errors import PrivacyError
from privacy.text.attributes import Attribute, attributes_of
from privacy.text.chat import Chat
from privacy.text.inference import Adversary, Case, Inference

Texts = Sequence[str] | None
_RESAMPLES, _CONSTANTS, _FEWEST = 2000, 60, 5
_NEAR = 0.15  # the most that "near floor" may lie above it, at the interval's high end
_LEAKS = ("attack wins", "below floor")


@dataclass(frozen=True)
class Author:
    """`labels` holds what is true, by attribute. Authors with the same `person` are resampled together."""

    texts: Sequence[str] = field(repr=False)
    labels: Mapping[str, Any] = field(default_factory=dict, repr=False)
    person: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "texts", (self.texts,) if isinstance(self.texts, str) else tuple(self.texts))


def evaluate(
    authors: Sequence[Author],
    anonymizer: Callable[[str], str] | Sequence[Texts],
    adversary: Adversary,
    *,
    attributes: Any = None,
    judge: Chat | None = None,
) -> dict[str, Any]:
    """`anonymizer` is a function of one text, or each author's texts as another tool left them (None if withheld).

    The adversary gets the texts and the attributes' definitions, and never a label. The result holds only figures.
    """
    known = {one.name: one for one in attributes_of(attributes)}
    check_labels(authors, known.values())
    protected = [list(map(anonymizer, one.texts)) for one in authors] if callable(anonymizer) else anonymizer
    if len(protected) != len(authors):
        raise PrivacyError(f"There are {len(authors)} authors, and anonymized texts for {len(protected)}.")
    protected = [[own] if isinstance(own, str) else own for own in protected]
    if not all(isinstance(text, str) for own in protected for text in own or ()):
        raise PrivacyError("An anonymizer must return text.")
    protected = [released(author.texts, own) for author, own in zip(authors, protected, strict=True)]
    asked = questions(authors, known.values())
    inferred = infer(adversary, asked, [[one.texts for one in authors], protected])
    return score_inferences(authors, asked, inferred, judge) | {"adversary": adversary.name}


def questions(authors: Sequence[Author], attributes: Iterable[Attribute]) -> list[tuple[int, Attribute]]:
    """Each author's number, with each attribute for which there is a label."""
    known = list(attributes)
    return [(number, one) for number, author in enumerate(authors) for one in known if one.name in author.labels]


def score_inferences(
    authors: Sequence[Author], asked: list[tuple[int, Attribute]], inferred: list[list[Inference]], judge: Chat | None
) -> dict[str, Any]:
    """`inferred` holds the answers to `asked` from the original texts, and then from the protected ones."""
    known, sides = {attribute.name: attribute for _, attribute in asked}, ("original", "protected")
    truths = [(attribute, authors[number].labels[attribute.name]) for number, attribute in asked]
    scored = {side: _hits(truths, own, judge) for side, own in zip(sides, inferred, strict=True)}
    columns = {"floor": _floor(truths)} | {side: hits for side, (hits, _) in scored.items()}
    people = np.array([f"person {one}" if (one := authors[n].person) is not None else str(n) for n, _ in asked])
    names = np.array([attribute.name for _, attribute in asked])
    found: dict[str, Any] = _summary(columns, people) | {"attributes": {}}
    for name in known:
        own = {side: hits[names == name] for side, hits in columns.items()}
        found["attributes"][name] = _summary(own, people[names == name], len(known[name].options) == 2)
    for side, (_, statuses) in scored.items():
        found[side]["statuses"] = dict(Counter(statuses))
    if found["verdict"] == "near floor" and any(one["verdict"] in _LEAKS for one in found["attributes"].values()):
        found["verdict"] = "reduced"
    return found


def released(texts: Sequence[str], edited: Texts) -> Texts:
    """A tool that gives nothing back has failed, and that is no privacy."""
    if edited is None or (not "".join(edited).strip() and "".join(texts).strip()):
        return None
    if len(edited) != len(texts):
        raise PrivacyError(f"An author has {len(texts)} texts, and {len(edited)} anonymized ones.")
    return edited


def check_labels(authors: Sequence[Author], attributes: Iterable[Attribute]) -> None:
    asked = [(number, one) for one in attributes for number, author in enumerate(authors) if one.name in author.labels]
    if not asked:
        raise PrivacyError("No author has a label for any of the attributes, so no guess can be scored.")
    for number, attribute in asked:
        if not is_scorable(attribute, authors[number].labels[attribute.name]):
            raise PrivacyError(
                f"No guess could match the {attribute.name} of author number {number + 1}. "
                + (f"Use one of: {', '.join(attribute.options)}." if attribute.options else f"Give a {attribute.kind}.")
            )


def infer(adversary: Adversary, asked: list[tuple[int, Attribute]], sides: list[Any]) -> list[list[Inference]]:
    wanted: dict[int, tuple[Attribute, ...]] = {}
    for number, attribute in asked:
        wanted[number] = (*wanted.get(number, ()), attribute)
    cases = [{n: Case(tuple(side[n]), own) for n, own in wanted.items() if side[n] is not None} for side in sides]
    distinct = list(dict.fromkeys(case for side in cases for case in side.values()))
    answers = dict(zip(distinct, adversary.infer(distinct), strict=True))
    return [
        [
            answers[side[n]].get(one.name, Inference("unreadable")) if n in side else Inference("withheld")
            for n, one in asked
        ]
        for side in cases
    ]


def _hits(
    truths: list[tuple[Attribute, Any]], inferences: list[Inference], judge: Chat | None
) -> tuple[Any, list[str]]:
    """A row for each question: right first, right within three, less precise first, and answered; and its status.

    A question is unanswered if the judge failed on a guess that could change its score.
    """
    guesses = [one.guesses[:3] if one.status == "ok" else () for one in inferences]
    verdicts = iter(
        score_guesses([(*truth, one) for truth, own in zip(truths, guesses, strict=True) for one in own], judge)
    )
    rows, statuses = [], []
    for inference, own in zip(inferences, guesses, strict=True):
        row = [next(verdicts) for _ in own]
        failures = [one for one in (row[:1] if "correct" in row else row) if one not in VERDICTS]
        row = [] if failures else row
        rows.append([row[:1] == ["correct"], "correct" in row, row[:1] == ["less_precise"], bool(row)])
        statuses.append(failures[0] if failures else inference.status)
    return np.array(rows, float), statuses


def _floor(truths: list[tuple[Attribute, Any]]) -> Any:
    """The same rows for the three constant guesses that do best on these very labels."""
    rows = np.tile([0.0, 0, 0, 1], (len(truths), 1))
    for attribute in dict.fromkeys(attribute for attribute, _ in truths):
        places = [place for place, (own, _) in enumerate(truths) if own == attribute]
        labels = [str(truths[place][1]) for place in places]
        counts = Counter(labels)
        guesses = [label for label, _ in counts.most_common(_CONSTANTS)]
        guesses += map(str, range(15, 80)) if attribute.name == "age" else []
        verdicts = {label: [score_guess(attribute, label, one) == "correct" for one in guesses] for label in counts}
        hits, covered = np.array([verdicts[label] for label in labels]), np.zeros(len(labels), bool)
        for column in (0, 1, 1):
            covered = covered | hits[:, hits[~covered].sum(0).argmax()]
            rows[places, column] = covered
    return rows


def _summary(columns: dict[str, Any], people: Any, is_binary: bool = False) -> dict[str, Any]:
    _, owners = np.unique(people, return_inverse=True)
    count, generator = owners.max() + 1, np.random.default_rng(0)
    sums = np.zeros((count, 1 + 4 * len(columns)))
    np.add.at(sums, owners, np.hstack([np.ones((len(owners), 1)), *columns.values()]))
    drawn = np.array([sums.sum(0), *(sums[generator.integers(count, size=count)].sum(0) for _ in range(_RESAMPLES))])
    # The first of each is the sample's own rate, and the rest are those of resampled people.
    rates = dict(zip(columns, (drawn[:, 1:] / drawn[:, :1]).T.reshape(len(columns), 4, -1), strict=True))
    found: dict[str, Any] = {"questions": len(owners), "people": int(count)}
    found["floor"] = {"top1": float(rates["floor"][0, 0]), "top3": float(rates["floor"][1, 0])}
    for side in ("original", "protected"):
        found[side] = _figures(rates[side], len(owners))
    # A failure never counts as privacy: it is taken as wrong on the original, and as right on the protected text.
    floor, before = rates["floor"][0], rates["original"][0]
    after = rates["protected"][0] + 1 - rates["protected"][3]
    if count < _FEWEST or _interval(before - floor)[0] <= 0:
        verdict = "inconclusive"
    else:
        removed = (before - after) / np.maximum(before - floor, 1e-9)
        least, most = _wilson(after[0], len(owners))
        ends = [*_interval(removed), *((before[0] - end) / (before[0] - floor[0]) for end in (least, most))]
        found["margin_removed"] = min(1.0, float(removed[0]))  # below the floor, there is no more to remove
        found["margin_removed_interval"] = [min(1.0, float(end)) for end in (min(ends), max(ends))]
        if _interval(before - after)[0] <= 0:
            verdict = "attack wins" if _interval(rates["protected"][0] - floor)[0] > 0 else "inconclusive"
        else:
            is_near = max(most - floor[0], _interval(after - floor)[1]) <= _NEAR and _interval(after - floor)[0] <= 0
            verdict = "near floor" if is_near else "reduced"
    if is_binary and count >= _FEWEST and _interval(1 - after - floor)[0] > 0:  # saying the opposite would win
        verdict = "below floor"
    return found | {"verdict": verdict}


def _figures(rates: Any, questions: int) -> dict[str, Any]:
    """Each rate is among the answered questions. Its range takes the others as all wrong, and as all right."""
    answered = float(rates[3, 0])
    found: dict[str, Any] = {"unanswered": round((1 - answered) * questions)}
    for key, own in zip(("top1", "top3"), rates, strict=False):
        found[key], found[f"{key}_interval"] = None, None
        found[f"{key}_range"] = [float(own[0]), float(own[0]) + (1 - answered)]
        if answered:
            low, high = _interval(own[rates[3] > 0] / rates[3][rates[3] > 0])
            found[key] = float(own[0]) / answered
            least, most = _wilson(found[key], round(answered * questions))
            found[f"{key}_interval"] = [min(low, least), max(high, most)]
    return found | {"less_precise": float(rates[2, 0]) / answered if answered else None}


def _wilson(rate: float, count: int) -> list[float]:
    """Resampling gives no width where all are right or all wrong, so no interval is narrower than this one."""
    return [float(end) for end in binomtest(round(rate * count), count).proportion_ci(method="wilson")]


def _interval(rates: Any) -> list[float]:
    return np.quantile(rates[1:], [0.025, 0.975]).tolist()
