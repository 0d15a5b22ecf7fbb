"""Models that FSDP2 shards, for tests/support/ranks.py. In one process they stay whole, and give the reference."""

import gc
import os
from functools import partial

import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from privacy import DiSK, NoisyMean, PrivacyEngine, PrivacyError
from privacy.core.gathering import Shards
from privacy.core.sharding import local, whole
from support.loops import Case, Loop, Steps, classify, flat, labelled, mlp

RANK = int(os.environ.get("RANK", 0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.base = nn.LayerNorm(5), nn.Linear(5, 5)
        self.adapter = nn.Sequential(nn.Linear(5, 1), nn.Linear(1, 5))  # the second rank has none of that one row

    def forward(self, x):
        return x + torch.tanh(self.base(self.norm(x)) + self.adapter(x))


class Model(nn.Module):
    """Odd sizes, tied weights, and a number of layers that depends on the record."""

    def __init__(self, recomputes=False):
        super().__init__()
        self.table, self.blocks = nn.Embedding(7, 5), nn.ModuleList(Block() for _ in range(3))
        self.places, self.mix, self.head = nn.Parameter(torch.randn(4, 5)), nn.Linear(5, 5), nn.Linear(5, 7)
        self.head.weight, self.recomputes = self.table.weight, recomputes

    def forward(self, ids):
        x = self.table(ids) + self.mix(self.places[: ids.shape[1]])
        for block in self.blocks[:: 2 if ids[0, 0] > 3 else 1]:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(x.mean(1))


def shard(model, blocks, **options):
    if distributed.is_initialized():
        from torch.distributed.fsdp import fully_shard

        for layer in (*blocks, model):
            fully_shard(layer, **options)


def case(frozen=False, whole_adapters=False, recomputes=False, by_method=False):
    torch.manual_seed(0)
    model, records = Model(recomputes).double(), labelled(torch.randint(7, (24, 4)))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not frozen or "adapter" in name or "mix" in name
    adapters = {one for name, one in model.named_parameters() if "adapter" in name}
    shard(model, model.blocks, ignored_params=adapters if whole_adapters else None)
    made = Case(model, [(ids[: 3 + index % 2], label) for index, (ids, label) in enumerate(records)])
    if by_method:
        model.scores, made.loss = model.forward, lambda model, batch: classify(model.scores, batch)
        if distributed.is_initialized():
            distributed.fsdp.register_fsdp_forward_method(model, "scores")
    return made


SETTINGS = {
    "trained": ({}, {}),
    "frozen base": ({"frozen": True}, {}),
    "whole adapters": ({"frozen": True, "whole_adapters": True}, {"denoiser": DiSK()}),
    "recomputed": ({"recomputes": True}, {"max_physical_batch_size": 2}),
    "registered method": ({"by_method": True}, {}),
    "mostly empty": ({}, {"batch_size": 1}),
    "two points": ({}, {"denoiser": DiSK(0.5, 0.3), "clipping": "per_layer"}),
    "users": ({}, {"user_ids": [record % 8 for record in range(24)], "batch_size": 3}),
    "statistics": ({}, {"bands": 2, "noisy_means": {"loss": NoisyMean(0, 3, classify)}}),
}


def start(name, **more):
    layout, options = SETTINGS[name]
    made, defaults = case(**layout), {"batch_size": 6, "insecure_noise_seed": 3, "steps": 3}
    return Steps.of(made, optimizer=torch.optim.Adam(made.model.parameters(), 0.05), **defaults | options | more)


def weights(model):
    return flat(map(whole, model.state_dict().values()))


def trained(name):
    run = start(name)
    for _ in run.steps:
        with torch.no_grad():  # through FSDP's own hooks, which leave the root's weights whole
            output = run.model(torch.tensor([[1, 2, 3]]))
    return {"weights": weights(run.model), "output": output, "basis": run.engine.report(1e-5).assumptions[1].status}


def chosen():
    made = case()
    plan = {"noise_multiplier": 0.0, "max_grad_norm": 1.0, "steps": 3, "progress": False}
    list(
        PrivacyEngine().private_steps(
            module=made.model, data_loader=DataLoader(made.records, 24), loss=classify, **plan
        )
    )
    return weights(made.model)


def first_sum():
    run = start("trained", batch_size=24)
    next(run.steps)
    return 24 * flat(whole(one.grad) for one in run.model.parameters())


def interrupted(path):
    """Saves after two steps of three."""
    run = start("two points", batch_size=24)
    for step in run.steps:
        if step.number == 2:
            run.engine.save_checkpoint(path=path, module=run.model, optimizer=run.optimizer)
    return weights(run.model)


def resumed(path):
    run = start("two points", batch_size=24)
    run.engine.load_checkpoint(path=path, module=run.model, optimizer=run.optimizer)
    left = len(list(run.steps))
    return {"left": left, "weights": weights(run.model), "steps": sum(one[2] for one in run.engine.accountant.history)}


def noise(secure=False, **options):
    """Of the first step, on a sharded weight and a whole bias, with what this rank then holds for the weight."""
    model = nn.Sequential(nn.Linear(5, 4000).double())
    shard(model, [], ignored_params={model[0].bias})
    made = Case(model, labelled(torch.randn(12, 5)), lambda model, batch: (0 * model(batch[0])).mean())
    engine, optimizer = PrivacyEngine(secure_mode=secure), torch.optim.Adam(model.parameters())
    next(Steps.of(made, batch_size=4, engine=engine, optimizer=optimizer, noise_multiplier=1.5, **options).steps)
    held = [model[0].weight, *optimizer.state[model[0].weight].values()]
    found = {name: 4 * whole(one.grad) for name, one in model[0].named_parameters()}
    return found | {"held": sum(local(one).numel() for one in held)}


def most_units_alive():
    """The most gathered copies that exist at once, at any gather of the forward or backward passes of a step."""
    made, gather, copies, counts = case(frozen=True), Shards._load, [], []

    def counted(*args):
        counts.append(sum(not one.expired() for one in copies))
        copies.append(torch.multiprocessing.reductions.StorageWeakRef((values := gather(*args)).untyped_storage()))
        return values

    made.model.float()
    made.loss, Shards._load = torch.autocast("cpu")(classify), counted
    gc.collect()
    next(Steps.of(made).steps)
    Shards._load = gather
    return max(counts)


def attempt(made, make=Steps.of):
    before = weights(made.model)
    try:
        run = make(made, noise_multiplier=1.0)
        next(run.steps)
        error = None
    except (PrivacyError, RuntimeError) as caught:
        error = str(caught)
    return {"error": error, "moved": not weights(made.model).equal(before)}


def mistakes():
    def with_loss(make_loss):
        made = case()
        made.loss = make_loss(made.model)
        return attempt(made)

    def gathering(model, batch):
        distributed.all_reduce(output := model(batch[0]))
        return output.sum()

    def failing(model, batch):
        return classify(model, batch) + (model.mix(torch.ones(5 + RANK).double())).sum()

    def hybrid():
        model = nn.Linear(5, 3).double()
        shard(model, [], mesh=distributed.init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards")))
        return attempt(Case(model, labelled(torch.randn(8, 5))))

    def by_columns():
        model = nn.Linear(4, 4, bias=False).double()
        shard(model, [], shard_placement_fn=lambda _: distributed.tensor.Shard(1))
        return attempt(Case(model, labelled(torch.randn(8, 4))))

    def early_optimizer():
        made = mlp()
        optimizer = torch.optim.SGD(made.model.parameters())
        shard(made.model, [])
        return attempt(made, partial(Steps.of, optimizer=optimizer))

    return {
        "by columns": by_columns(),
        "early optimizer": early_optimizer(),
        "a part": attempt(Case(case().model.mix, labelled(torch.randn(8, 5)))),
        "collective": with_loss(lambda _: gathering),
        "one rank": with_loss(lambda _: failing),
        "write": with_loss(lambda _: lambda model, batch: model.mix.bias.data.add_(1).sum() + classify(model, batch)),
        "closure": with_loss(lambda model: lambda _, batch, kept=model.places: kept.sum() + classify(model, batch)),
        "from the model": with_loss(lambda _: lambda model, batch: model.places.sum() + classify(model, batch)),
        "unchanged loop": attempt(case(), Loop.of),
        "hybrid": hybrid(),
    }


def death(folder, before_dying):
    """The second rank ends in the middle of its second step. This must come last."""
    made, is_due = case(), []

    def loss(model, batch):
        value = classify(model, batch)
        if is_due and RANK:
            os._exit(0)
        return value

    run = Steps.of(made, loss=loss, engine=PrivacyEngine(ledger=folder / "died.json"), noise_multiplier=1.0)
    is_due.append(next(run.steps))
    before = flat(map(local, made.model.parameters()))
    before_dying()
    try:
        next(run.steps)
    except PrivacyError as error:
        has_gradients = any(one.grad is not None for one in made.model.parameters())
        moved = not flat(map(local, made.model.parameters())).equal(before)
        return {"error": str(error), "moved": moved, "has_gradients": has_gradients}


def results(folder):
    found = {name: trained(name) for name in SETTINGS} | {"chosen": chosen(), "sum": first_sum()}
    found |= {"whole run": interrupted(folder / "run.pt"), "resumed": resumed(folder / "run.pt")}
    found |= {"fast": noise(), "secure": noise(True), "seeded": noise(insecure_noise_seed=1), "banded": noise(bands=2)}
    return found | {"alive": most_units_alive(), "mistakes": mistakes()}
