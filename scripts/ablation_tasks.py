"""The tasks of the ablation. They are small, so that a run takes under a minute on one core."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas
import torch
from omegaconf import OmegaConf
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from privarena import models
from privarena.data import idx
from privarena.data.files import located
from privarena.data.records import Records

_CONF = Path(__file__).parents[1] / "conf" / "data"
_BERT = "google/bert_uncased_L-2_H-128_A-2"
_NOUNS = Path("/usr/share/wordnet/data.noun")  # WordNet 3.0, from Princeton University; Debian's wordnet-base


@dataclass(frozen=True)
class Task:
    name: str
    train: Records
    validation: Records
    test: Records
    new_model: Callable[[], nn.Module]
    epochs: int
    batch_size: int
    sgd_rate: float
    adam_rate: float
    by_auc: bool = False
    trials: int = 4
    seeds: int = 3

    @property
    def bands(self) -> int:
        """A rule rather than a tuned value, so that banded noise gets no more trials than the rest."""
        return len(self.train) // self.batch_size // 2

    def score(self, model: nn.Module, records: Records) -> float:
        logits = records.logits(model, torch.device("cpu")).nan_to_num(0, 0, 0)
        if self.by_auc:
            return float(roc_auc_score(records.labels, logits[:, 1] - logits[:, 0]))
        return float((logits.argmax(1) == records.labels).double().mean())


def _split(records: Records, *sizes: int) -> list[Records]:
    order = torch.randperm(len(records), generator=torch.Generator().manual_seed(0))
    return [records.take(part.tolist()) for part in order[: sum(sizes)].split(list(sizes))]


def _fashion(size: int) -> list[Records]:
    source = idx.load("fashion_mnist", OmegaConf.load(_CONF / "fashion_mnist.yaml").data.url, None, offline=False)
    return [*_split(source.records, size, 3000), source.test]


def cnn(root: str | None) -> Task:
    return Task("CNN", *_fashion(10_000), lambda: models.cnn((1, 28, 28), 10, standardise=True), 5, 256, 1.0, 0.008)


def resnet(root: str | None) -> Task:
    """Its runs differ the most from one another, so it gets more of them."""
    new_model = partial(models.resnet, (1, 28, 28), 10, 8, 2)
    return Task("ResNet", *_fashion(6000), new_model, 3, 120, 0.5, 0.008, trials=6, seeds=6)


def gnn(root: str | None) -> Task:
    """Whether a molecule of Tox21 is active in any of its 12 assays. In any one, too few are for clipping to bear."""
    from privarena.data import molecules

    config = OmegaConf.load(_CONF / "tox21.yaml").data
    table = pandas.read_csv(located(config.file, root, config.url, False))
    found = zip(map(molecules.parsed, table["smiles"]), table.filter(regex="^(NR|SR)-").eq(1).any(axis=1), strict=True)
    graphs, labels = zip(*((molecules.graph_of(one), int(active)) for one, active in found if one), strict=True)
    records = Records(list(graphs), torch.tensor(labels))
    parts = _split(records, 5000, 1000, len(records) - 6000)
    return Task("GCN", *parts, lambda: models.GCN(records.shape, 2, 32, 2, "mean"), 6, 128, 2.0, 0.03, by_auc=True)


class _Classifier(nn.Module):
    def __init__(self) -> None:
        from transformers import BertModel

        super().__init__()
        quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "add_pooling_layer": False}
        self.body, self.head = BertModel.from_pretrained(_BERT, **quiet), nn.Linear(128, 26)
        self.body.embeddings.requires_grad_(False)

    def forward(self, ids: Tensor) -> Tensor:
        mask = ids != 0
        states = self.body(ids, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def transformer(root: str | None) -> Task:
    """Which of WordNet's 26 files of nouns a definition is from, going by its first 10 tokens."""
    from transformers import BertTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    lines = [line for line in _NOUNS.read_text().splitlines() if not line.startswith(" ")]
    tokens = BertTokenizer.from_pretrained(_BERT)(
        [line.partition("|")[2] for line in lines], padding="max_length", truncation=True, max_length=12
    )
    records = Records(torch.tensor(tokens["input_ids"]), torch.tensor([int(line.split()[1]) - 3 for line in lines]))
    return Task("BERT-tiny", *_split(records, 8000, 2000, 5000), _Classifier, 2, 200, 0.5, 0.004)


TASKS = {make.__name__: make for make in (cnn, resnet, gnn, transformer)}
