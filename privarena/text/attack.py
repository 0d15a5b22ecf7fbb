"""`attack=attribute`: the final adversary, on the original and the released texts."""

from dataclasses import dataclass, field
from typing import Any

from attacks.text import evaluate, utility
from attacks.text.evaluation import check_labels
from privarena.text.defenses import Rewritten, TextTask, pairs, require_no_outage
from privarena.text.models import is_same


@dataclass
class AttributeInference:
    """With no `model.id` it uses the defense's model, since a weaker one would flatter the defense."""

    model: dict[str, Any] = field(default_factory=dict)
    judge: dict[str, Any] = field(default_factory=dict)
    embedder: str | None = None
    reads = "text"

    def check(self, task: TextTask) -> None:
        task.model(self.model)
        task.model(self.judge)
        check_labels(task.corpus.authors, task.corpus.attributes)

    def run(self, release: Rewritten, task: TextTask) -> dict[str, Any]:
        model = task.model(self.model if self.model.get("id") or release.model is None else release.model)
        judge = task.model(self.judge).backend if self.judge.get("id") else None
        costs = utility(pairs(task.corpus, release.texts), self.embedder, judge)
        corpus, adversary = task.corpus, model.adversary(explain=False)
        found = evaluate(corpus.authors, release.texts, adversary, attributes=corpus.attributes, judge=judge)
        require_no_outage([*found["original"]["statuses"], *found["protected"]["statuses"]])
        same = release.model is not None and is_same(adversary.name, task.model(release.model).backend.name)
        return found | {"same_model": same, "is_small": not model.writes, "utility": costs}
