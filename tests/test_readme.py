import re
from pathlib import Path

from support.servers import reader, serving


def first_snippet(page):
    return re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.DOTALL)[1]


def test_the_readme_loop_trains_and_spends_its_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(first_snippet("README.md"), names := {})
    assert 2.94 <= names["engine"].get_epsilon(1e-5) <= 3
    assert (names["model"](names["features"]).argmax(1) == (names["features"][:, 0] > 0)).float().mean() > 0.9
    assert "ε = 3" in (tmp_path / "privacy.html").read_text()


def test_the_graph_pages_code_recovers_its_graph(capsys):
    exec(first_snippet("docs/graphs.md").replace("time_limit=10", "time_limit=120"), {})
    assert capsys.readouterr().out == "solved True\n"


def test_the_synthetic_pages_code_draws_fair_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(first_snippet("docs/synthetic.md"), names := {})
    assert 0.4 < (names["rows"].sex == "F").mean() < 0.6


def test_the_text_pages_code_hides_its_city(capsys):
    with serving(reader) as server:
        exec(first_snippet("docs/text.md").replace("http://localhost:11434/v1", server.url), {})
    assert capsys.readouterr().out.splitlines() == ["no_evidence ('I walk along the place every morning.',)", "1.0 0.0"]


def test_the_runs_pages_attacks_all_win(capsys):
    exec(first_snippet("docs/runs.md"), {})
    assert [float(auc) > 0.8 for auc in capsys.readouterr().out.split()] == [True] * 3


def test_the_teacher_pages_code_labels_its_queries():
    exec(first_snippet("docs/teachers.md"), names := {})
    assert (names["labels"] == (names["public"][:, 0] > 0)).mean() > 0.7
