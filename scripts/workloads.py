"""The models and batches of the step benchmark. Each function takes a batch multiple and a length multiple."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.loader import DataLoader as GraphLoader

from privarena import models
from privarena.data.embedded import nci
from privarena.data.records import Records


@dataclass
class Workload:
    new_model: Callable[[], nn.Module]
    records: Records  # exactly one batch, so that every method gets the same shapes
    logits: Callable[[nn.Module, Any], Tensor] = lambda model, inputs: model(inputs)

    def loader(self) -> DataLoader[Any]:
        features, labels = self.records.features, self.records.labels
        if isinstance(features, Tensor):
            return DataLoader(TensorDataset(features, labels), len(labels))
        return GraphLoader([*zip(features, labels, strict=True)], len(labels))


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

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, 6, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.mix(F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(1000, 384), nn.Linear(384, 10)
        self.blocks = nn.ModuleList([Block(), Block(), Block()])

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.table(ids)
        for block in self.blocks:
            x = block(x, None if mask is None else mask[:, None, None])
        return self.head(x.mean(1) if mask is None else (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def encoder(batch: int, length: int) -> Workload:
    return Workload(Encoder, Records(torch.randint(1000, (32 * batch, 64 * length)), torch.randint(10, (32 * batch,))))


def masked(batch: int, length: int) -> Workload:
    """The encoder, on sequences that are padded with zeros after a quarter of their length or more."""
    whole = encoder(batch, length)
    ids = whole.records.tensor.clamp_(min=1)
    ids[torch.arange(ids.shape[1]) >= torch.randint(ids.shape[1] // 4, ids.shape[1] + 1, (len(ids), 1))] = 0
    return replace(whole, logits=lambda model, ids: model(ids, ids != 0))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(1000, 128), nn.Linear(256, 10)
        self.body = kind(128, 256, num_layers=2, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.body(self.table(ids))[0][:, -1])


def lstm(batch: int, length: int) -> Workload:
    records = Records(torch.randint(1000, (64 * batch, 32 * length)), torch.randint(10, (64 * batch,)))
    return Workload(lambda: Recurrent(nn.LSTM), records)


def gru(batch: int, length: int) -> Workload:
    return replace(lstm(batch, length), new_model=lambda: Recurrent(nn.GRU))


def recommender(batch: int, length: int) -> Workload:
    """The mean of 20 rows of a 6 MB table, and an MLP."""
    records = Records(torch.randint(100_000, (2048 * batch, 20 * length)), torch.randint(2, (2048 * batch,)))
    return Workload(lambda: nn.Sequential(nn.EmbeddingBag(100_000, 16), models.mlp((16,), 2, [256, 128])), records)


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


ALL = {
    make.__name__: make
    for make in (mlp, cnn, resnet, gcn, gat, encoder, masked, distilgpt2, lora, lstm, gru, recommender)
}
