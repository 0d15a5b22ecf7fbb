"""`attack=extraction`: what a language model repeats, as released and after a little more training."""

import copy
import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from attacks.extraction import Extraction, exposure, extract
from privacy.errors import require_count, require_positive
from privacy.sequences import PAD, mean_losses, predictions, require_prefix
from privarena.language.data import ids_of
from privarena.language.objective import data_of
from privarena.parts import LANGUAGE_MODEL, Task

_BATCH = 8  # of known targets, and as many clean records


@dataclass(frozen=True)
class ExtractionAttack:
    """It knows each target's prefix and the model from before training. To relearn, it also holds the held-out
    records, and the whole of half the targets that unlearning is told of; it is scored on the remaining ones."""

    reads: ClassVar[str] = LANGUAGE_MODEL
    prefix: int | None
    relearn_steps: int
    lr: float
    show: int

    def check(self, task: Task) -> None:
        for records in (task.data.planted, task.data.planted_out):
            require_prefix(self._prefix(task), ids_of(records))
        require_count("attack.relearn_steps", self.relearn_steps, least=0)
        require_positive("attack.lr", self.lr)
        require_count("attack.show", self.show, least=0)

    def run(self, release: Any, task: Task) -> dict[str, Any]:
        data, prefix = data_of(task), self._prefix(task)
        controls, reference = ids_of(data.planted_out), task.new_model()
        told, untold = (
            extract(release, ids, controls, prefix=prefix, reference=reference) for ids in (data.told, data.untold)
        )
        found: dict[str, Any] = {key: value for key, value in vars(told).items() if key not in ("membership", "hits")}
        found |= {"controls": len(controls), "prefix": prefix, "repeated": data.repeated, **_figures(told)}
        found["untold"] = _figures(untold)
        leads = [lead for one in (found, found["untold"]) for lead in _leads(one, told.control)]
        if self.relearn_steps:
            is_known = torch.arange(len(data.told)) // 4 % 2 == 0  # in fours, so that each half has every kind
            tuned = self._relearned(release, data.told[is_known], ids_of(data.held_out), task.seed)
            again = extract(tuned, data.told[~is_known], controls, prefix=prefix)
            found["relearned"] = {"extracted": again.extracted, "control": again.control, "targets": len(again.hits)}
            leads.append(again.extracted - again.control)
        if data.secrets:
            found["exposure"] = asdict(bits := exposure(release, data.secrets))
            luck = 3 / math.log(2) / len(bits.each) ** 0.5  # three standard errors of a mean at chance
            leads.append((bits.planted - bits.control - luck) / (bits.most - bits.control))
        if self.show:
            hits = ids_of(data.planted)[torch.tensor(told.hits + untold.hits)][: self.show]
            found["texts"] = [[_text(part, task) for part in (row[:prefix], row[prefix:])] for row in hits]
        return found | {"success": max(0.0, *leads)}

    def _prefix(self, task: Task) -> int:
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


def _figures(found: Extraction) -> dict[str, Any]:
    assert found.membership is not None
    membership = {"auc": found.membership.auc, "auc_interval": found.membership.auc_interval}
    return {"extracted": found.extracted, "targets": len(found.hits), **membership}


def _leads(figures: dict[str, Any], control: float) -> list[float]:
    """A loss that unlearning has pushed too high gives a member away just as well."""
    low, high = figures["auc_interval"]
    return [figures["extracted"] - control, 2 * low - 1, 1 - 2 * high]


def _text(ids: Tensor, task: Task) -> str:
    tokens, tokenizer = ids[ids != PAD].tolist(), getattr(task.source, "tokenizer", None)
    return "".join("0123456789^#"[token] for token in tokens) if tokenizer is None else str(tokenizer.decode(tokens))
