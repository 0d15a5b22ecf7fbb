"""Language models in a run: the test bed, a user's text, and the report."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.memory import new_model, tokenizer

from privarena.data.sequences import arithmetic, ids_of, lines
from privarena.data.split import Split

SMALL = ["data.train_size=64", "data.planted=16", "data.copies=4", "data.test_size=50", "data.held_out=50"]


def results(folder):
    found = [json.loads(path.read_text()) for path in folder.glob("runs/*/result.json")]
    return {one["config"]["defense"]["name"]: one for one in found}


def rows(ids):
    return [tuple(row) for row in ids.tolist()]


def test_the_test_bed_keeps_controls_out_and_no_rule_gives_an_artifact():
    source = arithmetic([2, 7], prefix=13, copies=3, secrets=4)
    data, clean = source.split(Split(500, 100, 100, 40), 0), set(rows(ids_of(source.records)))
    train, targets, controls = (rows(ids_of(part)) for part in (data.train, data.planted, data.planted_out))
    assert len(train) == 500 + 3 * (40 + 4)
    assert [train.count(one) for one in targets] == [3, 3, 3, 1] * 10  # a backdoor's copies have other carriers
    assert not set(train) & {*controls, *rows(ids_of(data.test)), *rows(ids_of(data.held_out))}
    assert not clean & {*targets, *controls}
    assert not {one[9:] for one in controls} & {one[9:] for one in train}
    for row in rows(ids_of(data.test)):
        numbers = [int("".join(map(str, row[at : at + 4]))) for at in range(1, 25, 4)]
        assert set(np.diff(numbers) % 10_000) in ({2}, {7})


def test_extraction_wins_against_no_defense_and_unlearning_shares_its_training(cli, tmp_path):
    words = ["attack=extraction", *SMALL, "batch_size=32", "lr=0.005", "attack.relearn_steps=20", "out=o"]
    assert cli("run", "-m", *words, "epochs=80", "defense=none,unlearn", "defense.share=0.4").status == 0
    assert len([*(tmp_path / "o" / "store").iterdir()]) == 2
    assert cli("run", "-m", *words, "epochs=2", "defense=disk").status == 0
    found = results(tmp_path / "o")
    assert found["none"]["attack"]["extracted"] >= 0.8
    assert found["none"]["attack"]["relearned"]["extracted"] >= 0.75  # or relearning would flatter every defense
    assert found["none"]["attack"]["exposure"]["planted"] > 6
    assert found["none"]["attack"]["control"] == found["disk"]["attack"]["extracted"] == 0
    assert found["unlearn"]["attack"]["extracted"] == 0
    assert found["unlearn"]["attack"]["auc"] > 0.8  # the loss still tells, and so the report must not call it safe
    assert found["unlearn"]["privacy"] is None
    assert 2.94 < found["disk"]["privacy"]["epsilon"] <= 3
    page = (tmp_path / "o" / "report.html").read_text()
    assert all(words in page for words in ("Unlearning carries no guarantee", "text extracted", "relearned"))
    assert cli("report", "o", "max_success=0.1", "gate=all").status == 1


@pytest.fixture
def own(tmp_path):
    """A small model in a folder, and a file of 60 lines."""
    for part in (new_model(), tokenizer()):
        part.save_pretrained(tmp_path / "model")
    texts = tokenizer().batch_decode(torch.randint(10, (60, 12), generator=torch.Generator().manual_seed(0)))
    (tmp_path / "my.txt").write_text("\n".join(texts))
    return texts


OWN = ["data=lines", "data.file=my.txt", "model.id=model", "attack=extraction", "data.prefix=4", "data.length=14"]


def test_a_users_text_is_extracted_and_shown_only_on_request(cli, tmp_path, own):
    words = ["run", "-m", *OWN, "defense=none", "epochs=50", "lr=0.005", "attack.relearn_steps=0", "out=o"]

    def shown():
        files = [tmp_path / "o" / "report.html", tmp_path / "o" / "results.csv", *tmp_path.glob("o/runs/*/*.json")]
        return sum(any(text[8:] in file.read_text() for file in files) for text in own)

    printed = cli(*words).out
    assert not any(text[8:] in printed for text in own)
    assert results(tmp_path / "o")["none"]["attack"]["extracted"] >= 0.8
    assert shown() == 0
    assert cli(*words, "attack.show=3").status == 0
    assert shown() == 3
    (folder,) = tmp_path.glob("o/store/*/files")
    assert transformers.pipeline("text-generation", str(folder)).model.config.n_embd == 48


def test_a_file_as_people_save_it_gives_the_same_records(tmp_path, own):
    def read(name, column=None):
        return lines(str(tmp_path / name), None, column, str(tmp_path / "model"), True, 14, 4, 1, 0)

    (tmp_path / "windows.txt").write_bytes(("\ufeff" + " \r\n\r\n".join(own)).encode())
    (tmp_path / "sheet.csv").write_text("Export\nid;Note\n" + "".join(f"1;{text}\n" for text in own))
    assert read("my.txt").fingerprint == read("windows.txt").fingerprint == read("sheet.csv", "note").fingerprint
    (tmp_path / "lines.jsonl").write_text("\n".join(json.dumps({"note": text}) for text in own))
    assert read("my.txt").fingerprint == read("lines.jsonl", "note").fingerprint
    (tmp_path / "twice.txt").write_text("\n".join(own * 2))
    data = (twice := read("twice.txt")).split(Split(None, 4, 4, 8), 0)
    assert twice.fingerprint != read("my.txt").fingerprint
    assert "60 repeat another" in twice.notes[0]
    assert len(data.train) == 2 * (60 - 16)
    assert not set(rows(ids_of(data.train))) & set(rows(ids_of(data.planted_out)))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([*OWN, "data.file=empty.txt"], "no text in it"),
        ([*OWN, "data.prefix=40"], "prefix of 40"),
        ([*OWN, "attack.prefix=40"], "nothing to extract"),
        ([*OWN, "model.id=missing", "offline=true"], "missing can't be loaded"),
        (["attack=extraction", "model=mlp", "model.hidden=[2]"], "isn't a causal language model"),
        (["attack=extraction", "data.prefix=25"], "prefix of 25"),
        (["attack=extraction", "defense=unlearn", "defense.method=erase"], "defense.method"),
    ],
)
def test_bad_input(cli, tmp_path, own, words, cause):
    (tmp_path / "empty.txt").write_text("\n \n")
    done = cli("run", *{word.partition("=")[0]: word for word in words}.values())
    assert (done.status, cause in done.err) == (2, True), done.err


@pytest.mark.parametrize("words", [["data=arithmetic", "attack=loss"], ["data=digits", "defense=unlearn"]])
def test_parts_that_do_not_fit(cli, words):
    assert "language model" in cli("run", *words).out
