"""Defenses that release rewritten text. None of them proves anything."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from attacks.text import score_guess
from privacy.text import Anonymized, Case, anonymize, mask, rewrite
from privacy.text.loop import check_limits
from privarena.errors import UsageError
from privarena.tasks.text import TextTask, Unchanged


@dataclass
class Function(Unchanged):
    function: Callable[[str], str]

    def _anonymized(self, task: TextTask) -> list[Anonymized]:
        found = [tuple(map(self.function, one.texts)) for one in task.corpus.authors]
        if not all(isinstance(text, str) for texts in found for text in texts):
            raise UsageError("defense.function must return text.")
        return [Anonymized(texts, "done") for texts in found]


class Given(Unchanged):
    def check(self, task: TextTask) -> None:
        super().check(task)
        if task.corpus.given is None:
            raise UsageError("defense=given needs data=texts with data.anonymized=FILE or data.anonymized_text=COLUMN.")

    def _anonymized(self, task: TextTask) -> list[Anonymized]:
        return [Anonymized(texts and tuple(texts), "done") for texts in task.corpus.given or ()]


@dataclass
class _ByModel(Unchanged):
    model: dict[str, Any] = field(default_factory=dict)
    only_labelled: bool = False
    mask: bool = False

    def _cases(self, task: TextTask) -> list[Case]:
        cases = task.cases(self.only_labelled)
        if not self.mask:
            return cases
        masked = iter(mask([text for case in cases for text in case.texts]))
        return [Case(tuple(next(masked) for _ in case.texts), case.attributes) for case in cases]


class Rewrite(_ByModel):
    def check(self, task: TextTask) -> None:
        super().check(task)
        _ = task.model(self.model).rewriter

    def _anonymized(self, task: TextTask) -> list[Anonymized]:
        return rewrite(self._cases(task), task.model(self.model).rewriter)


@dataclass
class Adversarial(_ByModel):
    rounds: int = 3
    least_rouge: float | None = None
    stop_when_wrong: bool = False

    def __post_init__(self) -> None:
        check_limits(self.rounds, self.least_rouge or 0)

    def _anonymized(self, task: TextTask) -> list[Anonymized]:
        model, known = task.model(self.model), {one.name: one for one in task.corpus.attributes}

        def is_correct(number: int, name: str, guess: str) -> bool:
            labels = task.corpus.authors[number].labels
            return name in labels and score_guess(known[name], labels[name], guess) == "correct"

        return anonymize(
            self._cases(task),
            model.reader,
            model.editor,
            rounds=self.rounds,
            least_rouge=model.least_rouge if self.least_rouge is None else self.least_rouge,
            is_correct=is_correct if self.stop_when_wrong else None,
        )
