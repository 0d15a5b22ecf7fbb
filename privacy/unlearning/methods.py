"""Unlearning after Sakarvadia et al., ICLR 2025 (arXiv 2410.02159). docs/memorization.md says where it differs."""

import copy
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from privacy.errors import PrivacyError, require_choice, require_count, require_positive, require_probability
from privacy.sequences import (
    Texts,
    evaluating,
    mean_losses,
    predictions,
    read,
    require_causal,
    require_prefix,
    tokens_of,
)

METHODS = {"balanced_subnet": 0.003, "subnet": 0.003, "greedy": 1.0, "fine_tune": 2e-4}  # with their rates
_MLP = re.compile(r"(^|\.)(mlp|ffn|feed_forward|fc1|fc2)(\.|$)")
_CHECKS, _BALANCE = 10, 10  # in a run; and the weight of the clean loss


def unlearn(
    model: Any,
    forget: Texts,
    keep: Texts | None = None,
    *,
    method: str = "balanced_subnet",
    prefix: int = 1,
    tokenizer: Any = None,
    share: float = 0.16,
    steps: int = 200,
    lr: float | None = None,
    batch_size: int = 32,
    seed: int = 0,
) -> Any:
    """A copy of a Hugging Face causal model that should no longer continue `forget`. It proves nothing.

    Args:
        forget: memorized texts, or lists of token ids. Their first `prefix` tokens are what an attacker would supply.
        keep: clean texts, on which the model should stay as good. "subnet" and "greedy" take none.
        method: "balanced_subnet", "subnet" and "greedy" zero weights of the blocks' MLPs; "fine_tune" trains on `keep`.
        share: of those weights, the most to zero.
        steps: the most to take. "subnet" and "greedy" stop once nothing of `forget` is extracted.
    """
    require_choice("method", method, METHODS)
    require_causal(model)
    if any(hasattr(layer, "base_layer") or hasattr(layer, "active_peft_config") for layer in model.modules()):
        raise PrivacyError("Saving an adapter would lose the unlearning. Merge it first: model.merge_and_unload().")
    if keep is None and method in ("balanced_subnet", "fine_tune"):
        raise PrivacyError(f"{method} needs clean texts to keep.")
    job = _Job(
        copy.deepcopy(model),
        tokens_of(forget, model, tokenizer, "the texts to forget"),
        None if keep is None else tokens_of(keep, model, tokenizer, "the texts to keep"),
        prefix,
        require_count("steps", steps),
        METHODS[method] if lr is None else require_positive("lr", lr),
        require_count("batch_size", batch_size),
        torch.Generator().manual_seed(seed),
    )
    require_prefix(prefix, job.forget)
    require_probability("share", share)
    trainable = {parameter: parameter.requires_grad for parameter in job.model.parameters()}
    with torch.enable_grad(), evaluating(job.model):
        if method == "fine_tune":
            _fine_tune(job)
        elif method == "greedy":
            _greedy(job, share)
        else:
            _subnet(job, share, balanced=method == "balanced_subnet")
    for parameter, was in trainable.items():
        parameter.requires_grad_(was).grad = None
    if left := len(job.extracted()):
        warnings.warn(f"{left} of {len(job.forget)} texts are still extracted. Raise steps, share or lr.", stacklevel=2)
    return job.model


def mlp_layers(model: nn.Module) -> list[Any]:
    layers = {name: one for name, one in model.named_modules() if _MLP.search(name)}
    weights = {one: one._parameters.get("weight") for one in layers.values()}
    found = [one for one, weight in weights.items() if weight is not None and weight.ndim == 2]
    if not found or not all(one.weight.is_floating_point() for one in found):
        raise PrivacyError(
            f"{type(model).__name__} isn't supported: it has no unquantized MLP matrices in modules called mlp, ffn, "
            "feed_forward, fc1 or fc2. Use method='fine_tune', which works on any causal model."
        )
    return found


