"""Columns as people have them, rules, and drawing with given values."""

import warnings
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn.linear_model import LogisticRegression

from generative import PFGuard, TableSchema
from generative.discovery import WHOLE_EDGES
from generative.tables.bins import Binning
from generative.tables.rules import Rules
from privacy import PrivacyError
from privacy.counts import Counter
from privacy.teachers import Aggregator

COUNT = 6000
pytestmark = pytest.mark.xdist_group("synthetic tables")


def fitted(table, columns=None, *, epsilon=5, fairness="balance", **schema):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generator = PFGuard(TableSchema(columns, **schema), epsilon=epsilon, fairness=fairness, insecure_noise_seed=0)
        generator.fit(table)
    generator.notes = " ".join(str(one.message) for one in caught)
    return generator


def distance(real, made):
    return ks_2samp(pd.Series(real).dropna().astype(float), made.dropna().astype(float), method="asymp").statistic


def days(random, first, span):
    return pd.Series(pd.Timestamp(first) + pd.to_timedelta(random.integers(span, size=COUNT), "D"))


@pytest.fixture(scope="module")
def mixed():
    """The truth, and rows drawn from a generator that saw it as text with no schema."""
    random = np.random.default_rng(0)
    real = pd.DataFrame({"account": np.arange(COUNT) + 70_000, "name": [f"person {n}" for n in range(COUNT)]})
    real["balance"] = np.where(random.random(COUNT) < 0.3, 0, random.lognormal(6, 1.5, COUNT).round(2))
    real["since"] = np.where(random.random(COUNT) < 0.8, -1, random.integers(1, 400, COUNT))
    real["born"] = days(random, "1950-01-01", 20_000)
    real["died"] = days(random, "2020-01-01", 1700).where(random.random(COUNT) < 0.15)
    real["seen"] = days(random, "2024-01-01", 300) + pd.to_timedelta(random.integers(9 * 3600, 17 * 3600, COUNT), "s")
    real["zip"] = random.choice(["00501", "02134", "10001", "90210"], COUNT)
    real["code"] = [f"c{one}" for one in random.zipf(1.6, COUNT) % 3000]
    real["patient"], real["rate"] = [f"P{one}" for one in random.integers(3000, size=COUNT)], "12.3%"
    written = real.assign(born=real.born.dt.strftime("%d/%m/%y"), seen=real.seen.dt.strftime("%Y-%m-%dT%H:%M:%S+05:30"))
    generator = fitted(written.astype(str), label="balance")
    return real, generator.sample(COUNT, seed=0), generator.notes


def test_long_tails_crowded_zeros_and_special_values(mixed):
    real, made, _ = mixed
    assert max(distance(real[name], made[name]) for name in ("balance", "since")) < 0.04
    assert ((made.balance == 0).mean(), (made.since == -1).mean()) == pytest.approx((0.3, 0.8), abs=0.025)
    assert (made.since.dtype, made.since.min(), made.balance.equals(made.balance.round(2))) == (np.int64, -1, True)


def test_the_share_of_empty_cells_is_kept(mixed):
    assert mixed[1].isna().mean().to_dict() == pytest.approx(dict.fromkeys(mixed[1], 0) | {"died": 0.85}, abs=0.02)


def test_two_digit_years_times_of_day_and_zones(mixed):
    real, made, _ = mixed
    assert distance(real.born.map(date.toordinal), made.born.map(date.toordinal)) < 0.04
    assert made.seen[0].utcoffset() == timedelta(hours=5, minutes=30)
    assert (made.seen.dt.hour.between(9, 16).mean() > 0.97, made.seen.dt.second.nunique()) == (True, 60)


def test_codes_rare_categories_and_ids(mixed):
    real, made, notes = mixed
    assert set(made.zip) == set(real.zip)
    assert (made.code == "c1").mean() == pytest.approx((real.code == "c1").mean(), abs=0.03)
    is_pooled = ~real.code.isin(made.code)
    assert (made.code == "other").mean() == pytest.approx(is_pooled.mean(), abs=0.03)
    assert made.account.tolist() == made.name.tolist() == list(range(1, COUNT + 1))
    assert all(
        words in notes
        for words in ("account, name, patient, so the rows get fresh ids", "code has a value that is too")
    )


def test_percentages_and_ids_that_repeat(mixed):
    assert ((mixed[1].rate == 0.123).mean() > 0.98, mixed[1].patient.is_unique) == (True, True)
    assert "patient looks like an id, and may repeat" in mixed[2]


