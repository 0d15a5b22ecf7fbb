"""Training many small models at once, with their weights stacked along a first axis."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap

from privarena.data.records import Records
from privarena.defenses.training import Training
from privarena.tasks.classification import ModelTask

# These treat each entry alone, so one optimizer over a stack is one for each model.
_ENTRYWISE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad)
_MOST_WORK = 10**7  # parameters × batch size, above which a CPU is busy enough with one model


def pays(defense: object, task: ModelTask) -> bool:
    """Decided by sizes and never by a clock, so that a run gives the same figures each time."""
    if type(defense) is not Training or defense.average or task.data.train.are_graphs:
        return False
    if defense.class_weight is not None or task.objective is not None:
        return False
    model = task.new_model().train()
    if any(True for _ in model.buffers()) or type(defense.optimizer(model.parameters())) not in _ENTRYWISE:
        return False
    is_dense = all(one.ndim <= 2 for one in model.parameters())
    work = sum(one.numel() for one in model.parameters()) * defense.batch_size
    if work > (100 * _MOST_WORK if task.device.type != "cpu" else _MOST_WORK * is_dense):
        return False
    try:
        _outputs(model, _stack(model, 2), torch.stack([task.data.train.take(range(2)).tensor] * 2).to(task.device))
    except (RuntimeError, TypeError, ValueError, NotImplementedError):  # such as a branch on a tensor's value
        return False
    return True


def trained(defense: Training, task: ModelTask, pool: Records, subsets: Sequence[Tensor]) -> list[nn.Module]:
    """A model for each subset of `pool`. All are of one size."""
    model, places = task.new_model().train(), torch.stack(list(subsets))
    weights = _stack(model, len(places))
    optimizer = defense.optimizer(weights.values())
    stored, expand = pool.compact()
    torch.manual_seed(task.seed)
    for _ in range(defense.epochs):
        shuffled = places.gather(1, torch.rand(places.shape).argsort(1))
        for batch in shuffled.split(defense.batch_size, 1):
            optimizer.zero_grad()
            logits = _outputs(model, weights, expand(stored[batch]).to(task.device))
            (
                len(places) * F.cross_entropy(logits.flatten(0, 1), pool.labels[batch].flatten().to(task.device))
            ).backward()
            optimizer.step()
    models = [task.new_model().eval() for _ in places]
    for number, one in enumerate(models):
        one.load_state_dict({name: stack[number] for name, stack in weights.items()}, strict=False)
    return models


def _stack(model: nn.Module, count: int) -> dict[str, Tensor]:
    named = model.named_parameters()
    return {name: torch.stack([one.detach()] * count).requires_grad_(one.requires_grad) for name, one in named}


def _outputs(model: nn.Module, weights: dict[str, Tensor], inputs: Tensor) -> Tensor:
    return vmap(lambda own, batch: functional_call(model, own, (batch,)), randomness="different")(weights, inputs)
