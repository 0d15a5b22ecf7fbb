"""From the scores of an audit's attacks to its verdict and its files."""

import os
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from attacks.membership import attributes, score_membership
from attacks.membership.quantile import separation
from privacy.files import write_text
from privarena import reports, results
from privarena.api import Section
from privarena.attacks.membership import split_scores
from privarena.auditing.columns import row_keys
from privarena.data.cells import as_text
from privarena.errors import UsageError
from privarena.reports.kinds import named
from privarena.reports.rows import Row
from privarena.results import Result

SUBJECTS = {"predictions": "predictions", "classifier": "a model", "language model": "a language model"}
SUBJECTS["synthetic"] = "a synthetic table"
FEWEST = 30  # members, and non-members
_APART = 0.53  # the AUC on the features alone above which the two sets are taken to differ
_REVERSED = (
    "An attack does clearly worse than chance, which no model gives by accident. Check that members and non-members "
    "aren't swapped, and that the outputs' columns are in the order of the classes."
)
_SIZEABLE = 0.6  # an AUC that is never called near chance. With 150 records a side, it is 3 deviations above 0.5.
_EXPOSED = 100
_WRITTEN = (results.FILE, "report.html", "results.csv", "exposed.csv")


@dataclass
class Candidates:
    """Members and non-members. `features` [n, d] holds nothing that the model computed, and `names` are its columns'.
    `slices` has each record's "class" and "group", `places` says where it is in its file, and `owners` whose it is."""

    is_member: np.ndarray
    features: np.ndarray
    names: list[str]
    places: np.ndarray
    slices: dict[str, np.ndarray] = field(default_factory=dict)
    owners: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Candidates":
        slices, owners = (
            {key: one[rows] for key, one in self.slices.items()},
            None if self.owners is None else self.owners[rows],
        )
        return Candidates(self.is_member[rows], self.features[rows], self.names, self.places[rows], slices, owners)

    def compared(self, is_hit: np.ndarray, tried: int = 1) -> dict[str, Any]:
        """A person counts once, by their first row."""
        rows = slice(None) if self.owners is None else np.unique(self.owners, return_index=True)[1]
        return attributes.compared(is_hit[rows], self.is_member[rows], tried)

    def usable(self, keys: np.ndarray, notes: list[str]) -> np.ndarray:
        """Those to keep, given `keys` that are equal for equal records. Where records rarely repeat by chance, one that
        is on both sides is a member, and is left out; if many are, the sets overlap."""
        if self.owners is not None and len(
            shared := np.intersect1d(*(self.owners[self.is_member == one] for one in (0, 1)))
        ):
            raise UsageError(
                f"The members and the non-members overlap: {len(shared):,} ids are in both. Split them by person."
            )
        self._require_enough(np.ones(len(keys), bool))
        inside, outside = keys[self.is_member], keys[~self.is_member]
        by_chance, is_shared = (
            pd.Series(inside).duplicated(keep=False).mean(),
            np.isin(keys, np.intersect1d(inside, outside)),
        )
        if (share := is_shared[~self.is_member].mean()) > 0.1 + 2 * by_chance:
            raise UsageError(
                f"The members and the non-members overlap: {share:.0%} of the non-members are among the members too. "
                "Give non-members that played no part in training."
            )
        cells = np.unique(keys, return_inverse=True)[1]
        ins, outs = (np.bincount(cells, self.is_member == side) for side in (True, False))
        ratio = (
            2 * len(inside) * len(outside) / (len(inside) ** 2 + len(outside) ** 2)
        )  # of pairs across to pairs within
        if by_chance > 0.05 or ins @ outs <= 3 * ratio * (ins @ (ins - 1) + outs @ (outs - 1)) / 2:
            return np.ones(len(keys), bool)
        notes.append(f"{is_shared.sum():,} records are left out, as the members and the non-members overlap in them.")
        self._require_enough(~is_shared)
        return ~is_shared

    def _require_enough(self, kept: np.ndarray) -> None:
        for side, name in ((False, "non-members"), (True, "members")):
            own = kept & (self.is_member == side)
            if (count := own.sum() if self.owners is None else len(set(self.owners[own]))) < FEWEST:
                raise UsageError(
                    f"Too few {name}: there are {count}, and an audit needs {FEWEST}, and 1,000 to be thorough."
                )


