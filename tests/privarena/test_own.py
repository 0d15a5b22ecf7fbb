"""Users' own data and parts."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from privarena.data import encoding, own
from privarena.errors import UsageError

SCHEMA = "columns: {age: {min: 0, max: 100}, sex: {values: [F, M]}, rich: {values: [no, yes]}}"
TABLE = ("data=table", "data.file=people (1).csv", "data.label=rich", "epochs=10")


@pytest.fixture
def people(cli):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"Age": random.integers(18, 90, 600), "sex": random.choice(["F", "M"], 600)})
    table["rich"] = np.where(table.Age > 50, "yes", "no")
    table.to_csv("people (1).csv", index=False)
    Path("schema.yaml").write_text(SCHEMA)
    return table


def read(path):
    return json.loads(Path(path).read_text())


def test_a_public_schema_keeps_the_encoding_within_epsilon(cli, people):
    assert cli("run", *TABLE, "data.schema=schema.yaml", "data.group=sex", "out=out").status == 0
    found = read("out/result.json")
    assert found["utility"]["accuracy"] > 0.8
    assert "uncovered" not in found["privacy"]
    assert (list(found["attack"]["by_group"]), list(found["attack"]["by_class"])) == (["F", "M"], ["no", "yes"])
    assert read("out/release/encoding.json")["columns"]["age"] == {"min": "0", "max": "100"}
    first = encoding.table("people (1).csv", "rich", schema="schema.yaml").records[0][0].tolist()
    assert first == pytest.approx([people.Age[0] / 50 - 1, *(float(people.sex[0] == sex) for sex in "FM")])


def test_a_fitted_encoding_is_listed_as_not_covered_and_stays_out_of_the_release(cli, people):
    assert "read off the data without noise" in cli("run", *TABLE, "data.schema_share=null", "out=out").out
    for page in ("release/privacy.html", "statement.html"):
        assert "read off the data without noise: each column" in Path("out", page).read_text()
    assert not Path("out/release/encoding.json").exists()
    gate = ("report", "out", "max_epsilon=3", "gate=all")
    assert (cli(*gate).status, cli(*gate, "assume_public=true").status) == (1, 0)
    assert cli("account", "report=out/release/privacy.json").status == 0
    assert "data.schema" in cli("run", *TABLE, "defense=pfguard", "attack=nearest", "data.encoding=bins").err


def test_a_table_gives_the_same_records_however_it_was_saved(people):
    table = people.assign(
        pay=people.Age * 10.25 + 0.01, joined=pd.Timestamp("2020-01-13") + pd.to_timedelta(people.Age, "D")
    )
    table.to_csv("clean.csv", index=False)
    table.to_parquet("a.parquet")
    saved = table.rename(columns=str.upper).to_csv(sep=";", decimal=",", date_format="%d %b %Y", lineterminator="\r\n")
    Path("b.csv").write_text(f"\ufeffExport\r\n\r\n{saved};;;;;\r\n", encoding="utf-8")
    clean, *others = (encoding.table(name, "rich").records for name in ("clean.csv", "a.parquet", "b.csv"))
    assert clean.shape == (5,)
    assert all(one.tensor.allclose(clean.tensor) and one.labels.equal(clean.labels) for one in others)


def test_a_changed_file_is_never_served_an_old_result(cli, people):
    for rows in (people, people[::-1]):
        rows.to_csv("people (1).csv", index=False)
        assert "Already done" not in cli("run", "-m", *TABLE, "defense=none", "out=out").err
    assert pd.read_csv("out/results.csv").settings.str.startswith("data.contents=").tolist() == [True, True]
    assert Path("out/report.html").read_text().count("Defenses and attacks on people (1).csv (contents") == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("{min: 0, max: 100}", "7", "needs values"), ("[no, yes]", "[no, maybe]", "such as 'yes'")],
)
def test_a_schema_that_does_not_fit_is_refused(cli, people, old, new, cause):
    Path("schema.yaml").write_text(SCHEMA.replace(old, new))
    assert cause in cli("run", *TABLE, "data.schema=schema.yaml", "out=out").err


def test_pate_lists_its_queries_as_not_covered(cli, people):
    cli(
        "run",
        *TABLE,
        "data.schema=schema.yaml",
        "defense=pate",
        "defense.teachers=2",
        "defense.queries=20",
        "defense.steps=2",
        "out=out",
    )
    assert "20 test records" in read("out/release/privacy.json")["warnings"][0]


def test_the_published_seed_does_not_fix_a_users_noise_and_decorated_code_is_hashed(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("noisy.py").write_text(
        "import torch\nfrom privarena.parts import Outcome\n"
        "class Noisy:\n    makes = ('model',)\n    def check(self, task): pass\n"
        "    def release(self, task, folder):\n        task.new_model()\n"
        "        return Outcome(None, {'draw': float(torch.randn(()))})\n"
        "@torch.no_grad()\ndef make(**_): return Noisy()\n"
    )
    words = ("run", "-m", "defense=none", "defense._target_=noisy.make", "attack=none", "trial=0,1", "out=out")
    cli(*words)
    assert pd.read_csv("out/results.csv").draw.nunique() == 2
    Path("noisy.py").write_text(Path("noisy.py").read_text() + "# edited\n")
    assert "Already done" not in cli(*words).err


def test_arrays_images_and_python_data_sets_agree(cli, monkeypatch):
    images, labels = (
        np.random.default_rng(0).integers(256, size=(8, 6, 6, 3), dtype=np.uint8),
        ["cat"] * 4 + ["dog"] * 4,
    )
    np.savez("a.npz", X=images, y=labels)
    for number, label in enumerate(labels):
        Path("photos", label.title()).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[number]).save(f"photos/{label.title()}/{number}.png")
    sources = [
        own.arrays("a.npz"),
        own.images("photos", size=[3, 6, 6]),
        own.python(lambda: list(zip(images.transpose(0, 3, 1, 2) / 255, labels, strict=True))),
    ]
    for source in sources:
        assert source.records.tensor.allclose(sources[0].records.tensor)
        assert (source.records.labels.tolist(), len(source.uncovered)) == ([0] * 4 + [1] * 4, 1)
    assert not own.arrays("a.npz", classes=["dog", "cat"]).uncovered
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("my_set.py").write_text("def make(size):\n    return [([n % 2, 1.0], n % 2) for n in range(size)]\n")
    assert (
        cli(
            "run",
            "data=python",
            "data.dataset._target_=my_set.make",
            "+data.dataset.size=200",
            "defense=none",
            "out=out",
        ).status
        == 0
    )
    assert read("out/result.json")["utility"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}], object), "y": [0]}, "can't be read"),
        ({"x": np.ones((3, 2))}, "one array called labels"),
        ({"x": np.ones((3, 2)), "y": [0, 1]}, "one value for each"),
        ({"x": np.full((2, 2), np.nan), "y": [0, 1]}, "NaN"),
        ({"x": np.ones((3, 2)), "y": [0, 1, np.nan]}, "missing"),
        ({"x": np.ones((2, 2)), "y": [1, 1]}, "2 to 1,000 classes"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UsageError, match=cause):
        own.arrays(str(tmp_path / "a.npz"))


def test_a_column_of_names_is_refused(people):
    names = [f"person {n}" for n in range(600)]
    people.assign(name=names, **{"e mail": names}).to_csv("a.csv", index=False)
    with pytest.raises(UsageError, match=r"name, e mail: too many different values.*data.drop=\[name,"):
        encoding.table("a.csv", "rich")
    assert encoding.table("a.csv", "rich", drop=["Name", "e mail"]).records.shape == (3,)


def test_the_pages_model_defense_and_attack_run(cli, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "own.md").read_text()
    for name, contents in re.findall(r"```\w+\n# (mine/\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(contents)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for command in re.findall(r"privarena (run -m --config-dir.*)", page):
        assert cli(*shlex.split(command)).status == 0
    assert sorted(pd.read_csv("outputs/survey/results.csv").verdict) == ["attack wins", "near chance"]
    table = pd.read_csv("outputs/mine/results.csv").set_index(["defense", "attack"])
    assert (table.verdict["smoothing"] == "attack wins").all()
    assert cli(*shlex.split(table.command["smoothing", "correctness"])[1:]).status == 0
    assert read(f"outputs/{table.id['smoothing', 'correctness']}/result.json")["attack"]["auc"] == pytest.approx(
        table.auc["smoothing", "correctness"]
    )
