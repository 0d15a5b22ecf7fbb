"""TRL's trainers, against a loop over records whose losses are written out."""

import copy
import random
import re
import warnings
from pathlib import Path

import bitsandbytes
import datasets
import peft
import pytest
import torch
import trl
from support import tuning
from support.loops import Case, Loop, Steps, clipped_sum, flat, gradients_alone, labelled, trainable
from support.tuning import COUNT, ONE_STEP
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

from privacy import PrivacyEngine, PrivacyError
from privacy.integrations.trainer import PrivateTrainer

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.xdist_group("trl"),
]
TOGETHER = {"bf16": False, "activation_checkpointing": False}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tuning.save_base(tmp_path_factory.mktemp("base"))


def assert_exact(kind, made, reference, tolerance=1e-3, units=None):
    """The bound is the median norm, so that both the clipped records and the others count."""
    units = units or [[row] for row in tuning.rows(kind)]
    model = made.model
    loss = torch.autocast("cpu", enabled=made.args.bf16)(tuning.loss_of(kind, reference))
    gradients = [torch.autograd.grad(loss(model.train(), unit), trainable(model)) for unit in units]
    gradients = [[part.float() for part in parts] for parts in gradients]
    bound = made._privacy["max_grad_norm"] = float(torch.stack([flat(parts).norm() for parts in gradients]).median())
    before, expected = flat(trainable(model)).float(), clipped_sum(gradients, bound) * COUNT / len(units)
    made.train()
    assert (before - flat(trainable(model)) - expected).norm() < tolerance * expected.norm()
    assert made.engine.accountant.history == [(0.0, 1.0, 1)]
    assert {one.status for one in made.engine.report(1e-5).assumptions[:3]} == {"checked"}


@pytest.mark.parametrize("kind", tuning.KINDS)
@pytest.mark.parametrize("weights", ["all", "lora", "4 bits"])
def test_default_settings_take_the_exact_step(base, tmp_path, kind, weights):
    given = {} if weights == "all" else {"peft_config": tuning.adapters(kind)}
    reference = AutoModelForCausalLM.from_pretrained(base)
    if weights == "4 bits":
        quantized = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
        given["quantization_config"] = quantized
        reference = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantized).train()
    made = tuning.trainer(kind, base, tmp_path, given=given, **ONE_STEP)
    assert (made.args.bf16, made.args.activation_checkpointing) == (True, True)
    assert any(isinstance(one, bitsandbytes.nn.Linear4bit) for one in made.model.modules()) == (weights == "4 bits")
    assert_exact(kind, made, reference, 0.05)
    assert not any(made._metrics["train"].values())  # they would carry no noise


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("sft", {}),
        ("sft", {"pad_to_multiple_of": 8, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}),
        ("sft", {"padding_free": True, "max_length": None}),
        ("dpo", {}),
        ("dpo", {"precompute_ref_log_probs": True}),
        ("reward", {}),
    ],
)
def test_in_float32_the_step_is_exact_and_records_are_computed_together(base, tmp_path, kind, settings):
    made = tuning.trainer(
        kind, base, tmp_path, given={"peft_config": tuning.adapters(kind)}, **ONE_STEP | TOGETHER | settings
    )
    assert_exact(kind, made, AutoModelForCausalLM.from_pretrained(base))
    assert (made.why_slow is None) == (kind != "dpo" and "padding_free" not in settings)


def test_dpo_continues_an_adapter_with_its_first_weights_for_reference(base, tmp_path):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), tuning.adapters("dpo"))
    reference, names = copy.deepcopy(model), [name for name, one in model.named_parameters() if one.requires_grad]
    made = tuning.trainer("dpo", model, tmp_path, **ONE_STEP, **TOGETHER)
    assert_exact("dpo", made, reference)
    assert names == [name for name, one in model.named_parameters() if one.requires_grad]


