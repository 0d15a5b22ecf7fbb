"""The trainers, Accelerate and Lightning, for tests/support/ranks.py. In one process they give the references."""

import os

import datasets
import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from peft import get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from privacy import PrivacyEngine, PrivacyError
from privacy.core.sharding import whole
from support import tuning
from support.loops import Loop, classify, flat, mlp, trainable
from support.sharded import shard

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
TRAINERS = {  # the kind, whether it has adapters, and whether it is sharded
    "replicated": ("sft", True, False),
    "sharded base": ("dpo", True, True),
    "sharded adapters": ("sft", "first", True),
    "sharded weights": ("sft", False, True),
}


def trainer(name, base, folder, privacy=None, **more):
    (kind, adapters, is_sharded), given = TRAINERS[name], {}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    blocks = model.model.layers
    if adapters == "first":
        model = get_peft_model(model, tuning.adapters(kind))
    elif adapters:
        given["peft_config"] = tuning.adapters(kind)
    if is_sharded:
        shard(model, blocks)
    given["eval_dataset"] = datasets.Dataset.from_list(tuning.rows(kind)[:2])
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    settings |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2 // SIZE, "logging_steps": 1}
    settings |= {"per_device_eval_batch_size": 1, "learning_rate": 0.01, "adam_epsilon": 1e-3, "bf16": False}
    settings |= more
    return tuning.trainer(kind, model, folder / name, privacy=privacy, given=given, max_grad_norm=0.5, **settings)


def trained(name, base, folder, checkpoint=None):
    made = trainer(name, base, folder)
    made.train(checkpoint and str(checkpoint / name / "checkpoint-1"))
    logs = {key: value for log in made.state.log_history for key, value in log.items()}
    found = {"weights": flat(map(whole, trainable(made.model))), "history": [*made.engine.accountant.history]}
    found["logs"] = torch.tensor([logs[key] for key in ("loss", "grad_norm", "eval_loss")])
    return found | {"is wrapped": made.model_wrapped is not made.model}


def single_precision():
    torch.manual_seed(0)
    case = mlp(24)
    case.model.float()
    case.records = [(x.float(), y) for x, y in case.records]
    return case


SEEDED = {"noise_multiplier": 1.0, "insecure_noise_seed": 3, "batch_size": 8}


def by_hand():
    loop = Loop.of(single_precision(), **SEEDED)
    loop.epochs(1)
    return loop.weights


def with_accelerate():
    accelerator, loop = Accelerator(cpu=True), Loop.of(single_precision(), **SEEDED)
    model, optimizer = accelerator.prepare(loop.model, loop.optimizer)
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    for batch in loop.loader:
        optimizer.zero_grad()
        accelerator.backward(classify(model, batch))
        optimizer.step()
    return loop.weights


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.case = single_precision()
        self.model = self.case.model

    def training_step(self, batch, index):
        return classify(self.model, batch)

    def configure_optimizers(self):
        _, optimizer, self.loader = PrivacyEngine().make_private(
            module=self.model,
            optimizer=torch.optim.SGD(self.parameters(), 0.1),
            data_loader=DataLoader(self.case.records, 8),
            max_grad_norm=1.0,
            noise_multiplier=1.0,
            insecure_noise_seed=3,
        )
        return optimizer

    def train_dataloader(self):
        return self.loader


def with_lightning(**options):
    settings = {"max_epochs": 1, "accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    try:
        lightning.Trainer(**settings, **options).fit(module := Module())
    except MisconfigurationException as error:
        return str(error)
    return flat(module.parameters())


def death(base, folder, dying):
    """The second rank ends between the trainer's two steps, in the call of `dying`. This must come last."""

    class Dying(TrainerCallback):
        def on_save(self, *_, **__):
            self.weights = flat(trainable(made.model))
            dying()

    made = trainer("replicated", base, folder / "died", {"noise_multiplier": 1.0})
    made.add_callback(callback := Dying())
    try:
        made.train()
    except PrivacyError as error:
        moved = not flat(trainable(made.model)).equal(callback.weights)
        return {"error": str(error), "moved": moved, "history": [*made.engine.accountant.history]}


def refusal(action):
    with pytest.raises(PrivacyError) as caught:
        action()
    return str(caught.value)


def sharded_4_bits(base, folder):
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    shard(model, [])
    tuning.trainer("sft", model, folder, given={"peft_config": tuning.adapters("sft")}, bf16=False)


def precomputing(base, folder, *, is_on_disk):
    records = datasets.Dataset.from_list(tuning.rows("dpo"))
    if is_on_disk:
        if not RANK:
            records.save_to_disk(folder / "pairs")
        torch.distributed.barrier()
        records = datasets.load_from_disk(folder / "pairs")
    settings = {"precompute_ref_log_probs": True, "per_device_train_batch_size": 3, "bf16": False, "max_steps": 1}
    return tuning.trainer("dpo", base, folder, records=records, **settings).train().training_loss


def results(base, folder):
    found = {name: trained(name, base, folder) for name in TRAINERS}
    found |= {f"{name}, resumed": trained(name, base, folder / "resumed", folder) for name in TRAINERS}
    found["on each node"] = refusal(lambda: trainer("sharded weights", base, folder, save_on_each_node=True))
    found["precomputed"] = refusal(lambda: trainer("sharded base", base, folder, precompute_ref_log_probs=True))
    found["synced"] = refusal(lambda: trainer("sharded base", base, folder, sync_ref_model=True))
    found["in memory"] = refusal(lambda: precomputing(base, folder, is_on_disk=False))
    found["on disk"] = precomputing(base, folder, is_on_disk=True)
    found["4 bits"] = refusal(lambda: sharded_4_bits(base, folder))
    found |= {"accelerate": with_accelerate(), "lightning": with_lightning(use_distributed_sampler=False)}
    return found | {"lightning's sampler": with_lightning()}
