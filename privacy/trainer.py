"""Hugging Face's `Trainer`, made private."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from privacy.engine import PrivacyEngine
from privacy.errors import PrivacyError, install
from privacy.randomness import Randomness
from privacy.sampling.loader import PrivateLoader

try:
    import accelerate  # noqa: F401
    from transformers import Trainer
except ImportError as error:
    raise ImportError(f"PrivateTrainer needs {error.name}. {install('trainer')}") from error


class PrivateTrainer(Trainer):
    """A `Trainer` whose steps are private. `privacy` holds arguments of `make_private` or `make_private_with_epsilon`.

    >>> trainer = PrivateTrainer(model=model, args=args, train_dataset=records,
    ...                          privacy={"target_epsilon": 3, "target_delta": 1e-5, "denoiser": DiSK()})
    >>> trainer.train()
    >>> trainer.engine.report(1e-5).save("privacy.html")

    A batch has per_device_train_batch_size × gradient_accumulation_steps records on average, and passes through the
    model in parts of the first size. `max_grad_norm` bounds each example's gradient. The logged losses carry no noise.
    """

    args: Any
    optimizer: Any

    def __init__(self, *args: Any, privacy: Mapping[str, Any], engine: PrivacyEngine | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        given = self.args
        unsupported = {
            "several devices": given.world_size > 1 or given.n_gpu > 1,
            "DeepSpeed or FSDP": self.is_deepspeed_enabled or self.is_fsdp_enabled,
            "label_smoothing_factor (smooth with cross_entropy in compute_loss)": given.label_smoothing_factor,
            "neftune_noise_alpha, whose noise depends on the batch's padding": given.neftune_noise_alpha,
            "auto_find_batch_size": given.auto_find_batch_size,
            "save_only_model, which leaves the ledger out of checkpoints": given.save_only_model,
            "model_init, as each trial spends privacy of its own": self.model_init,
        }
        if causes := [cause for cause, is_set in unsupported.items() if is_set]:
            raise PrivacyError(f"PrivateTrainer doesn't support {'; '.join(causes)}. Turn that off, or write the loop.")
        if "epochs" in privacy or not {"noise_multiplier", "target_epsilon"} & privacy.keys():
            raise PrivacyError("privacy needs target_epsilon and target_delta, or noise_multiplier; epochs go in args.")
        self.engine, self._privacy = engine or PrivacyEngine(), dict(privacy)
        self._accumulated = given.gradient_accumulation_steps
        self._batches: _Batches | None = None
        self.args = copy.copy(given)
        self.args.gradient_accumulation_steps = 1  # the Trainer sees whole batches, and training_step splits them

    def get_train_dataloader(self) -> Any:
        self._batches = self._batches or self._made_private()
        return self._batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Each batch is a fresh sample, so there is nothing to skip."""
        return dataloader

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * self._accumulated

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """With no count of the batch's tokens, which would couple its examples."""
        return list(itertools.islice(epoch_iterator, num_batches)), None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The Trainer steps the optimizer after the batch's last part."""
        assert self._batches is not None
        losses = [super().training_step(model, inputs)]
        for _ in range(self._batches.parts - 1):
            self._optimizer.step()
            losses.append(super().training_step(model, next(self._batches.current)))
        if "target_epsilon" in self._privacy and self._privacy.get("enforce_budget", True):
            self.control.should_training_stop |= self._loader.steps_left() <= 1  # a resumed plan can end early
        return sum(losses[1:], losses[0]) / len(losses)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if not all((Path(checkpoint) / name).is_file() for name in ("optimizer.pt", "scheduler.pt")):
            raise PrivacyError(f"{checkpoint} lacks optimizer.pt or scheduler.pt, so its steps would go uncounted.")
        super()._load_optimizer_and_scheduler(checkpoint)

    def _made_private(self) -> "_Batches":
        args, settings = self.args, {"max_grad_norm": self.args.max_grad_norm} | self._privacy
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
        assert self.model is not None
        self.model.train()
        declared = {name: self._privacy.get(name) for name in ("loss_reduction", "batch_first")}
        findings = self.engine.validate(self.model, loader, partial(_loss, self), **declared)
        if problems := [finding.message for finding in findings if finding.kind == "problem"]:
            raise PrivacyError("\n".join(problems))
        make: Any = self.engine.make_private
        if "target_epsilon" in settings:
            batches = len(PrivateLoader(loader, Randomness(int), poisson=True, user_ids=settings.get("user_ids")))
            steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * batches)
            make = partial(self.engine.make_private_with_epsilon, steps=steps)
        self.create_optimizer()
        _, self._optimizer, private = make(module=self.model, optimizer=self.optimizer, data_loader=loader, **settings)
        self.optimizer, self._loader = self._optimizer, private
        parted = private.split(self._train_batch_size) if self._accumulated > 1 else private
        return _Batches(parted, len(parted) // len(private))


def _loss(trainer: Any, model: nn.Module, batch: Any) -> Tensor:
    """With the Trainer's division by its accumulation steps, so that it has the form of the loss in training."""
    return trainer.compute_loss(model, trainer._prepare_inputs(batch)) / 1


class _Batches:
    """Yields the first part of each batch. Its other parts are to be taken from `current`."""

    def __init__(self, loader: DataLoader[Any], parts: int) -> None:
        self._loader, self.parts, self.dataset = loader, parts, loader.dataset

    def __len__(self) -> int:
        return len(self._loader) // self.parts

    def __iter__(self) -> Iterator[Any]:
        self.current: Iterator[Any] = iter(self._loader)
        return self.current
