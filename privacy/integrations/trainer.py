"""Hugging Face's `Trainer`, made private."""

import copy
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from privacy.core.randomness import Randomness
from privacy.core.sampler import Sampler
from privacy.engine import PrivacyEngine
from privacy.errors import PrivacyError, install

_FOR_OPACUS = ("criterion", "grad_sample_mode", "wrap_model", "rand_on_empty")  # make_private takes these, to no effect

try:
    import accelerate  # noqa: F401
    from transformers import Trainer
except ImportError as error:
    raise ImportError(f"PrivateTrainer needs {error.name}. {install('trainer')}") from error


class PrivateTrainer(Trainer):
    """A `Trainer` whose steps are private. `privacy` holds arguments of `PrivacyEngine.private_steps`.

    >>> trainer = PrivateTrainer(model=model, args=args, train_dataset=records,
    ...                          privacy={"target_epsilon": 3, "target_delta": 1e-5, "denoiser": DiSK()})
    >>> trainer.train()
    >>> trainer.engine.report(1e-5).save("privacy.html")

    A batch has per_device_train_batch_size × gradient_accumulation_steps records on average, with at most the first
    number in memory at once. `compute_loss` sees one record at a time, and `max_grad_norm` bounds its gradient. The
    logged losses carry no noise.
    """

    args: Any
    optimizer: Any
    accelerator: Any

    def __init__(self, *args: Any, privacy: Mapping[str, Any], engine: PrivacyEngine | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        given = self.args
        unsupported = {
            "several devices": given.world_size > 1 or given.n_gpu > 1,
            "DeepSpeed or FSDP": self.is_deepspeed_enabled or self.is_fsdp_enabled,
            "auto_find_batch_size": given.auto_find_batch_size,
            "save_only_model, which leaves the ledger out of checkpoints": given.save_only_model,
            "model_init, as each trial spends privacy of its own": self.model_init,
        }
        if causes := [cause for cause, is_set in unsupported.items() if is_set]:
            raise PrivacyError(f"PrivateTrainer doesn't support {'; '.join(causes)}. Turn that off, or write the loop.")
        if "epochs" in privacy or not {"noise_multiplier", "target_epsilon"} & privacy.keys():
            raise PrivacyError("privacy needs target_epsilon and target_delta, or noise_multiplier; epochs go in args.")
        self.engine, self._privacy = engine or PrivacyEngine(), {"max_grad_norm": given.max_grad_norm}
        self._privacy |= {name: value for name, value in privacy.items() if name not in _FOR_OPACUS}
        self._accumulated = given.gradient_accumulation_steps
        self._batches: _Batches | None = None
        self.args = copy.copy(given)
        self.args.gradient_accumulation_steps = 1  # each of the Trainer's steps is a whole private one
        self.args.max_grad_norm = 0  # or the Trainer would clip the noisy gradient too
        if self.accelerator.scaler is not None:  # the engine scales float16 by a factor that owes nothing to the data
            self.accelerator.scaler = torch.amp.GradScaler(enabled=False)

    def get_train_dataloader(self) -> Any:
        self._batches = self._batches or self._made_private()
        return self._batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Each batch is a fresh sample, so there is nothing to skip."""
        return dataloader

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * self._accumulated

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        return [next(epoch_iterator) for _ in range(num_batches)], None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Sets the noisy gradients, on which the Trainer then steps the optimizer. Returns the records' mean loss."""
        model.train()
        if len(self._steps):
            self._steps._set_gradients()
        self.control.should_training_stop |= not len(self._steps)  # a resumed run can end early, or have ended
        losses = torch.cat([torch.empty(0, device=self.args.device), *self._steps._losses])
        return losses.nanmean()

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if not all((Path(checkpoint) / name).is_file() for name in ("optimizer.pt", "scheduler.pt")):
            raise PrivacyError(f"{checkpoint} lacks optimizer.pt or scheduler.pt, so its steps would go uncounted.")
        super()._load_optimizer_and_scheduler(checkpoint)

    def _made_private(self) -> "_Batches":
        args = self.args
        prepared = super().get_train_dataloader()
        loader = DataLoader(
            prepared.dataset,
            self.get_total_train_batch_size(args),
            collate_fn=prepared.collate_fn,
            drop_last=args.dataloader_drop_last,
            num_workers=args.dataloader_num_workers,
        )
        if getattr(args, "train_sampling_strategy", "random") not in ("random", "sequential"):
            raise PrivacyError("Private batches are drawn uniformly. Leave train_sampling_strategy as 'random'.")
        sampler = Sampler(loader, Randomness(int), poisson=True, user_ids=self._privacy.get("user_ids"))
        batches = sampler.batches_per_epoch
        self.create_optimizer()
        defaults: dict[str, Any] = {
            "steps": args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * batches),
            "max_physical_batch_size": self._train_batch_size if self._accumulated > 1 else None,
        }
        assert self.model is not None
        self._steps = self.engine.private_steps(
            module=self.model,
            data_loader=loader,
            loss=partial(_loss, self),
            optimizer=self.optimizer,
            **defaults | self._privacy,
        )
        return _Batches(loader.dataset, batches)


def _loss(trainer: Any, model: nn.Module, batch: Any) -> Tensor:
    with trainer.compute_loss_context_manager():
        return trainer.compute_loss(model, trainer._prepare_inputs(batch))


class _Batches:
    """Stands in for the Trainer's loader. The engine reads the records, so these batches are empty."""

    def __init__(self, dataset: Any, count: int) -> None:
        self.dataset, self._count = dataset, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({} for _ in range(self._count))
