"""Defenses that release rewritten text. None of them proves anything."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attacks.text import score_guess, utility
from attacks.text.evaluation import released
from privacy.errors import require_extra
from privacy.files import write_text
from privacy.text import Anonymized, Case, anonymize, rewrite
from privacy.text.loop import check_limits
from privarena.errors import UsageError
from privarena.parts import Outcome
from privarena.results import read_versioned
from privarena.text.corpora import Corpus
from privarena.text.models import Model

FORMAT = 1


@dataclass(frozen=True)
class TextTask:
    corpus: Corpus
    cache: Path
    device: str
    title: str
    release: str = ""

    def model(self, settings: dict[str, Any]) -> Model:
        return Model(self.cache, self.device, **settings)

    def cases(self, only_labelled: bool) -> list[Case]:
        known = self.corpus.attributes
        return [
            Case(tuple(one.texts), tuple(own for own in known if only_labelled and own.name in one.labels) or known)
            for one in self.corpus.authors
        ]


@dataclass(frozen=True)
class Rewritten:
    """Each author's texts, or None where they were withheld; and the settings of any model that made them."""

    texts: list[list[str] | None]
    model: dict[str, Any] | None


class Unchanged:
    makes = ("text",)
    model: Any = None

    def check(self, task: TextTask) -> None:
        require_extra("text", "rouge_score", "sacrebleu", "pycountry")
        if self.model is not None:
            task.model(self.model)

    def release(self, task: TextTask, folder: Path) -> Outcome:
        found = self._anonymized(task)
        require_no_outage(one.stop for one in found)
        texts = [released(author.texts, one.texts) for author, one in zip(task.corpus.authors, found, strict=True)]
        (folder / "texts.json").touch(mode=0o600)
        write_text(folder / "texts.json", json.dumps({"format": FORMAT, "texts": texts}))
        measured = utility(pairs(task.corpus, texts))
        counts = {"withheld": texts.count(None), "stopped": dict(Counter(one.stop for one in found))}
        return Outcome(None, measured | counts)

    def load(self, task: TextTask, folder: Path, kind: str) -> Rewritten:
        return Rewritten(read_versioned(folder / "texts.json", FORMAT)["texts"], self.model)

    def _anonymized(self, task: TextTask) -> list[Anonymized]:
        return [Anonymized(tuple(one.texts), "done") for one in task.corpus.authors]


def require_no_outage(statuses: Iterable[str]) -> None:
    """The job fails, so that running it again asks for what is missing."""
    if any(status.endswith(("timeout", "server_error")) for status in statuses):
        raise UsageError("The server timed out or failed on some requests. Run again: its other answers are cached.")


def pairs(corpus: Corpus, edited: list[Any]) -> list[tuple[str, str]]:
    kept = [(one.texts, own) for one, own in zip(corpus.authors, edited, strict=True) if own is not None]
    return [pair for texts, own in kept for pair in zip(texts, own, strict=True)]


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


class Rewrite(_ByModel):
    def check(self, task: TextTask) -> None:
        super().check(task)
        _ = task.model(self.model).rewriter

    def _anonymized(self, task: TextTask) -> list[Anonymized]:
        return rewrite(task.cases(self.only_labelled), task.model(self.model).rewriter)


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
            task.cases(self.only_labelled),
            model.adversary(),
            model.editor,
            rounds=self.rounds,
            least_rouge=model.least_rouge if self.least_rouge is None else self.least_rouge,
            is_correct=is_correct if self.stop_when_wrong else None,
        )