@pytest.mark.parametrize(
    ("kind", "ids"), [("sft", "author"), ("sft", "listed"), ("dpo", "author"), ("reward", "listed")]
)
def test_user_ids_stay_with_their_rows_when_trl_shuffles_and_drops_some(base, tmp_path, kind, ids):
    rows = tuning.rows(kind)
    too_long = rows[0] | {"prompt": [{"role": "user", "content": "w05 " * 20}], "author": "somebody else"}
    records, settings = [too_long, *rows], {"shuffle_dataset": True} if kind == "sft" else {}
    privacy = {"user_ids": [row["author"] for row in records] if ids == "listed" else ids}
    settings |= ONE_STEP | TOGETHER | {"max_length": 12, "per_device_train_batch_size": 3}
    made = tuning.trainer(kind, base, tmp_path, privacy=privacy, records=records, **settings)
    assert_exact(kind, made, AutoModelForCausalLM.from_pretrained(base), units=[rows[:2], rows[2:4], rows[4:]])


def test_a_column_of_conversations_may_be_the_user_ids(base, tmp_path):
    rows = [row | {"prompt": tuning.rows("dpo")[index % 2]["prompt"]} for index, row in enumerate(tuning.rows("dpo"))]
    settings = ONE_STEP | TOGETHER | {"per_device_train_batch_size": 2}
    made = tuning.trainer("dpo", base, tmp_path, privacy={"user_ids": "prompt"}, records=rows, **settings)
    assert_exact("dpo", made, AutoModelForCausalLM.from_pretrained(base), units=[rows[::2], rows[1::2]])


@pytest.mark.parametrize("precomputes", [False, True])
def test_a_long_pair_leaves_nothing_in_the_reference_model_for_the_others(tmp_path, precomputes):
    """Dynamic RoPE keeps the frequencies of the longest text so far."""
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    base = tuning.save_base(tmp_path / "base", max_position_embeddings=4, rope_parameters=rope)

    def clipped_total(rows):
        settings = {"learning_rate": len(rows), "per_device_train_batch_size": len(rows), "max_grad_norm": 0.01}
        settings["precompute_ref_log_probs"] = precomputes
        made = tuning.trainer("dpo", base, tmp_path, records=rows, **ONE_STEP | TOGETHER | settings)
        before = flat(trainable(made.model))
        made.train()
        return before - flat(trainable(made.model))

    rows = tuning.rows("dpo")[:3]
    long = rows[0] | {"prompt": [{"role": "user", "content": "w05 w09 " * 30}]}
    moved = clipped_total([rows[0], long, *rows[1:]]) - clipped_total(rows)
    assert moved.norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("way", ["after a run without privacy", "in a class of the user's"])
def test_precomputed_values_never_come_from_a_batch_of_pairs(tmp_path, way):
    class Joined(PrivateTrainer, trl.DPOTrainer):
        pass

    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    base = tuning.save_base(tmp_path / "base", max_position_embeddings=4, rope_parameters=rope)
    settings = TOGETHER | {"precompute_ref_log_probs": True, "max_length": None}

    def precomputed(rows):
        datasets.Dataset.from_list(rows).save_to_disk(folder := str(tmp_path / str(len(rows))))
        records, cls = datasets.load_from_disk(folder), Joined
        if way == "after a run without privacy":
            trl.DPOTrainer(base, args=trl.DPOConfig(str(tmp_path), use_cpu=True, **settings), train_dataset=records)
            cls = None
        made = tuning.trainer("dpo", base, tmp_path, records=records, cls=cls, **settings)
        return made.train_dataset["ref_chosen_logps"][:]

    rows = tuning.rows("dpo")[:2]
    long = rows[0] | {"prompt": [{"role": "user", "content": "w05 w09 " * 30}]}
    assert precomputed([long, *rows])[1:] == precomputed(rows)


def test_a_formatting_functions_draws_dont_follow_from_the_seed_and_a_records_place(base, tmp_path):
    def formatted(row):
        return f"{random.random()} {torch.rand((), dtype=torch.float64)}"

    def draws():
        records, given = [{"number": index} for index in range(COUNT)], {"formatting_func": formatted}
        made = tuning.trainer("sft", base, tmp_path, records=records, given=given, **TOGETHER)
        return {draw for text in made.train_dataset["text"] for draw in text.split()}

    assert draws().isdisjoint(draws())


def test_a_collators_shift_labels_are_the_targets_as_in_trl(base, tmp_path):
    def collate(records):
        ids, labels = (torch.tensor([one[name] for one in records]) for name in ("input_ids", "labels"))
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids, "shift_labels": shifted}

    made = tuning.trainer("sft", base, tmp_path, given={"data_collator": collate}, **ONE_STEP | TOGETHER)
    with warnings.catch_warnings(action="error", category=FutureWarning):  # nor is a deprecated name read
        assert_exact("sft", made, None)
    assert made.why_slow is None


