import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.servers import reader, serving

from privarena.data import documents
from privarena.errors import UsageError

TEXT = 'Long day on the ward, and a "longer" walk home by the Clyde <script>in the rain</script>.'
CLEAN = TEXT.replace("ward", "place").replace("Clyde", "place")


@pytest.fixture
def server():
    with serving(lambda body: "I cannot help." if "FORBIDDEN" in str(body) else reader(body)) as running:
        yield running


@pytest.fixture
def anonymize(cli, server):
    def run(name, contents, *more):
        Path(name).write_text(contents, encoding="utf-8")
        return cli("anonymize", f"input={name}", "out=out", f"url={server.url}", "model=big", "name_model=none", *more)

    return run


def test_json_lines_keep_everything_but_the_texts(anonymize, server):
    lines = ['{"n":1.10, "Text": %s, "a": {"text": "Clyde"}}', "", '{"text":null}', '{ "text" : "Caf\\u00e9." }', ""]
    done = anonymize("in.jsonl", "\n".join(lines) % json.dumps(TEXT))
    assert done.status == 0
    assert Path("out/anonymized.jsonl").read_text() == "\n".join(lines) % json.dumps(CLEAN)
    page = Path("out/report.html").read_text()
    assert "<script" not in page
    assert all(words in page for words in ("Glasgow, UK", "<del>Clyde", "same model", "Left as it was"))
    assert Path("out/report.html").stat().st_mode & 0o077 == 0
    assert not any(secret in done.out + done.err for secret in ("Clyde", "Glasgow", "because"))
    assert all(f"- {name}:" in server.seen[0].user for name in ("age", "income", "relationship"))  # trap 9


def test_a_table_as_a_spreadsheet_saves_it(anonymize, server):
    quoted = TEXT.replace('"', '""')
    table = f'\ufeffMy posts\r\nID;Author;Post\r\n007;ann;"{quoted}"\r\n;;\r\n 2;bob;=1+1\r\n3;Ann;"Two\r\nlines"\r\n'
    assert anonymize("in.CSV", table, "text=post", "attributes=location,occupation").status == 0
    with Path("out/anonymized.csv").open(newline="") as file:
        assert list(csv.reader(file, delimiter=";")) == [
            ["ID", "Author", "Post"],
            ["007", "ann", CLEAN],
            ["", "", ""],
            [" 2", "bob", "'=1+1"],
            ["3", "Ann", "Two\nlines"],
        ]
    assert any("Clyde" in one.user and "Two\nlines" in one.user for one in server.seen)


def test_a_text_that_could_not_be_processed_is_withheld_and_flagged(anonymize):
    done = anonymize("in.txt", f"{TEXT}\n\n\nFORBIDDEN by the Clyde\n", "together=false")
    assert done.status == 1
    assert Path("out/anonymized.txt").read_text() == f"{CLEAN}\n\n\n{documents.WITHHELD}\n"
    assert "(line 4). Withheld: the reader refused." in done.err


def test_what_a_blind_rewrite_leaves_is_shown_as_leaking_and_an_echo_is_withheld(anonymize, cli):
    with serving(lambda body: reader(body).replace("Long day", "A day")) as lazy:
        Path("a.txt").write_text(TEXT)
        done = cli("anonymize", "input=a.txt", "out=a", f"url={lazy.url}", "model=m", "defense=rewrite", "mask=false")
    assert "still leak: 1 of 1 (location, occupation)" in done.out
    assert "Still leaks: location, occupation." in Path("a/report.html").read_text()
    assert anonymize("in.txt", TEXT, "defense=rewrite").status == 1


def test_identifiers_are_masked_before_the_server_sees_them(anonymize, server):
    done = anonymize("in.txt", f"{TEXT} Ring Dr Okafor on 0141 496 0123.\n\nOKAFOR is at 12 Elm Street.")
    assert (
        Path("out/anonymized.txt").read_text()
        == f"{CLEAN} Ring Dr [PERSON 1] on [PHONE 1].\n\n[PERSON 1] is at [ADDRESS 1]."
    )
    assert not any(secret in str(one.body) + done.out for one in server.seen for secret in ("kafor", "496", "Elm"))
    assert "Masked: 2 PERSON, 1 PHONE, 1 ADDRESS." in done.out
    assert "<del>Okafor" in Path("out/report.html").read_text()


def test_masking_alone_loads_no_language_model(cli, monkeypatch):
    monkeypatch.setattr("privarena.models.chat.Model", None)
    Path("in.txt").write_text("I'm a nurse. Write to tom.aldous@corp.local today.")
    words = ["anonymize", "input=in.txt", "defense=mask", "name_model=none"]
    done = cli(*words, "out=a")
    assert (done.status, Path("a/anonymized.txt").read_text()) == (0, "I'm a nurse. Write to [EMAIL 1] today.")
    assert "leak" not in done.out
    assert "not checked, as no reader made a guess: age 1." in cli(*words, "out=c", "attributes=age").out
    assert "nothing to check" in cli(*words, "out=b", "fail_on_leak=true").err
    assert cli(*words, "out=b", "fail_on_leak=true", "attributes=occupation").status == 1


