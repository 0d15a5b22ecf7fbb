"""What a report says about synthetic records."""

from collections import defaultdict
from statistics import fmean, stdev

from privarena.reports.kinds import Detail, OfRelease, number
from privarena.reports.pages import render
from privarena.reports.rows import Row
from privarena.settings import flatten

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


class Synthetic(OfRelease):
    subject = "Generators"

    def cells(self, row: Row) -> dict[str, str]:
        return {"KL": number(row.result.utility.get("kl_to_uniform"))}

    def details(self, rows: list[Row]) -> list[Detail]:
        from privarena.reports import plots

        families = defaultdict(list)  # the generators that differ only in their seed, each once
        for row in {row.result.release: row for row in rows}.values():
            families[row.title].append(row)
        previews = {title: own[0].result.preview for title, own in families.items()}
        network = rows[0].result.preview.get("feature_network")
        text = (
            "Mean ± standard deviation over all runs. Accuracies are those of a fixed classifier, trained on the "
            "samples and tested on real records. The other figures are better when lower"
            + (f"; the Fréchet distance is on {network}." if network else ", apart from AUC.")
        )
        grids = render("samples", grids={title: one["grid"] for title, one in previews.items() if "grid" in one})
        marginals = {title: one["marginals"] for title, one in previews.items() if "marginals" in one}
        return [Detail("What the samples are good for", _means(families), text, grids, is_open=True)] + [
            Detail(
                f"Each column's shares: {title}. The real ones carry no noise.",
                [],
                html=plots.marginals(one),
                is_open=not at,
            )
            for at, (title, one) in enumerate(marginals.items())
        ]


def _means(families: dict[str, list[Row]]) -> list[dict[str, str]]:
    """A line for each family, with the mean and the deviation over all its runs."""
    lines = []
    for title, own in families.items():
        line, utilities = {"generator": title, "runs": str(len(own))}, [flatten(row.result.utility) for row in own]
        for key, name in _FIGURES.items():
            values = [utility[key] for utility in utilities if key in utility]
            form = ".1f" if key == "frechet_distance" else ".3f"
            spread = f" ± {stdev(values):{form}}" if len(values) > 1 else ""
            line[name] = f"{fmean(values):{form}}{spread}" if values else "–"
        lines.append(line)
    return lines


KIND = Synthetic()
