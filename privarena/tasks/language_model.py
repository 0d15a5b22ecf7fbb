"""`data.task=language_model`: a causal model that is trained on next tokens."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privacy.sequences import PAD, read, require_causal, tokens_of
from privarena.api import LANGUAGE_MODEL, Setup
from privarena.data.sequences import LanguageData, ids_of
from privarena.data.split import Split
from privarena.models.language import loaded, quieten
from privarena.tasks.classification import ModelTask


@dataclass(frozen=True)
class LanguageModelTask(ModelTask):
    holds: ClassVar[str] = (
        "sequences for a language model. Use attack=extraction, with defense=none, dp_sgd, disk or unlearn"
    )

    def with_training_data(self, data: Any) -> Any:
        """No attack on a language model trains one."""

    def accepts(self, kind: str) -> bool:
        return kind == LANGUAGE_MODEL


def build(setup: Setup) -> LanguageModelTask:
    source, seed = setup.source, setup.seed
    new_model = partial(setup.new_model, shape=source.records.shape, classes=source.classes)
    data = source.split(Split(**setup.sizes), seed)
    return LanguageModelTask(data, new_model, seed, setup.device, setup.title, source, NextToken())


def data_of(task: ModelTask) -> LanguageData:
    assert isinstance(task.data, LanguageData)
    return task.data


class NextToken:
    def check(self, model: nn.Module, task: ModelTask) -> None:
        require_causal(model)
        tokens_of(ids_of(task.data.train), model, name="the records")

    def loss(self, model: nn.Module, batch: Any, device: torch.device) -> Tensor:
        # One record keeps its padding, so that the engine can compute many of one shape together.
        length = int((batch[1] != PAD).sum(1).max()) if len(batch[1]) > 1 else None
        inputs, labels = (part[:, :length].to(device) for part in batch)
        return F.cross_entropy(model(input_ids=inputs, use_cache=False).logits.flatten(0, 1), labels.flatten())

    def finish(self, model: Any, task: ModelTask, folder: Path) -> dict[str, Any]:
        """Accuracy is of the next token, over those after the prefix."""
        utility: dict[str, Any] = {}
        start = data_of(task).prefix - 1
        for name, records in (("", task.data.test), ("validation_", task.data.held_out)):
            if (counted := records.labels[:, start:] != PAD).any():
                losses, right = (part[:, start:][counted].double().mean() for part in read(model, ids_of(records)))
                utility |= {f"{name}accuracy": float(right), f"{name}perplexity": float(losses.clamp(max=700).exp())}
        quieten()
        for part in filter(None, (model, getattr(task.source, "tokenizer", None))):
            part.save_pretrained(folder)
        return utility

    def load(self, task: ModelTask, folder: Path) -> Any:
        from transformers import AutoModelForCausalLM

        return loaded(AutoModelForCausalLM, str(folder), True, use_safetensors=True).to(task.device)
