import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from generative import PFGuard
from privarena.data import embedded
from privarena.data.bias import Bias
from privarena.data.own_tables import write_like
from privarena.tasks.utility import downstream, fidelity

SCHEMA = """columns:
  age: {min: 17, max: 90, integer: true}
  zip: {values: [007, "=1+1"]}
  sex: {values: [Female, Male]}
  rich: {values: [no, yes]}
"""
CLEAN = "name,sex,age,zip,rich\n" + "".join(
    f"secret{n // 2},{'Male' if n % 4 else 'Female'},{20 + n % 50},"
    f"{'=1+1' if n % 3 else '007'},{'yes' if n % 50 > 30 else 'no'}\n"
    for n in range(600)
)
WORDS = [
    "synthesize",
    "schema=schema.yaml",
    "label=rich",
    "group=sex",
    "epsilon=8",
    "rows=200",
    "insecure_noise_seed=1",
]
SHARED = Path(__file__).parents[3] / "shared" / "data" / "tabular"


@pytest.fixture
def files(cli):
    Path("schema.yaml").write_text(SCHEMA)
    Path("données (1).csv").write_text(CLEAN)
    return [*WORDS, "input=données (1).csv"]


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def test_a_table_gives_the_same_columns_a_generator_and_a_report(cli, files):
    done = cli(*files, "id=name", "ledger=l.json", "out=o")
    assert (done.status, "any one person" in " ".join(done.out.split())) == (0, True)
    table = pd.read_csv("o/synthetic.csv", dtype={"zip": str})
    assert (list(table), len(table), table.age.dtype) == (["sex", "age", "zip", "rich"], 200, np.int64)
    assert (set(table.zip), set(table.rich)) == ({"007", "'=1+1"}, {"yes", "no"})
    assert table.age[table.rich == "yes"].mean() > table.age[table.rich == "no"].mean() + 10
    assert not any(b"secret1" in path.read_bytes() for path in Path("o").iterdir())
    assert PFGuard.load("o").report.epsilon == 8
    assert cli("account", "report=o/privacy.json").status == 0
    assert "there already" in cli(*files, "id=name", "ledger=l.json", "out=o").err
    assert len(json.loads(Path("l.json").read_text())["entries"]) == 1