@dataclass(frozen=True)
class _Job:
    model: Any
    forget: Tensor
    keep: Tensor | None
    prefix: int
    steps: int
    lr: float
    batch_size: int
    random: torch.Generator

    def batches(self, ids: Tensor) -> Iterator[Tensor]:
        while True:
            yield from (ids[rows] for rows in torch.randperm(len(ids), generator=self.random).split(self.batch_size))

    def clean_loss(self, ids: Tensor) -> Tensor:
        return mean_losses(predictions(self.model, ids)[0], ids).mean()

    def memory(self, ids: Tensor) -> Tensor:
        """How far the loss on the endings is below that of guessing blindly. Past that, nothing more is asked."""
        endings = predictions(self.model, ids)[0][:, self.prefix - 1 :]
        blind = math.log(self.model.get_output_embeddings().weight.shape[0])
        return (blind - mean_losses(endings, ids[:, self.prefix - 1 :])).relu().mean()

    def extracted(self) -> Tensor:
        return self.forget[read(self.model, self.forget)[1][:, self.prefix - 1 :].all(1)]


class _Mask(nn.Module):
    """Zeroes the weights with the smallest absolute scores, and passes gradients straight through to the scores."""

    def __init__(self, weight: Tensor, share: float, random: torch.Generator) -> None:
        super().__init__()
        self.scores, self.share = nn.Parameter(torch.rand(weight.shape, generator=random).to(weight.device)), share

    def forward(self, weight: Tensor) -> Tensor:
        sizes = self.scores.abs()
        kept = sizes > sizes.detach().flatten().kthvalue(max(1, int(self.share * sizes.numel()))).values
        return weight * (sizes - sizes.detach() + kept).to(weight.dtype)


def _subnet(job: _Job, share: float, *, balanced: bool) -> None:
    """The masks start at a sixteenth of `share`, and double at each check that still finds something extracted."""
    layers = mlp_layers(job.model.requires_grad_(False))
    masks = [_Mask(layer.weight, share / 16, job.random) for layer in layers]
    orders = [list(layer._parameters) for layer in layers]
    for layer, mask in zip(layers, masks, strict=True):
        parametrize.register_parametrization(layer, "weight", mask)
    optimizer = torch.optim.SGD([mask.scores for mask in masks], job.lr, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, job.steps)
    forget, keep = job.batches(job.forget), job.batches(job.forget if job.keep is None else job.keep)
    for step in range(job.steps):
        with parametrize.cached():
            is_check = step > 0 and step % math.ceil(job.steps / _CHECKS) == 0
            remembers = is_check and len(job.extracted()) > 0
        if is_check and not (remembers or balanced):
            break
        for mask in masks if remembers else ():
            mask.share = min(share, 2 * mask.share)
        with parametrize.cached():
            (job.memory(next(forget)) + (_BALANCE * job.clean_loss(next(keep)) if balanced else 0)).backward()
        slopes = [mask.scores.grad for mask in masks if mask.scores.grad is not None]
        size = torch.stack([slope.square().mean() for slope in slopes]).mean().sqrt().clamp(min=1e-30)
        for slope in slopes:  # so that one rate suits models of any size
            slope.div_(size)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    for layer, order in zip(layers, orders, strict=True):
        parametrize.remove_parametrizations(layer, "weight")
        layer._parameters = {name: layer._parameters[name] for name in order}  # optimizer states go by this order


def _greedy(job: _Job, share: float) -> None:
    """Zero, a few at a time, the weights whose removal raises the loss most on what is still extracted."""
    weights = [layer.weight.requires_grad_() for layer in mlp_layers(job.model.requires_grad_(False))]
    sizes = [weight.numel() for weight in weights]
    counts = torch.logspace(0, math.log10(max(1, share * sum(sizes))), job.steps).long()  # the total after each step
    for count in counts.diff(prepend=counts.new_zeros(1)).tolist():
        if not count:
            continue
        if not len(left := job.extracted()):
            break
        slopes = torch.autograd.grad(job.memory(next(job.batches(left))), weights)
        with torch.no_grad():
            gains = torch.cat([(slope * weight).flatten() for slope, weight in zip(slopes, weights, strict=True)])
            chosen = torch.zeros_like(gains, dtype=torch.bool).index_fill_(0, gains.topk(count).indices, True)
            for weight, own in zip(weights, chosen.split(sizes), strict=True):
                weight.masked_fill_(own.view_as(weight), 0)


def _fine_tune(job: _Job) -> None:
    assert job.keep is not None
    optimizer = torch.optim.AdamW(job.model.requires_grad_().parameters(), job.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, job.steps)
    for _, batch in zip(range(job.steps), job.batches(job.keep), strict=False):
        optimizer.zero_grad()
        job.clean_loss(batch).backward()
        optimizer.step()
        schedule.step()
