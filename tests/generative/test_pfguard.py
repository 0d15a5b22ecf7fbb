import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from scipy.linalg import sqrtm
from torch import nn

from generative import ImageSchema, PFGuard, TableSchema, disparities, evenness, frechet_distance
from generative.columns import column
from generative.neural import LATENT, Teachers
from privacy import PrivacyError
from privacy.teachers import Aggregator

COLUMNS = {
    "age": {"min": 17, "max": 90, "integer": True},
    "sex": {"values": ["F", "M"]},
    "job": {"values": ["a", "b", "c"], "missing": True},
    "rich": {"values": [False, True]},
}
TABLE = TableSchema(COLUMNS, label="rich", group="sex")


def pictures(count=4000, minority=0.2):
    """The class is the brightness of the top row. The left half is bright in group 0, and the right half in group 1."""
    random = np.random.default_rng(0)
    labels, groups = random.integers(2, size=count), (random.random(count) < minority).astype(int)
    images = 0.2 + 0.03 * random.normal(size=(count, 1, 4, 4))
    images[:, 0, 0] += 0.5 * labels[:, None]
    images[:, 0, 1:] += 0.5 * ((np.arange(4) >= 2) == groups[:, None])[:, None]
    return images.clip(0, 1), labels, groups


def minority_share(images):
    return float((images[:, 0, 1:, 2:].sum((1, 2)) > images[:, 0, 1:, :2].sum((1, 2))).float().mean())


def people(count=6000):
    random = np.random.default_rng(0)
    male, age = random.random(count) < 0.75, random.integers(17, 80, count)
    rich = random.random(count) < np.where(male, 0.5, 0.1)
    job = np.where(age > 50, "a", np.where(rich, "b", None))
    return pd.DataFrame(
        {"name": np.arange(count), "age": age, "sex": np.where(male, "M", "F"), "job": job, "rich": rich}
    )


def guard(schema, **options):
    return PFGuard(schema, **{"epsilon": 10, "insecure_noise_seed": 0} | options)


@pytest.mark.parametrize("form", ["statistic", "record"])
@pytest.mark.parametrize(("fairness", "share"), [("none", 0.2), ("balance", 0.5)])
def test_images_keep_their_classes_and_balance_their_groups(form, fairness, share):
    images, labels, groups = pictures()
    generator = guard(ImageSchema((1, 4, 4), 2, 2), form=form, fairness=fairness, components=3).fit(
        images, labels, groups=groups
    )
    drawn = generator.sample(3000, seed=0)
    assert minority_share(drawn.images) == pytest.approx(share, abs=0.05)
    assert ((drawn.images[:, 0, 0].mean(1) > 0.45) == drawn.labels).float().mean() > 0.97
    assert 9.9 < generator.report.epsilon <= 10


def test_unknown_groups_are_balanced_by_an_unlabelled_reference():
    images, labels, _ = pictures()
    generator = guard(ImageSchema((1, 4, 4), 2), components=3).fit(images, labels, reference=pictures(1200, 0.5)[0])
    assert minority_share(generator.sample(3000, seed=0).images) == pytest.approx(0.5, abs=0.06)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.map, self.classes = nn.Linear(LATENT, 16), nn.Embedding(2, 16)
        nn.init.zeros_(self.classes.weight)

    def forward(self, z, labels):
        return (0.1 * self.map(z) + 3 * self.classes(labels)).view(-1, 1, 4, 4)


@pytest.mark.parametrize("votes", [False, True])
def test_neural_teachers_train_a_users_generator(votes, tmp_path):
    """It starts out knowing nothing, so all that it draws comes from the teachers."""
    images, labels, _ = pictures(minority=0)
    own = Own()
    generator = guard(ImageSchema((1, 4, 4), 2), form="neural", teachers=200, steps=150, votes=votes, generator=own)
    drawn = generator.fit(images, labels).sample(1000, seed=0)
    assert ((drawn.images[:, 0, 0].mean(1) > 0.45) == drawn.labels).float().mean() > 0.9
    assert minority_share(drawn.images) < 0.05
    assert not own.classes.weight.any()
    generator.save(tmp_path)
    assert torch.equal(PFGuard.load(tmp_path, generator=Own()).sample(1000, seed=0).images, drawn.images)
    with pytest.raises(PrivacyError, match="generator="):
        PFGuard.load(tmp_path)


