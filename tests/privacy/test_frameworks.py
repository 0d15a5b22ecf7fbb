"""Hugging Face's Trainer, Accelerate and Lightning, against the per-example loop."""

import accelerate
import lightning
import pytest
import torch
from support.loops import Case, Loop, Steps, clipped_sum, flat, gradients_alone, mlp, trainable
from support.zoo import FAST
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

from privacy import DiSK, PrivacyError, freeze_batch_norm
from privacy.integrations.trainer import PrivateTrainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_accelerate")]
PLAN = {"target_epsilon": 3, "target_delta": 1e-5, "denoiser": DiSK()}


def trainer(folder, privacy, kind=PrivateTrainer, **arguments):
    torch.manual_seed(0)
    case = FAST["gpt2"]()
    case.model.float()
    records = [{key: value for key, value in record.items() if torch.is_tensor(value)} for record in case.records]
    defaults = {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True, "optim": "sgd"}
    arguments = TrainingArguments(str(folder), **defaults | arguments)
    return case, kind(case.model, arguments, case.collate, records, privacy=privacy)


@pytest.mark.parametrize(
    ("more", "tolerance"), [({}, 1e-3), ({"bf16": True}, 0.05), ({"gradient_checkpointing": True}, 1e-3)]
)
def test_the_trainer_accumulates_to_the_exact_step(tmp_path, more, tolerance):
    steps = {"gradient_accumulation_steps": 4, "max_steps": 1, "learning_rate": 8.0, "max_grad_norm": 0.1}
    case, made = trainer(tmp_path, {"noise_multiplier": 0.0}, **more, **steps)
    before, expected = flat(case.model.parameters()), clipped_sum(gradients_alone(case), 0.1)
    made.train()
    assert (before - flat(case.model.parameters()) - expected).norm() < tolerance * expected.norm()
    assert made.engine.accountant.history == [(0.0, 1.0, 1)]


def test_the_trainer_resumes_within_an_epoch_with_its_ledger(tmp_path):
    length = {"num_train_epochs": 2.5, "save_steps": 3}
    _, whole = trainer(tmp_path, PLAN, **length)
    whole.train()
    _, resumed = trainer(tmp_path, PLAN, **length)
    resumed.train(str(tmp_path / "checkpoint-6"))
    assert sorted(steps for *_, steps in resumed.engine.accountant.history) == [4, 6]
    assert 2.94 <= resumed.engine.get_epsilon(1e-5) == whole.engine.get_epsilon(1e-5) <= 3
    assert {one.status for one in whole.engine.report(1e-5).assumptions[:3]} == {"checked"}
    (tmp_path / "checkpoint-6" / "optimizer.pt").unlink()
    with pytest.raises(PrivacyError, match="uncounted"):
        trainer(tmp_path, PLAN, **length)[1].train(str(tmp_path / "checkpoint-6"))


def test_the_trainer_plans_by_users_and_ends_a_resumed_banded_run_in_time(tmp_path):
    _, by_users = trainer(tmp_path, PLAN | {"user_ids": [0, 1, 2, 3] * 2}, num_train_epochs=2)
    by_users.train()
    length = {"num_train_epochs": 2, "save_steps": 1}
    trainer(tmp_path, PLAN | {"bands": 4}, **length)[1].train()
    _, resumed = trainer(tmp_path, PLAN | {"bands": 4}, **length)
    assert resumed.train(str(tmp_path / "checkpoint-1")).global_step == 5
    assert all(2.94 <= one.engine.get_epsilon(1e-5) <= 3 for one in (by_users, resumed))


def test_the_trainer_shows_its_loss_one_record_at_a_time(tmp_path):
    def coupled(model, inputs):
        logits = model(**inputs).logits
        return (logits / logits.std()).square().sum(-1).flatten().topk(3).values.mean()

    class Coupling(PrivateTrainer):
        def compute_loss(self, model, inputs, **_):
            return coupled(model, inputs)

    steps = {"per_device_train_batch_size": 8, "max_steps": 1, "learning_rate": 8.0, "max_grad_norm": 0.1}
    case, made = trainer(tmp_path, {"noise_multiplier": 0.0}, Coupling, **steps)
    case.loss = coupled
    before, expected = flat(case.model.parameters()), clipped_sum(gradients_alone(case), 0.1)
    made.train()
    assert (before - flat(case.model.parameters()) - expected).norm() < 1e-3 * expected.norm()
    assert made.engine.report(1e-5).basis == "construction"


def test_the_trainer_smooths_labels_adds_neftune_noise_and_needs_a_budget(tmp_path):
    _, made = trainer(tmp_path, PLAN, max_steps=3, label_smoothing_factor=0.1, neftune_noise_alpha=5.0)
    assert 0 < made.train().training_loss < 10
    with pytest.raises(PrivacyError, match="target_epsilon"):
        trainer(tmp_path, {})


def test_the_model_card_holds_no_training_loss_and_an_upload_warns(tmp_path, monkeypatch):
    _, made = trainer(tmp_path, {"noise_multiplier": 1.0}, max_steps=1, logging_steps=1, per_device_train_batch_size=8)
    made.train()
    made.state.log_history.insert(1, {"eval_loss": 0.125, "epoch": 1.0, "step": 1})
    made.create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert ("0.125" in card, str(round(made.state.log_history[0]["loss"], 4)) in card) == (True, False)
    monkeypatch.setattr(Trainer, "push_to_hub", lambda *_: "sent")
    with pytest.warns(UserWarning, match="model.push_to_hub"):
        assert made.push_to_hub() == "sent"


def single_precision():
    case = mlp()
    case.model.float()
    case.records = [(x.float(), y) for x, y in case.records]
    return case, clipped_sum(gradients_alone(case), 1.0)


