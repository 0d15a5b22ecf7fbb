"""Hugging Face's `Trainer`, made private."""

import copy
import difflib
import inspect
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.utils.data import DataLoader

from privacy import quantized, weights
from privacy.core import nested, sharding
from privacy.core.gathering import Shards
from privacy.core.randomness import Randomness
from privacy.core.ranks import Ranks
from privacy.core.sampler import Sampler
from privacy.core.vectorized import Regroup
from privacy.engine import PrivacyEngine
from privacy.errors import PrivacyError, install
from privacy.integrations import trainer_records, trl_loss
from privacy.integrations.trl_preparation import SeparateRecords
from privacy.options import OpacusClipping
from privacy.steps import PrivateSteps

_FOR_OPACUS = ("criterion", "grad_sample_mode", "wrap_model", "rand_on_empty")  # make_private takes these, to no effect
_UPLOADS_LOGS = (
    "push_to_hub can also upload logs and trainer_state.json, whose training losses carry no noise. Upload the weights "
    "alone, with model.push_to_hub."
)

try:
    import accelerate  # noqa: F401
    from transformers import DataCollatorForLanguageModeling, Trainer
except ImportError as error:
    raise ImportError(f"PrivateTrainer needs {error.name}. {install('trainer')}") from error


class PrivateTrainer(SeparateRecords, Trainer):
    """A `Trainer` whose steps are private. `privacy` holds arguments of `PrivacyEngine.private_steps`.

    >>> trainer = PrivateTrainer(model=model, args=args, train_dataset=records,
    ...                          privacy={"target_epsilon": 3, "target_delta": 1e-5, "denoiser": DiSK()})
    >>> trainer.train()
    >>> trainer.engine.report(1e-5).save("privacy.html")

    A batch has per_device_train_batch_size × gradient_accumulation_steps × the number of processes records on average.
    `compute_loss` sees one record at a time, and `max_grad_norm` bounds its gradient. `user_ids` may name a column.
    The logged losses carry no noise.
    """

    args: Any
    model: Any
    optimizer: Any
    accelerator: Any

    def __init__(self, *args: Any, privacy: Mapping[str, Any], engine: PrivacyEngine | None = None, **kwargs: Any):
        _require_known_keys(privacy)
        if "epochs" in privacy or not {"noise_multiplier", "target_epsilon"} & privacy.keys():
            raise PrivacyError("privacy needs target_epsilon and target_delta, or noise_multiplier; epochs go in args.")
        call, is_trl = inspect.signature(super().__init__).bind(*args, **kwargs), bool(trl_loss.trl_name(type(self)))
        named = call.arguments | kwargs
        trl_loss.require_supported(type(self), named)
        if isinstance(named.get("model"), nn.Module):  # before PEFT trips over it
            quantized.require_supported(named["model"])
        trainer_records.require_no_repeats(named.get("train_dataset"), privacy.get("user_ids"))
        if is_trl and trainer_records.needs_numbers(call.arguments.get("train_dataset"), privacy.get("user_ids")):
            call.arguments["train_dataset"] = trainer_records.numbered(named["train_dataset"], privacy["user_ids"])
        super().__init__(*call.args, **call.kwargs)
        if not is_trl and "train_dataset" in named:
            trainer_records.require_same_count(
                *map(trainer_records.count, (named["train_dataset"], self.train_dataset))
            )
        self._require_supported()
        given = self.args
        self.engine, self._privacy = engine or PrivacyEngine(), {"max_grad_norm": given.max_grad_norm}
        self._privacy |= {name: value for name, value in privacy.items() if name not in _FOR_OPACUS}
        self._accumulated, self._packs = given.gradient_accumulation_steps, bool(getattr(given, "packing", False))
        self._batches: _Batches | None = None
        self.args = copy.copy(given)
        self.args.gradient_accumulation_steps = 1  # each of the Trainer's steps is a whole private one
        self.args.max_grad_norm = 0  # or the Trainer would clip the noisy gradient too
        if self.accelerator.scaler is not None:  # the engine scales float16 by a factor that owes nothing to the data
            self.accelerator.scaler = torch.amp.GradScaler(enabled=False)

    @property
    def why_slow(self) -> str | None:
        """Why records were computed one at a time, if any were."""
        return self._steps.why_slow if self._batches else None

    def get_train_dataloader(self) -> Any:
        self._batches = self._batches or self._made_private()
        return self._batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Each batch is a fresh sample, so there is nothing to skip."""
        return dataloader

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * self._accumulated * args.world_size

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        return [next(epoch_iterator) for _ in range(num_batches)], None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Sets the noisy gradients, on which the Trainer then steps the optimizer. Returns the records' mean loss."""
        model.train()
        for layer in self._frozen_statistics:
            layer.eval()
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimizers have modes too
            self.optimizer.train()
        if len(self._steps):
            self._steps._set_gradients()
        self.control.should_training_stop |= not len(self._steps)  # a resumed run can end early, or have ended
        losses = torch.cat([torch.empty(0, device=self.args.device), *self._steps._losses])
        totals = torch.stack([losses.nansum(), losses.isnan().logical_not().sum()]).float()
        total, count = Ranks.current().stacked(totals).sum(0) if self.args.world_size > 1 else totals
        return total / count

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights_on_demand():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights_on_demand():
            return super().predict(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not sharding.has_shards(self.model):
            super().save_model(output_dir, _internal_call)
            return
        sharding.reshard(self.model)
        state, adapters = self.model.state_dict(keep_vars=True), getattr(self.model, "peft_config", None)
        saved = [key for key in state if not adapters or state[key].requires_grad or adapters.keys() & key.split(".")]
        whole = weights.gathered({key: state[key].detach() for key in saved})  # with adapters, the base isn't saved
        self._save(output_dir or self.args.output_dir, state | whole)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """The card goes beside the weights, so it leaves out the training losses."""
        logs = [{key: log[key] for key in log if key not in ("loss", "train_loss")} for log in self.state.log_history]
        with _swapped(self.state, "log_history", logs):
            super().create_model_card(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(_UPLOADS_LOGS, stacklevel=2)
        return super().push_to_hub(*args, **kwargs)

    @contextmanager
    def _weights_on_demand(self) -> Iterator[None]:
        """As in a step. PEFT and TRL call parts of a model in ways that go around FSDP's hooks."""
        with Shards(self.model) as shards:
            yield
            shards.serve()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.world_size > 1:  # with autocast and no DistributedDataParallel: the engine sums over the ranks
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
            self.model._is_accelerate_prepared = True
        return super()._prepare_for_training(*args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        return sharding.whole(super()._get_grad_norm(*args, **kwargs))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not sharding.has_shards(self.model):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        state = weights.gathered(self.optimizer.state_dict())
        if self.args.should_save:
            torch.save(state, Path(output_dir) / "optimizer.pt")
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / "scheduler.pt")

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with weights.loading(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        with weights.loading(self.model):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if not all((Path(checkpoint) / name).is_file() for name in ("optimizer.pt", "scheduler.pt")):
            raise PrivacyError(f"{checkpoint} lacks optimizer.pt or scheduler.pt, so its steps would go uncounted.")
        super()._load_optimizer_and_scheduler(checkpoint)

    def _require_supported(self) -> None:
        given, parallelism = self.args, getattr(self.accelerator, "parallelism_config", None)
        processes = max(given.world_size, int(os.environ.get("WORLD_SIZE", 1)))
        unsupported = {
            "several GPUs in one process. Start one process for each, with torchrun or accelerate launch": (
                given.n_gpu > 1
            ),
            "processes that haven't joined one torch.distributed group, as each would train by itself and spend ε "
            "again. On CPUs, set use_cpu=True": {given.world_size, Ranks.current().size} != {processes},
            "DeepSpeed, or the Trainer's own fsdp setting, which reduce unclipped gradients. Leave that out, and call "
            "torch's fully_shard on the model beforehand": (
                self.is_deepspeed_enabled or self.is_fsdp_enabled or given.fsdp
            ),
            "a parallelism_config that splits a record over devices. Leave it out": (
                parallelism is not None and parallelism.non_data_parallel_size > 1
            ),
            "auto_find_batch_size, which sets the batch size from the data. Turn it off": given.auto_find_batch_size,
            "save_only_model, which leaves the ledger out of checkpoints. Turn it off": given.save_only_model,
            "model_init, as each trial spends privacy of its own. Pass the model": self.model_init,
            "save_on_each_node with a sharded model, which only the first rank gathers. Turn it off": (
                given.save_on_each_node and sharding.has_shards(self.model)
            ),
        }
        if causes := [cause for cause, is_set in unsupported.items() if is_set]:
            raise PrivacyError("\n".join(f"PrivateTrainer doesn't support {cause}." for cause in causes))
        if given.push_to_hub:
            warnings.warn(_UPLOADS_LOGS, stacklevel=3)

    def _made_private(self) -> "_Batches":
        args, user_ids = self.args, self._privacy.get("user_ids")
        trainer_records.require_no_repeats(self.train_dataset, user_ids)  # it may have been replaced
        trainer_records.require_unpacked(self.train_dataset, packing=self._packs, by_users=user_ids is not None)
        if getattr(args, "train_sampling_strategy", "random") not in ("random", "sequential"):
            raise PrivacyError("Private batches are drawn uniformly. Leave train_sampling_strategy as 'random'.")
        with _swapped(self, "data_collator", _unseeded(self.data_collator)):
            prepared = super().get_train_dataloader()
        loader = DataLoader(
            prepared.dataset,
            self.get_total_train_batch_size(args),
            collate_fn=prepared.collate_fn,
            drop_last=args.dataloader_drop_last,
            num_workers=args.dataloader_num_workers,
        )
        trainer_records.require_same_count(*map(trainer_records.count, (self.train_dataset, loader.dataset)))
        user_ids = trainer_records.user_ids_of(
            self.train_dataset, user_ids, may_be_reordered=bool(trl_loss.trl_name(type(self)))
        )
        batches = Sampler(loader, Randomness(int), poisson=True, user_ids=user_ids).batches_per_epoch
        sharding.reshard(self.model)
        self.create_optimizer()
        defaults: dict[str, Any] = {
            "steps": args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * batches),
            "max_physical_batch_size": self._train_batch_size if self._accumulated > 1 else None,
        }
        self._steps: PrivateSteps = self.engine.private_steps(
            module=self.model,
            data_loader=loader,
            loss=partial(_loss, self),
            optimizer=self.optimizer,
            **defaults | self._privacy | {"user_ids": user_ids},
        )
        # Having been accepted, these are in eval mode, in which the Trainer's model.train() must leave them.
        self._frozen_statistics = [one for one in self.model.modules() if _reads_stored_statistics(one)]
        return _Batches(loader.dataset, batches)


def _require_known_keys(privacy: Mapping[str, Any]) -> None:
    parameters = inspect.signature(PrivacyEngine.private_steps).parameters.values()
    known = {one.name for one in parameters if one.kind == one.KEYWORD_ONLY} | {*OpacusClipping.__annotations__}
    known = known.union(_FOR_OPACUS) - {"module", "data_loader", "loss", "optimizer"}
    for key in (key for key in privacy if key not in known):
        if key in inspect.signature(PrivacyEngine).parameters:
            remedy = f"Pass engine=PrivacyEngine({key}=...) to the trainer."
        elif close := difflib.get_close_matches(str(key), known, 1):
            remedy = f"Did you mean {close[0]!r}?"
        else:
            remedy = "It takes the privacy settings of private_steps."
        raise PrivacyError(f"privacy has no key {key!r}. {remedy}")


@contextmanager
def _swapped(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


def _unseeded(collator: Any) -> Any:
    """With a generator of its own, one more record would shift the masks of all that follow. Without one, it draws
    from torch's, which the engine seeds in secret for each record."""
    if isinstance(collator, DataCollatorForLanguageModeling) and collator.seed is not None:
        vars(collator := copy.copy(collator)).update(seed=None, generator=None)
    return collator


def _reads_stored_statistics(layer: nn.Module) -> bool:
    return getattr(layer, "track_running_stats", False) is True and not layer.training


def _loss(trainer: Any, model: nn.Module, batch: Any) -> Tensor:
    with trainer.compute_loss_context_manager():
        inputs = trainer._prepare_inputs(batch)
        is_mapped = any(debug_unwrap(one) is not one for one in nested.tensors(inputs))
        if is_mapped and getattr(model, "is_activation_checkpointing", False):
            raise Regroup("Activation checkpointing is on, as it is by default in TRL.")
        if trl_loss.trl_name(type(trainer)):
            return trl_loss.record_loss(trainer, model, inputs, is_mapped=is_mapped)
        return trainer.compute_loss(model, inputs)


class _Batches:
    """Stands in for the Trainer's loader. The engine reads the records, so these batches are empty."""

    def __init__(self, dataset: Any, count: int) -> None:
        self.dataset, self._count = dataset, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({} for _ in range(self._count))