def test_a_thin_tail_is_kept_where_no_one_interval_of_it_stands_out():
    ticks = np.concatenate(
        [np.arange(5000) % 20 + np.arange(5000) % 10 // 9 * 90, np.geomspace(128, 8000, 200).round()]
    )
    counter = Aggregator(0.5, 1e-5, insecure_noise_seed=0).counter
    plain, longer = (
        Binning(ticks, counter, 0.5, None, 16).learned(WHOLE_EDGES, None, has_delta=False, has_tails=one).range[1]
        for one in (False, True)
    )
    assert plain < 600 < longer < 20_000


def test_wide_public_bounds_and_thousands_of_listed_values():
    random, codes = np.random.default_rng(0), [f"c{n}" for n in range(3000)]
    real = pd.DataFrame({"pay": random.lognormal(4, 1.2, COUNT).round(2), "code": random.zipf(1.5, COUNT) % 3000})
    real["code"] = "c" + real.code.astype(str)
    made = fitted(real, {"pay": {"min": 0, "max": 10**5}, "code": {"values": codes}}).sample(COUNT, seed=0)
    assert distance(real.pay, made.pay) < 0.04
    assert (made.code == "c1").mean() == pytest.approx((real.code == "c1").mean(), abs=0.04)


def test_a_strong_link_survives():
    values = np.random.default_rng(0).multivariate_normal([50, 50], [[100, 99], [99, 100]], COUNT).round(2)
    made = fitted(pd.DataFrame(values, columns=["x", "y"])).sample(COUNT, seed=0)
    assert 0.975 < made.x.corr(made.y) < 0.997


@pytest.fixture(scope="module")
def ruled():
    random = np.random.default_rng(0)
    real = pd.DataFrame({"came in": days(random, "2020-01-01", 1700), "age": random.integers(18, 90, COUNT)})
    real["left"] = real["came in"] + pd.to_timedelta(random.geometric(0.25, COUNT), "D")
    real["net"], real["tax"] = random.lognormal(4, 1, COUNT).round(2), random.integers(20, size=COUNT) + real.age
    real["gross"] = (real.net + real.tax).round(2)
    real["band"] = pd.cut(real.age, [0, 29, 64, 99], labels=["young", "adult", "old"])
    real["retired"] = np.where(real.age >= 67, "yes", "no")
    rules = ["came in < left", "gross = net + tax", "band follows age", "retired = cut(age, no, 67, yes)"]
    return real, fitted(real, rules=rules)


def test_every_row_obeys_the_rules_and_the_gap_keeps_its_distribution(ruled, tmp_path):
    real, generator = ruled
    generator.save(tmp_path)
    made = PFGuard.load(tmp_path).sample(COUNT, seed=0)
    assert made.equals(generator.sample(COUNT, seed=0))
    stays = (pd.to_datetime(made.left) - pd.to_datetime(made["came in"])).dt.days
    assert (stays.min(), distance((real.left - real["came in"]).dt.days, stays) < 0.04) == (1, True)
    assert made.gross.equals((made.net + made.tax).round(2))
    assert ((made.retired == "yes") == (made.age >= 67)).all()
    assert made.groupby("age").band.nunique().max() == 1
    assert (made.band == made.age.map(real.groupby("age").band.first().astype(str))).mean() > 0.97


def test_given_values_steer_the_other_columns(ruled):
    old = ruled[1].sample(500, seed=0, given={"Band": "OLD", "came in": "2021-03-04"})
    assert (set(old.band), set(old["came in"]), old.left.min()) == ({"old"}, {date(2021, 3, 4)}, date(2021, 3, 5))
    assert old.tax.mean() == pytest.approx(ruled[0].tax[ruled[0].band == "old"].mean(), abs=5)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"height": 1}, "isn't one of the columns"),
        ({"band": "baby"}, "isn't among"),
        ({"age": 500}, "must be a number from"),
        ({"age": None}, "no empty cells"),
        ({"age": 20, "band": "old"}, "break the rule 'band follows age'"),
    ],
)
def test_a_given_value_that_cant_be_drawn_is_named(ruled, values, cause):
    with pytest.raises(PrivacyError, match=cause):
        ruled[1].sample(5, given=values)


def test_an_order_between_dates_is_found_only_where_it_holds():
    random = np.random.default_rng(0)
    real = pd.DataFrame({"end": days(random, "2020-01-01", 1700), "other": days(random, "2020-01-01", 1700)})
    generator = fitted(real.assign(start=real.end - pd.to_timedelta(random.integers(1, 14, COUNT), "D")))
    made = generator.sample(COUNT, seed=0)
    assert ((made.start < made.end).all(), (made.other < made.end).mean()) == (True, pytest.approx(0.5, abs=0.05))
    assert generator.notes.startswith("start < end holds")