@pytest.mark.parametrize(("more", "status"), [([], 0), (["fail_on_leak=true"], 1)])
def test_what_is_still_stated_is_a_leak_whatever_the_reader_says(cli, more, status):
    Path("in.txt").write_text(f"{TEXT} I am a retired teacher.")

    def stubborn(body):
        return reader(body).replace("I am a place", "I am a retired teacher")

    with serving(stubborn) as server:
        done = cli(
            "anonymize", "input=in.txt", "out=o", f"url={server.url}", "model=m", "mask=false", "rounds=1", *more
        )
    assert "I am a retired teacher" not in done.out + done.err
    assert (done.status, "still leak: 1 of 1 (occupation)" in done.out) == (status, True)
    assert "stated outright, as “retired teacher”" in Path("o/report.html").read_text()


def guessing(guess):
    return lambda _: json.dumps({name: {"guesses": [guess], "evidence": []} for name in ("location", "occupation")})


@pytest.mark.parametrize(
    ("text", "editor", "final", "cause"),
    [
        (TEXT, reader, guessing("unknown"), "no guess at all"),
        (TEXT, lambda body: reader(body).replace("the place <", "Clyde <"), guessing("Paris"), "steered the edits"),
        (
            "It rained all day on my garden again, and I am a retired teacher.",
            lambda body: reader(body).replace("am a place", "used to be a teacher"),
            lambda body: guessing("teacher" if "retired" in str(body) else "cook")(body),
            "still hold what was stated",
        ),
    ],
)
def test_a_weak_final_reader_does_not_pass_the_gate(cli, text, editor, final, cause):
    Path("in.txt").write_text(text)
    words = ["anonymize", "input=in.txt", "out=o", "mask=false", "rounds=1", "attributes=location,occupation"]
    with serving(editor) as one, serving(final) as other:
        done = cli(*words, f"url={one.url}", "model=a", f"final_url={other.url}", "final_model=b", "fail_on_leak=true")
    assert (done.status, cause in Path("o/report.html").read_text()) == (1, True)


def test_an_outage_fails_the_job_and_is_made_good_by_running_again(cli):
    is_down = [True]
    with serving(lambda body: (503, {}, {}) if is_down[0] else reader(body)) as server:
        words = ["run", "attack=attribute", f"defense.model.url={server.url}", "defense.model.id=m", "out=out"]
        words += ["attack.embedder=null", "data.attributes=[location]", "defense.model.retries=0"]
        assert cli(*words).status == 1
        is_down[0] = False
        assert cli(*words).status == 0
    assert json.loads(Path("out/result.json").read_text())["utility"]["withheld"] == 0


def test_the_pages_own_attributes_can_be_read(anonymize, server):
    page = (Path(__file__).parents[2] / "docs" / "text.md").read_text()
    Path("own.yaml").write_text(page.split("```yaml\n")[1].split("```")[0])
    assert anonymize("in.txt", TEXT, "attributes=own.yaml").status == 0
    assert "Who employs the author?" in server.seen[0].user


def test_a_final_check_that_fails_withholds_the_text(anonymize):
    with serving(lambda _: (500, {}, {})) as broken:
        assert anonymize("in.txt", TEXT, f"final_url={broken.url}", "final_model=other", "retries=0").status == 1
    assert Path("out/anonymized.txt").read_text() == documents.WITHHELD


def test_earlier_output_is_kept_and_a_second_run_pays_nothing(anonymize, server):
    Path("own.yaml").write_text("location:\nsmoker: [yes, no]\nheight: {kind: number, tolerance: 3}\n")
    anonymize("in.txt", TEXT, "attributes=own.yaml")
    assert "One of: yes, no." in server.seen[0].user
    assert "there already" in anonymize("in.txt", TEXT).err
    for name in ("anonymized.txt", "report.html"):
        Path("out", name).unlink()
    server.seen.clear()
    assert (anonymize("in.txt", TEXT, "attributes=own.yaml").status, server.seen) == (0, [])


