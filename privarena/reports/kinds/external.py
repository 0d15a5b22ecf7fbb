"""What a report says of an audit of something that was made elsewhere."""

from dataclasses import replace

from privarena.reports.kinds import Detail, number
from privarena.reports.kinds.membership import Membership
from privarena.reports.rows import Row


class External(Membership):
    subject = "The audit"
    alarms = ("inconclusive",)
    can_prove = False

    def success(self, row: Row) -> float:
        return row.result.success or 0.0

    def verdict(self, row: Row) -> str:
        return str(row.metrics["verdict"])

    def wins_undefended(self, row: Row) -> bool:
        """There is no undefended twin to try it on."""
        return True

    def answer(self, row: Row) -> list[str]:
        metrics, name = row.metrics, row.result.name("data")
        found = f"The strongest of {len(metrics['attacks'])} membership attacks, {metrics['name']}, {self.leak(row)}"
        if (rate := metrics["ordinary"]["tpr_at_fpr"]["0.01"]) is not None:
            found += f", and finds {rate:.1%} of all members while wrongly accusing 1% of the others"
        if leads := {key: one for key, one in metrics["rates"].items() if one["lead"]}:
            key = max(leads, key=lambda key: leads[key]["lead"])
            ours, theirs = leads[key]["members"], leads[key]["non_members"]
            found += f"; the rate of {key} is {ours:.1%} for members and {theirs:.1%} for others"
        last = {
            "attack wins": "So it leaks who was in its training data, and exposed.csv lists the records most at risk.",
            "near chance": "That proves nothing: a stronger attack may do better, and an audit gives no guarantee.",
        }
        return [f"The verdict on {name} is: {row.verdict}.", f"{found}.", metrics["reason"] or last[row.verdict]]

    def findings(self, rows: list[Row], section: list[Row]) -> list[str]:
        return []

    def figures(self, rows: list[Row], section: list[Row]) -> list[tuple[str, str]]:
        return [(svg, "The strongest attack, at every threshold.") for svg, _ in super().figures(rows, section)[-1:]]

    def details(self, rows: list[Row]) -> list[Detail]:
        found = [replace(one, title=one.title.partition(" against")[0], is_first=True) for one in super().details(rows)]
        for row in rows:
            lines = [
                {
                    "attack": name,
                    "AUC": "{:.3f} ({:.3f}–{:.3f})".format(one["auc"], *one["auc_interval"]),
                    **{f"TPR at {100 * float(fpr):g}%": number(rate, ".1%") for fpr, rate in one["tpr_at_fpr"].items()},
                    "at its worst": one["most_exposed"],
                }
                for name, one in row.metrics["attacks"].items()
            ]
            found.append(Detail("Membership attacks", lines, is_first=True))
            lines = [
                {
                    "rate of": name,
                    "members": number(one["members"], ".1%"),
                    "non-members": number(one["non_members"], ".1%"),
                    "beyond chance": "yes" if one["lead"] else "no",
                }
                for name, one in row.metrics["rates"].items()
            ]
            text = "A rate is a leak only if it is above the non-members' by more than chance."
            found += [Detail("Other attacks", lines, text, is_first=True)] * bool(lines)
        return found


KIND = External()
