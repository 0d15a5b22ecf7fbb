"""Fitting the command's generator, with the ledger that it names."""

import math
import sys
from typing import Any

from generative import PFGuard, TableSchema
from generative.pfguard import require_drawable
from generative.storage import FILE
from privacy.files import require_space
from privarena.defenses.guarantees import Guaranteed, record
from privarena.errors import UsageError


def fitted(given: dict[str, Any], schema: Any, rows: int, *data: Any, **more: Any) -> PFGuard:
    """The generator of `data`, saved at once; or the one that an interrupted command saved."""
    if (given["out"] / FILE).exists():
        print(f"Finishing from the generator in {given['out']}, which spends nothing.", file=sys.stderr)
        generator = PFGuard.load(given["out"])
        if (generator.report.epsilon or math.inf) > given["epsilon"] + 1e-3:
            raise UsageError(f"{given['out'] / FILE} has a larger ε than this command's. Choose another folder.")
        if given.get("ledger"):
            record(generator.report.to_dict()["ledger"], given["ledger"], given.get("budget"), generator.report.delta)
        return generator
    (generator := _generator(given, schema, rows).fit(*data, **more)).save(given["out"])
    return generator


def _generator(given: dict[str, Any], schema: Any, rows: int) -> PFGuard:
    """Whatever could still go wrong is tried here, before any privacy is spent."""
    require_drawable(schema, rows)
    keys = ("epsilon", "delta", "form", "teachers", "fairness", "components", "steps", "seed", "insecure_noise_seed")
    options = {key: given[key] for key in keys if key in given}
    options["secure_mode"] = given.get("secure_mode", False)
    PFGuard(schema, **options)
    terms = Guaranteed(
        epsilon=given["epsilon"], delta=given.get("delta", 1e-5), ledger=given.get("ledger"), budget=given.get("budget")
    )
    terms.check_ledger()
    width = 12 * len(schema.stated) if isinstance(schema, TableSchema) else math.prod(schema.shape)
    require_space(given["out"], rows * width + (4 << 20))
    return PFGuard(schema, ledger=terms.file(), **options)


def note_for_owner(count: int, what: str) -> None:
    if count:
        print(f"Note, for you alone as it has no noise: {what} ({count:,}).", file=sys.stderr)
