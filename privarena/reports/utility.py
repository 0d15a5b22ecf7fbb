"""The measures by which releases are compared."""

from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class Measure:
    """Higher is better. A task's own measure is shown by its key."""

    key: str

    @property
    def title(self) -> str:
        names = {"roc_auc": "ROC AUC", "r2": "R²", "rouge1": "ROUGE-1"}
        return names.get(self.key, self.key.replace("_", " "))

    @property
    def is_share(self) -> bool:
        return self.key in ("accuracy", "balanced_accuracy", "rouge1")

    def shown(self, values: list[float]) -> str:
        """The mean, and any range."""
        if self.is_share or not values:
            return spread(values)
        return f"{fmean(values):.3f}" + f" ({min(values):.3f}–{max(values):.3f})" * (len(values) > 1)

    def gap(self, difference: float) -> str:
        return f"{100 * difference:.1f} points" if self.is_share else f"{difference:.3f}"


def spread(values: list[float]) -> str:
    if not values:
        return "–"
    return f"{fmean(values):.1%}" + (f" ({100 * min(values):.1f}–{100 * max(values):.1f})" if len(values) > 1 else "")