def test_accelerate_may_prepare_the_model_and_the_optimizer_but_not_the_loader():
    (case, expected), accelerator = single_precision(), accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    loop = Loop.of(case, lr=12.0)
    before, (model, optimizer, loader) = loop.weights, accelerator.prepare(loop.model, loop.optimizer, loop.loader)
    accelerator.backward(case.loss(model, next(iter(loop.loader))))
    optimizer.step()
    assert (before - loop.weights - expected).norm() < 0.05 * expected.norm()
    accelerator.backward(case.loss(model, next(iter(loader))))
    with pytest.raises(PrivacyError, match="no fresh batch"):
        optimizer.step()


def fit(loop, **options):
    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            return loop.case.loss(self.model, batch)

        def configure_optimizers(self):
            return loop.optimizer

    (module := Module()).model = loop.model
    lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True, **options).fit(module, loop.loader)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_lightning_takes_the_exact_step(precision):
    case, expected = single_precision()
    loop, options = Loop.of(case, lr=12.0), {"precision": precision}
    if precision == "16-mixed":  # which Lightning would turn into bf16 on a CPU
        options = {"plugins": lightning.pytorch.plugins.MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu"))}
    before = loop.weights
    fit(loop, gradient_clip_val=0.001, **options)
    assert (before - loop.weights - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("batches", [2, 3])
def test_lightnings_own_accumulation_is_refused(batches):
    with pytest.raises(PrivacyError, match="BatchMemoryManager"):
        fit(Loop.of(mlp(), batch_size=4), accumulate_grad_batches=batches)


@pytest.mark.parametrize(("target", "steps"), [(3, 4), (4, 4), (3, 2)])
def test_a_trainer_that_resumes_a_finished_run_takes_no_step(tmp_path, target, steps):
    first_case, first = trainer(tmp_path, PLAN, max_steps=4, save_steps=4)
    first.train()
    case, resumed = trainer(tmp_path, PLAN | {"target_epsilon": target}, max_steps=steps)
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert resumed.engine.accountant.history == first.engine.accountant.history
    assert flat(case.model.parameters()).equal(flat(first_case.model.parameters()))


@pytest.mark.parametrize("remedy", [torch.nn.Module.eval, freeze_batch_norm])
def test_the_trainer_keeps_batch_norm_on_its_stored_statistics(tmp_path, remedy):
    model = ResNetForImageClassification(ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]))
    records = [{"pixel_values": torch.rand(3, 16, 16), "labels": torch.tensor(index % 2)} for index in range(4)]
    model.resnet.requires_grad_(False)
    step = {"per_device_train_batch_size": 4, "max_steps": 1, "learning_rate": 4.0, "max_grad_norm": 0.1}
    arguments = TrainingArguments(str(tmp_path), use_cpu=True, optim="sgd", save_strategy="no", **step)
    with pytest.raises(PrivacyError, match="freeze_batch_norm"):
        PrivateTrainer(model, arguments, train_dataset=records, privacy={"noise_multiplier": 0.0}).train()
    remedy(model.resnet)
    expected = clipped_sum(gradients_alone(Case(model, records, lambda model, batch: model(**batch).loss)), 0.1)
    before, statistics = flat(trainable(model)), flat(model.buffers())
    PrivateTrainer(model, arguments, train_dataset=records, privacy={"noise_multiplier": 0.0}).train()
    assert (before - flat(trainable(model)) - expected).norm() < 1e-3 * expected.norm()
    assert flat(model.buffers()).equal(statistics)


def test_a_bfloat16_model_leaves_the_trainer_nothing_to_validate(tmp_path):
    case, made = trainer(tmp_path, {"noise_multiplier": 1.0}, max_steps=1)
    case.model.bfloat16()
    made.train()
    assert made.engine.report(1e-5).basis == "construction"
    assert "Run engine.validate" not in " ".join(str(made.engine.report(1e-5)).split())


@pytest.mark.parametrize(
    "setting",
    [{"auto_find_batch_size": True}, {"save_only_model": True}, {"train_sampling_strategy": "group_by_length"}],
)
def test_the_trainer_names_a_setting_that_it_refuses(tmp_path, setting):
    with pytest.raises(PrivacyError, match=next(iter(setting))):
        trainer(tmp_path, PLAN, **setting)[1].train()


def test_the_trainer_refuses_to_train_alone_beside_other_processes(tmp_path, monkeypatch):
    case, made = trainer(tmp_path, PLAN)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(PrivacyError, match="haven't joined one"):
        PrivateTrainer(case.model, made.args, case.collate, made.train_dataset, privacy=PLAN)


def test_a_trainer_that_joins_its_records_is_refused(tmp_path):
    class Joining(Trainer):
        def __init__(self, model, args, data_collator, train_dataset):
            super().__init__(model, args, data_collator, train_dataset[::2])

    with pytest.raises(PrivacyError, match="turned 8 records into 4"):
        trainer(tmp_path, PLAN, type("Mixed", (PrivateTrainer, Joining), {}))


@pytest.mark.parametrize("loop", [Loop, Steps])
def test_an_offloaded_layer_is_refused_and_trains_once_its_hooks_are_off(tmp_path, loop):
    case, _ = single_precision()
    case.model[0].requires_grad_(False)
    expected = clipped_sum(gradients_alone(case), 1.0)
    accelerate.dispatch_model(case.model, {"0": "disk", "1": "cpu", "2": "cpu"}, offload_dir=str(tmp_path))
    with pytest.raises(PrivacyError, match=r"is offloaded.*remove_hook_from_module"):
        loop.of(case)
    accelerate.hooks.remove_hook_from_module(case.model, recurse=True)
    torch.testing.assert_close(loop.of(case).step(), expected)
