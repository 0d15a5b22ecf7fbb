"""The models and batches of the step benchmark. Each function takes a batch multiple and a length multiple."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privarena import models
from privarena.data.embedded import nci
from privarena.data.records import Records


@dataclass
class Workload:
    new_model: Callable[[], nn.Module]
    records: Records  # exactly one batch, so that every method gets the same shapes
    logits: Callable[[nn.Module, Any], Tensor] = lambda model, inputs: model(inputs)


def mlp(batch: int, length: int) -> Workload:
    records = Records(torch.randn(512 * batch, 784), torch.randint(10, (512 * batch,)))
    return Workload(lambda: models.mlp((784,), 10, [1024, 1024]), records)


def cnn(batch: int, length: int) -> Workload:
    records = Records(torch.rand(512 * batch, 1, 28, 28), torch.randint(10, (512 * batch,)))
    return Workload(lambda: models.cnn((1, 28, 28), 10), records)


class Block(nn.Module):
    """Written from plain layers, because Opacus refuses nn.MultiheadAttention."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, 6, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.mix(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Embedding(1000, 384), Block(), Block(), Block()), nn.Linear(384, 10)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.body(ids).mean(1))


def encoder(batch: int, length: int) -> Workload:
    return Workload(Encoder, Records(torch.randint(1000, (32 * batch, 64 * length)), torch.randint(10, (32 * batch,))))


def distilgpt2(batch: int, length: int) -> Workload:
    """distilgpt2's architecture, with tied embeddings. Random weights cost the same time as trained ones."""
    from transformers import GPT2Config, GPT2LMHeadModel

    def logits(model: nn.Module, ids: Tensor) -> Tensor:  # Opacus needs a row of positions for each example
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        return model(ids, position_ids=positions, use_cache=False).logits.flatten(0, 1)

    ids = torch.randint(50257, (8 * batch, 64 * length + 1))
    return Workload(lambda: GPT2LMHeadModel(GPT2Config(n_layer=6)), Records(ids[:, :-1], ids[:, 1:]), logits)


def gcn(batch: int, length: int) -> Workload:
    records = nci().records.take(range(256 * batch))
    return Workload(
        lambda: models.GCN(records.shape, 2, width=128, layers=3),
        records,
        lambda model, graphs: model(graphs.x, graphs.edge_index, graphs.batch),
    )


def gat(batch: int, length: int) -> Workload:
    plain = gcn(batch, length)
    return replace(plain, new_model=lambda: models.GCN(plain.records.shape, 2, width=128, layers=3, heads=4))


def resnet(batch: int, length: int) -> Workload:
    records = Records(torch.rand(64 * batch, 3, 32, 32), torch.randint(10, (64 * batch,)))
    return Workload(lambda: models.resnet((3, 32, 32), 10, width=32, blocks=3), records)


def lora(batch: int, length: int) -> Workload:
    """Adapters of rank 8 on every linear map in distilgpt2's blocks."""
    from peft import LoraConfig, get_peft_model

    whole, config = distilgpt2(batch, length), LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
    return replace(whole, new_model=lambda: get_peft_model(whole.new_model(), copy.deepcopy(config)))


ALL = {make.__name__: make for make in (mlp, encoder, distilgpt2, lora, cnn, resnet, gcn, gat)}
