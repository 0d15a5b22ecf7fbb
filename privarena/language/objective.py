"""Training on next tokens, and the model that is released."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privacy.sequences import PAD, read, require_causal, tokens_of
from privarena.language.data import LanguageData, ids_of
from privarena.language.models import loaded, quieten
from privarena.parts import Task


def data_of(task: Task) -> LanguageData:
    assert isinstance(task.data, LanguageData)
    return task.data


class NextToken:
    def check(self, model: nn.Module, task: Task) -> None:
        require_causal(model)
        tokens_of(ids_of(task.data.train), model, name="the records")

    def loss(self, model: nn.Module, batch: Any, device: torch.device) -> Tensor:
        # One record keeps its padding, so that the engine can compute many of one shape together.
        length = int((batch[1] != PAD).sum(1).max()) if len(batch[1]) > 1 else None
        inputs, labels = (part[:, :length].to(device) for part in batch)
        return F.cross_entropy(model(input_ids=inputs, use_cache=False).logits.flatten(0, 1), labels.flatten())

    def finish(self, model: Any, task: Task, folder: Path) -> dict[str, Any]:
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

    def load(self, task: Task, folder: Path) -> Any:
        from transformers import AutoModelForCausalLM

        return loaded(AutoModelForCausalLM, str(folder), True, use_safetensors=True).to(task.device)