def test_an_optimizer_with_modes_is_put_in_training_mode_as_by_the_trainer(base, tmp_path):
    class ScheduleFree(torch.optim.SGD):
        def train(self):
            self.param_groups[0]["lr"] = float(COUNT)

    given = {"optimizer_cls_and_kwargs": (ScheduleFree, {"lr": 0.0}), "peft_config": tuning.adapters("sft")}
    assert_exact("sft", tuning.trainer("sft", base, tmp_path, given=given, **ONE_STEP | TOGETHER), None)


def test_rows_that_are_repeated_after_the_trainer_was_built_are_refused(base, tmp_path):
    made = tuning.trainer("sft", base, tmp_path, **ONE_STEP | TOGETHER)
    made.train_dataset = made.train_dataset.select([0] * COUNT)
    with pytest.raises(PrivacyError, match="more than once"):
        made.train()


def test_oversampled_rows_are_refused_unless_they_are_numbered(base, tmp_path):
    rows = datasets.Dataset.from_list(tuning.rows("sft")).add_column("number", [*range(COUNT)])
    mixed = datasets.interleave_datasets([rows.take(5), rows.skip(5)], stopping_strategy="all_exhausted")
    with pytest.raises(PrivacyError, match="more than once"):
        tuning.trainer("sft", base, tmp_path, records=mixed)
    for records, ids in ((mixed, "number"), (rows.shuffle(0), None)):
        made = tuning.trainer("sft", base, tmp_path, records=records, privacy={"user_ids": ids}, **ONE_STEP | TOGETHER)
        assert_exact("sft", made, None)


def test_user_ids_that_fit_no_column_or_row_are_refused(base, tmp_path):
    with pytest.raises(PrivacyError, match="names the column 'writer'"):
        tuning.trainer("sft", base, tmp_path, privacy={"user_ids": "writer"}).train()
    with pytest.raises(PrivacyError, match="each of the 6 records"):
        tuning.trainer("sft", base, tmp_path, privacy={"user_ids": [1, 2]})


class MixedByHand(PrivateTrainer, trl.SFTTrainer):
    pass


@pytest.mark.parametrize(("cls", "strategy"), [(None, "bfd"), (None, "bfd_split"), (MixedByHand, "wrapped")])
def test_packing_is_refused(base, tmp_path, cls, strategy):
    made = tuning.trainer("sft", base, tmp_path, cls=cls, packing=True, packing_strategy=strategy, max_length=16)
    with pytest.raises(PrivacyError, match="packing=False"):
        made.train()


def test_a_packed_data_set_is_refused_unless_each_pack_is_one_users(base, tmp_path):
    texts = datasets.Dataset.from_dict({"input_ids": [[3, 4, 5, 1]] * 12})
    packs = [row | {"author": index} for index, row in enumerate(trl.pack_dataset(texts, 8))]
    with pytest.raises(PrivacyError, match="seq_lengths"):
        tuning.trainer("sft", base, tmp_path, records=packs).train()
    made = tuning.trainer("sft", base, tmp_path, records=packs, privacy={"user_ids": "author"}, max_steps=1)
    assert made.train().global_step == 1


def test_pieces_of_texts_are_refused_though_each_fills_a_pack(base, tmp_path):
    pieces = trl.pack_dataset(datasets.Dataset.from_dict({"input_ids": [[3] * 13] * 3}), 8, "bfd_split")
    assert [*map(len, pieces["seq_lengths"])] == [1] * 6
    with pytest.raises(PrivacyError, match="seq_lengths"):
        tuning.trainer("sft", base, tmp_path, records=pieces).train()


def test_trainers_and_losses_that_compare_records_are_refused(base, tmp_path):
    class PairsEachRowWithTheNext(PrivateTrainer, trl.KTOTrainer):
        pass

    with pytest.raises(PrivacyError, match="KTOTrainer isn't known to keep records apart"):
        PairsEachRowWithTheNext(base, privacy={"noise_multiplier": 1.0})
    with pytest.raises(PrivacyError, match="'aot' sorts the pairs"):
        tuning.trainer("dpo", base, tmp_path, loss_type="aot")


