"""The one measurement that ε rests on: how far one record moves the sum that a step releases."""

import copy
import warnings
from dataclasses import dataclass, replace

import torch

from privacy import PrivacyError
from support.loops import Loop, Steps

BOUND = 0.01  # small, so that every gradient is clipped and any coupling shows


@dataclass
class Measured:
    moved: float  # in bounds
    vouched: bool  # whether the report gives an ε, with sampling, model and loss all marked as checked


def released(case, kind, steps=1, **options):
    """The noiseless sums of `steps` steps on all of `case.records`, and whether the report vouches for them."""
    torch.manual_seed(0)
    case = replace(case, model=copy.deepcopy(case.model))
    run = kind.of(case, lr=0.0, max_grad_norm=BOUND, **options)
    if kind is Loop:
        run.engine.validate(run.model, run.loader, case.loss)
    sums = torch.stack([run.step() for _ in range(steps)])
    return sums, all(one.status == "checked" for one in run.engine.report(1e-5).assumptions[:3])


def sensitivity(case, kind, removed=(0,), **options):
    """Over the data sets that lack one of `removed`. None if training is refused, which is as good as a bound."""
    with warnings.catch_warnings(action="ignore"):
        try:
            whole, vouched = released(case, kind, **options)
            moved = 0.0
            for index in removed:
                records = [record for place, record in enumerate(case.records) if place != index]
                less, _ = released(replace(case, records=records), kind, **options)
                moved = max(moved, float((whole - less).norm(dim=1).max()) / BOUND)
        except PrivacyError:
            return None
    return Measured(moved, vouched)


PATHS = {"private_steps": Steps, "unchanged loop": Loop}