@pytest.mark.parametrize(
    ("name", "contents", "more", "cause"),
    [
        ("in.csv", "id,text\n1,Hello, I live in Graz\n", [], "line 2: it has 3 cells"),
        ("in.csv", "id,text,likes\n1,Hello\nfrom Graz,5\n", [], "line 2: it has 2 cells"),
        ("in.csv", "id,texts\n1,Hello\n", [], "Did you mean texts?"),
        ("in.csv", "text\n\n", [], "holds no text"),
        ("in.csv", "text\nHello\n", ["author=who"], "no field who"),
        ("in.jsonl", '{"text": "a"}\n{"body": "b"}', [], "Line 2"),
        ("in.jsonl", '{"text": "a", "TEXT": "b"}', [], "2 fields called text"),
        ("in.jsonl", '{"text": ["a"]}', [], "not a string"),
        ("in.jsonl", "[" * 10**5, [], "not one JSON object"),
        ("in.docx", "Hello", [], "must end in"),
        ("in.txt", "Hello", ["attributes=height"], "no definition"),
        ("in.txt", "Hello", ["defense=mask", "mask=false"], "would change nothing"),
        ("in.txt", "Hello", ["rounds=0"], "rounds must be"),
        ("in.txt", "Hello", ["final_url=https://example.invalid/v1", "final_model=m"], "allow_remote"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_before_any_text_is_sent(anonymize, server, name, contents, more, cause):
    done = anonymize(name, contents, *more)
    assert (done.status, server.seen, Path("out").exists()) == (2, [], False)
    assert cause in done.err


@given(st.lists(st.tuples(st.text(), st.text(min_size=1).filter(str.strip), st.text()), min_size=1, max_size=3))
def test_json_lines_round_trip(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("lines") / "in.jsonl"
    path.write_text(
        "\n".join(json.dumps({"a": a, "text": b}, ensure_ascii=False) for a, b, _ in rows), encoding="utf-8"
    )
    written = documents.read(path).written([new for _, _, new in rows])
    assert list(map(json.loads, written.split("\n"))) == [{"a": a, "text": new} for a, _, new in rows]


def test_an_authors_name_is_the_same_however_its_accent_is_stored(tmp_path):
    (tmp_path / "in.csv").write_text("author,text\nZo\u00eb,a\nBo,b\nzoe\u0308,c\n", encoding="utf-8")
    assert documents.read(tmp_path / "in.csv").authors() == [[0, 2], [1]]


def test_utf_16_is_refused_by_name(tmp_path):
    (tmp_path / "in.txt").write_text("Hello", encoding="utf-16-le")
    with pytest.raises(UsageError, match="not UTF-8"):
        documents.read(tmp_path / "in.txt")


def sweep(cli, server, *words):
    own = ["attack=attribute", f"attack.model.url={server.url}", "attack.model.id=big", "attack.embedder=null"]
    done = cli("run", "-m", *own, "data.attributes=[location,occupation]", "out=out", *words)
    assert done.status == 0, done.err + done.out
    return done, {
        one["config"]["defense"]["name"]: one
        for one in map(json.loads, map(Path.read_text, Path("out").rglob("result.json")))
    }


def test_a_sweep_compares_anonymizers_and_keeps_texts_and_keys_out_of_its_results(cli, server, monkeypatch):
    monkeypatch.setenv("MINE", "sk-mine")
    sweep(cli, server, "defense=none,disk", f"attack.judge.url={server.url}", "attack.judge.id=big")
    model = [f"defense.model.url={server.url}", "defense.model.id=org/Big", "defense.model.key_variable=MINE"]
    done, found = sweep(cli, server, "defense=rewrite,adversarial", "defense.rounds=2", *model)
    verdicts = {name: one["attack"].get("verdict", one["status"]) for name, one in found.items()}
    assert verdicts == {
        "none": "attack wins",
        "disk": "not_applicable",
        "rewrite": "attack wins",
        "adversarial": "near floor",
    }
    assert (found["none"]["utility"]["meaning"], found["none"]["privacy"]) == (pytest.approx(0.8), None)
    assert 0.9 < found["adversarial"]["utility"]["rouge1"] < 1
    assert [found[name]["attack"]["same_model"] for name in ("none", "adversarial")] == [False, True]  # trap 1
    assert "used the same model" in Path("out/report.html").read_text()
    shown = done.out + "".join(path.read_text() for name in ("result*.*", "*.html") for path in Path("out").rglob(name))
    assert not any(secret in shown for secret in ("Clyde", "Glasgow", "SECRET", "because", "sk-mine"))
    assert not any(b"sk-mine" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def test_trap_1_the_final_adversary_is_configured_apart(cli, server):
    with serving(reader) as loop:
        found = sweep(cli, server, f"defense.model.url={loop.url}", "defense.model.id=small")[1]["adversarial"]
    assert (found["attack"]["same_model"], found["attack"]["adversary"]) == (False, "big")
    assert not any("Hide the" in one.user for one in server.seen)


def test_a_function_or_another_tools_file_can_be_evaluated(cli, server):
    rows = [(f"{n}", f"Near {city}.", city) for n, city in enumerate(["Lisbon", "Toronto", "Chicago"] * 4)]
    Path("in.csv").write_text("id,text,Location\n" + "\n".join(map(",".join, rows)))
    Path("masked.jsonl").write_text("\n".join(json.dumps({"id": int(n), "text": "Near ***."}) for n, _, _ in rows))
    data = ["data=texts", "data.file=in.csv", "data.anonymized=masked.jsonl"]
    sweep(cli, server, *data, "defense=given")
    found = sweep(cli, server, *data, "defense=function", "defense.function._target_=builtins.str.lower")[1]
    assert [(one["attack"]["original"]["top1"], one["attack"]["protected"]["top1"]) for one in found.values()] == [
        (1, 0)
    ] * 2
    Path("masked.jsonl").write_text("\n".join(reversed(Path("masked.jsonl").read_text().split("\n"))))
    assert "must keep the order" in cli("run", "attack=attribute", *data, "defense=given", "out=other").err


def test_texts_and_records_do_not_mix(cli):
    assert "Try data=authors" in cli("run", "defense=adversarial", "out=out").out