def test_a_masking_collators_seed_doesnt_tie_records_together(base, tmp_path):
    """With the noise seeded, a record's masks follow from its place. So a change to the first moves no other's."""
    collator = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(base, mask_token="w02"), seed=42)
    rows = [{"input_ids": ids} for ids in torch.randint(3, 30, (COUNT, 24)).tolist()]

    def clipped_total(rows):
        model = AutoModelForCausalLM.from_pretrained(base)
        args = TrainingArguments(str(tmp_path), per_device_train_batch_size=COUNT, use_cpu=True, **ONE_STEP)
        before, privacy = flat(trainable(model)), {"noise_multiplier": 0.0, "insecure_noise_seed": 0}
        PrivateTrainer(model, args, copy.copy(collator), rows, privacy=privacy).train()
        return before - flat(trainable(model))

    assert (clipped_total(rows) - clipped_total([{"input_ids": [3] * 7}, *rows[1:]])).norm() <= 2 * 0.1


def test_a_4_bit_run_evaluates_resumes_and_shares_its_budget_with_the_next_stage(base, tmp_path):
    def start():
        given = {"peft_config": tuning.adapters("sft"), "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
        given["eval_dataset"] = datasets.Dataset.from_list(tuning.rows("sft"))
        settings = {
            "max_steps": 2,
            "save_strategy": "steps",
            "save_steps": 1,
            "eval_strategy": "steps",
            "eval_steps": 1,
        }
        return tuning.trainer("sft", base, tmp_path, given=given, learning_rate=0.01, bf16=False, **settings)

    (whole := start()).evaluate()  # on some CPUs, this repacks the weights
    whole.train()
    (resumed := start()).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(flat(trainable(resumed.model)), flat(trainable(whole.model)), atol=2e-3, rtol=0)
    first, second = (log["eval_loss"] for log in whole.state.log_history if "eval_loss" in log)
    assert second < first
    assert whole.engine.report(1e-5).assumptions[1].status == "checked"
    tuning.trainer("dpo", resumed.model, tmp_path, given={"engine": resumed.engine}, max_steps=1, bf16=False).train()
    assert sum(steps for *_, steps in resumed.engine.accountant.history) == 3


@pytest.mark.parametrize("name", ["adamw_bnb_8bit", "paged_adamw_32bit"])
def test_an_optimizer_that_runs_no_hooks_on_loading_resumes_with_its_ledger(base, tmp_path, name):
    def start():
        settings = TOGETHER | {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "optim": name}
        return tuning.trainer("sft", base, tmp_path, privacy={"noise_multiplier": 1.0}, **settings)

    (whole := start()).train()
    for checkpoint in ("checkpoint-2", "checkpoint-3"):
        (resumed := start()).train(str(tmp_path / checkpoint))
        assert sum(steps for *_, steps in resumed.engine.accountant.history) == 3
        assert resumed.engine.get_epsilon(1e-5) == whole.engine.get_epsilon(1e-5)


def test_stages_in_separate_scripts_share_a_ledger_file_and_its_unit(base, tmp_path):
    def stage(kind, batch=3, **privacy):
        given, privacy = {"engine": PrivacyEngine(ledger=tmp_path / "ledger.json")}, privacy | {"noise_multiplier": 1.0}
        settings = ONE_STEP | TOGETHER | {"per_device_train_batch_size": batch}
        tuning.trainer(kind, base, tmp_path, privacy=privacy, given=given, **settings).train()

    stage("sft", user_ids="author")
    for mistake, words in (
        ({}, "Give user_ids"),
        ({"user_id": "author"}, "Did you mean 'user_ids'"),
        ({"ledger": "ledger.json"}, r"engine=PrivacyEngine\(ledger="),
        ({"user_ids": "author", "batch": 4}, "the 3 users.*per_device_train_batch_size"),
    ):
        with pytest.raises(PrivacyError, match=words):
            stage("dpo", **mistake)
    stage("dpo", user_ids="author")
    assert PrivacyEngine(ledger=tmp_path / "ledger.json").accountant.history == [(1.0, 1.0, 1)] * 2


@pytest.mark.parametrize("way", ["optimizer", "engine"])
def test_steps_resume_where_they_were_with_an_optimizer_of_bitsandbytes(tmp_path, way):
    def start():
        case = quantized_case()
        optimizer = bitsandbytes.optim.AdamW8bit(trainable(case.model))
        return Steps.of(case, optimizer=optimizer, noise_multiplier=1.0, steps=3)

    first, second, path = start(), start(), tmp_path / "run.pt"
    next(first.steps)
    if way == "engine":
        first.engine.save_checkpoint(path=path, module=first.model, optimizer=first.optimizer)
        second.engine.load_checkpoint(path=path, module=second.model, optimizer=second.optimizer)
    else:
        torch.save(first.optimizer.state_dict(), path)
        with pytest.raises(PrivacyError, match=r"optimizer\.load_state_dict"):
            second.engine.load_checkpoint(path=path, module=second.model)
        second.optimizer.load_state_dict(torch.load(path))
    assert (len(second.steps), second.engine.accountant.history) == (2, [(1.0, 1.0, 1)])


def quantized_case():
    frozen = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.bfloat16, quant_type="nf4").to("cpu")
    model = torch.nn.Sequential(torch.nn.Linear(5, 64), frozen.requires_grad_(False), torch.nn.Linear(64, 3))
    return Case(model, [(x.float(), y) for x, y in labelled(torch.randn(8, 5))])