@dataclass
class Findings:
    """`scores` are each membership attack's. `rates` are those of other attacks, as `attributes.compared` gives
    them."""

    candidates: Candidates
    scores: dict[str, np.ndarray]
    rates: dict[str, dict[str, Any]] = field(default_factory=dict)
    utility: dict[str, Any] = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def result_of(found: Findings, kind: str, subject: Any, seconds: float) -> Result:
    """The headline is the strongest attack's, and its intervals allow for that choice."""
    rows = {name: _scored(found.candidates, scores, len(found.scores)) for name, scores in found.scores.items()}

    def strength(row: Row) -> tuple[bool, float]:
        return row.verdict == "attack wins", row.metrics["auc"] + (row.metrics["ordinary"]["tpr_at_fpr"]["0.01"] or 0)

    name = max(rows, key=lambda name: strength(rows[name]))
    leads, apart = [one["lead"] for one in found.rates.values()], _why_apart(found.candidates)
    wins = rows[name].verdict == "attack wins" or any(leads)
    if not wins and min(row.metrics["ordinary"]["auc_interval"][1] for row in rows.values()) < 1 - _APART:
        apart = apart or _REVERSED
    unproved = {own: why for own, row in rows.items() if (why := _why_too_few(own, row))}
    if not wins and unproved:
        apart = apart or unproved[max(unproved, key=lambda own: rows[own].metrics["auc"])]
    verdict = "inconclusive" if apart else "attack wins" if wins else "near chance"
    each = {
        own: {
            "verdict": "inconclusive" if own in unproved else row.verdict,
            **{key: row.metrics["ordinary"][key] for key in ("auc", "auc_interval", "tpr_at_fpr")},
        }
        | {"most_exposed": named("membership").leak(row)}
        for own, row in rows.items()
    }
    metrics = rows[name].metrics | {
        "name": name,
        "verdict": verdict,
        "reason": apart,
        "attacks": each,
        "rates": found.rates,
    }
    title = Path(subject).name if isinstance(subject, str | os.PathLike) else SUBJECTS[kind]
    config = {
        "data": {"name": title},
        "model": {"name": "none"},
        "defense": {"name": "as given"},
        "attack": {"name": name},
    }
    notes = [*found.notes, "Non-members that were used for tuning or early stopping make a leak look smaller."]
    if rows[name].metrics["ordinary"]["non_members"] < 1000:
        notes.append("With under 1,000 non-members, a leak of a few records can't be seen.")
    return Result(
        "ok", "audit", config, {"privarena": version("privarena")}, round(seconds, 3),
        utility=results.plain(found.utility, "The utility"), attack=results.plain(metrics, "The audit's figures"),
        release="audited", notes=notes, kind="external", verdict=verdict,
        success=max(0.0, *(row.success or 0 for row in rows.values()), *leads),
        sections=results.plain([*map(asdict, found.sections)], "The sections"),
    )  # fmt: skip


def _by_person(candidates: Candidates, scores: np.ndarray) -> tuple[Candidates, np.ndarray]:
    """A person's rows aren't independent, so each person counts once, with the mean of their scores."""
    if candidates.owners is None:
        return candidates, scores
    _, firsts, people = np.unique(candidates.owners, return_index=True, return_inverse=True)
    return candidates.take(firsts), np.bincount(people, scores) / np.bincount(people)


def _scored(candidates: Candidates, scores: np.ndarray, tried: int) -> Row:
    candidates, scores = _by_person(candidates, scores)
    ordinary = asdict(score_membership(scores, candidates.is_member))
    metrics = {"auc": ordinary["auc"], "records": "ordinary", "tried": tried, "ordinary": ordinary}
    for part, values in candidates.slices.items():
        names, numbers = np.unique(values, return_inverse=True)
        metrics[f"by_{part}"] = split_scores(
            scores, candidates.is_member, numbers, [one or "missing" for one in names.tolist()]
        )
    return Row(Result("ok", attack=metrics, kind="membership"), ())


def _why_too_few(name: str, row: Row) -> str | None:
    """Classes and groups don't count here: among many small ones, some AUC is sizeable by luck."""
    found = row.metrics["ordinary"]
    if row.verdict == "attack wins" or found["auc"] < _SIZEABLE:
        return None
    low, high = found["auc_interval"]
    return (
        f"The {name} attack reaches an AUC of {found['auc']:.2f} ({low:.2f} to {high:.2f}), which would be a sizeable "
        f"leak, but {found['members']:,} members and {found['non_members']:,} non-members are too few to tell it from "
        "chance. Audit again with more records."
    )


def _why_apart(candidates: Candidates) -> str | None:
    """Rows that repeat are kept together, or a classifier would know one from its twin."""
    if not candidates.features.shape[1]:
        return None
    twins = row_keys(candidates.features)
    owners = candidates.owners if candidates.owners is not None else twins if len(set(twins)) > len(twins) / 2 else None
    people, scores = _by_person(candidates, separation(candidates.features, candidates.is_member, owners=owners))
    if (found := score_membership(scores, people.is_member)).auc_interval[0] <= _APART:
        return None
    some = np.random.default_rng(0).permutation(len(twins))[:3000]
    aucs = [
        score_membership(separation(column[some], candidates.is_member[some]), candidates.is_member[some]).auc
        for column in candidates.features.T[: len(candidates.names)][:50]
    ]
    most = f", most of all by {candidates.names[int(np.argmax(aucs))]}" if max(aucs, default=0) > 0.55 else ""
    return (
        f"Members and non-members can be told apart from their features alone (AUC {found.auc:.2f}{most}), so an "
        "attack could succeed with no leak. Draw both at random from one population, and drop any row number or id."
    )


def require_room(out: Path) -> None:
    if out.is_file():
        raise UsageError(f"out must be a folder, and {out} is a file.")
    for path in (out / name for name in (*_WRITTEN, "runs") if (out / name).exists()):
        raise UsageError(f"{path} is there already, and would be replaced. Choose another folder with out=DIR.")


def write(out: Path, result: Result, found: Findings, *, is_from_file: bool) -> None:
    """Only exposed.csv names single records."""
    candidates, scores = found.candidates, found.scores[result.attack["name"]]
    rows = np.flatnonzero(candidates.is_member)
    rows, outside = rows[np.argsort(-scores[rows], kind="stable")[:_EXPOSED]], np.sort(scores[~candidates.is_member])
    columns = {
        "line" if is_from_file else "row": candidates.places[rows],
        **({} if candidates.owners is None else {"id": candidates.owners[rows]}),
    }
    columns |= {part: values[rows] for part, values in candidates.slices.items()} | {"score": scores[rows]}
    columns["non_members_above"] = (1 - np.searchsorted(outside, scores[rows]) / len(outside)).round(6)
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / "exposed.csv", pd.DataFrame(columns).map(as_text).to_csv(index=False, lineterminator="\n"))
    results.write(out, result)
    reports.publish(out, quiet=True)
