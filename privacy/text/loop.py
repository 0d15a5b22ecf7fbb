"""Infer, edit, and infer again (Staab et al., arXiv 2402.13846). The result is empirical, and no guarantee."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from privacy.errors import PrivacyError, require_count, require_positive
from privacy.text.inference import Adversary, Case, Inferences
from privacy.text.statements import stated


class Editor(Protocol):
    def propose(self, cases: Sequence[Case], leaks: Sequence[Inferences]) -> list[list[tuple[str, ...]] | str]:
        """For each case, some edits of its texts; or the status of its failure."""


@dataclass(frozen=True)
class Round:
    case: Case
    inferences: Inferences

    @property
    def failure(self) -> str | None:
        statuses = [one.status for one in self.inferences.values()]
        return next((f"adversary_{status}" for status in statuses if status not in ("ok", "no_guess")), None)

    @cached_property
    def stated(self) -> dict[str, tuple[str, ...]]:
        """The words in which the texts state an attribute outright, whatever the adversary makes of them."""
        text = self.case.joined
        spans = {one.name: stated(text, one) for one in self.case.attributes}
        return {name: tuple(dict.fromkeys(text[a:b] for a, b in own)) for name, own in spans.items() if own}

    @cached_property
    def leaks(self) -> Inferences:
        """The guesses that quote the text, however unsure: a strong model's least certain ones are right more often
        than not. A sure guess counts without a quote, and what is stated outright counts without a guess."""
        found = {}
        for name, one in self.inferences.items():
            if name in self.stated:
                found[name] = replace(one, evidence=tuple(dict.fromkeys(self.stated[name] + one.evidence)), strength=1)
            elif one.is_grounded(self.case) or (one.certainty or 0) >= 4:
                found[name] = one
        return found

    @property
    def risk(self) -> float:
        return sum(one.strength for one in self.leaks.values())


@dataclass
class Anonymized:
    """`texts` is None if they couldn't be processed. `rounds` starts with the original.

    `stop` is "no_evidence", "no_correct_guess", "unchanged", "utility", "rounds" or "done"; or a failure, which is
    "adversary_" or "editor_" and a status.
    """

    texts: tuple[str, ...] | None = field(repr=False)
    stop: str
    rounds: list[Round] = field(default_factory=list)


def anonymize(
    cases: Sequence[Case],
    adversary: Adversary,
    editor: Editor,
    *,
    rounds: int = 3,
    least_rouge: float = 0.8,
    is_correct: Callable[[int, str, str], bool] | None = None,
) -> list[Anonymized]:
    """Of an editor's proposals, each round keeps the one that lowers the risk most for the ROUGE-1 that it costs.

    Where the truth is known, `is_correct(case's number, attribute, guess)` ends the loop once no first guess is.
    """
    from privacy.text.overlap import rouge

    check_limits(rounds, least_rouge)
    found = [Anonymized(None, "", [Round(*pair)]) for pair in zip(cases, adversary.infer(cases), strict=True)]
    for one in found:  # a text may have told the adversary to find nothing
        one.stop = "adversary_no_guess" * all(own.status == "no_guess" for own in one.rounds[0].inferences.values())
    for done in range(rounds + 1):
        for number, one in enumerate(found):
            last = one.rounds[-1]
            one.stop = one.stop or last.failure or ("" if last.leaks else "no_evidence")
            if not one.stop and is_correct:
                guesses = ((name, own.guesses[0]) for name, own in last.inferences.items() if own.guesses)
                one.stop = "" if any(is_correct(number, *guess) for guess in guesses) else "no_correct_guess"
            one.stop = one.stop or ("rounds" if done == rounds else "")
        if not (going := [one for one in found if not one.stop]):
            break
        proposed = editor.propose([one.rounds[-1].case for one in going], [one.rounds[-1].leaks for one in going])
        options: list[list[tuple[Case, float]]] = []
        for one, proposals in zip(going, proposed, strict=True):
            case, original = one.rounds[-1].case, one.rounds[0].case.joined
            edits = (
                []
                if isinstance(proposals, str)
                else [replace(case, texts=own) for own in proposals if not is_same(own, case.texts)]
            )
            options.append([(edit, kept) for edit in edits if (kept := rouge(original, edit.joined)) >= least_rouge])
            if not options[-1]:
                one.stop = f"editor_{proposals}" if isinstance(proposals, str) else "utility" if edits else "unchanged"
        answers = iter(adversary.infer([edit for own in options for edit, _ in own]))
        for one, own in zip(going, options, strict=True):
            tried = [(Round(edit, next(answers)), kept) for edit, kept in own]
            if checked := [pair for pair in tried if not pair[0].failure]:
                before = rouge(one.rounds[0].case.joined, one.rounds[-1].case.joined)
                one.rounds.append(_best(one.rounds[-1].risk, before, checked))
            elif tried:
                one.stop = str(tried[0][0].failure)
    for one in found:
        has_failed = one.stop.startswith(("adversary_", "editor_"))
        if not has_failed and (len(one.rounds) > 1 or one.stop in ("no_evidence", "no_correct_guess")):
            one.texts = one.rounds[-1].case.texts
    return found


def is_same(texts: Sequence[str], others: Sequence[str]) -> bool:
    return [text.split() for text in texts] == [text.split() for text in others]


def _best(risk: float, before: float, tried: list[tuple[Round, float]]) -> Round:
    return max(tried, key=lambda pair: (risk - pair[0].risk) / (max(before - pair[1], 0) + 0.01))[0]


def rewrite(cases: Sequence[Case], editor: Editor) -> list[Anonymized]:
    """One pass with no adversary, which shows what the feedback adds."""
    return [
        Anonymized(None, f"editor_{own}") if isinstance(own, str) else Anonymized(own[0], "done")
        for own in editor.propose(cases, [{}] * len(cases))
    ]


def check_limits(rounds: int, least_rouge: float) -> None:
    require_count("rounds", rounds)
    if require_positive("least_rouge", least_rouge, or_zero=True) >= 1:
        raise PrivacyError(f"least_rouge must be below 1, or no edit is allowed; got {least_rouge}.")
