"""From a table with no schema to a report and to predictions."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import privarena
from privacy import LedgerFile
from privacy.counts import Counter
from privacy.steps import PrivateSteps
from privarena.api import Setup
from privarena.cli import main
from privarena.data import encoding
from privarena.defenses import checkpoints
from privarena.tasks import classification
from privarena.tasks.utility import measures
from privarena.tasks.utility.calibration import Decision

pytestmark = pytest.mark.xdist_group("deployment")


def patients(count, seed):
    random = np.random.default_rng(seed)
    age, ward = random.integers(20, 90, count), random.choice(["A", "B", "C"], count)
    risk = 1 / (1 + np.exp(4.3 - (age - 55) / 10 - 1.5 * (ward == "C")))
    table = {"age": age, "ward": ward, "sex": random.choice(["F", "M"], count)}
    cost = (100 * age + 3000 * (ward == "C") + random.normal(0, 300, count)).round(1)
    return pd.DataFrame(table | {"cost": cost, "ill": np.where(random.random(count) < risk, "yes", "no")})


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("table"), patients(5000, 0)
    table.loc[::1500, ["ward", "cost"]] = ["Secret ward", 87654321.0]
    table.to_csv(folder / "t.csv", index=False)
    given = {"data__file": folder / "t.csv", "data__label": "ill", "data__group": "sex", "ledger": folder / "l.json"}
    about = {"about__dataset": "Ward <b>7</b>", "about__owner": "St. Anne's", "about__date": "2026-05-01"}
    return privarena.run(data="table", epsilon=[2, 4], epochs=6, out=folder / "out", **given, **about)


def release_of(sweep):
    return sweep.folder / "runs" / sweep[1].id / "release"


def test_the_whole_release_is_covered_and_holds_nothing_rare(sweep):
    privacy, folder = sweep[1].privacy, release_of(sweep)
    assert (3.92 < privacy["epsilon"] <= 4, privacy["basis"], "uncovered" in privacy) == (True, "construction", False)
    assert [one.get("origin") for one in privacy["ledger"]["entries"]] == ["statistics", "statistics", None]
    assert not any(word in path.read_bytes() for path in folder.iterdir() for word in (b"Secret", b"87654"))
    stated = read(folder / "privacy.json")
    total = LedgerFile(sweep.folder.parent / "l.json").get_epsilon(1e-5)
    assert stated["picked"]["epsilon"] == pytest.approx(total, abs=0.002)
    page = (folder / "privacy.html").read_text()
    assert all(
        words in page for words in ("Ward &lt;b&gt;7", "one of 2 private releases", "Privarena 0.", "2026-05-01")
    )
    assert main(["account", f"report={folder / 'privacy.json'}"]) == 0
    assert main(["report", str(sweep.folder), "max_epsilon=4", "gate=all"]) == 0


def test_predictions_in_a_fresh_process_are_good_and_calibrated(sweep, tmp_path):
    new, copy = patients(6000, 1), shutil.copytree(release_of(sweep), tmp_path / "release")
    new.rename(columns=str.upper).iloc[:, ::-1].assign(id="=1+1").to_csv(tmp_path / "new.csv", sep=";", index=False)
    words = [f"release={copy}", f"input={tmp_path / 'new.csv'}", f"out={tmp_path}", "keep=id"]
    subprocess.run([sys.executable, "-m", "privarena", "predict", *words], check=True)
    found = pd.read_csv(tmp_path / "predictions.csv")
    assert (list(found), found.id[0]) == (["id", "prediction", "p_no", "p_yes"], "'=1+1")
    pd.testing.assert_frame_equal(found.iloc[:, 1:], privarena.load(copy).predict(new), check_dtype=False)
    assert metrics.roc_auc_score(new.ill, found.p_yes) > 0.85
    assert found.p_yes.mean() == pytest.approx((new.ill == "yes").mean(), rel=0.25)


def test_odd_rows_and_changed_files(sweep, tmp_path):
    model, rows = privarena.load(release_of(sweep)), patients(2, 1)
    with pytest.warns(UserWarning, match="2 of ward"):
        assert model.predict(rows.assign(ward="new")).equals(model.predict(rows.assign(ward=None)))
    with pytest.raises(privarena.UsageError, match="column called age"):
        model.predict(rows.drop(columns="age"))
    copy = shutil.copytree(release_of(sweep), tmp_path / "release")
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes().replace(b'"mlp', b'"run'))
    with pytest.raises(privarena.UsageError, match="isn't the file"):
        privarena.load(copy)
    (copy / "privacy.json").unlink()
    with pytest.raises(privarena.UsageError, match="runs no code"):
        privarena.load(copy)


def test_the_page_opens_with_the_answer_and_the_cost(sweep):
    first = (sweep.folder / "report.html").read_text().partition("</h1>")[2].partition("</p>")[0]
    assert all(words in first for words in ("the best", "ROC AUC", "with no privacy", "attack reaches an AUC"))
    assert sweep[0].baseline["roc_auc"] > 0.85
    assert list(sweep[0].utility["roc_auc_by_group"]) == ["F", "M"]


def test_the_learned_schema_can_be_stated_and_class_weights_find_the_rare_class(sweep, tmp_path):
    given = {"data__file": sweep.folder.parent / "t.csv", "data__schema": release_of(sweep) / "schema.yaml"}
    (result,) = privarena.run(
        data="table", data__label="ill", epsilon=4, epochs=6, defense__class_weight="balanced", out=tmp_path, **given
    )
    assert not any("schema" in one.get("name", "") for one in result.privacy["ledger"]["entries"])
    assert "learned by an earlier release" in (tmp_path / "release" / "privacy.html").read_text()
    assert result.utility["balanced_accuracy"] > max(0.7, sweep[1].utility["balanced_accuracy"])


REGRESSION = ["run", "data=table", "data.file=t.csv", "data.task=regression", "data.label=cost"]


def test_a_regression_resumes_with_its_schema_and_predicts_in_the_labels_units(cli):
    patients(3000, 0).to_csv("t.csv", index=False)
    words, plain = [*REGRESSION, "epochs=6", "ledger=l.json", "budget=3", "out=out"], PrivateSteps.__next__

    def killed(steps):
        if len(steps) == 50:
            raise KeyboardInterrupt
        return plain(steps)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "_OVERHEAD", 0)
        patch.setattr(PrivateSteps, "__next__", killed)
        assert cli(*words).status == 130
    assert cli(*words).status == 0
    new = patients(1000, 1)
    found = privarena.load("out").predict(new)
    assert list(found) == ["prediction"]
    assert read("out/result.json")["utility"]["r2"] == pytest.approx(
        metrics.r2_score(new.cost, found.prediction), abs=0.05
    )
    assert metrics.r2_score(new.cost, found.prediction) > 0.85
    assert [one["kind"] for one in read("l.json")["entries"]].count("stated") == 1


def test_every_membership_attack_wins_against_an_undefended_regression(cli):
    random = np.random.default_rng(0)
    pd.DataFrame(random.normal(size=(400, 13))).add_prefix("x").rename(columns={"x0": "cost"}).to_csv(
        "t.csv", index=False
    )
    cli(*REGRESSION, "-m", "defense=none", "attack=loss,lira,rmia", "attack.references=4", "baseline=false", "out=out")
    assert pd.read_csv("out/results.csv").verdict.tolist() == ["attack wins"] * 3
    assert "no better than guessing the mean" in cli("report", "out").out


@pytest.mark.parametrize("classes", [2, 4])
def test_the_measures_against_scikit_learn(classes):
    random = np.random.default_rng(0)
    chances, labels = random.dirichlet(np.ones(classes), 300).round(1), random.integers(classes, size=300)
    found = measures.overall(chances, chances.argmax(1), labels)
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, chances.argmax(1)))
    assert found["roc_auc"] == pytest.approx(metrics.roc_auc_score(np.eye(classes)[labels], chances))


def test_calibration_undoes_a_known_distortion_and_one_record_moves_its_counts_by_at_most_one():
    random, asked = np.random.default_rng(0), []
    odds = random.normal(-2, 1.5, 40_000)
    labels = (random.random(len(odds)) < 1 / (1 + np.exp(-odds))).astype(int)
    logits, plain = np.stack([0 * odds, 2 * odds - 3], 1), Decision([1, 1], [0, 0])
    found = plain.calibrated(logits, labels, Counter.exact())
    assert (found.scale, found.offsets[1]) == pytest.approx((0.5, 1.5), rel=0.15)

    class Recording(Counter):
        def noisy(self, counts, share):
            asked.append(counts)
            return super().noisy(counts, share)

    logits[:3, 1] = [np.nan, np.inf, 0.3]
    for start in range(4):
        plain.calibrated(logits[start:], labels[start:], Recording.exact())
    assert np.linalg.norm(np.diff(asked, axis=0), axis=(1, 2)).max() <= 1 + 1e-9


@pytest.mark.parametrize(
    ("task", "labels", "odd"),
    [("regression", ["8.557", "9.125", '"1.250,50"'], "2.400 €"), ("classification", ["no", "yes", "no"], "unknown")],
)
def test_under_one_schema_a_row_changes_no_other_rows_features_or_label(tmp_path, task, labels, odd):
    def built(first):
        cells = [first, *np.resize(labels, 299)]
        (tmp_path / "t.csv").write_text(
            "x,y\n" + "".join(f"{n if n else len(first) * 999},{y}\n" for n, y in enumerate(cells))
        )
        source = encoding.table(str(tmp_path / "t.csv"), "y", schema_share="auto", task=task)
        return classification.build(Setup(source, {"test_size": 2, "planted": 50}, dict, 0, "cpu", "", tmp_path))

    one, other = built(labels[0]), built(odd)
    schema = one.learned(None).source.encoding
    one, other = (own.encoded(schema).data.train for own in (one, other))
    shared = one.rows != 0
    assert one.labels[shared].equal(other.labels[shared])
    assert one.tensor[shared].equal(other.tensor[shared])


def test_a_table_that_is_too_small_to_learn_from_says_so(cli):
    patients(60, 0).to_csv("t.csv", index=False)
    done = cli(
        "run",
        "data=table",
        "data.file=t.csv",
        "data.label=ill",
        "data.classes=[no,yes]",
        "epsilon=0.3",
        "epochs=1",
        "out=o",
    )
    assert (done.status, "too few rows to learn much" in done.out) == (0, True)
