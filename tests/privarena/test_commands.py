"""What all commands share: the grammar of their keys, the layout of their help, and their exit statuses."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from privarena.cli import main
from privarena.commands import arguments
from privarena.commands._help import COMMANDS
from privarena.reports import tables

PLAIN = [name for name in COMMANDS if name != "run"]


def leaves(capsys, *words):
    with pytest.raises(SystemExit) as caught:
        main(words)
    return caught.value.code, "".join(capsys.readouterr())


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_one_layout_and_fits_the_terminal(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, text = leaves(capsys, command, "--help")
    assert (status, text) == leaves(capsys, "help", command)
    assert re.findall(r"^(\w[a-z ]+):", text, re.M) == ["usage", "options", "keys", "notes", "exit status", "examples"]
    assert (status, "keys:\n  needed " in text) == (0, True)
    assert max(map(len, text.partition("examples:")[0].splitlines())) <= 80


@pytest.mark.parametrize("command", PLAIN)
def test_the_help_lists_every_key_and_its_examples_are_read(command):
    kinds = import_module(f"privarena.commands.{command}")._KINDS
    listed = set(re.findall(r"(\w+)=", str(COMMANDS[command].keys)))
    for key in (key for keys in kinds.values() for key in keys):
        assert listed & {key, arguments.OTHER_NAME.get(key)}, key
    for example in COMMANDS[command].examples:
        words = [word for word in example.split() if "=" in word and not word.startswith("given.")]
        assert len(arguments.settings(words, kinds, command)) == len(words)


@pytest.mark.parametrize("command", COMMANDS)
def test_mistakes_get_the_same_answer_from_every_command(command, cli, capsys):
    folder = ["."] * (command == "report")
    done = cli(command, *folder, "nonsense=1")
    assert (done.status, done.err.startswith("privarena: Unknown key nonsense."), done.out) == (2, True, "")
    assert "Expected KEY=VALUE; got 'nonsense'." in cli(command, *folder, "nonsense").err
    status, text = leaves(capsys, command, "--batch-size=3")
    assert (status, "no dashes, as in batch_size=3" in text) == (2, True)
    assert not any(Path().iterdir())


def test_no_command_or_a_misspelt_one(capsys):
    assert all(name in leaves(capsys)[1] for name in COMMANDS)
    status, text = leaves(capsys, "synthesise")
    assert (status, "Did you mean synthesize?" in text) == (2, True)


def test_a_run_takes_the_other_commands_names_and_lists(cli):
    own = ["data.file=a (1).csv", "data.label=y", "data.drop=[a,b]", "epsilon=2", "delta=1e-6"]
    theirs = ["input=a (1).csv", "label=y", "drop=a,b", "target_epsilon=2", "target_delta=1e-6"]
    first, second = (cli("run", "--cfg", "data=table", "out=o", *words).out for words in (own, theirs))
    assert (first, yaml.safe_load(first)["data"]["drop"]) == (second, ["a", "b"])
    assert "---" in cli("run", "-m", "--cfg", "data=table", "data.drop=a,b").out  # still a sweep over the two


def test_a_users_own_key_is_not_renamed(cli):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text("# @package _global_\nlabel: first\n")
    assert "\nlabel: second" in cli("run", "--cfg", "-cd", "mine", "experiment=own", "label=second").out


def test_the_other_commands_take_a_runs_names_and_lists(cli):
    kinds = {arguments.number: ["target_epsilon", "delta"], arguments.word: ["input"], arguments.names: ["drop"]}
    expected = {"target_epsilon": 2, "delta": 0.1, "input": "a", "drop": ["a", "b"]}
    assert arguments.settings(["epsilon=2", "target_delta=.1", "data.file=a", "data.drop=[a,b]"], kinds, "") == expected
    assert "one value" in cli("account", "epsilon=1", "target_epsilon=2").err
    assert "Did you mean epsilon?" in cli("account", "epsilom=1").err


@pytest.mark.parametrize("words", ["out=o=1", "o=1", "max_epsilon=1 o=1", "max_epsilon=1 out=o=1"])
def test_a_reports_folder_may_stand_anywhere(cli, words):
    Path("o=1").mkdir()
    assert cli("report", *words.split()).err.startswith("privarena: o=1 holds no result.json")


def test_a_report_is_written_nowhere_else(cli):
    assert "Leave out= out" in cli("report", "o", "out=p").err


@pytest.mark.parametrize("words", ["report .", "audit out=o"])
def test_both_gates_refuse_the_same_values(cli, words):
    assert "max_success is a fraction from 0 to 1" in cli(*words.split(), "max_success=10").err
    assert "gate must be one of" in cli(*words.split(), "gate=true").err


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_run_that_measures_nothing_does_not_succeed(cli, sweep):
    done = cli("run", *sweep, "data=breast_cancer", "defense=pfguard", "attack=loss", "out=o")
    assert (done.status, "no job was applicable. The attack reads a release of" in done.err) == (2, True)


def test_an_audit_draws_its_page_once(cli, monkeypatch):
    drawn, chances = [], np.random.default_rng(0).uniform(0.1, 0.9, 200)
    monkeypatch.setattr("privarena.reports.page.page", lambda *parts: drawn.append(parts) or "")
    rows = {"y": [0, 1] * 100, "m": [1, 1, 0, 0] * 50, "p_0": chances, "p_1": 1 - chances}
    pd.DataFrame(rows).to_csv("p.csv", index=False)
    done = cli("audit", "predictions=p.csv", "label=y", "member=m", "max_success=1", "out=o")
    assert (done.status, len(drawn), "The gate passes." in done.out) == (0, 1, True)


@pytest.mark.parametrize(("width", "count", "is_one_line"), [(240, 1, True), (105, 1, False), (80, 2, False)])
def test_a_terminal_table_breaks_no_word_and_no_figure(width, count, is_one_line, capsys):
    line = {"data": "a", "model": "–", "attack": "loss", "seed": "", "δ": "–", "defense": "as given"}
    line |= {"accuracy": "81.5%", "AUC ordinary": "0.714", "AUC most exposed": "0.728 (class No)"}
    line |= {"TPR at 1%": "12.0% (9.1–15.2)", "calibration error": "0.020", "verdict": "attack wins"}
    made = tables._tables([line], width)
    tables.Console(width=width).print(*made)
    shown = capsys.readouterr().out
    assert (len(made), shown.count("as given"), "calibration error" in shown) == (count, count, is_one_line)
    assert all(words in shown for words in [*[*line.values()][5:], "AUC most exposed", "calibration", "ordinary"])
