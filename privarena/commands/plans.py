"""From the keys of `privarena account` to the ledger of a plan, solving for the noise or the length if need be."""

import math
from typing import Any

from privacy.accounting import planning
from privacy.accounting.events import Analysis, Event
from privacy.accounting.ledger import DeclaredEntry, Ledger, Sampling
from privacy.accounting.rounding import round_up, shown
from privacy.errors import require_choice, require_count, require_positive
from privarena.commands.arguments import number
from privarena.errors import UsageError

_TARGETS = ("target_epsilon", "target_advantage", "target_tpr")


def solve(given: dict[str, Any], delta: float, analysis: Analysis) -> tuple[Ledger, str]:
    """The plan, and a line that says what was solved for."""
    for keys in (
        ("steps", "epochs", "schedule"),
        ("noise_multiplier", "schedule"),
        ("sample_rate", "batch_size"),
        _TARGETS,
    ):
        if len(both := [key for key in keys if key in given]) > 1:
            raise UsageError(f"Give {both[0]} or {both[1]}, not both.")
    require_choice("sampling", sampling := given.get("sampling", "poisson"), ["poisson", "shuffle", "full"])
    rate, target, shuffled = _rate(given, sampling), _target(given, delta, analysis), sampling == "shuffle"
    batches = 1 / rate if abs(1 / rate - round(1 / rate)) > 1e-9 else round(1 / rate)
    require_choice("drop_last", drop_last := given.get("drop_last", "false"), ["true", "false"])
    per_epoch = math.floor(batches) if drop_last == "true" else math.ceil(batches)
    steps = given.get("steps")
    if "epochs" in given:
        steps = math.ceil(require_positive("epochs", given["epochs"]) * per_epoch - 1e-9)
    elif shuffled and "drop_last" not in given and batches != per_epoch:
        if "schedule" in given or steps is None:
            raise UsageError(
                "An epoch's last batch would be short. Say whether it is left out, with drop_last=true or false."
            )
        per_epoch -= 1  # the short batch may have been dropped, which makes for more epochs
    per_use = per_epoch if shuffled else 1
    use, noise = Event(1.0 if shuffled else rate, 1.0, 1), given.get("noise_multiplier")

    def stated(schedule: list[list[Any]]) -> DeclaredEntry:
        relation, size = "zero_out" if shuffled else "add_remove", given.get("dataset_size")
        return DeclaredEntry("plan", "plan", schedule, use.sample_rate, "gaussian", relation, per_use, size, "plan")

    if "schedule" in given:
        schedule = _schedule(given["schedule"], per_use)
    elif [noise, steps, target].count(None) != 1:
        raise UsageError("Give two of these three: noise_multiplier; steps or epochs; a target, such as epsilon.")
    elif steps is None:
        assert target is not None
        uses = planning.most_uses(use._replace(noise_multiplier=stated([[noise, 1]]).schedule[0][0]), target)
        epochs = uses if shuffled else uses / per_epoch
        return Ledger(stated([[noise, uses]])), f"steps={uses * per_use} (epochs: {epochs:.6g}) meets the target."
    else:
        schedule = [[1.0 if noise is None else noise, math.ceil(require_count("steps", steps) / per_use)]]
    if target is None:
        return Ledger(stated(schedule)), ""
    factor = planning.calibrate_noise_multiplier(stated(schedule).events(), target)
    places = 4 - math.floor(math.log10(factor * min(noise for noise, _ in schedule)))
    schedule = [[round_up(factor * noise, places), uses] for noise, uses in schedule]
    listed = ",".join(f"{shown(noise)}:{uses * per_use}" for noise, uses in schedule)
    answer = f"schedule={listed}" if "schedule" in given else f"noise_multiplier={shown(schedule[0][0])}"
    return Ledger(stated(schedule)), f"{answer} meets the target."


def _rate(given: dict[str, Any], sampling: str) -> float:
    if "batch_size" in given and "dataset_size" in given:
        rate = Sampling("poisson", given["dataset_size"], given["batch_size"]).rate
    elif "sample_rate" in given or sampling == "full":
        rate = given.get("sample_rate", 1.0)
    else:
        raise UsageError("Give sample_rate, or dataset_size and batch_size. `privarena account --help` has examples.")
    if not 1e-12 <= rate <= 1:
        raise UsageError(f"sample_rate must be above 0 and at most 1; got {rate!r}.")
    if sampling == "full" and rate < 1:
        raise UsageError("sampling=full puts every record in every batch. Leave out sample_rate and batch_size.")
    return rate


def _target(given: dict[str, Any], delta: float, analysis: Analysis) -> planning.Target | None:
    if ("fpr" in given) != ("target_tpr" in given):
        raise UsageError("target_tpr and fpr go together: the most members found, at that false-positive rate.")
    key = next((key for key in _TARGETS if key in given), None)
    return planning.Target(key.removeprefix("target_"), given[key], given.get("fpr", delta), analysis) if key else None


def _schedule(text: str, per_use: int) -> list[list[Any]]:
    pairs = [part.partition(":") for part in text.strip("[]").split(",")]
    if not all(steps.strip().isdecimal() for _, _, steps in pairs):
        raise UsageError(
            f"schedule lists each noise multiplier with its steps, as in 2.0:500,1.5:500; got {text!r:.80}."
        )
    if any(int(steps) % per_use for _, _, steps in pairs[:-1]):
        raise UsageError(f"With shuffled batches, the noise may change only between epochs: every {per_use} steps.")
    return [
        [require_positive("Each σ", number("Each σ", noise)), -(-int(steps) // per_use)] for noise, _, steps in pairs
    ]
