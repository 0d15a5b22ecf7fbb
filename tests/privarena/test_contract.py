"""What the runner relies on, of every shipped defense and attack."""

import gc
import json
from dataclasses import replace
from importlib.resources import files

import pytest
import torch
from support.servers import reader, serving

from privarena.api import Attack, AttackResult, Defense, Outcome, Release, Stored
from privarena.data.records import Source
from privarena.data.split import Data
from privarena.reports import kinds
from privarena.runner import builder, overrides
from privarena.tasks.nodes import NodeTask
from privarena.tasks.text import TextTask

DIGITS = "epochs=1 data.train_size=300"
GRAPHS = "data=nci model=gcn2 epochs=1 data.train_size=64 batch_size=32 defense=none attack.clients=1"
LANGUAGE = "data=arithmetic epochs=1 data.train_size=64 data.planted=8 batch_size=32"
NODES = "data=social data.task=nodes data.people=120 epochs=1"
TEXTS = "data=authors data.authors=2 data.attributes=[age]"
SERVER = "{0}.model.id=any {0}.model.url={{url}}"
DEFENSES = {
    **dict.fromkeys(["none", "dp_sgd", "disk", "clip", "prune", "quantize"], DIGITS),
    **dict.fromkeys(["pfguard", "pfguard_fair", "pfguard_neither", "pfguard_private"], "data=breast_cancer"),
    **dict.fromkeys(["adversarial", "rewrite"], f"{TEXTS} {SERVER.format('defense')}"),
    "pate": f"{DIGITS} defense.teachers=3 defense.steps=2",
    "unlearn": f"{LANGUAGE} defense.steps=2",
    "edge_dp": NODES,
    "node_dp": f"{NODES} defense.steps=2 defense.hops=1 defense.max_degree=30",
    "function": TEXTS,
    "presidio": f"{TEXTS} defense.function.pipeline={{pipeline}}",
    "given": TEXTS,
}
ATTACKS = {
    **dict.fromkeys(["loss", "lira", "rmia", "quantile", "one_run"], f"{DIGITS} defense=none"),
    "canary": f"{DIGITS} defense=none attack.steps=8",
    "nearest": "data=breast_cancer defense=none epochs=1",
    "density": "data=breast_cancer defense=none epochs=1",
    "column": "data=table data.file={table} data.label=y defense=none epochs=1 attack.sensitive=a",
    "lm_membership": f"{LANGUAGE} defense=none",
    "shadow": "data=breast_cancer defense=none epochs=1 attack.shadows=4",
    "grain": f"{GRAPHS} attack.time_limit=2",
    **dict.fromkeys(["dlg", "tableak"], f"{GRAPHS} attack.steps=2 attack.runs=1"),
    **dict.fromkeys(["link_stealing", "linkteller"], f"{NODES} defense=none model=gcn attack.pairs=5"),
    "canary_edges": f"{NODES} defense=none data.planted=10",
    "extraction": f"{LANGUAGE} defense=none attack.relearn_steps=1",
    "attribute": f"{TEXTS} defense=none {SERVER.format('attack')}",
}


@pytest.fixture(scope="module")
def url():
    with serving(reader) as server:
        yield server.url


def built(words, url, folder):
    builder.forget()
    if "{pipeline}" in words:  # in place of the download
        pytest.importorskip("presidio_analyzer")
        pytest.importorskip("spacy").blank("en").to_disk(folder / "pipeline")
    (folder / "t.csv").write_text("a,b,y\n" + "".join(f"{n % 3},{n},{n % 2}\n" for n in range(200)))
    words = words.format(url=overrides.quote(url), table=folder / "t.csv", pipeline=folder / "pipeline")
    config = overrides.plan(words.split(), False).configs[0]
    return builder.Builder(config | {"out": str(folder)})


def fitted(defense, task, folder):
    folder.mkdir()
    defense.check(task)
    outcome = defense.fit(task, folder)
    assert isinstance(outcome, Outcome)
    json.dumps(vars(outcome), allow_nan=False)
    assert (outcome.privacy is not None) <= (folder / "privacy.json").exists()
    return outcome


def test_every_shipped_part_is_listed_here():
    for group, listed in (("defense", {*DEFENSES}), ("attack", {*ATTACKS, "none"})):
        assert listed == {one.name.removesuffix(".yaml") for one in (files("privarena.conf") / group).iterdir()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DEFENSES)
def test_a_defense_fits_into_its_folder_and_loads_each_kind_that_it_makes(name, url, tmp_path):
    made = built(f"{DEFENSES[name]} defense={name} attack=none", url, tmp_path)
    defense, task = made.defense, made.task
    assert isinstance(defense, Defense)
    assert type(defense).release is Defense.release
    if name == "given":
        task = replace(task, corpus=replace(task.corpus, given=[one.texts for one in task.corpus.authors]))
    elif name == "unlearn":
        fitted(defense.training, task, tmp_path / "trained")
        task = replace(task, release_of=lambda _: Stored(tmp_path / "trained", None, {}, 0.0))
    fitted(defense, task, tmp_path / "release")
    assert all(defense.load(task, tmp_path / "release", kind) for kind in defense.makes if task.accepts(kind))
    assert not defense.presented_as or isinstance(kinds.named(defense.presented_as), kinds.OfRelease)


def reaches_private_data(*roots):
    """Whether a task's split, with its training set, or a corpus with its labels, lies behind one of `roots`."""
    waiting, seen = list(roots), set()
    while waiting:
        if id(one := waiting.pop()) in seen or isinstance(one, type | torch.Tensor | type(gc)) or callable(one):
            waiting += [one.task] if hasattr(one, "task") and id(one) not in seen else []
            seen.add(id(one))
            continue
        seen.add(id(one))
        if isinstance(one, TextTask | NodeTask) or (isinstance(one, Data) and len(one.train)):
            return True
        if (isinstance(one, Source) and len(one.records)) or (
            isinstance(one, Data) and one.held_out is not one.test and len(one.held_out)
        ):
            return True
        waiting += gc.get_referents(one)
    return False


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_guesses_without_the_task_and_gives_a_result_that_can_be_stored(name, url, tmp_path):
    made = built(f"{ATTACKS[name]} attack={name}", url, tmp_path)
    attack, task = made.attack, made.task
    assert isinstance(attack, Attack)
    assert (made.misfit, type(attack).run, type(attack).attempt) == (None, Attack.run, Attack.attempt)
    attack.check(task)
    fitted(made.defense, task, tmp_path / "release")
    task = task.as_released(tmp_path / "release")
    content = made.defense.load(task, tmp_path / "release", attack.reads)
    release = Release(attack.reads, content, None, made.remake("hash", tmp_path / "references", task))
    knowledge = attack.side_knowledge(release, task)
    assert reaches_private_data(task)
    assert not reaches_private_data(release, knowledge)
    result = attack.score(attack.guess(release, knowledge), task)
    assert isinstance(result, AttackResult)
    assert type(kinds.named(result.kind)) is not kinds.Kind
    assert result.audit or json.dumps(result.metrics, allow_nan=False) != "{}"