@pytest.mark.parametrize("loop", [Loop, Steps])
def test_a_checkpoint_restores_4_bit_weights_with_their_scales(tmp_path, loop):
    first, other, inputs = quantized_case(), quantized_case(), torch.randn(4, 5)
    expected, run = clipped_sum(gradients_alone(first), 1.0), loop.of(first)
    assert (run.step() - expected).norm() < 0.02 * expected.norm()
    run.engine.save_checkpoint(path=tmp_path / "run.pt", module=run.model, optimizer=run.optimizer)
    PrivacyEngine().load_checkpoint(path=tmp_path / "run.pt", module=other.model)
    with torch.no_grad():
        assert other.model(inputs).equal(first.model(inputs))


def test_an_8_bit_base_is_refused_for_a_4_bit_one(base, tmp_path):
    given = {"peft_config": tuning.adapters("sft"), "quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    with pytest.raises(PrivacyError, match=r"is in 8 bits.*load_in_4bit=True"):
        tuning.trainer("sft", base, tmp_path, given=given).train()


def test_reentrant_checkpointing_is_refused_rather_than_leaving_adapters_without_gradients(base, tmp_path):
    def start(is_reentrant):
        settings = {"bf16": False, "activation_checkpointing_kwargs": {"use_reentrant": is_reentrant}}
        return tuning.trainer(
            "sft", base, tmp_path, given={"peft_config": tuning.adapters("sft")}, **ONE_STEP | settings
        )

    with pytest.raises(PrivacyError, match="use_reentrant=False"):
        start(True).train()
    assert_exact("sft", made := start(False), None)
    assert "Activation checkpointing is on" in made.why_slow


@pytest.mark.parametrize("ids", [None, "author"])
def test_a_stream_is_refused(base, tmp_path, ids):
    made = tuning.trainer("sft", base, tmp_path, privacy={"user_ids": ids}, max_steps=1)
    made.train_dataset = made.train_dataset.to_iterable_dataset()
    with pytest.raises(PrivacyError, match="IterableDataset"):
        made.train()


def test_listed_user_ids_are_refused_once_their_rows_cant_be_followed(base, tmp_path):
    def start(ids):
        made = tuning.trainer(
            "sft", base, tmp_path, privacy={"user_ids": ids}, max_steps=1, per_device_train_batch_size=3
        )
        made.train_dataset = made.train_dataset.select_columns(["input_ids", "labels", "author"]).shuffle(0)
        return made

    with pytest.raises(PrivacyError, match="Keep the ids in a column"):
        start([0, 0, 1, 1, 2, 2]).train()
    assert start("author").train().global_step == 1


def test_the_fine_tuning_pages_code_spends_its_target(base, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "finetuning.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0].replace("size=64", "size=3, use_cpu=True")
    monkeypatch.chdir(tmp_path)
    names = {"conversations": datasets.Dataset.from_list(tuning.rows("sft"))}
    exec(code.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(base)), names)
    assert 2.94 <= names["trainer"].engine.get_epsilon(1e-5) <= 3
    assert (tmp_path / "outputs" / "adapter" / "adapter_model.safetensors").exists()
