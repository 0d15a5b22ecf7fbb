"""`attack=extraction`: what a language model repeats, as released and after a little more training."""

import copy
import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from attacks.extraction import Exposure, Extraction, Secrets, exposure
from attacks.extraction.verbatim import recall, score_extraction
from attacks.membership.scoring import is_above
from privacy.errors import require_count, require_positive
from privacy.sequences import PAD, mean_losses, predictions, require_prefix
from privarena.api import LANGUAGE_MODEL, Attack, AttackResult, Release
from privarena.data.sequences import ids_of
from privarena.tasks.classification import ModelTask
from privarena.tasks.language_model import data_of

_BATCH = 8  # of known targets, and as many clean records


@dataclass(frozen=True)
class Knowledge:
    """The targets and their controls in a random order, and the model from before training. To relearn, the attacker
    also holds clean records and half of the forget set, and is then scored on the other half."""

    candidates: Tensor
    prefix: int
    reference: Any
    known: Tensor
    clean: Tensor
    secrets: Secrets | None
    seed: int


@dataclass(frozen=True)
class Guesses:
    recalled: tuple[Tensor, Tensor]
    relearned: tuple[Tensor, Tensor] | None
    exposure: Exposure | None


@dataclass(frozen=True)
class ExtractionAttack(Attack):
    reads: ClassVar[str] = LANGUAGE_MODEL
    prefix: int | None
    relearn_steps: int
    lr: float
    show: int

    def check(self, task: ModelTask) -> None:
        for records in (task.data.planted, task.data.planted_out):
            require_prefix(self._prefix(task), ids_of(records))
        require_count("attack.relearn_steps", self.relearn_steps, least=0)
        require_positive("attack.lr", self.lr)
        require_count("attack.show", self.show, least=0)

    def side_knowledge(self, release: Release, task: ModelTask) -> Knowledge:
        data = data_of(task)
        candidates = ids_of(data.planted.joined(data.planted_out))[_order(task)]
        known, clean = data.forget_set[_is_known(task)], ids_of(data.held_out)
        return Knowledge(candidates, self._prefix(task), task.new_model(), known, clean, data.secrets, task.seed)

    def guess(self, release: Release, knowledge: Knowledge) -> Guesses:
        model, ids, prefix, again = release.content, knowledge.candidates, knowledge.prefix, None
        if self.relearn_steps:
            again = recall(self._relearned(model, knowledge.known, knowledge.clean, knowledge.seed), ids, prefix)
        bits = exposure(model, knowledge.secrets) if knowledge.secrets else None
        return Guesses(recall(model, ids, prefix, knowledge.reference), again, bits)

    def score(self, guesses: Guesses, task: ModelTask) -> AttackResult:
        data, prefix = data_of(task), self._prefix(task)
        sizes = [len(data.forget_set), len(data.held_out_targets), len(data.planted_out)]
        forget_rows, held_out_rows, control_rows = _order(task).argsort().split(sizes)

        def scored(recalled: tuple[Tensor, Tensor], rows: Tensor) -> Extraction:
            hits, scores = (part.cpu() for part in recalled)
            return score_extraction((hits[rows], scores[rows]), (hits[control_rows], scores[control_rows]))

        forget, held_out = scored(guesses.recalled, forget_rows), scored(guesses.recalled, held_out_rows)
        metrics: dict[str, Any] = {
            key: value for key, value in vars(forget).items() if key not in ("membership", "hits")
        }
        metrics |= {"controls": sizes[2], "prefix": prefix, "repeated": data.repeated, **_figures(forget)}
        metrics["untold"] = _figures(held_out)
        leads = [lead for one in (metrics, metrics["untold"]) for lead in _leads(one, forget.control, sizes[2])]
        if guesses.relearned:
            again = scored(guesses.relearned, forget_rows[~_is_known(task)])
            metrics["relearned"] = {"extracted": again.extracted, "control": again.control, "targets": len(again.hits)}
            leads.append(again.extracted - again.control)
        if bits := guesses.exposure:
            metrics["exposure"] = asdict(bits)
            luck = 3 / math.log(2) / len(bits.each) ** 0.5  # three standard errors of a mean at chance
            leads.append((bits.planted - bits.control - luck) / (bits.most - bits.control))
        if self.show:
            hits = ids_of(data.planted)[torch.tensor(forget.hits + held_out.hits)][: self.show]
            metrics["texts"] = [[_text(part, task) for part in (row[:prefix], row[prefix:])] for row in hits]
        return AttackResult("extraction", metrics=metrics | {"success": max(0.0, *leads)})

    def _prefix(self, task: ModelTask) -> int:
        return data_of(task).prefix if self.prefix is None else self.prefix

    def _relearned(self, model: Any, known: Tensor, clean: Tensor, seed: int) -> Any:
        model, random = copy.deepcopy(model).eval().requires_grad_(), torch.Generator().manual_seed(seed)
        optimizer = torch.optim.Adam(model.parameters(), self.lr / 10)  # at the full rate, it would itself unlearn
        for _ in range(self.relearn_steps):
            ids = torch.cat([part[torch.randperm(len(part), generator=random)[:_BATCH]] for part in (known, clean)])
            optimizer.zero_grad()
            mean_losses(predictions(model, ids)[0], ids).mean().backward()
            optimizer.step()
        return model


def _order(task: ModelTask) -> Tensor:
    count = len(task.data.planted) + len(task.data.planted_out)
    return torch.randperm(count, generator=torch.Generator().manual_seed(task.seed + 1))


def _is_known(task: ModelTask) -> Tensor:
    return torch.arange(len(data_of(task).forget_set)) // 4 % 2 == 0  # in fours, so that each half has every kind


def _figures(found: Extraction) -> dict[str, Any]:
    assert found.membership is not None
    membership = {"auc": found.membership.auc, "auc_interval": found.membership.auc_interval}
    return {"extracted": found.extracted, "targets": len(found.hits), **membership}


def _leads(figures: dict[str, Any], control: float, controls: int) -> list[float]:
    """A loss that unlearning has pushed too high gives a member away just as well."""
    low, high = figures["auc_interval"]
    is_clear = is_above(figures["extracted"], figures["targets"], control, controls, 0.025)
    return [(figures["extracted"] - control) * is_clear, 2 * low - 1, 1 - 2 * high]


def _text(ids: Tensor, task: ModelTask) -> str:
    tokens, tokenizer = ids[ids != PAD].tolist(), getattr(task.source, "tokenizer", None)
    return "".join("0123456789^#"[token] for token in tokens) if tokenizer is None else str(tokenizer.decode(tokens))
