"""Where a run of `private_steps` stands, as its optimizer's state keeps it. Loading that state continues the run."""

from dataclasses import asdict
from typing import Any

from privacy.accounting.bookkeeper import Plan
from privacy.core.sampler import Sampler
from privacy.run import Account, Budget


def position(budget: Budget, sampler: Sampler, plan: Plan, entries: set[str]) -> dict[str, Any]:
    """`entries` are the ids of the ledger's entries whose steps are this run's."""
    planned = [plan.noise_multiplier, plan.uses, plan.steps]
    return {"request": _request(budget, sampler), "plan": planned, "entries": sorted(entries)}


def entries_of(stored: dict[str, Any]) -> set[str]:
    """An unchanged loop stores no position, so all of its steps count."""
    everything = (entry["id"] for entry in stored.get("ledger", {}).get("entries", ()))
    return set(stored.get("run", {}).get("entries") or everything)


def plan(budget: Budget, sampler: Sampler, account: Account, stored: dict[str, Any]) -> Plan:
    """The stored plan if the same was asked for. Otherwise one that reaches the target in the steps that are left."""
    if stored.get("run", {}).get("request") == _request(budget, sampler):
        noise, uses, steps = stored["run"]["plan"]
        return Plan(noise, uses, steps, budget.target(account.analysis) if budget.enforced else None)
    if stored and account.store and sampler.ranks.rank == 0:
        account.store.exchange(account.ledger)
    done = sum(entry.steps for entry in account.ledger.used if entry.id in entries_of(stored))
    return budget.plan(sampler, account.ledger, account.analysis, done)


def _request(budget: Budget, sampler: Sampler) -> dict[str, Any]:
    levels = {name: getattr(budget, name) for name in ("noise_multiplier", "target_epsilon", "target_delta")}
    sizes = {name: value if isinstance(value, str) else int(value) for name, value in asdict(sampler.sampling).items()}
    return {name: value and float(value) for name, value in levels.items()} | sizes | {"steps": budget.length(sampler)}
