"""An audit from a single training run (Steinke et al. 2023, arXiv 2305.08846)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from privacy.accounting.audits import OneRunAudit
from privacy.errors import PrivacyError, require_count


def one_run_audit(
    scores: ArrayLike, included: ArrayLike, *, guesses: Sequence[int] | None = None, significance: float = 0.05
) -> OneRunAudit:
    """Guess "in" for the canaries with the highest `scores` and "out" for the lowest, and count the right guesses.

    Args:
        scores: one for each canary, from any attack that didn't see `included`. Higher means trained on.
        included: which were trained on. Each must have been decided by its own fair coin.
        guesses: the numbers of guesses to try, chosen before seeing the scores; they share `significance`. The default
            is a tenth, a third and all of the canaries.
    """
    values, truth = np.asarray(scores, dtype=float), np.asarray(included, dtype=bool)
    if values.ndim != 1 or values.shape != truth.shape or len(values) < 2 or np.isnan(values).any():
        raise PrivacyError("Expected one score, not NaN, for each of two or more canaries.")
    count = len(values)
    if abs(truth.sum() - count / 2) > 3 * count**0.5:  # six deviations
        raise PrivacyError(f"{truth.sum()} of {count} canaries were included, which fair coins wouldn't give.")
    # Ties are broken at random, or a list with the members first would give itself away.
    ranked = truth[np.lexsort((np.random.default_rng(0).random(count), values))]
    made = []
    for total in guesses or sorted({max(2, count // share) for share in (10, 3, 1)}):
        outs = require_count("guesses", total) // 2
        made.append([int(total), int((~ranked[:outs]).sum() + ranked[max(0, count - (total - outs)) :].sum())])
    return OneRunAudit(count, made, significance)
