"""Two real gloo processes under torchrun, against one process. LAUNCHER=accelerate uses `accelerate launch`."""

import math
import os
import socket
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from scipy import stats
from support import framework_ranks, ranks, sharded, tuning
from support.loops import clipped_sum, flat, gradients_alone, trainable
from support.processes import environment
from transformers import AutoModelForCausalLM

from privacy import LedgerFile, PrivacyEngine

pytestmark = pytest.mark.xdist_group("ranks")


def launcher():
    if os.environ.get("LAUNCHER") != "accelerate":
        return ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free.getsockname()[1]}"]
    return ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", *address]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    base = tuning.save_base(folder / "base")
    command = [sys.executable, "-m", *launcher(), "-m", "support.ranks", str(folder)]
    subprocess.run(command, env=environment(GLOO_SOCKET_IFNAME="lo", CI="true"), check=True, timeout=600)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) | {"folder": folder, "base": base} for rank in (0, 1)]


@pytest.mark.parametrize("name", [*ranks.SETTINGS, "split", *(f"{name} steps" for name in ranks.SETTINGS)])
def test_two_ranks_hold_the_same_state_as_one_process(both, name):
    first, second, alone = both[0][name], both[1][name], ranks.trained(name.removesuffix(" steps"))
    for part in ("weights", "disk"):
        assert first[part].equal(second[part])
        torch.testing.assert_close(first[part], alone[part])
    assert first["epsilon"] == second["epsilon"] == alone["epsilon"]
    (one,), (two,) = (side["ledger"]["entries"] for side in (first, second))
    assert (one["id"], one["segments"]) == (two["id"], two["segments"])


@pytest.mark.parametrize("name", ["fast", "secure"])
def test_shards_are_disjoint_and_the_noise_is_added_once(both, name):
    first, second = (side[name] for side in both)
    assert first["noise"].equal(second["noise"])
    assert stats.kstest(first["noise"] / 1.5, "norm").pvalue > 1e-7
    assert (first["reduces"], first["rate"]) == (4, 50 / 200)  # a DistributedSampler's batch size is for each rank
    assert len(set(first["seen"])) == len(set(second["seen"])) == 100
    assert not set(first["seen"]) & set(second["seen"])
    assert stats.binomtest(len(first["seen"] + second["seen"]), 100 * 200, 0.25).pvalue > 1e-7


def test_ranks_that_differ_are_all_refused(both):
    for found in (side["mistakes"] for side in both):
        assert "differ in the data set" in found["data"]
        assert "differ in the batch size" in found["batch"]
        assert "out of step" in found["noise"]
        assert not found["moved"]


def test_one_ledger_file_stops_every_rank(both):
    first, second = (side["mistakes"] for side in both)
    assert "budget" in first["budget"]
    assert "Another rank refused" in second["budget"]
    assert first["weights"].equal(second["weights"])
    report = LedgerFile(both[0]["folder"] / "ledger.json").report(1e-5)
    assert 2.5 < report.epsilon <= 3
    assert len(report.to_dict()["ledger"]["entries"]) == 1


def test_mixing_that_one_rank_finds_voids_the_claim_on_all(both):
    assert all("mixed" in side["mixing"]["refusal"] and side["mixing"]["epsilon"] == torch.inf for side in both)
    assert LedgerFile(both[0]["folder"] / "mixed.json").report(1e-5).epsilon is None


def test_an_error_in_one_ranks_loss_stops_the_other_too(both):
    first, second = (side["failing"] for side in both)
    assert ("Another rank refused" in first["error"], "shapes cannot be multiplied" in second["error"]) == (True, True)
    assert not first["moved"]


@pytest.mark.parametrize("name", sharded.SETTINGS)
def test_a_sharded_model_ends_as_it_does_in_one_process(both, name):
    alone = sharded.trained(name)
    assert not alone["weights"].allclose(sharded.weights(sharded.case().model), atol=0.01)
    for found in (side["sharded"][name] for side in both):
        torch.testing.assert_close(found["weights"], alone["weights"])
        torch.testing.assert_close(found["output"], alone["output"])
        assert found["basis"] == "checked"


def test_a_sharded_step_clips_each_records_whole_gradient(both):
    torch.testing.assert_close(both[0]["sharded"]["sum"], clipped_sum(gradients_alone(sharded.case()), 1.0))


def test_the_engine_chooses_the_same_settings_for_a_sharded_model(both):
    torch.testing.assert_close(both[0]["sharded"]["chosen"], sharded.chosen())


