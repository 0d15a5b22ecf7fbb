"""The tasks of the tuning benchmark. They are small, so that a run takes seconds on one core.

The rule for automatic settings was designed on DESIGN. HELD_OUT was first run after its constants were fixed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from sklearn import datasets
from sklearn.metrics import r2_score, roc_auc_score
from torch import Tensor, nn

from privarena import models
from privarena.data import idx
from privarena.data.records import Records, apply_model

_CONF = Path(__file__).parents[1] / "conf" / "data"
_BERT = "google/bert_uncased_L-2_H-128_A-2"
_WORDNET = Path("/usr/share/wordnet")  # WordNet 3.0, from Princeton University; Debian's wordnet-base
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Task:
    """`middle_rate` is the centre of the baseline's six learning rates."""

    title: str
    train: Records
    validation: Records
    test: Records
    new_model: Callable[[], nn.Module]
    epsilon: float
    steps: int
    batch_size: int
    middle_rate: float
    measure: str = "accuracy"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        outputs, labels = apply_model(model, batch, _CPU)
        return F.mse_loss(outputs[:, 0], labels) if self.measure == "R²" else F.cross_entropy(outputs, labels)

    def score(self, model: nn.Module, records: Records) -> float:
        outputs = records.logits(model, _CPU).nan_to_num(0, 0, 0)
        if self.measure == "R²":
            return 100 * max(0.0, float(r2_score(records.labels, outputs[:, 0])))
        if self.measure == "AUC":
            return 100 * float(roc_auc_score(records.labels, outputs[:, 1] - outputs[:, 0]))
        return 100 * float((outputs.argmax(1) == records.labels).double().mean())


def _split(records: Records, train: int, validation: int, test: int = 10_000) -> list[Records]:
    order = torch.randperm(len(records), generator=torch.Generator().manual_seed(0))[: train + validation + test]
    return [records.take(part.tolist()) for part in order.tensor_split([train, train + validation])]


def _images(name: str, root: Path | None, size: int, halved: bool = False) -> list[Records]:
    url = OmegaConf.load(_CONF / f"{name}.yaml").data.url
    parts = _split(idx.load(name, url, root and str(root), offline=False).records, size, 3000, 8000)
    return [Records(F.avg_pool2d(one.tensor, 2), one.labels) for one in parts] if halved else parts


def _table(frame: pandas.DataFrame, labels: Any) -> Records:
    """Numbers are standardised after a signed logarithm. Every method shares that, so its ε is left out."""
    numbers = torch.tensor(frame.select_dtypes("number").to_numpy("float32"))
    numbers = numbers.sign() * numbers.abs().log1p()
    categories = torch.tensor(pandas.get_dummies(frame.select_dtypes(exclude="number")).to_numpy("float32"))
    return Records(torch.cat([(numbers - numbers.mean(0)) / numbers.std(0), categories], 1), torch.tensor(labels))


def _adult(root: Path) -> pandas.DataFrame:
    return pandas.read_csv(root / "tabular/adult.data.gz", header=None, skipinitialspace=True).drop(columns=[2, 4])


def _molecules(root: Path, label: Callable[[pandas.DataFrame], pandas.Series]) -> Records:
    from privarena.data import molecules

    table = pandas.read_csv(root / "graphs/tox21.csv")
    labels = label(table).dropna()
    found = zip(map(molecules.parsed, table["smiles"][labels.index]), labels, strict=True)
    graphs, actives = zip(*((molecules.graph_of(one), int(active)) for one, active in found if one), strict=True)
    return Records(list(graphs), torch.tensor(actives))


def _definitions(*parts: str, by_file: bool = True) -> Records:
    """The first 10 tokens of WordNet's definitions, labelled by their lexicographer's file or their part of speech."""
    from transformers import BertTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    lines = [(part, line) for part in parts for line in (_WORDNET / f"data.{part}").read_text().splitlines()]
    lines = [(part, line) for part, line in lines if not line.startswith(" ")]
    texts = [line.partition("|")[2] for _, line in lines]
    tokens = BertTokenizer.from_pretrained(_BERT)(texts, padding="max_length", truncation=True, max_length=12)
    labels = pandas.factorize(pandas.Series([line.split()[1] if by_file else part for part, line in lines]))[0]
    return Records(torch.tensor(tokens["input_ids"]), torch.tensor(labels))