@pytest.mark.layout
def test_a_table_needs_no_schema_and_its_generator_gives_more_for_free(cli):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"patient": np.arange(1500) + 5000, "<b>sex": random.choice(["F", "M"], 1500), "note": "x"})
    table["paid"], table["owed"] = random.integers(50, size=(2, 1500)) + 100 * (table["<b>sex"] == "F").to_numpy()
    table["total"], table["ward"] = table.paid + table.owed, [f"rare {n // 6}" for n in range(1500)]
    table.astype({"paid": str}).replace({"paid": {"7": "seven"}}).to_csv("in.csv")
    Path("rules.yaml").write_text("{columns: {paid: {min: 0}}, rules: [total = paid + owed]}")
    words = [
        "input=in.csv",
        "schema=rules.yaml",
        "id=patient",
        "drop=note",
        "keep=all",
        "ledger=l.json",
        "insecure_noise_seed=0",
    ]
    done = cli("synthesize", *words, "epsilon=8", "rows=1000", "out=o")
    made = pd.read_csv("o/synthetic.csv")
    assert list(made) == ["patient", "<b>sex", "paid", "owed", "total", "ward"]
    assert (made.patient.max(), (made.total == made.paid + made.owed)[made.paid.notna()].all()) == (1000, True)
    assert "some cells of paid can't be read as a number" in done.err
    assert all(words in done.out for words in ("(0 is alike): ward ", "Visibly wrong: ward."))
    assert {path.name for path in Path("o").iterdir()} == {
        "synthetic.csv",
        "generator.safetensors",
        "privacy.html",
        "privacy.json",
    }
    page = Path("o-confidential/fidelity.html").read_text()
    assert ("Keep this page to yourself" in page, "&lt;b&gt;sex" in page, "<b>sex" in page) == (True, True, False)

    ledger, more = Path("l.json").read_text(), ["synthesize", "generator=o", "rows=300", "given.<B>SEX=f"]
    assert [cli(*more, f"out={name}").status for name in "ab"] == [0, 0]
    first, second = (pd.read_csv(f"{name}/synthetic.csv") for name in "ab")
    assert (set(first["<b>sex"]), first.owed.median() > 100, first.equals(second)) == ({"F"}, True, False)
    assert (Path("l.json").read_text(), cli("account", "report=a/privacy.json").status) == (ledger, 0)
    assert "isn't among the generator's values: F, M" in cli(*more[:3], "given.<b>sex=X", "out=c").err
    assert ("there already" in cli(*more, "out=o").err, Path("c").exists()) == (True, False)


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        (CLEAN.partition("\n")[2], [], "looks like a row"),
        ("age,notes\n30,flu\n47,HIV; gout; asthma; Jane Doe\n" + "52,flu\n" * 30, [], "line 1 or line 3"),
        ("age,gout\n30,no\n47,HIV; gout; asthma; Jane Doe\n" + "52,no\n" * 30, ["label=gout"], "line 1 or line 3"),
        ("notes\nflu\nHIV; gout; Jane Doe\n" + "flu\n" * 30, [], "line 1 or line 3"),
        (",diagnosis\nAlice Smith,Kuru\n" + "P0,cold\n" * 30, [], "line 1 or line 2"),
        ("Alice Smith,High Street,Leeds,34\n" + "Bo,Mill Lane,York,52\n" * 30, [], "looks like a row"),
        ('age,job\n40,"Clerk\n' + "30,Clerk\n" * 30 + "50,6'1\"\n", [], "stray quote"),
    ],
)
def test_one_row_can_neither_become_the_header_nor_hide_others(cli, text, words, cause):
    Path("in.csv").write_text(text)
    assert cause in cli("synthesize", "input=in.csv", "epsilon=1", "out=o", *words).err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def test_an_unfinished_folder_holds_nothing_by_which_to_test_a_guess_of_the_rows(cli, files, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(PFGuard, "sample", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        assert [cli(*files, f"out={name}").status for name in "ab"] == [130, 130]
    assert Path("a/.unfinished").read_text() != Path("b/.unfinished").read_text()
    assert "spends nothing" in cli(*files, "out=a").err
    assert [path.name for path in Path("a-confidential").iterdir()] == ["fidelity.html"]


def test_parquet_types_that_one_cell_decided_are_not_copied(tmp_path):
    made, found = pd.DataFrame({"pay": [1.5], "kids": [2], "code": ["7"]}), []
    for row in ([Decimal("1.50"), 1, 7], [Decimal("12345678.50"), None, None]):
        pd.DataFrame([[Decimal("2.50"), 0, 7], row], columns=list(made)).to_parquet(tmp_path / "in.parquet")
        write_like(tmp_path / "in.parquet", made, tmp_path / "out.parquet")
        found.append(pd.read_parquet(tmp_path / "out.parquet").dtypes.tolist())
    assert found == [[float, np.int64, np.int64]] * 2
    write_like(tmp_path / "in.parquet", pd.DataFrame({"code": [True, "other"]}), tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").code.tolist() == ["True", "other"]


def test_the_attacks_of_an_audit_stay_within_the_bound(cli):
    """Few rows of many values each, on which the same attacks win against copies."""
    table = pd.DataFrame(np.random.default_rng(0).integers(30, size=(1600, 5)), columns=list("abcde"))
    table[:800].to_csv("real.csv", index=False)
    table[800:].to_csv("holdout.csv", index=False)
    assert cli("synthesize", "input=real.csv", "epsilon=1", "rows=800", "insecure_noise_seed=0", "out=o").status == 0
    found = []
    for name in ("real.csv", "o/synthetic.csv"):
        cli("audit", f"synthetic={name}", "real=real.csv", "holdout=holdout.csv", f"out=audit{len(found)}")
        found.append(result(f"audit{len(found)}")["attack"]["auc"])
    assert found[0] > 0.9
    assert found[1] < 0.575  # the most that any attack can reach against a Gaussian mechanism at (1, 1e-5)


def test_other_ways_to_save_it_give_the_same_rows(cli, files):
    Path("a.csv").write_bytes(
        ("\ufeffSurvey\n\n" + CLEAN.replace(",", ";").replace("Male", " MALE") + ";;;;\n")
        .replace("\n", "\r\n")
        .encode()
    )
    pd.read_csv("données (1).csv", dtype={"zip": "category"}).eval("rich = rich == 'yes'").to_parquet("b.parquet")
    assert cli(*files, "out=o").status == 0
    for name in ("a.csv", "b.parquet"):
        assert cli(*WORDS, f"input={name}", f"out={name[0]}").status == 0
        assert Path(name[0], "synthetic.csv").read_text() == Path("o/synthetic.csv").read_text()
    typed = pd.read_parquet("b/synthetic.parquet")
    assert (typed.rich.dtype, typed.age.dtype, set(typed.zip)) == (bool, np.int64, {"007", "=1+1"})


def test_odd_cells_are_counted_for_the_owner_alone(cli, files):
    Path("données (1).csv").write_text(CLEAN + "x,Other,200,007,no\ny,Male,old,,no\n")
    done = cli(*files, "out=o")
    assert "cells of sex don't fit the schema, so their rows are left out (1)" in done.err
    assert "cells of age don't fit the schema, so they count as missing (1)" in done.err
    assert pd.read_csv("o/synthetic.csv").notna().all().all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rules": "age < height"}, "'height' is no column"),
        ({"rules": "age < sex"}, "sex is a category"),
        ({"drop": "age"}, "Leave them out of the schema's"),
        ({"schema": None, "drop": "aeg"}, "Did you mean age"),
        ({"confidential": "o/secret"}, "outside out"),
        ({"given.sex": "Male"}, "Fit one first"),
        ({"generator": "nowhere"}, "is for fitting"),
        ({"epsilon": None}, "epsilon= is needed"),
        ({"epsilon": "-1"}, "epsilon must be"),
        ({"rows": "0"}, "rows must be"),
        ({"rows": "1000000000"}, "can be drawn at once"),
        ({"lable": "x"}, "Did you mean label"),
        ({"label": "height"}, "one of the columns"),
        ({"id": "zip"}, "must not be in the schema"),
        ({"id": "nobody"}, "no column nobody"),
        ({"input": "schema.yaml"}, "no column"),
        ({"schema": "données (1).csv"}, "columns:"),
        ({"reference": "données (1).csv"}, "must be public"),
        ({"classes": "2"}, "is for images"),
        ({"budget": "1"}, "ledger=FILE"),
    ],
)
def test_mistakes_spend_and_write_nothing(cli, files, change, cause):
    given = dict(word.split("=") for word in files[1:]) | change
    done = cli("synthesize", "out=o", *(f"{key}={value}" for key, value in given.items() if value))
    assert (done.status, cause in done.err, Path("o").exists()) == (2, True, False)


def test_images_as_arrays_and_as_folders(cli):
    labels = np.arange(120) % 2
    images = (np.random.default_rng(0).integers(40, size=(120, 6, 6)) + 200 * labels[:, None, None]).astype(np.uint8)
    np.savez("a.npz", images=images, labels=np.array(["dark", "light"])[labels])
    for number, (image, name) in enumerate(zip(images, np.array(["Dark", "light"])[labels], strict=True)):
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{name}/{number}.png")
    Path("photos/light/notes.txt").write_text("not an image")
    common = ["synthesize", "epsilon=10", "rows=50", "form=record", "insecure_noise_seed=0"]
    assert "names may be private" in cli(*common, "input=photos", "out=b").err
    assert "Did you mean light?" in cli(*common, "classes=dark,lights", "input=photos", "out=b").err
    assert cli(*common, "classes=dark,light", "input=a.npz", "out=a").status == 0
    assert (
        "records of photos that aren't readable"
        in cli(*common, "classes=dark,light", "input=photos", "size=6x6", "out=b").err
    )
    for folder in "ab":
        drawn = np.load(f"{folder}/synthetic.npz")
        assert (drawn["images"].shape, drawn["images"].dtype) == ((50, 1, 6, 6), np.uint8)
        assert ((drawn["images"].mean((1, 2, 3)) > 120) == (drawn["labels"] == "light")).all()
    assert cli("synthesize", "generator=a", "rows=7", "classes=dark,light", "out=more").status == 0
    drawn = np.load("more/synthetic.npz")
    assert (drawn["images"].mean((1, 2, 3)) > 120).tolist() == (drawn["labels"] == "light").tolist()
    np.savez("pickled.npz", images=np.array([{}], object))
    assert "can't be read" in cli(*common, "input=pickled.npz", "out=c").err


def test_only_training_is_biased():
    source = Bias([3, 1], rare=1, ratio=2, rotated=0.2).apply(digits := embedded.digits())
    sizes = source.records.labels.bincount()
    assert float(sizes[0] / sizes[1]) == pytest.approx(2, abs=0.4)
    assert [float(own.groups.float().mean()) for own in (source.records, source.test)] == pytest.approx(
        [0.2, 0.5], abs=0.1
    )
    upright = source.records.tensor[source.records.groups == 1][0].rot90(-1, (1, 2))
    assert any(torch.equal(upright, image) for image in digits.records.tensor)


def test_the_ablation(cli):
    assert (
        cli(
            "run", "-m", "experiment=bias_subgroup", "seed=0", "insecure_noise_seed=0", "defense.samples=600", "out=o"
        ).status
        == 0
    )
    table = pd.read_csv("o/results.csv").set_index("defense")
    assert table.epsilon.notna().to_dict() == {
        "pfguard": True,
        "pfguard_private": True,
        "pfguard_fair": False,
        "pfguard_neither": False,
    }
    assert (
        table.kl_to_uniform[["pfguard", "pfguard_fair"]].max()
        < 0.03
        < table.kl_to_uniform[["pfguard_private", "pfguard_neither"]].min()
    )
    assert table.accuracy["pfguard"] > 0.85
    assert len(list(Path("o").glob("runs/*/release/generator.safetensors"))) == 2
    assert all(
        words in Path("o/report.html").read_text() for words in ("data:image/png", "EO disparity", "hidden layer")
    )


@pytest.mark.parametrize("name", ["pfguard", "bias_binary", "bias_multiclass", "bias_unknown"])
def test_the_other_experiments_run(cli, name, monkeypatch):
    monkeypatch.setattr(downstream, "_STEPS", 10)  # only test_the_ablation reads what these classifiers find
    monkeypatch.setattr(fidelity, "_networks", {})
    assert (
        cli(
            "run",
            "-m",
            f"experiment={name}",
            "seed=0",
            "defense=pfguard",
            "attack=none",
            "defense.samples=300",
            "out=o",
        ).status
        == 0
    )
    assert pd.read_csv("o/results.csv").epsilon[0] == pytest.approx(10, abs=0.01)


def test_attacks_win_against_copied_rows_and_stay_within_pfguards_bound(cli):
    words = ["data=breast_cancer", "defense=none,pfguard", "epochs=1", "insecure_noise_seed=0", "out=o"]
    assert cli("run", "-m", *words, "attack=shadow", "attack.shadows=4").status == 0
    done = cli("run", "-m", *words, "attack=nearest,loss")
    table = pd.read_csv("o/results.csv").set_index(["defense", "attack"])
    assert (done.status, table.status["pfguard", "loss"], "ABOVE BOUND" in done.out) == (0, "not_applicable", False)
    assert table.auc["none"][["nearest", "shadow"]].min() > 0.85
    assert table.auc["pfguard"][["nearest", "shadow"]].max() < 0.7
    assert "Each column&#39;s shares" in Path("o/report.html").read_text()


def test_pate_releases_only_its_student(cli):
    assert (
        cli(
            "run",
            "defense=pate",
            "epsilon=8",
            "defense.teachers=40",
            "defense.steps=25",
            "ledger=l.json",
            "insecure_noise_seed=0",
            "out=o",
        ).status
        == 0
    )
    found = result("o")
    assert (found["utility"]["accuracy"] > 0.5, found["attack"]["auc"] < 0.65) == (True, True)
    assert found["privacy"]["epsilon"] == pytest.approx(8, abs=0.01)
    assert sorted(path.name for path in Path("o/release").iterdir()) == [
        "model.safetensors",
        "privacy.html",
        "privacy.json",
    ]
    assert json.loads(Path("l.json").read_text())["entries"][0]["name"] == "PATE"


@pytest.mark.skipif(not SHARED.is_dir(), reason="the Adult data isn't here")
def test_decoupling_adult(cli):
    words = [
        "data=adult",
        f"data.root={SHARED}",
        "offline=true",
        "defense=pfguard",
        "defense.fairness=decouple",
        "epsilon=1",
    ]
    assert cli("run", *words, "attack=none", "baseline=false", "insecure_noise_seed=0", "out=o").status == 0
    assert result("o")["utility"]["roc_auc"] > 0.85
    assert result("o")["utility"]["demographic_disparity"] < 0.06