def test_a_narrow_range_survives_an_order_with_a_wide_one(tmp_path):
    random = np.random.default_rng(0)
    real = pd.DataFrame({"born": days(random, "1940-01-01", 30_000), "seen": days(random, "2022-01-01", 300)})
    fitted(real[real.born < real.seen], rules=["born < seen"]).save(tmp_path)
    made = PFGuard.load(tmp_path).sample(COUNT, seed=0)
    assert (made.born < made.seen).all()
    assert distance(real.seen.map(date.toordinal), made.seen.map(date.toordinal)) < 0.04


@pytest.mark.parametrize(
    ("rules", "columns", "cause"),
    [
        (["__import__('os').system('x')"], None, "can't be read"),
        (["a * b = c"], None, "can't be read"),
        (["a < 5"], None, "needs two columns"),
        (["a < b", "b < a"], None, "can't be met"),
        (["a < b"], {"a": {"min": 10, "max": 20}, "b": {"min": 0, "max": 10}}, "conflicts with its columns' bounds"),
        (["a < b"], {"a": {"type": "date"}, "b": {"type": "number"}}, "mixes dates and numbers"),
        (["a > b"], None, "100% of the real rows break it"),
        (["a < word"], None, "word must be a number"),
        (["a follows word"], None, "real rows break it"),
        (["word = cut(a, x, 9, y, 3, z)"], None, "rising numbers"),
        (["a < b"] * 201, None, "200 rules at most"),
    ],
)
def test_a_bad_rule_is_refused_before_anything_is_spent(rules, columns, cause, tmp_path):
    table = pd.DataFrame({"a": range(50), "b": range(1, 51), "c": 0, "word": "x"})
    with pytest.raises(PrivacyError, match=cause):
        PFGuard(TableSchema(columns, rules=rules), epsilon=1, ledger=tmp_path / "ledger.json").fit(table)
    assert not (tmp_path / "ledger.json").exists()


@given(st.permutations(["a", "a-b", "net pay", "Größe (m)"]), st.lists(st.sampled_from("+-"), min_size=2, max_size=2))
def test_a_sum_is_read_as_written(names, signs):
    (rule,) = Rules([f"{names[0]} = {names[1]} {signs[0]} {names[2]} {signs[1]} {names[3]}"], names).all
    assert [rule.signs[name] for name in names] == [1, -1, *(-1 if sign == "+" else 1 for sign in signs)]


@given(st.lists(st.integers(-(10**6), 10**6), min_size=1, max_size=30), st.integers(2, 32))
def test_a_drawn_tick_lies_in_its_bin(values, most_bins):
    binning = Binning(np.repeat(np.array(values, float), 20), Counter.exact(), 1, None, most_bins)
    bins = binning.learned(np.linspace(-2e6, 2e6, 41), None, has_delta=True)
    codes = np.flatnonzero(bins.masses).repeat(3)
    assert (bins.encode(bins.decode(codes, np.resize([0, 0.5, 1 - 1e-9], len(codes)))) == codes).all()


def test_decoupling_narrows_the_gap_of_a_classifier_that_sees_a_proxy_of_the_group():
    """Equal shares of the label alone leave a gap of 0.17."""
    random = np.random.default_rng(0)
    is_male = random.random(COUNT) < 0.6
    real = pd.DataFrame({"hours": random.normal(1.5 * is_male).round(1), "skill": random.normal(size=COUNT).round(1)})
    real["male"], real["rich"] = is_male, real.hours + real.skill + random.normal(size=COUNT) > 1.5
    gaps, features = [], ["hours", "skill", "male"]
    for table in (real, fitted(real, label="rich", group="male", fairness="decouple").sample(COUNT, seed=0)):
        guesses = LogisticRegression().fit(table[features], table.rich).predict(real[features])
        gaps.append(guesses[is_male].mean() - guesses[~is_male].mean())
    assert (gaps[0] > 0.3, abs(gaps[1]) < 0.14, (guesses == real.rich).mean() > 0.75) == (True, True, True)


def test_a_generator_of_format_1_still_draws_what_it_drew():
    made = PFGuard.load(Path(__file__).parents[1] / "stored" / "0.3.0").sample(20_000, seed=0)
    cells = made.groupby(["sex", "rich"]).size() / len(made)
    assert cells.tolist() == pytest.approx([0.45, 0.05, 0.245, 0.253], abs=0.015)
    assert ((made.pay == 0).mean(), made.job.isna().mean()) == pytest.approx((0.69, 0.537), abs=0.015)
    assert (made.pay[made.rich].mean(), made.age.mean()) == pytest.approx((7.1, 48.2), rel=0.03)
    assert (made.age.dtype, made.rich.dtype) == (np.int64, bool)
    assert np.mean([one.year == 2020 for one in made.seen]) == pytest.approx(0.75, abs=0.02)
