"""The docs' code runs, their commands compose, and their links lead somewhere."""

import re
import shlex
import warnings
from pathlib import Path

import pytest
import torch
from support import memory
from support.loops import Loop, mlp
from support.servers import reader, serving

from privacy import DiSK, Report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page, kind="python"):
    return re.findall(rf"```{kind}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def first_snippet(page):
    return snippets(page)[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (target, anchor)


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/accounting.md", "docs/memorization.md", "docs/nodes.md", "docs/tables.md", "docs/teachers.md"],
)
def test_commands_to_account_run_and_those_to_train_compose(page, tmp_path, monkeypatch):
    from privarena.cli import main

    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line, comments=True)[1:] for block in snippets(page, "sh") for line in block.splitlines()]
    chosen = [words + ["--cfg"] * (words[0] == "run") for words in commands if words[0] in ("run", "account")]
    assert {main(words) for words in chosen} == {0}


def names_of(loop):
    return vars(loop) | {"F": torch.nn.functional}


def test_the_engine_pages_fragments_step_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    closure, _, split, resume = snippets("docs/engine.md")
    loop = Loop.of(mlp(), noise_multiplier=1.0, denoiser=DiSK(0.7, 0.5))
    exec(closure, names_of(loop) | dict(zip("xy", next(iter(loop.loader)), strict=True)))
    exec(split + resume, names := names_of(Loop.of(mlp(), noise_multiplier=1.0, engine=loop.engine)))
    assert (names["epoch"], len(loop.engine.accountant.history)) == (3, 2)


@pytest.mark.filterwarnings("error")
def test_the_patterns_pages_loops_train():
    case, generator = mlp(), torch.nn.Linear(8, 5)
    case.records, before = [(x.float(), y) for x, y in case.records], generator.weight.clone()
    case.model.float()
    names = names_of(loop := Loop.of(case, batch_size=6, noise_multiplier=1.0)) | {"torch": torch}
    names |= dict(zip(["public_x", "public_y"], case.collate(case.records), strict=True))
    names |= {"generator": generator, "generator_optimizer": torch.optim.SGD(generator.parameters(), 0.1)}
    penalty, public, gan = snippets("docs/patterns.md")
    exec(
        penalty + public,
        names | {"engine": loop.engine, "server_weights": [one.detach() + 1 for one in loop.model.parameters()]},
    )
    case.model = mlp().model.float()
    exec(gan, names | vars(Loop.of(case, batch_size=6, noise_multiplier=1.0, engine=loop.engine)))
    assert loop.engine.accountant.history == [(1.0, 0.5, 2)] * 2
    assert not generator.weight.equal(before)


def test_the_accounting_pages_ledger_holds_its_charges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(first_snippet("docs/accounting.md"), names := {})
    assert 1 < names["engine"].get_epsilon(1e-5) < 8


def test_the_memorization_pages_code_finds_and_unlearns(capsys):
    run, words = memory.trained(), memory.tokenizer()
    texts = {"trained_on": run.members, "never_trained_on": run.controls, "other_texts": run.clean}
    names = {name: words.batch_decode(ids) for name, ids in texts.items()}
    names |= {"model": run.model, "tokenizer": words, "before_training": run.before}
    exec(first_snippet("docs/memorization.md"), names)
    assert capsys.readouterr().out.startswith("1.0 0.0 1.0")
    assert names["extract"](names["model"], run.members, run.controls, prefix=8).extracted < 0.2


def test_the_readme_loop_trains_and_spends_its_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(first_snippet("README.md"), names := {})
    assert 2.94 <= names["engine"].get_epsilon(1e-5) <= 3
    assert (names["model"](names["features"]).argmax(1) == (names["features"][:, 0] > 0)).float().mean() > 0.9
    assert all(words in (tmp_path / "privacy.html").read_text() for words in ("ε = 3", "by construction"))


