"""A table's whole fit, replayed on neighbouring tables."""

import json
import traceback
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from scipy.stats import norm

from generative import PFGuard, TableSchema
from generative.tables.mixture import Fit
from privacy import PrivacyError
from privacy.counts import Counter
from privacy.teachers import Aggregator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SCHEMA = TableSchema(label="ill", group="sex", rules=["total = a + b", "a <= peak", "band follows age", "kind -> sex"])
ODD = {
    "came": "1901-02-03 04:05:06+09:30",
    "left": "31/12/1850",
    "a": "123456789.12345",
    "b": "-1,5",
    "total": "",
    "peak": "999999999",
    "age": "007",
    "band": "unheard of",
    "kind": "SECRET",
    "sex": "F",
    "ill": "yes",
    "serial": "3",
}


def patients(count=1500):
    random = np.random.default_rng(0)
    came = pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(10**6, size=count), "min")
    (a, b, age), kind = random.integers(1, 80, (3, count)), random.integers(4, size=count)
    table = {"came": came, "left": (came + pd.to_timedelta(2 + a // 10, "D")).date, "a": a, "b": b, "total": a + b}
    table |= {
        "peak": a + age // 9 + random.geometric(0.1, count) ** 2,
        "age": age,
        "band": np.where(age < 40, "young", "old"),
    }
    table |= {"kind": np.array(list("wxyz"))[kind], "sex": np.where(kind < 2, "F", "M")}
    return pd.DataFrame(table | {"ill": np.where(a > 40, "yes", "no"), "serial": np.arange(count)}).astype(str)


class Tape:
    """Records one fit's releases. In the next, it gives the same answers, and measures how far the questions moved."""

    def __init__(self, monkeypatch):
        self.releases, self.replayed, self.moves, self.asked_by, self.chance_of_naming = [], None, [], set(), 0.0
        noisy, frequent, improve = Aggregator._noisy, Counter.frequent, Fit.improve

        def taped(aggregator, exact, sensitivity, share):
            answer = noisy(aggregator, exact, sensitivity, share)
            if self.replayed is None:
                self.releases.append((exact.copy(), sensitivity, share, answer.copy()))
                return answer
            before, *terms, answer = next(self.replayed)
            assert (before.shape, terms) == (exact.shape, [sensitivity, share])
            self.moves.append((np.linalg.norm(exact - before) / sensitivity, share))
            self.asked_by |= {frame.name for frame in traceback.extract_stack()} if self.moves[-1][0] else set()
            return answer.copy()

        def thresholded(counter, counts, share, share_of_delta, public):
            """A value that only the neighbour has is taken not to pass, and the chance that it does is added up."""
            if not counter.noise_multiplier:  # the owner's review, which releases nothing
                return frequent(counter, counts, share, share_of_delta, public)
            if self.replayed is None:
                self.releases.append(set(counts))
                return frequent(counter, counts, share, share_of_delta, public)
            known = next(self.replayed) | set(public)
            for value in set(counts) - known:
                least, deviation = counter.threshold(share, share_of_delta), counter.deviation(share)
                self.chance_of_naming += norm.sf(least, counts[value], deviation)
            shared = {value: count for value, count in counts.items() if value in known}
            return frequent(counter, shared, share, share_of_delta, public)

        monkeypatch.setattr(Aggregator, "_noisy", taped)
        monkeypatch.setattr(Counter, "frequent", thresholded)
        monkeypatch.setattr(Fit, "improve", lambda fit, steps: improve(fit, 15))


def released(table, folder, ids, **options):
    generator = PFGuard(SCHEMA, epsilon=30, components=4, insecure_noise_seed=0, **options).fit(table, ids=ids)
    generator.save(folder)
    with safe_open(folder / "generator.safetensors", "np") as file:
        header = json.loads(file.metadata()["privarena"])
        tensors = [file.get_tensor(name).tolist() for name in file.keys()]  # noqa: SIM118
    return header.pop("report")["ledger"]["entries"][0], (header, tensors)


@pytest.mark.parametrize(("form", "rows"), [("record", 1), ("record", 30), ("statistic", 30)])
def test_given_the_same_releases_a_neighbour_moves_each_within_its_sensitivity(form, rows, monkeypatch, tmp_path):
    """The neighbours add an ordinary person, or one whose every cell is odd. With 30 rows, people have ids."""
    table, tape = patients(), Tape(monkeypatch)
    ids = None if rows == 1 else np.arange(len(table) + rows).clip(max=len(table))
    entry, first = released(table, tmp_path, None if ids is None else ids[: len(table)], form=form)
    for added in (table[:rows].assign(serial="99999"), pd.DataFrame([ODD] * rows)):
        tape.replayed, tape.moves, tape.chance_of_naming = iter(tape.releases), [], 0.0
        assert released(pd.concat([table, added], ignore_index=True), tmp_path, ids, form=form)[1] == first
        moves, shares = zip(*tape.moves, strict=True)
        assert (max(moves), sum(shares)) == pytest.approx((1, 1))
    assert 0 < tape.chance_of_naming <= entry["delta"] < 1e-5
    statistics = {"votes", "_has_codes", "distinct", "frequent", "_number", "_date", "occupied", "_points", "_counted"}
    statistics |= {"_has_percentages", "_tails"}
    statistics |= {"_with_orders", "_add_gap", "_add_function", "_seen"} | (
        {"_reported"} if form != "record" else set()
    )
    assert statistics <= tape.asked_by


def test_an_odd_cell_is_refused_before_the_charge_or_not_at_all(tmp_path):
    schema = TableSchema({"seen": {"min": "2022-01-01", "max": "2022-12-31"}, "size": {}})
    table = pd.DataFrame({"seen": ["2022-05-06", f"1 Jan 2022 1{'0' * 40}h"], "size": [1, Decimal("1e35")]})
    assert len(PFGuard(schema, epsilon=1).fit(table).sample(3)) == 3
    with pytest.raises(PrivacyError, match="day_first"):
        PFGuard(schema, epsilon=1, ledger=tmp_path / "l.json").fit(table.assign(seen="01/02/2022 10:00 Paris"))
    assert not (tmp_path / "l.json").exists()


def test_a_table_of_nothing_but_ids_still_gives_rows_for_its_charge():
    table = pd.DataFrame({"name": [f"p{n}" for n in range(1000)], "number": range(1000)})
    drawn = PFGuard(TableSchema(), epsilon=20, insecure_noise_seed=0).fit(table).sample(2)
    assert drawn.to_numpy().tolist() == [["other", 1], ["other", 2]]


def test_a_value_that_few_rows_have_is_not_named(tmp_path):
    table = pd.DataFrame({"job": ["clerk", "nurse"] * 500 + ["astronaut"], "pay": [10, 20] * 500 + [987654321]})
    generator = PFGuard(TableSchema(), epsilon=10, insecure_noise_seed=0).fit(table)
    generator.save(tmp_path)
    assert not any(word in path.read_bytes() for path in tmp_path.iterdir() for word in (b"astronaut", b"987654321"))
    drawn = generator.sample(5000, seed=0)
    assert (set(drawn.job), drawn.pay.max() < 100) == ({"clerk", "nurse"}, True)