def test_resampling_balances_neural_teachers():
    images, labels, groups = pictures()
    shares = []
    for options, known in (
        ({"fairness": "none"}, {"groups": groups}),
        ({}, {"groups": groups}),
        ({}, {"reference": pictures(300, 0.5)[0]}),
    ):
        schema = ImageSchema((1, 4, 4), 2, 1 + ("groups" in known))
        generator = guard(schema, form="neural", epsilon=100, teachers=150, steps=150, components=3, **options).fit(
            images, labels, **known
        )
        shares.append(minority_share(generator.sample(2000, seed=0).images))
    assert shares[0] < 0.3
    assert shares[1:] == pytest.approx([0.5, 0.5], abs=0.07)


@pytest.mark.parametrize("poison", [5.0, math.nan])
def test_trap_8_one_record_changes_one_neural_teacher(poison):
    real, fake, labels, found = torch.randn(4, 6, 3), torch.randn(6, 3), torch.eye(2).repeat(3, 1), []
    for value in (0.0, poison):
        teachers, real[2, 0, 0] = Teachers(4, 3, 2, torch.Generator().manual_seed(0)), value
        for _ in range(3):
            teachers.learn(real, labels.expand(4, -1, -1), fake, labels)
        found.append(teachers.advice(fake, labels))
    assert (found[0] != found[1]).flatten(1).any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("form", ["statistic", "record", "neural"])
