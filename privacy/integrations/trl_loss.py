"""Running a TRL trainer's own `compute_loss` on one record. This reads TRL's objects, and doesn't import it."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privacy.core.model_state import Attributes
from privacy.core.sharding import has_shards
from privacy.core.vectorized import Regroup
from privacy.errors import PrivacyError

_SUPPORTED = {"SFTTrainer", "DPOTrainer", "RewardTrainer"}  # each prepares every record by itself
_IGNORED = -100  # the label of a token that isn't scored


def trl_name(kind: type) -> str | None:
    """The name of the TRL trainer from which `kind` derives, if there is one."""
    return next((one.__name__ for one in kind.__mro__ if one.__module__.startswith("trl.")), None)


def require_supported(kind: type, given: Mapping[str, Any]) -> None:
    """`given` holds the trainer's arguments, by name."""
    name, args, model = trl_name(kind), given.get("args"), given.get("model")
    if name is not None and name not in _SUPPORTED:
        raise PrivacyError(
            f"TRL's {name} isn't known to keep records apart, as it prepares them and in its loss. Use a trainer of "
            "privacy.integrations.trl, or write the loss of one record for private_steps."
        )
    if sorting := {"aot", "aot_unpaired"}.intersection(args.loss_type if name == "DPOTrainer" and args else ()):
        raise PrivacyError(
            f"loss_type={min(sorting)!r} sorts the pairs of a batch, and a private loss sees one pair. On one pair it "
            "is the loss 'sigmoid', so use that."
        )
    is_sharded = isinstance(model, nn.Module) and has_shards(model)
    if is_sharded and given.get("ref_model") is None and getattr(args, "precompute_ref_log_probs", False):
        raise PrivacyError("TRL can't precompute with a sharded model. Set precompute_ref_log_probs=False.")
    if is_sharded and getattr(args, "sync_ref_model", False):
        raise PrivacyError("TRL can't copy a sharded model's weights into the reference. Set sync_ref_model=False.")


def record_loss(trainer: Any, model: nn.Module, inputs: Any, *, is_mapped: bool) -> Tensor:
    """TRL also keeps metrics in `compute_loss`. They carry no noise and are gathered from all ranks, so a copy of the
    trainer computes the loss, and takes them with it. `is_mapped` says whether this runs under `vmap`."""
    scratch, name = copy.copy(trainer), trl_name(type(trainer))
    scratch._metrics, scratch.accelerator = defaultdict(lambda: defaultdict(list)), _NoGathering(trainer.accelerator)
    if is_mapped and name == "DPOTrainer":  # which saves the passes that would find this out
        raise Regroup("TRL's DPO loss indexes by a mask.")
    if is_mapped and name == "SFTTrainer" and not trainer.aux_loss_enabled:
        with _unfused_head(model):
            return scratch.compute_loss(model, inputs)
    with forgetting(getattr(trainer, "ref_model", None)):
        return scratch.compute_loss(model, inputs)


@contextmanager
def forgetting(model: nn.Module | None) -> Iterator[None]:
    """Put back what `model` holds, as the engine does for the one that it trains. Dynamic RoPE, for one, keeps the
    frequencies of the longest text so far."""
    held = Attributes() if model is None else Attributes(model)
    try:
        yield
    finally:
        held.restore()


class _NoGathering:
    """An `Accelerator` that gathers a NaN. That is fine for a metric, and can't go unnoticed in a loss."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([math.nan])

    gather_for_metrics = gather


@contextmanager
def _unfused_head(model: Any) -> Iterator[None]:
    """TRL gives the model a `forward` whose head is a custom function, which has no form under `vmap`."""
    base = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    fused = base.forward
    base.forward = partial(_from_logits, fused)
    try:
        yield
    finally:
        base.forward = fused


def _from_logits(forward: Callable[..., Any], *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
    if not fused_lm_head:
        return forward(*args, **kwargs)
    labels, shifted = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
    logits = forward(*args, **kwargs).logits.flatten(0, 1).float()
    targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED) if shifted is None else shifted
    scored = slice(-1 if shifted is None else None)
    log_probs = -F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)[:, scored]
    mask, unknown = targets[:, scored] != _IGNORED, torch.full(log_probs.shape, math.nan)
    loss = -log_probs.sum() / mask.sum().clamp(min=1)
    return SimpleNamespace(loss=loss, log_probs=log_probs, label_mask=mask, entropy=unknown, is_top1=unknown)