def test_the_steps_pages_code_trains_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        case = mlp(40)
        names = {"model": case.model, "loader": torch.utils.data.DataLoader(case.records, 10), "torch": torch}
        names |= {"F": torch.nn.functional, "optimizer": torch.optim.Adam(case.model.parameters()), "Path": Path}
        with warnings.catch_warnings(action="ignore"):  # the second run finds that the first has finished
            exec("from privacy import *\n" + first_snippet("docs/steps.md"), names)
        assert 2.94 <= names["engine"].get_epsilon(1e-5) <= 3
        assert (names["steps"].total, len(names["steps"])) == (40, 0)


def test_the_steps_pages_code_stops_early_and_is_charged_in_full():
    features = torch.randn(2000, 5)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(features, (features[:, 0] > 0).long()), 200)
    names = {"model": torch.nn.Linear(5, 2), "loader": loader, "loss": torch.nn.functional.cross_entropy}
    exec("from privacy import *\n" + snippets("docs/steps.md")[1].replace("< 0.2", "< 0.5"), names)
    assert len(names["steps"]) > 0
    assert "weren't taken" in " ".join(str(Report(names["steps"]._run.ledger, 1e-5)).split())


def test_the_graph_pages_code_recovers_its_graph(capsys):
    exec("".join(snippets("docs/graphs.md")).replace("time_limit=10", "time_limit=120"), {})
    assert capsys.readouterr().out == "solved True\n" * 2


def test_the_nodes_pages_code_beats_its_floor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("".join(snippets("docs/nodes.md")), names := {})
    with_edges, floor, epsilon = map(float, capsys.readouterr().out.split())
    assert (with_edges > floor + 0.1, epsilon, names["model"].report.epsilon) == (True, 4, 8)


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


def test_the_audit_of_an_existing_model_finds_its_leak(capsys):
    exec(first_snippet("docs/existing.md"), {})
    assert capsys.readouterr().out.startswith("attack wins")


def test_the_loop_tutorial_trains_three_ways(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(snippets("docs/tutorial-loop.md")), names := {})
    assert {one.status for one in names["report"].assumptions[:3]} == {"checked"}
    printed = capsys.readouterr().out
    assert [float(one) > 0.75 for one in re.findall(r"accuracy ([\d.]+)", printed)] == [True] * 3
    assert all(words in printed for words in ("by construction", "problems: []", "by testing"))


@pytest.mark.parametrize(("name", "statuses"), [("audit", [0, 1]), ("table", [0, 0, 0])])
def test_a_tutorials_commands_run_on_its_file(name, statuses, tmp_path, monkeypatch, capsys):
    from privarena.cli import main

    monkeypatch.chdir(tmp_path)
    exec(first_snippet(page := f"docs/tutorial-{name}.md"), {})
    for line, status in zip(snippets(page, "sh"), statuses, strict=True):
        named = re.findall(r"Its release: (\S+)", capsys.readouterr().out)
        words = shlex.split(line.replace("RELEASE", "".join(named)).replace("epsilon=1,3", "epsilon=1 epochs=2"))
        assert main(words[1:]) == status


def test_the_teacher_pages_code_labels_its_queries():
    exec(first_snippet("docs/teachers.md"), names := {})
    assert (names["labels"] == (names["public"][:, 0] > 0)).mean() > 0.7


def test_the_audit_pages_code_finds_an_honest_run_consistent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop, (canaries, labels) = Loop.of(mlp(), noise_multiplier=1.0), mlp().collate(mlp(100).records)
    loop.step()
    names = names_of(loop) | {"canaries": canaries, "canary_labels": labels, "included": torch.arange(100) % 2 == 0}
    gradients, one_run = snippets("docs/audits.md")
    exec(gradients, names)
    assert 0.5 < names["audit"].mu <= 1.05
    exec(one_run, names)
    assert names["audit"].epsilon(1e-5) < 1


def test_the_runs_pages_python_call_gives_a_table_and_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippets("docs/runs.md")[1].replace("epsilon=8", "epsilon=8, epochs=2"), names := {})
    assert list(names["sweep"].table.defense) == ["none", "disk"]
    assert 7.9 < names["sweep"].privacy_report(names["result"]).epsilon <= 8
