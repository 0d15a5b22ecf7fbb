"""What a report says about synthetic records."""

from collections import defaultdict
from statistics import fmean, stdev

from privarena.overrides import flatten
from privarena.reports.rows import Row

_FIGURES = {
    "accuracy": "accuracy",
    "accuracy_by_group.0": "group 0",
    "accuracy_by_group.1": "group 1",
    "roc_auc": "AUC",
    "kl_to_uniform": "KL to uniform",
    "distribution_disparity": "distribution disparity",
    "frechet_distance": "Fréchet distance",
    "eo_disparity": "EO disparity",
    "demographic_disparity": "demographic disparity",
    "accuracy_disparity": "accuracy disparity",
}


def families(rows: list[Row]) -> dict[str, list[Row]]:
    """The generators that differ only in their seed, each once."""
    found = defaultdict(list)
    for row in {row.result.release: row for row in rows if row.result.preview}.values():
        found[row.title].append(row)
    return found


def means(rows: list[Row]) -> list[dict[str, str]]:
    """A line for each family, with the mean and the deviation over all its runs."""
    lines = []
    for title, own in families(rows).items():
        line, utilities = {"generator": title, "runs": str(len(own))}, [flatten(row.result.utility) for row in own]
        for key, name in _FIGURES.items():
            values = [utility[key] for utility in utilities if key in utility]
            form = ".1f" if key == "frechet_distance" else ".3f"
            spread = f" ± {stdev(values):{form}}" if len(values) > 1 else ""
            line[name] = f"{fmean(values):{form}}{spread}" if values else "–"
        lines.append(line)
    return lines
