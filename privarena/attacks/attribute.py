"""`attack=attribute`: the final adversary, on the original and the released texts."""

from dataclasses import dataclass, field
from typing import Any

from attacks.text import utility
from attacks.text.evaluation import check_labels, infer, questions, score_inferences
from privacy.text import Attribute
from privarena.api import TEXT, Attack, AttackResult, Release
from privarena.models.chat import Model, is_same
from privarena.tasks.text import TextTask, pairs, require_no_outage


@dataclass(frozen=True)
class Questions:
    """Which attribute of which author is asked for, the original texts for comparison, and who answers."""

    asked: list[tuple[int, Attribute]]
    originals: list[Any]
    model: Model
    is_the_defenses: bool


@dataclass
class AttributeInference(Attack):
    """With no `model.id` it uses the defense's model, since a weaker one would flatter the defense."""

    model: dict[str, Any] = field(default_factory=dict)
    judge: dict[str, Any] = field(default_factory=dict)
    embedder: str | None = None
    reads = TEXT

    def check(self, task: TextTask) -> None:
        task.model(self.model)
        task.model(self.judge)
        check_labels(task.corpus.authors, task.corpus.attributes)

    def side_knowledge(self, release: Release, task: TextTask) -> Questions:
        corpus, editor = task.corpus, release.content.model
        model = task.model(self.model if self.model.get("id") or editor is None else editor)
        same = editor is not None and is_same(model.backend.name, task.model(editor).backend.name)
        return Questions(
            questions(corpus.authors, corpus.attributes), [one.texts for one in corpus.authors], model, same
        )

    def guess(self, release: Release, knowledge: Questions) -> tuple[Any, ...]:
        adversary, texts = knowledge.model.adversary(explain=False), release.content.texts
        about = {
            "adversary": adversary.name,
            "same_model": knowledge.is_the_defenses,
            "is_small": not knowledge.model.writes,
        }
        return knowledge.asked, infer(adversary, knowledge.asked, [knowledge.originals, texts]), texts, about

    def score(self, guesses: tuple[Any, ...], task: TextTask) -> AttackResult:
        asked, inferred, texts, about = guesses
        require_no_outage(one.status for side in inferred for one in side)
        judge = task.model(self.judge).backend if self.judge.get("id") else None
        metrics = score_inferences(task.corpus.authors, asked, inferred, judge) | about
        require_no_outage(status for side in ("original", "protected") for status in metrics[side]["statuses"])
        return AttackResult(
            "attribute", metrics=metrics, utility=utility(pairs(task.corpus, texts), self.embedder, judge)
        )
