import re
from pathlib import Path


def test_the_readme_loop_trains_and_spends_its_target(tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert 2.94 <= names["engine"].get_epsilon(1e-5) <= 3
    assert (names["model"](names["features"]).argmax(1) == (names["features"][:, 0] > 0)).float().mean() > 0.9
    assert "ε = 3" in (tmp_path / "privacy.html").read_text()


def test_the_graph_pages_code_recovers_its_graph(capsys):
    page = (Path(__file__).parents[1] / "docs" / "graphs.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("time_limit=10", "time_limit=120"), {})
    assert capsys.readouterr().out == "solved True\n"
