"""What `make_private` asks of a model, an optimizer and the other ranks before it changes anything."""

import warnings

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from privacy.accounting.bookkeeper import Plan
from privacy.accounting.ledger import Entry
from privacy.clipping.checks import layer_problems
from privacy.clipping.recorder import recorder_of, require_inside
from privacy.errors import PrivacyError
from privacy.optim import state
from privacy.ranks import Ranks
from privacy.sampling.loader import PrivateLoader
from privacy.sampling.records import fingerprint


def agree(ranks: Ranks, loader: PrivateLoader, entry: Entry, plan: Plan, trainable: list[Tensor]) -> tuple[str, Plan]:
    """Refuse ranks that were set up differently. Returns the first rank's entry id and plan."""
    users = loader.users and hash(tuple(hash(tuple(records.tolist())) for records in loader.users))
    ranks.require_same({
        "the data set (give every rank all of it, split and ordered with one seed; the engine shards it)":
            (fingerprint(loader, loader.records), users),
        "the batch size or the privacy settings":
            (entry.sampling, entry.clipping, entry.denoiser, entry.noise, len(loader), plan.steps, plan.target),
        "the trainable parameters": [(tuple(one.shape), str(one.dtype)) for one in trainable],
    })  # fmt: skip
    first = ranks.gather((entry.id, plan))[0]
    return first[0], first[1] if plan.steps else plan  # calibration can differ in its last digits between machines


def warn_of_surprises(module: nn.Module, trainable: list[Tensor], *, is_ours: bool) -> None:
    if (previous := recorder_of(module)) and previous.calls[True] and not is_ours:
        warnings.warn(
            "Another PrivacyEngine has trained this model, and this one's ε doesn't count that.", stacklevel=4
        )
    if any(parameter._backward_hooks for parameter in trainable):
        warnings.warn("Hooks from Parameter.register_hook aren't called: there is no un-noised gradient.", stacklevel=4)


def require_supported(module: nn.Module, optimizer: Optimizer) -> list[Tensor]:
    """Returns the parameters in training."""
    if problems := list(layer_problems(module)):
        raise PrivacyError("\n".join(problems))
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise PrivacyError(
            f"{type(optimizer).__name__} needs the loss itself or sparse gradients, and a private step gives only a "
            "dense noisy gradient. Use another optimizer."
        )
    trainable = [parameter for parameter in state.parameters_of(optimizer) if parameter.requires_grad]
    if not trainable:
        raise PrivacyError("The optimizer has no trainable parameter.")
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for parameter in trainable:
        require_inside(parameter, names)
        if parameter.is_complex():
            raise PrivacyError(
                f"{names[parameter]} is complex, which isn't supported. Store it as two real parameters."
            )
    return trainable
