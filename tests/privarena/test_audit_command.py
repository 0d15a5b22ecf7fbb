"""`privarena audit`: each attack wins where there is a leak, and each trap is avoided."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from scipy.stats import norm
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression

import privarena
from attacks.membership import lira_attack, loss_attack, reference_splits, score_membership
from attacks.membership.language import Reading, language_attacks, reading, token_quantile_attack
from privacy.sequences import PAD
from privarena import UsageError
from privarena.auditing import columns
from privarena.data.tables import table_of

KEYS = {"label": "y", "member": "member"}


def people(count=600, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(count, 4)).round(3), columns=list("abcd"))
    table["sex"] = random.integers(2, size=count)
    return table, pd.Series(np.where(random.random(count) < expit(table.a - 1.8), "yes", "no"), name="y")


def forest(x, y):
    return RandomForestClassifier(20, random_state=0).fit(x, y)


def predictions(train=forest, count=600, seed=0):
    x, y = people(count, seed)
    member = np.arange(count) % 2 == 0
    chances = train(x[member], y[member]).predict_proba(x)
    return x.assign(y=y, member=member, p_no=chances[:, 0], p_yes=chances[:, 1])


def linear(x, y):
    return LogisticRegression().fit(x, y)


def test_a_file_of_a_forests_predictions_gives_a_report_a_verdict_and_a_gate(cli):
    predictions().assign(who=[f"=p{n}" for n in range(600)]).to_csv("p.csv", sep=";", decimal=",", index=False)
    words = ["audit", "predictions=p.csv", "label=y", "member=member", "group=sex", "id=who"]
    done = cli(*words, "gate=any", "out=out")
    found, page = json.loads(Path("out/result.json").read_text()), Path("out/report.html").read_text()
    assert (done.status, found["attack"]["verdict"], found["privacy"]) == (1, "attack wins", None)
    assert found["attack"]["by_class"]["yes"]["auc"] > 0.9
    assert page.index("By class") < page.index("By group") < page.index("Membership attacks")
    exposed = pd.read_csv("out/exposed.csv")
    assert (exposed["class"][:10] == "yes").all()
    assert exposed.id[0] == f"'=p{exposed.line[0] - 2}"
    assert exposed.id[0][1:] not in page + json.dumps(found) + done.out
    assert [
        cli("report", "out", limit, "gate=any").status
        for limit in ("max_success=0.2", "max_epsilon=9", "max_success=1")
    ] == [1, 1, 0]
    assert "there already" in cli(*words, "out=out").err


def test_no_leak_is_near_chance_and_never_called_safe(cli):
    predictions(linear).to_csv("p.csv", index=False)
    done = cli("audit", "predictions=p.csv", "label=y", "member=member", "gate=any", "out=out")
    said = done.out + Path("out/report.html").read_text()
    assert (done.status, "near chance" in said, "proves nothing" in said, "safe" in said.lower()) == (
        0,
        True,
        True,
        False,
    )


def test_the_choice_among_attacks_and_slices_raises_few_false_alarms():
    verdicts = [
        privarena.audit(predictions=predictions(linear, 160, seed), group="sex", **KEYS).verdict for seed in range(12)
    ]
    assert "attack wins" not in verdicts
    assert verdicts.count("near chance") >= 10  # by luck, one seed has an AUC of 0.65 and one of 0.38


@pytest.mark.parametrize(
    ("count", "auc", "verdict"),
    [(96, 0.63, "inconclusive"), (30, 0.66, "inconclusive"), (96, 0.57, "near chance"), (600, 0.63, "attack wins")],
)
def test_a_sizeable_leak_on_too_few_records_is_inconclusive_and_fails_the_gate(cli, count, auc, verdict):
    others = norm.ppf((np.arange(count) + 0.5) / count)
    logits = np.concatenate([others + np.sqrt(2) * norm.ppf(auc), others])
    table = pd.DataFrame({"y": np.arange(2 * count) % 2, "member": np.arange(2 * count) < count})
    table.assign(logit_1=logits * (2 * table.y - 1)).to_csv("p.csv", index=False)
    done = cli("audit", "predictions=p.csv", "label=y", "member=member", "gate=any", "out=out")
    found = json.loads(Path("out/result.json").read_text())["attack"]
    assert found["auc"] == pytest.approx(auc, abs=0.01)
    assert (found["verdict"], done.status) == (verdict, int(verdict != "near chance"))
    assert ("too few to tell" in (found["reason"] or "")) == (verdict == "inconclusive")


def test_sets_that_differ_are_inconclusive_and_fail_the_gate(tmp_path):
    table = predictions(linear)
    result = privarena.audit(predictions=table.assign(year=table.b + 2 * table.member), out=tmp_path, **KEYS)
    assert (result.verdict, "most of all by year" in result.attack["reason"]) == ("inconclusive", True)
    from privarena.cli import main

    assert main(["report", str(tmp_path), "max_success=1", "gate=any"]) == 1


@pytest.mark.parametrize(
    ("change", "more", "cause"),
    [
        (lambda table: pd.concat([table, table[table.member].assign(member=False)]), {}, "overlap"),
        (lambda table: table.assign(who=table.index // 2), {"id": "who"}, "ids are in both"),
        (lambda table: table[table.member | (table.index < 20)], {}, "Too few non-members"),
        (lambda table: table.drop(columns=["p_no", "p_yes"]), {}, "needs a column p_CLASS"),
        (lambda table: table.assign(p_yes=table.p_yes.where(table.index != 7)), {}, "line 7"),
        (lambda table: table.assign(p_yes=100 * table.p_yes), {}, "from 0 to 1"),
        (lambda table: table.assign(member="maybe"), {}, "one cell is 'maybe'"),
        (lambda table: table, {"base": "gpt2"}, "base= isn't for"),
    ],
)
def test_bad_input_names_its_cause(change, more, cause):
    with pytest.raises(UsageError, match=cause):
        privarena.audit(predictions=change(predictions()), **KEYS, **more)


def test_a_few_shared_rows_are_left_out_and_a_persons_rows_count_once():
    table = predictions(linear, 200)
    result = privarena.audit(predictions=pd.concat([table, table[:6:2].assign(member=False)]), **KEYS)
    assert (result.attack["ordinary"]["members"], "6 records are left out" in result.notes[0]) == (97, True)
    assert any("early stopping" in note for note in result.notes)
    repeated = pd.concat([table.assign(who=table.index)] * 4)
    assert privarena.audit(predictions=repeated, id="who", **KEYS).attack["ordinary"]["members"] == 100


def test_one_probability_and_one_logit_are_read_as_two():
    table = predictions(linear, 200)
    forms = (
        table,
        table.drop(columns="p_no"),
        table.drop(columns=["p_no", "p_yes"]).assign(logit_YES=np.log(table.p_yes / table.p_no)),
    )
    aucs = [privarena.audit(predictions=one, **KEYS).attack["attacks"]["loss"]["auc"] for one in forms]
    assert aucs == pytest.approx(
        [score_membership(np.where(table.y == "yes", table.p_yes, table.p_no), table.member).auc] * 3
    )


def test_saturated_probabilities_give_the_same_attack_however_they_are_passed():
    (x, y), inside = people(300), reference_splits(300, 6)
    member = np.arange(300) < 150
    own, *others = (forest(x[rows], y[rows]).predict_proba(x) for rows in (member, *inside))
    with np.errstate(divide="ignore"):
        forms = [lambda p: p, np.log, lambda p: np.log(p + 1e-300), lambda p: np.log(p + 1e-9), lambda p: p[:, 1]]
        aucs = [score_membership(lira_attack(form(own), y, [*map(form, others)], inside), member).auc for form in forms]
    assert min(aucs) > score_membership(loss_attack(own, y), member).auc + 0.05
    assert np.ptp(aucs) < 0.005


def test_a_model_with_a_function_that_trains_a_class_that_references_lack_and_a_sensitive_column():
    x, y = people(400)
    y[0] = "odd"
    sides = {"members": (x[:200], y[:200]), "non_members": (x[200:], y[200:])}
    found = privarena.audit(
        model=forest(*sides["members"]), train=forest, references=4, sensitive="sex", **sides
    ).attack
    assert {name for name, one in found["attacks"].items() if one["verdict"] == "attack wins"} == {
        "loss",
        "quantile",
        "rmia",
        "lira",
    }
    assert found["rates"]["guessing sex"]["members"] > found["rates"]["guessing sex"]["non_members"]


def test_saved_references_and_a_regression():
    x, _ = people(400)
    y, member = x.a + np.random.default_rng(1).normal(size=400), np.arange(400) < 200

    def table(rows):
        return x.assign(
            y=y, member=rows, prediction=RandomForestRegressor(10, random_state=0).fit(x[rows], y[rows]).predict(x)
        )

    found = privarena.audit(predictions=table(member), references=[*map(table, reference_splits(400, 4))], **KEYS)
    assert [one["verdict"] for one in found.attack["attacks"].values()] == ["attack wins"] * 4
    assert "r2" in found.utility


def test_a_torch_model_a_function_and_attribute_inference():
    random = torch.Generator().manual_seed(0)
    x, y = torch.randn(400, 12, generator=random), torch.randint(5, (400,), generator=random)
    x[:, 0] = 2 * torch.randint(3, (400,), generator=random)
    model = torch.nn.Sequential(torch.nn.Linear(12, 128), torch.nn.ReLU(), torch.nn.Linear(128, 5))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[:200]), y[:200]).backward()
        optimizer.step()
    sides = {"members": (x[:200], y[:200]), "non_members": (x[200:], y[200:])}
    one, other = (
        privarena.audit(model=own, sensitive=0, **sides) for own in (model, lambda rows: model(rows).detach())
    )
    assert (one.verdict, model.training) == ("attack wins", True)
    assert one.attack["auc"] == pytest.approx(other.attack["auc"], abs=0.01)
    assert one.attack["rates"]["guessing 0"]["lead"] > 0.1


def rows(count, seed):
    random = np.random.default_rng(seed)
    table = {"age": (age := random.integers(18, 90, count)), "pay": (age * random.lognormal(6, 0.5, count)).round(2)}
    table |= {name: random.choice(list("ABCDEFGH"), count) for name in ("town", "job", "ward")}
    return pd.DataFrame(table | {"ill": np.where(random.random(count) < age / 120, "yes", "no")})


@pytest.mark.parametrize("generator", ["copies", "blurs", "ignores"])
def test_every_attack_wins_against_a_table_that_copies_and_none_against_a_fresh_one(generator, cli):
    real = rows(400, 0)
    made = {"copies": real, "blurs": real.assign(pay=real.pay + 0.37), "ignores": rows(400, 2)}[generator]
    for name, table in {"real": real, "holdout": rows(400, 1), "synthetic": made.rename(columns=str.upper)}.items():
        table.to_csv(f"{name}.csv", index=False)
    assert (
        cli(
            "audit", *(f"{name}={name}.csv" for name in ("real", "holdout", "synthetic")), "label=ill", "out=out"
        ).status
        == 0
    )
    result, leaks = json.loads(Path("out/result.json").read_text()), generator != "ignores"
    found = result["attack"]
    assert {one["verdict"] for one in (found, *found["attacks"].values())} == {
        "attack wins" if leaks else "near chance"
    }
    leads = [
        found["rates"][name]["lead"] > 0.8
        for name in ("rows that are copied", "rows that are nearly copied", "guessing town")
    ]
    assert leads == [generator == "copies", leaks, leaks]
    assert result["utility"]["detection_auc"] == pytest.approx(0.5, abs=0.08)
    assert "Fidelity of each column" in Path("out/report.html").read_text()


def test_fidelity_names_a_broken_column_and_a_broken_pair_and_columns_must_match():
    given, made = {"real": rows(1500, 0), "holdout": rows(1500, 1)}, rows(1500, 2)
    found = privarena.audit(synthetic=made.assign(town="A"), **given).utility
    assert next(iter(found["distance_by_column"].items())) == ("town", pytest.approx(7 / 8, abs=0.03))
    assert found["detection_auc"] > 0.85
    found = privarena.audit(synthetic=made.assign(age=made.age[::-1].to_numpy()), **given).utility
    assert next(iter(found["distance_by_pair"])) == "age and pay"
    with pytest.raises(UsageError, match=r"lacks job.*drop=job"):
        privarena.audit(synthetic=made.drop(columns="job"), **given)


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    """A tiny base, and that base fine-tuned on 40 random texts, whole and through an adapter."""
    import copy

    from peft import LoraConfig, get_peft_model
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    torch.manual_seed(0)
    folder, ids = tmp_path_factory.mktemp("language"), torch.randint(30, (80, 10))
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(30)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    config = GPT2Config(
        vocab_size=30,
        n_positions=16,
        n_embd=48,
        n_layer=1,
        n_head=2,
        bos_token_id=None,
        eos_token_id=None,
        initializer_range=0.1,
    )
    for part in (base := GPT2LMHeadModel(config).eval(), PreTrainedTokenizerFast(tokenizer_object=words)):
        part.save_pretrained(folder / "base")
    adapted = get_peft_model(copy.deepcopy(base), LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True))
    for name, model in {"whole": base, "adapter": adapted}.items():
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(80):
            optimizer.zero_grad()
            model(ids[:40], labels=ids[:40]).loss.backward()
            optimizer.step()
        model.save_pretrained(folder / name)
    texts = [" ".join(f"w{one}" for one in row) for row in ids.tolist()]
    (folder / "in.txt").write_text("\n".join(texts[:40]))
    pd.DataFrame({"text": texts[40:]}).to_csv(folder / "out.csv", index=False)
    return folder


@pytest.mark.parametrize("name", ["whole", "adapter"])
def test_every_attack_wins_against_a_fine_tuned_language_model(language, name, cli):
    given = {"model": name, "base": "base", "members": "in.txt", "non_members": "out.csv"}
    assert cli("audit", *(f"{key}={language / one}" for key, one in given.items()), "out=out").status == 0
    found = json.loads(Path("out/result.json").read_text())["attack"]
    assert {key: one["verdict"] for key, one in found["attacks"].items()} == dict.fromkeys(
        ["loss", "reference", "ez_mia", "min_k", "quantile"], "attack wins"
    )
    assert (found["verdict"], found["rates"]["writing a text's second half"]["lead"] > 0.5) == ("attack wins", True)


def test_a_reading_is_that_of_each_text_alone(language):
    from transformers import AutoModelForCausalLM

    model, ids = AutoModelForCausalLM.from_pretrained(language / "base"), torch.randint(30, (3, 9))
    ids[0, 4:] = PAD
    found = reading(model, ids)
    for row, own in enumerate(one[one != PAD] for one in ids):
        chances = torch.distributions.Categorical(logits=model(own[None]).logits[0, :-1].detach())
        deviation = (chances.probs * (chances.logits + chances.entropy()[:, None]) ** 2).sum(1).sqrt()
        expected = (chances.log_prob(own[1:]) + chances.entropy()) / deviation
        torch.testing.assert_close(found.standardised[row, : len(own) - 1], expected, atol=1e-3, rtol=1e-3)


def test_the_best_memorised_texts_rank_first():
    logs, every = torch.tensor([[-0.1, -0.1], [-1.0, -1.0], [-1.0, -3.0]]), torch.ones(3, 2, dtype=torch.bool)
    scores = language_attacks(Reading(logs, logs, logs > -0.5, every), Reading(0 * logs - 2, logs, ~every, every))
    assert scores["ez_mia"].argsort().tolist() == [2, 1, 0]


def test_a_learnt_style_is_no_leak_to_the_quantile_attack_and_hides_none():
    torch.manual_seed(0)
    ids, every, member = torch.randint(40, (600, 9)), torch.ones(600, 8, dtype=torch.bool), np.arange(600) < 300
    before, style = -5 - torch.rand(600, 8), 4 * torch.rand(40)[ids[:, 1:]] + 0.1 * torch.randn(600, 8)
    for leak, least, most in ((0, 0.43, 0.57), (0.15, 0.9, 1)):
        after = before + style + leak * torch.from_numpy(member)[:, None]
        readings = (Reading(one, one, ~every, every) for one in (after, before))
        assert least <= score_membership(token_quantile_attack(*readings, ids, ~member), member).auc <= most


def test_a_pickle_is_never_loaded(cli):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    Path("folder").mkdir()
    for name in ("model.pkl", "folder/pytorch_model.bin"):
        Path(name).write_bytes(pickle.dumps(Trap()))
        done = cli("audit", f"model={name.partition('/')[0]}", "base=b", "members=a", "non_members=b", "out=out")
        assert (done.status, "is a pickle" in done.err, Path("ran").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "words",
    [
        "data=table data.file=t.csv data.label=job attack=quantile,column attack.sensitive=town epochs=150 "
        "data.test_size=0.4",
        "data=breast_cancer attack=density epochs=1 data.train_size=100 data.held_out=300",
        "data=arithmetic attack=lm_membership epochs=12 data.train_size=64 data.planted=32 batch_size=32",
    ],
)
def test_the_new_attacks_win_in_sweeps(words, cli):
    rows(500, 0).to_csv("t.csv", index=False)
    assert cli("run", "-m", "defense=none", "baseline=false", *words.split(), "out=out").status == 0
    assert set(pd.read_csv("out/results.csv").verdict) == {"attack wins"}


def test_swapped_sides_and_misnamed_classes_never_pass():
    table = predictions()
    assert privarena.audit(predictions=table.assign(member=~table.member), **KEYS).verdict == "inconclusive"
    shifted = table.assign(y=np.where(table.index % 50, 1, 2)).rename(columns={"p_no": "p_0", "p_yes": "p_1"})
    with pytest.raises(UsageError, match="no column for the class 2, and one for 0"):
        privarena.audit(predictions=shifted, **KEYS)


def test_odd_columns_and_natural_repeats_change_nothing():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.choice(4, (4200, 9), p=[0.6, 0.2, 0.1, 0.1])).add_prefix("x")
    chance = expit(table.x0 - 1.0)
    table = table.assign(p_1=chance, y=1 * (random.random(4200) < chance), member=table.index < 200, p_value=0.9)
    result = privarena.audit(predictions=table.assign(lone=table.x1.where(table.index == 3)), drop="p_value", **KEYS)
    assert (result.verdict, result.attack["ordinary"]["members"]) == ("near chance", 200)


@pytest.mark.parametrize("kind", ["emails", "numbers", "ids"])
def test_copied_identifiers_are_found(kind):
    real, holdout, made = (rows(300, seed).assign(who=range(7 * seed, 10**5, 37)[:300]) for seed in range(3))
    made["who"] = real.who.sample(300, replace=True, random_state=0).to_numpy()
    if kind != "numbers":
        real, holdout, made = (one.assign(who=one.who.astype(str) + "@example.org") for one in (real, holdout, made))
    holdout.loc[: 2 if kind == "emails" else -1, "who"] = "not given" if kind != "numbers" else 0
    result = privarena.audit(real=real, holdout=holdout, synthetic=made, id="who" if kind == "ids" else None)
    assert (result.verdict, result.attack["rates"]["cells of who that are copied"]["lead"] > 0.5) == (
        "attack wins",
        True,
    )


def test_many_rows_of_each_person_make_no_false_rate():
    for seed in range(0, 12, 3):
        real, holdout, made = (
            pd.concat([rows(60, seed + n).assign(who=np.arange(60) + 100 * n)] * 8) for n in range(3)
        )
        found = privarena.audit(real=real, holdout=holdout, synthetic=made, id="who").attack
        assert not any(one["lead"] for one in found["rates"].values())


def test_a_language_model_with_no_base_gets_the_attacks_that_need_none(language):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(language / "base")
    found = privarena.audit(
        model=language / "whole", members=language / "in.txt", non_members=language / "out.csv", tokenizer=tokenizer
    )
    assert (list(found.attack["attacks"]), found.verdict) == (["loss", "min_k"], "attack wins")


def test_a_model_is_given_no_file_since_only_its_owner_knows_the_types_that_it_needs():
    with pytest.raises(UsageError, match=r"members is a file.*as you did for training"):
        privarena.audit(model=len, members="in.csv", non_members="out.csv", label="y", file_encoding="cp1251")


@pytest.mark.parametrize("option", [{"drop": 5}, {"id": 5}])
def test_a_column_of_an_array_that_is_dropped_or_an_id_is_no_feature(option):
    x, y = people(200)
    x = np.column_stack([x, np.arange(200)])  # the row number tells the sides apart
    model, sides = linear(x[:100, :5], y[:100]), {"members": (x[:100], y[:100]), "non_members": (x[100:], y[100:])}
    found = privarena.audit(model=lambda rows: model.predict_proba(rows[:, :5]), **sides, **option)
    assert (found.verdict, found.attack["reason"]) == ("near chance", None)


@pytest.mark.parametrize("drop", ["c,pay [EUR]", "[c, pay [EUR]]", ["c", "pay [EUR]"]])
def test_a_dropped_name_may_end_in_a_bracket(drop):
    assert columns.others(table_of(pd.DataFrame(columns=["a", "pay [EUR]", "c"]), "t"), drop, []) == ["a"]
