"""A learned schema: what it finds, and that a record reaches it only through counts that are paid for."""

import math

import numpy as np
import pandas as pd
import pytest
from dp_accounting import GaussianDpEvent, pld
from scipy import stats

from generative.columns import column
from generative.discovery import discover
from privacy import PrivacyError, Report
from privacy.accounting.events import Analysis
from privacy.accounting.ledger import DeclaredEntry, Ledger
from privacy.core.randomness import Randomness
from privacy.counts import Counter


def counter(noise=3.0, seed=0, kind=Counter, delta=1e-7):
    return kind(noise, Randomness(int, seed=seed).noise(), delta)


def people(count=4000):
    random = np.random.default_rng(0)
    table = {
        "year": random.integers(2015, 2024, count),
        "fever": np.char.replace(random.normal(37, 0.5, count).round(2).astype(str), ".", ","),
        "gain": np.where(random.random(count) < 0.8, 0, random.lognormal(8, 1, count).round()).astype(int),
        "seen": (pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(900, size=count), "D")).strftime(
            "%d/%m/%y"
        ),
        "ward": random.choice(["A", "B", "007"], count),
        "name": [f"person {n}" for n in range(count)],
        "ill": np.where(random.random(count) < 0.004, "Yes", "No"),
    }
    return pd.DataFrame(table).astype(str)


def learned(table, counter):
    return discover(table, {name: {} for name in table}, counter, "ill")


def test_types_spellings_ranges_and_a_rare_yes_are_found():
    found = learned(table := people(), counter())
    assert (found["ward"]["values"], found["ill"]["values"], "name" in found) == (
        ["007", "A", "B"],
        ["No", "Yes"],
        False,
    )
    assert set(range(2015, 2024)) <= set(found["year"]["knots"])
    assert (found["fever"]["decimal"], found["seen"]["day_first"], found["gain"]["min"]) == (",", True, 0)
    for name in ("fever", "seen", "gain"):
        read = column(name, found[name])
        values = read.values(table[name])
        assert not np.isnan(values).any()
        assert np.bincount(np.searchsorted(read.knots, values[values > 0])).max() < 0.3 * (values > 0).sum()


ODD = [["1e15", "9999,9", "-7", "01/13/21", "a", "x", "Maybe"], ["", "?", "lots", "5 May 1802", "Z", "person 1", "YES"]]


@pytest.mark.parametrize("row", ODD)
def test_given_the_same_answers_one_row_moves_each_query_by_at_most_one_and_changes_nothing_else(row):
    asked, answers, shares = [], [], []

    class Recording(Counter):
        def noisy(self, counts, share):
            asked.append(np.asarray(counts, float))
            answers.append(super().noisy(counts, share))
            shares.append(share)
            return answers[-1]

        def frequent(self, counts, share, share_of_delta, public):
            asked.append(counts)
            answers.append(
                Counter(self.noise_multiplier, self._source, 1e-7).frequent(counts, share, share_of_delta, public)
            )
            shares.append(share)
            return answers[-1]

    class Replaying(Counter):
        def noisy(self, counts, share):
            assert np.linalg.norm(asked.pop(0) - counts) <= 1
            return answers.pop(0)

        def frequent(self, counts, *_):
            assert pd.Series(counts).sub(pd.Series(asked.pop(0)), fill_value=0).abs().sum() <= 1
            return answers.pop(0)

    table = people(1500)
    neighbour = table.copy()
    neighbour.loc[len(table)] = row
    assert learned(table, counter(kind=Recording)) == learned(neighbour, counter(kind=Replaying))
    assert (answers, sum(shares)) == ([], pytest.approx(1))


def test_what_a_few_people_have_never_shows():
    table = people(1500)[["gain", "ward", "ill"]]
    table.loc[:2] = ["987654321", "Secret", "Maybe"]
    table.loc[3, "ward"] = "a"
    for seed in range(20):
        found = learned(table, counter(seed=seed))
        assert (found["ward"]["values"], found["ill"]["values"]) == (["007", "A", "B"], ["No", "Yes"])
        assert not 9e8 < found["gain"]["max"] < 1e9


def test_the_noise_and_the_threshold_are_as_charged():
    assert stats.kstest(counter(2.0).noisy(np.zeros(20_000), 0.25) / 4, "norm").pvalue > 1e-6
    passed = counter(2.0, delta=0.02).frequent(dict.fromkeys(map(str, range(50_000)), 1), 0.5, 0.5, [])
    assert len(passed) == pytest.approx(500, abs=80)
    with pytest.raises(PrivacyError, match="used up"):
        [own.noisy([0], 0.6) for own in [counter()] * 2]


def test_a_thresholds_delta_is_taken_from_the_reports():
    ledger = Ledger(DeclaredEntry("schema", "statistics", [[4.0, 1]], noise="entropy", delta=6e-6))
    report = Report(ledger, 1e-5)
    assert report.epsilon == pytest.approx(pld.PLDAccountant().compose(GaussianDpEvent(4)).get_epsilon(4e-6), abs=0.003)
    assert Report.recomputed(report.to_dict()).to_dict() == report.to_dict()
    assert Report(ledger, 5e-6).epsilon is Report(ledger, 1e-5, Analysis(replace=True)).epsilon is None
    assert math.isfinite(report.to_dict()["epsilon_by_delta"][0][1])
    with pytest.raises(PrivacyError, match="group"):
        Report(ledger, 1e-5, Analysis(group_size=2))


@pytest.mark.parametrize("end", [0, -1])
def test_an_interval_that_only_noise_fills_does_not_set_the_range(end):
    class Unlucky(Counter):
        def noisy(self, counts, share):
            counts = np.array(counts, float)
            counts[end] += 4 * self.deviation(share)
            return counts

    table = pd.DataFrame({"count": np.random.default_rng(0).integers(0, 1000, 5000)})
    found = discover(table, {"count": {"type": "number", "integer": True}}, Unlucky(4.0, None))["count"]
    assert 0 <= found["min"] < 50
    assert 950 < found["max"] <= 1024