class _Bert(nn.Module):
    def __init__(self, classes: int, adapters: bool = False) -> None:
        from transformers import BertModel

        super().__init__()
        quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "add_pooling_layer": False}
        self.body, self.head = BertModel.from_pretrained(_BERT, **quiet), nn.Linear(128, classes)
        self.body.embeddings.requires_grad_(False)
        if adapters:
            from peft import LoraConfig, inject_adapter_in_model

            inject_adapter_in_model(LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"]), self.body)

    def forward(self, ids: Tensor) -> Tensor:
        mask = ids != 0
        states = self.body(ids, attention_mask=mask[:, None, None].expand(-1, 1, 12, 12)).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class _Transformer(nn.Module):
    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(words, 32), nn.Linear(32, classes)
        self.positions = nn.Parameter(0.02 * torch.randn(12, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.layer(self.words(ids) + self.positions).mean(1))


def digits(root: Path) -> Task:
    images, labels = datasets.load_digits(return_X_y=True)
    parts = _split(Records(torch.tensor(images / 16).float(), torch.tensor(labels)), 1100, 250)
    return Task("Digits, linear", *parts, partial(models.mlp, (64,), 10, []), 1, 50, 220, 0.04)


def fashion_mlp(root: Path) -> Task:
    parts = _images("fashion_mnist", None, 10_000, halved=True)
    return Task("Fashion-MNIST, MLP", *parts, partial(models.mlp, (196,), 10, [128, 64]), 8, 600, 200, 0.008)


def fashion_cnn(root: Path) -> Task:
    new_model = partial(models.cnn, (1, 28, 28), 10, standardise=True)
    return Task("Fashion-MNIST, CNN", *_images("fashion_mnist", None, 10_000), new_model, 2, 150, 256, 0.012)


def tox21_gcn(root: Path) -> Task:
    """Whether a molecule is active in any of the 12 assays."""
    records = _molecules(root, lambda table: table.filter(regex="^(NR|SR)-").eq(1).any(axis=1))
    new_model = partial(models.GCN, records.shape, 2, 32, 2, "mean")
    return Task("Tox21, GCN", *_split(records, 5000, 1000), new_model, 3, 200, 128, 0.03, "AUC")


def nouns_transformer(root: Path) -> Task:
    records = _definitions("noun")
    ranks = records.tensor.flatten().bincount().argsort(descending=True, stable=True).argsort()
    parts = _split(Records(ranks[records.tensor].clamp(max=999), records.labels), 40_000, 3000, 8000)
    return Task("Nouns, transformer from scratch", *parts, partial(_Transformer, 1000, 26), 8, 300, 400, 0.03)


def nouns_bert(root: Path) -> Task:
    parts = _split(_definitions("noun"), 8000, 2000, 5000)
    return Task("Nouns, pretrained BERT-tiny", *parts, partial(_Bert, 26), 3, 80, 200, 0.005)


def bank(root: Path) -> Task:
    frame = pandas.read_csv(root / "tabular/bank.csv.gz")
    records = _table(frame.drop(columns="y"), frame["y"].eq("yes").to_numpy("int64"))
    new_model = partial(models.mlp, records.shape, 2, [64])
    return Task("Bank (12% positive), MLP", *_split(records, 20_000, 5000), new_model, 0.5, 400, 500, 0.01, "AUC")


def diabetes(root: Path) -> Task:
    features, targets = (torch.tensor(one).float() for one in datasets.load_diabetes(return_X_y=True))
    records = Records(features / features.std(0), (targets - targets.mean()) / targets.std())
    new_model = partial(models.mlp, (10,), 1, [16])
    return Task("Diabetes, regression", *_split(records, 260, 70), new_model, 4, 100, 52, 0.02, "R²")


def adult_linear(root: Path) -> Task:
    frame = _adult(root)
    records = _table(frame.drop(columns=14), frame[14].eq(">50K").to_numpy("int64"))
    new_model = partial(models.mlp, records.shape, 2, [])
    return Task("Adult, linear", *_split(records, 18_000, 4000), new_model, 0.5, 2000, 128, 0.005)


def mnist_mlp(root: Path) -> Task:
    parts = _images("mnist", root / "mnist", 20_000, halved=True)
    return Task("MNIST, MLP", *parts, partial(models.mlp, (196,), 10, [100]), 2, 1000, 128, 0.006)


def mnist_resnet(root: Path) -> Task:
    parts = _images("mnist", root / "mnist", 6000, halved=True)
    return Task("MNIST, ResNet", *parts, partial(models.resnet, (1, 14, 14), 10, 8, 1), 8, 200, 120, 0.012)


def tox21_gat(root: Path) -> Task:
    records = _molecules(root, lambda table: table["SR-MMP"])
    new_model = partial(models.GCN, records.shape, 2, 32, 2, "sum", 2)
    return Task("Tox21 SR-MMP, GAT", *_split(records, 3200, 800), new_model, 4, 100, 160, 0.02, "AUC")


def speech_bert(root: Path) -> Task:
    parts = _split(_definitions("verb", "adj", "adv", by_file=False), 5000, 1500, 4000)
    return Task("Part of speech, pretrained BERT-tiny", *parts, partial(_Bert, 3), 1, 50, 200, 0.005)


def verbs_lora(root: Path) -> Task:
    parts = _split(_definitions("verb"), 8000, 1500, 4000)
    return Task("Verbs, LoRA on BERT-tiny", *parts, partial(_Bert, 15, adapters=True), 8, 100, 160, 0.015)


def adult_losses(root: Path) -> Task:
    """Whether someone had a capital loss."""
    frame = _adult(root)
    records = _table(frame.drop(columns=11), frame[11].gt(0).to_numpy("int64"))
    new_model = partial(models.mlp, records.shape, 2, [64])
    return Task("Adult (5% positive), MLP", *_split(records, 16_000, 6000), new_model, 3, 300, 320, 0.01, "AUC")


def bikes(root: Path) -> Task:
    frame = pandas.read_csv(root / "tabular/bike_hours.csv.gz")
    features = frame.drop(columns=["instant", "dteday", "casual", "registered", "cnt"])
    features = features.astype(dict.fromkeys(["season", "mnth", "hr", "weekday", "weathersit"], "str"))
    records = _table(features, ((frame["cnt"] - frame["cnt"].mean()) / frame["cnt"].std()).to_numpy("float32"))
    new_model = partial(models.mlp, records.shape, 1, [64, 32])
    return Task("Bike rentals, regression", *_split(records, 11_000, 2000), new_model, 1, 500, 256, 0.008, "R²")


DESIGN = (digits, fashion_mlp, fashion_cnn, tox21_gcn, nouns_transformer, nouns_bert, bank, diabetes)
HELD_OUT = (adult_linear, mnist_mlp, mnist_resnet, tox21_gat, speech_bert, verbs_lora, adult_losses, bikes)
