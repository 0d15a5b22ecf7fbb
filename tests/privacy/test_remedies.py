"""Each refusal names a remedy. Here it is followed to the letter, and the step must then be exact."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.loops import Case, Loop, assert_exact, classify, mlp
from support.zoo import net, stack, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

from privacy import PrivacyError

pytestmark = pytest.mark.filterwarnings("ignore:backward", "ignore:Lazy modules")
WEIGHTS = torch.tensor([1.0, 5.0, 0.2]).double()


def of_outputs(loss, **options):
    return replace(mlp(), loss=lambda model, batch: loss(model(batch[0]), batch[1]), options=options)


def class_weights(mended):
    return of_outputs(lambda z, y: F.cross_entropy(z, y, WEIGHTS, reduction="none" if mended else "mean").mean())


def summed(mended):
    return of_outputs(nn.CrossEntropyLoss(reduction="sum"), loss_reduction="sum" if mended else "mean")


def flooding(mended):
    return of_outputs(lambda z, y: (F.cross_entropy(z, y, reduction="none" if mended else "mean") - 0.1).abs().mean())


def embedding(**options):
    return lambda mended: tokens(
        nn.Sequential(nn.Embedding(20, 2, **{} if mended else options), nn.Flatten(), nn.Linear(10, 3))
    )


def lazy(mended):
    model = nn.LazyLinear(3, dtype=torch.float64)
    if mended:
        model(torch.zeros(1, 5).double())
    return Case(model, mlp().records)


def checkpointed(mended):
    case = net(lambda m, x: checkpoint(m.head, x, use_reentrant=True) if mended else m.head(x), 6)

    def around(m, b):
        return classify(m, b) + checkpoint(m, b[0].clone().requires_grad_(), use_reentrant=True).mean()

    case.loss = (lambda m, b: classify(m, [b[0].clone().requires_grad_(), b[1]])) if mended else around
    return case


def time_major(mended):
    case = net(lambda m, x: m.head(x.mean(0)), 3, 6)
    plain, case.options = case.collate, {"batch_first": not mended}
    case.collate = lambda records: [plain(records)[0].transpose(0, 1), plain(records)[1]]
    return case


def views(mended):
    def loss(model, batch):
        both = [batch[0], batch[0].flip(1)]
        return (torch.cat([*map(model, both)]) if mended else model(torch.cat(both))).square().mean()

    return replace(mlp(), loss=loss)


def two_models(mended):
    first, second = mlp().model, nn.Linear(3, 3).double()
    if mended:
        return Case(nn.ModuleList([first, second]), mlp().records, lambda m, b: classify(m[1], [m[0](b[0]), b[1]]))
    return Case(first, mlp().records, lambda m, b: classify(second, [m(b[0]), b[1]]))


REMEDIES = {
    r"reduction='none'\).mean": class_weights,
    "Pass loss_reduction='sum'": summed,
    "each example's term": flooding,
    "max_norm.*Remove it": embedding(max_norm=1.0),
    "scale_grad_by_freq.*Remove it": embedding(scale_grad_by_freq=True),
    "GroupNorm after a convolution": lambda mended: stack(
        nn.Conv1d(2, 4, 2), nn.GroupNorm(2, 4) if mended else nn.BatchNorm1d(4), shape=(2, 4)
    ),
    "track_running_stats=False": lambda mended: stack(
        nn.InstanceNorm1d(2, affine=True, track_running_stats=not mended), shape=(2, 4)
    ),
    "run it once on made-up input": lazy,
    "Pass the uncompiled module": lambda mended: (
        mlp() if mended else replace(case := mlp(), model=torch.jit.script(case.model))
    ),
    "batch_first=False": time_major,
    "call the model once for each": views,
    "Make it a part of the module": two_models,
    r"rather than a layer's forward\(\)": lambda mended: replace(
        mlp(), loss=lambda m, b: (m[0] if mended else m[0].forward)(b[0]).square().mean()
    ),
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_the_remedy_works(remedy):
    with pytest.raises(PrivacyError, match=remedy):
        Loop.of(REMEDIES[remedy](False)).step()
    assert_exact(REMEDIES[remedy](True), steps=1)


def test_a_checkpoint_around_the_model_is_refused_and_one_inside_it_steps():
    with pytest.raises(PrivacyError, match="Checkpoint inside the model's forward"):
        Loop.of(checkpointed(False)).step()
    case = checkpointed(True)
    plain = copy.deepcopy(case)
    plain.model.function = lambda m, x: m.head(x)
    torch.testing.assert_close(Loop.of(case).step(), Loop.of(plain).step())


def test_an_optimizer_from_before_the_model_was_copied_is_refused_by_that_cause():
    case = mlp()
    early, case.model = torch.optim.SGD(case.model.parameters(), 0.1), copy.deepcopy(case.model)
    with pytest.raises(PrivacyError, match="Build the optimizer after"):
        Loop.of(case, optimizer=early)
    assert_exact(case, steps=1)