@pytest.mark.parametrize("name", ["fast", "secure", "seeded", "banded"])
def test_each_shard_gets_all_of_the_noise_once_and_its_own(both, name):
    found = both[0]["sharded"][name]
    std = 1.5 * (1.25**0.5 if name == "banded" else 1)  # two bands have the coefficients 1 and 1/2, scaled to norm 1
    first, second = (half.flatten() / std for half in found["weight"].chunk(2))
    for values in (first, second, (first - second) / 2**0.5, found["bias"] / std):
        assert stats.kstest(values, "norm").pvalue > 1e-7
    assert found["bias"].equal(both[1]["sharded"][name]["bias"])
    assert all(side["sharded"][name]["held"] == 3 * 20_000 / 2 + 1 for side in both)  # with two moments and a count


def test_a_step_keeps_no_gathered_weight_for_the_backward_pass(both):
    assert all(side["sharded"]["alive"] <= 2 for side in both)  # an operation's weight and bias, of 30 tensors


def test_a_sharded_checkpoint_resumes_on_two_ranks_and_on_one(both):
    for found in (*(side["sharded"]["resumed"] for side in both), sharded.resumed(both[0]["folder"] / "run.pt")):
        torch.testing.assert_close(found["weights"], both[0]["sharded"]["whole run"])
        assert (found["left"], found["steps"]) == (1, 3)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("collective", "calls the collective all_reduce", None),
        ("one rank", "Another rank refused", "shapes cannot be multiplied"),
        ("write", "changed mix.bias", None),
        ("closure", "Take parameters from the model", None),
        ("unchanged loop", "Train it with private_steps", None),
        ("hybrid", "default mesh", None),
        ("by columns", "default mesh and placement", None),
        ("early optimizer", "build the optimizer afterwards", None),
        ("a part", "pass the whole of it", None),
    ],
)
def test_mistakes_with_a_sharded_model_stop_both_ranks(both, name, first, second):
    for side, words in zip(both, (first, second or first), strict=True):
        found = side["sharded"]["mistakes"]
        assert words in found[name]["error"]
        assert not found[name]["moved"]
        assert found["from the model"] == {"error": None, "moved": True}


def test_when_a_rank_dies_the_other_releases_nothing(both):
    found = both[0]["death"]
    assert "when one has died" in found["error"]
    assert (found["moved"], found["has_gradients"]) == (False, False)
    assert PrivacyEngine(ledger=both[0]["folder"] / "died.json").accountant.history == [(1.0, 1.0, 1)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", framework_ranks.TRAINERS)
def test_a_trainer_ends_as_it_does_in_one_process_also_after_resuming(both, tmp_path, fresh_accelerate, name):
    alone = framework_ranks.trained(name, both[0]["base"], tmp_path)
    for found in (side[key] for side in both for key in (name, f"{name}, resumed")):
        torch.testing.assert_close(found["weights"], alone["weights"], atol=1e-5, rtol=0)
        torch.testing.assert_close(found["logs"], alone["logs"], atol=1e-4, rtol=0)
        assert {one[:2] for one in found["history"]} == {(0.0, 1.0)}
        assert (sum(one[2] for one in found["history"]), found["is wrapped"]) == (2, False)
    saved = both[0]["folder"] / name / "checkpoint-2"
    has_adapters = framework_ranks.TRAINERS[name][1]
    kind, options = (AutoPeftModelForCausalLM, {"is_trainable": True}) if has_adapters else (AutoModelForCausalLM, {})
    assert flat(trainable(kind.from_pretrained(saved, **options))).equal(both[0][name]["weights"])


@pytest.mark.parametrize("name", ["accelerate", "lightning"])
def test_an_unchanged_loop_gets_the_update_and_the_noise_of_one_process(both, name):
    assert both[0][name].equal(both[1][name])
    torch.testing.assert_close(both[0][name], framework_ranks.by_hand())


def test_lightning_cant_replace_the_sampler(both):
    assert all("Trying to inject custom `Sampler`" in side["lightning's sampler"] for side in both)


def test_a_trainer_stops_when_a_rank_dies_and_counts_the_lost_step(both):
    found = both[0]["trainer's death"]
    assert "when one has died" in found["error"]
    assert (found["moved"], found["history"]) == (False, [(1.0, 1.0, 2)])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("4 bits", "Keep a whole 4-bit model on each rank"),
        ("on each node", "save_on_each_node with a sharded model"),
        ("precomputed", "precompute_ref_log_probs=False"),
        ("synced", "sync_ref_model=False"),
    ],
)
def test_a_sharded_trainer_refuses_what_needs_whole_weights(both, name, words):
    assert all(words in side[name] for side in both)


def test_ranks_precompute_the_reference_only_through_a_data_set_on_disk(both):
    for side in both:
        assert "load_from_disk" in side["in memory"]
        assert side["on disk"] == pytest.approx(math.log(2), abs=1e-4)  # each pair has met its own reference values
