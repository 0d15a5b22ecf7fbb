"""`data.task=text`: authors' texts, which are released after an anonymizer has edited them."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from attacks.text import utility
from attacks.text.evaluation import released
from privacy.errors import require_extra
from privacy.files import write_text
from privacy.text import Anonymized, Case
from privarena.api import TEXT, Defense, Outcome, Setup, Task
from privarena.data.corpora import Corpus
from privarena.errors import UsageError
from privarena.models.chat import Model
from privarena.results import read_versioned

FORMAT = 1


@dataclass(frozen=True)
class TextTask(Task):
    holds: ClassVar[str] = "texts. Use attack=attribute, with a defense for texts such as adversarial or presidio"
    corpus: Corpus
    cache: Path
    device: str
    title: str

    def accepts(self, kind: str) -> bool:
        return kind == TEXT

    def undefended(self, training: Defense) -> Defense:
        return Unchanged()

    def model(self, settings: dict[str, Any]) -> Model:
        return Model(self.cache, self.device, **settings)

    def cases(self, only_labelled: bool) -> list[Case]:
        known = self.corpus.attributes
        return [
            Case(tuple(one.texts), tuple(own for own in known if only_labelled and own.name in one.labels) or known)
            for one in self.corpus.authors
        ]


def build(setup: Setup) -> TextTask:
    return TextTask(setup.source, setup.store / "answers.sqlite", str(setup.device), setup.title)


@dataclass(frozen=True)
class Rewritten:
    """Each author's texts, or None where they were withheld; and the settings of any model that made them."""

    texts: list[list[str] | None]
    model: dict[str, Any] | None


class Unchanged(Defense):
    """Releases the texts as they are. An anonymizer overrides `_anonymized`."""

    makes, presented_as = (TEXT,), "anonymized"
    model: Any = None

    def check(self, task: TextTask) -> None:
        require_extra("text", "rouge_score", "sacrebleu", "pycountry")
        if self.model is not None:
            task.model(self.model)

    def fit(self, task: TextTask, folder: Path) -> Outcome:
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