def test_given_the_same_releases_one_person_moves_the_next_within_its_sensitivity(form, monkeypatch):
    """The whole fit is replayed without one person, on the first fit's noisy answers. This is the proof's own step."""
    count, noisy, tape, spent = 300, Aggregator._noisy, [], []

    def recording(self, exact, sensitivity, share):
        tape.append((exact.copy(), noisy(self, exact, sensitivity, share)))
        return tape[-1][1].copy()

    def replaying(self, exact, sensitivity, share):
        noisy(self, exact, sensitivity, share)
        before, answer = tape[len(spent)]
        spent.append((np.linalg.norm(exact - before) / sensitivity, share))
        return answer.copy()

    ids, (images, labels, groups) = np.minimum(np.arange(count) // 2, 140), pictures(count)
    images[ids == 140] = np.random.default_rng(0).integers(2, size=(20, 1, 4, 4))
    for method, kept in ((recording, ids >= 0), (replaying, ids != 140)):
        monkeypatch.setattr(Aggregator, "_noisy", method)
        generator = guard(ImageSchema((1, 4, 4), 2, 2), form=form, steps=6, components=2)
        fitted = generator.fit(images[kept], labels[kept], groups=groups[kept], ids=ids[kept])
        tape.append(fitted.sample(50, seed=0))
    moves, shares = zip(*spent, strict=True)
    assert 0.5 < max(moves) <= 1 + 1e-6
    assert sum(shares) == pytest.approx(1)
    assert torch.equal(tape[-1].images, tape[-2].images)


@pytest.mark.parametrize("form", ["statistic", "record", "neural", "table"])
def test_trap_7_only_the_generator_and_its_report_are_saved(form, tmp_path):
    if form == "table":
        generator = guard(TABLE, insecure_noise_seed=987654321).fit(people(1237))
    else:
        generator = guard(ImageSchema((1, 4, 4), 2), form=form, steps=3, insecure_noise_seed=987654321).fit(
            *pictures(1237)[:2]
        )
    generator.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["generator.safetensors", "privacy.html", "privacy.json"]
    with safe_open(tmp_path / "generator.safetensors", "pt") as file:
        header, shapes = file.metadata()["privarena"], [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    assert "987654321" not in header
    assert json.loads(header)["report"]["ledger"]["entries"][0]["dataset_size"] is None
    assert not any(1237 in shape for shape in shapes)
    loaded = PFGuard.load(tmp_path)
    first, second = (one.sample(20, seed=1) for one in (generator, loaded))
    assert first.equals(second) if form == "table" else torch.equal(first.images, second.images)
    assert loaded.report.epsilon == generator.report.epsilon


def test_the_published_seed_does_not_fix_the_noise():
    first, second = (
        PFGuard(ImageSchema((1, 4, 4), 2), epsilon=1).fit(*pictures(200)[:2]).sample(5, seed=0) for _ in range(2)
    )
    assert not torch.equal(first.images, second.images)


@pytest.mark.parametrize(
    ("fairness", "women", "gap"), [("none", 0.25, 0.4), ("balance", 0.5, 0.4), ("decouple", 0.5, 0)]
)
def test_tables(fairness, women, gap):
    drawn = guard(TABLE, fairness=fairness).fit(people()).sample(8000, seed=0)
    assert list(drawn) == list(COLUMNS)
    assert (drawn.age.dtype, drawn.rich.dtype, drawn.age.between(17, 90).all()) == (np.int64, bool, True)
    assert (drawn.sex == "F").mean() == pytest.approx(women, abs=0.03)
    assert drawn.rich[drawn.sex == "M"].mean() - drawn.rich[drawn.sex == "F"].mean() == pytest.approx(gap, abs=0.05)
    assert (drawn.job[drawn.age > 56] == "a").fillna(False).mean() > 0.85  # a pair of ordinary columns
    assert drawn.job[(drawn.age < 45) & ~drawn.rich].isna().mean() > 0.85


def test_a_tables_unknown_groups():
    table, schema = people(), TableSchema(COLUMNS, label="rich")
    reference = pd.concat([own.head(300) for _, own in table.groupby("sex")]).drop(columns="rich")
    assert (guard(schema).fit(table, reference=reference).sample(4000, seed=0).sex == "F").mean() > 0.33  # from 0.25


def test_a_lost_pair_is_named_and_a_small_one_is_kept():
    table = people(600)
    with pytest.warns(UserWarning, match="none is drawn of: rich=True with sex=F"):
        guard(TABLE, epsilon=3).fit(table[~table.rich | (table.sex == "M")])
    assert len(guard(TABLE, epsilon=3).fit(table).sample(500).groupby(["sex", "rich"])) == 4


@pytest.mark.parametrize(
    ("spec", "cells"),
    [
        ({"min": 0, "max": 5000, "decimal": ","}, [1, 900, 1500]),
        ({"min": 0, "max": 5000, "decimal": ","}, [1.5, 900.125]),
        ({"min": "2020-01-01", "max": "2024-01-01"}, [20210304, 20230505]),
    ],
)
def test_an_empty_cell_does_not_change_how_the_others_are_read(spec, cells):
    own = column("x", spec)
    assert own.encode(pd.Series([*cells, None])).tolist() == [*own.encode(pd.Series(cells)), own.size - 1]
    assert own.encode(pd.Series(cells)).max() < own.size - 1


@pytest.mark.filterwarnings("ignore:There are too few", "ignore:No cell")
@pytest.mark.parametrize("epsilon", [None, 0.01, 10])
@pytest.mark.parametrize("count", [1, 30])
def test_next_to_no_data_still_gives_valid_records(epsilon, count):
    for form in ("statistic", "record", "neural"):
        generator = guard(ImageSchema((1, 4, 4), 3), epsilon=epsilon, form=form, steps=2)
        images = generator.fit(np.zeros((count, 4, 4)), np.zeros(count)).sample(10).images
        assert ((images >= 0) & (images <= 1)).all()
        assert (generator.report.epsilon is None) == (epsilon is None)
    assert guard(TABLE, epsilon=epsilon).fit(people(count).assign(sex="?")).sample(10).age.between(17, 90).all()


@pytest.mark.parametrize(
    ("spec", "alike"),
    [
        ({"min": 0, "max": 5000, "integer": True}, ["1234", "1,234", "1.234", "$1 234", "1234.0", "1234,00", 1234]),
        ({"min": 0, "max": 10}, ["2.5", "2,5", "2.500", " 2.5%", "\uff12\uff0e\uff15", 2.5]),
        ({"min": 0, "max": 10}, ["10", "1e9", "inf"]),
        ({"min": -9, "max": 9}, ["-5", "−5", "(5)"]),
        ({"values": ["No", "Yes"]}, ["yes", " YES ", True, "1", 1.0, "1.000000000000000000e+00", "1,00E+00"]),
        (
            {"min": "2024-01-01", "max": "2024-12-31"},
            ["2024-03-14", "14/03/2024", "3/14/24", "March 14, 2024", "2024-03-14 10:00"],
        ),
        ({"min": "2024-01-01", "max": "2024-12-31", "day_first": True}, ["2024-02-11", "11.02.2024"]),
    ],
)
def test_cells_as_people_write_them(spec, alike):
    own = column("x", spec)
    (code,) = set(own.encode(pd.Series(alike, dtype=object)))
    assert 0 < code < own.size - 1
    assert set(own.encode(pd.Series(["", None, "n/a", math.nan, "March"], dtype=object))) == {own.size - 1}


@pytest.mark.parametrize(
    ("spec", "cell", "remedy"),
    [
        ({"min": 0, "max": 5000}, "1,234", "decimal"),
        ({"min": "2024-01-01", "max": "2024-12-31"}, "01/02/2024", "day_first"),
    ],
)
def test_an_ambiguous_cell_is_refused(spec, cell, remedy):
    with pytest.raises(PrivacyError, match=remedy):
        column("x", spec).encode(pd.Series([cell]))


@given(st.integers(-1000, 1000), st.integers(1, 10**6), st.booleans(), st.integers(2, 40))
def test_a_drawn_number_lies_in_its_bin(low, width, whole, bins):
    own = column("x", {"min": low, "max": low + width, "integer": whole, "bins": bins})
    codes = np.arange(own.size).repeat(5)
    assert (own.encode(own.decode(codes[codes < own.size - 1], np.random.default_rng(0))) == codes[:-5]).all()


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: TableSchema({"a": 1}), "values, or a min and a max"),
        (lambda: TableSchema({"a": {"min": 2, "max": 1}}), "below its max"),
        (lambda: TableSchema({"a": {"min": 0, "max": 1, "intger": True}}), "unknown key intger"),
        (lambda: TableSchema({"a": {"values": ["x", "X"]}}), "twice"),
        (lambda: TableSchema(COLUMNS, group="age"), "must be a category"),
        (lambda: guard(TABLE, form="neural"), "for images"),
        (lambda: guard(TableSchema(COLUMNS), fairness="decouple"), "a label and a group"),
        (lambda: guard(TABLE).fit(people().drop(columns="age")), "column called age"),
        (lambda: guard(TABLE).fit(people(), ids=[1]), "1 ids"),
        (lambda: guard(TableSchema(COLUMNS)).fit(people(), reference=people()), "private data itself"),
        (
            lambda: column("x", {"min": "2020-01-01", "max": "2024-01-01", "day_first": False}).encode(
                pd.Series(["25/03/2021"])
            ),
            "above 12",
        ),
        (lambda: guard(TABLE).sample(1), "fit first"),
        (lambda: guard(ImageSchema((1, 4, 4))).fit(np.full((2, 4, 4), 255)), "public range"),
        (lambda: guard(ImageSchema((1, 4, 4), 2)).fit(np.zeros((2, 4, 4)), [0, 2]), "from 0 to 1"),
        (lambda: guard(ImageSchema((1, 8, 8)), form="neural", generator=Own()), "must give images"),
        (lambda: ImageSchema((3, 512, 512)), "12,288"),
    ],
)
def test_bad_input_names_its_cause(attempt, cause):
    with pytest.raises(PrivacyError, match=cause):
        attempt()


def test_a_damaged_or_later_file_is_refused(tmp_path):
    save_file({}, tmp_path / "generator.safetensors", {"privarena": '{"format": 3}'})
    with pytest.raises(PrivacyError, match="format 3"):
        PFGuard.load(tmp_path)
    (tmp_path / "generator.safetensors").write_bytes(b"\x80\x04not tensors")
    with pytest.raises(PrivacyError, match="can't be read"):
        PFGuard.load(tmp_path)


def test_metrics_against_closed_forms():
    assert list(evenness([0, 0, 0, 0, 1], 2).values()) == pytest.approx([0.193, 0.424], abs=1e-3)
    one, other = np.random.default_rng(0).normal(size=(2, 200, 4)) @ np.triu(np.ones((4, 4)))
    a, b = np.cov(one.T), np.cov(2 * other.T)
    expected = ((one.mean(0) - 2 * other.mean(0)) ** 2).sum() + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert frechet_distance(one, 2 * other) == pytest.approx(expected)
    found = disparities([1, 1, 0, 0] * 2, [1, 1, 1, 0, 1, 0, 0, 0], [0] * 4 + [1] * 4)
    assert found == {"eo_disparity": 0.5, "demographic_disparity": 0.5}
