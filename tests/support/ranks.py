"""What each of two gloo processes runs for tests/privacy/test_distributed.py. Alone, it gives the reference."""

import gc
import os
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler

from privacy import BatchMemoryManager, DiSK, LedgerFile, NoisyMean, PrivacyEngine, PrivacyError
from support import framework_ranks, sharded
from support.loops import Loop, Steps, classify, flat, mlp
from support.zoo import Net

RANK = int(os.environ.get("RANK", 0))
SEEDED = {"noise_multiplier": 1.0, "insecure_noise_seed": 3, "denoiser": DiSK(0.5), "batch_size": 8}
SETTINGS = {
    "poisson": {},
    "mostly empty": {"batch_size": 1},
    "shuffled": {"poisson_sampling": False},
    "banded": {"bands": 3},
    "statistics": {"clipping": "adaptive", "noisy_means": {"loss": NoisyMean(0, 3, classify)}},
    "users": {"user_ids": [record % 11 for record in range(24)], "batch_size": 4},
}


def case(count=24):
    torch.manual_seed(0)
    made = mlp(count)
    if RANK:
        torch.nn.init.normal_(made.model[0].weight)  # the first rank's weights must replace these
    return made


def trained(name, split=False):
    loop = Loop.of(case(), **SEEDED | SETTINGS.get(name, {}))
    with BatchMemoryManager(data_loader=loop.loader, max_physical_batch_size=3, optimizer=loop.optimizer) as parts:
        for batch in (batch for _ in range(2) for batch in (parts if split else loop.loader)):
            loop.case.loss(loop.model, batch).backward()
            loop.optimizer.step()
    return outcome(loop)


def stepped(name):
    steps = Steps.of(case(), epochs=2, max_physical_batch_size=2, **SEEDED | SETTINGS[name])
    list(steps.steps)
    return outcome(steps)


def failing_loss():
    """Only the second rank's records can't be read by the loss."""
    made = case()
    made.loss = lambda model, batch: model(batch[0][:, RANK:]).sum()
    steps = Steps.of(made, noise_multiplier=1.0)
    before = steps.weights
    try:
        steps.step()
    except (PrivacyError, RuntimeError) as error:
        return {"error": str(error), "moved": not steps.weights.equal(before)}


def outcome(loop):
    state = loop.optimizer.state_dict()["param_groups"][0]["privacy"]
    disk = flat(part for one in state["disk"] for part in one.values())
    return {"weights": loop.weights, "disk": disk, "ledger": state["ledger"], "epsilon": loop.engine.get_epsilon(1e-5)}


def unseeded(secure):
    """The noise of one step, and the records that this rank was given."""
    made = case(200)
    made.model, made.loss = torch.nn.Linear(5, 4000).double(), lambda model, batch: (0 * model(batch[0])).mean()
    loader = DataLoader(made.records, 25, sampler=DistributedSampler(made.records))
    engine = PrivacyEngine(secure_mode=secure)
    loop, calls, plain = Loop.of(made, loader=loader, engine=engine, noise_multiplier=1.5), [], distributed.all_reduce
    distributed.all_reduce = lambda *args: (calls.append(1), plain(*args))[1]
    noise = loop.epochs(1)[0]
    distributed.all_reduce = plain
    seen = [value for _ in range(25) for x, _ in loop.loader for value in x[:, 0].tolist()]
    return {"noise": noise, "seen": seen, "reduces": len(calls), "rate": loop.loader.sample_rate}


def refusal(action):
    try:
        action()
    except PrivacyError as error:
        return str(error)


def mistakes(folder):
    other = case()
    other.records = other.records[RANK:] + other.records[:RANK]
    found = {"data": refusal(lambda: Loop.of(other)), "batch": refusal(lambda: Loop.of(case(), batch_size=4 + RANK))}
    loop = Loop.of(case(), noise_multiplier=1.0)
    before, loop.optimizer.noise_multiplier = loop.weights, 1.0 + RANK
    found |= {"noise": refusal(loop.step), "moved": not loop.weights.equal(before)}
    file = LedgerFile(folder / "ledger.json", budget=3.0, delta=1e-5)
    loop = Loop.of(case(), engine=PrivacyEngine(ledger=file), noise_multiplier=3.0, batch_size=12)
    return found | {"budget": refusal(lambda: loop.epochs(50)), "weights": loop.weights}


def late_mixing(folder):
    """Only the second rank mixes examples, by a weight that is zero at the first probe."""
    made, mixed = case(), torch.zeros(())
    made.model = Net(lambda m, x: m.body(x + mixed * x.mean(0)), body=made.model)
    loop = Loop.of(made, engine=PrivacyEngine(ledger=folder / "mixed.json"), noise_multiplier=3.0)
    loop.step()
    mixed += RANK
    return {"refusal": refusal(lambda: loop.epochs(20)), "epsilon": loop.engine.get_epsilon(1e-5)}


if __name__ == "__main__":
    gc.freeze()  # or each collection walks all that was imported
    distributed.init_process_group("gloo")
    results = {name: trained(name) for name in SETTINGS} | {"split": trained("poisson", split=True)}
    results |= {"fast": unseeded(False), "secure": unseeded(True), "mistakes": mistakes(Path(sys.argv[1]))}
    results |= {f"{name} steps": stepped(name) for name in SETTINGS} | {"failing": failing_loss()}
    results["mixing"] = late_mixing(Path(sys.argv[1]))
    folder = Path(sys.argv[1])
    results |= {"sharded": sharded.results(folder)} | framework_ranks.results(str(folder / "base"), folder)

    def save():
        torch.save(results, folder / f"{RANK}.pt")

    def die():
        results["death"] = sharded.death(folder, save)

    results["trainer's death"] = framework_ranks.death(str(folder / "base"), folder, die)
    save()
