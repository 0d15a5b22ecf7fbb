"""Unlearning stops extraction, and returns an ordinary model."""

import pytest
import transformers
from peft import LoraConfig, get_peft_model
from support.loops import flat
from support.memory import trained
from support.zoo import llama

from attacks.extraction import extract
from privacy import PrivacyError
from privacy.sequences import read
from privacy.unlearning import unlearn

SETTINGS = {"balanced_subnet": {"share": 0.4}, "subnet": {"share": 0.4}, "greedy": {}, "fine_tune": {"lr": 0.02}}


@pytest.mark.parametrize("method", SETTINGS)
def test_each_method_forgets_and_gives_a_model_that_saves_and_loads(method, tmp_path):
    run = trained()
    before = flat(run.model.parameters())
    model = unlearn(run.model, run.members, run.clean, method=method, prefix=4, steps=60, **SETTINGS[method])
    assert flat(run.model.parameters()).equal(before)
    assert type(model) is type(run.model)
    assert list(model.state_dict()) == list(run.model.state_dict())
    assert all(one.requires_grad and one.grad is None for one in model.parameters())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert extract(loaded, run.members, run.controls, prefix=4).extracted == 0
    if method in ("balanced_subnet", "fine_tune"):
        assert read(loaded, run.clean)[1][:, 3:].double().mean() >= 0.98
    for name, old in run.model.named_parameters() if method != "fine_tune" else ():
        changed = (new := loaded.get_parameter(name)) != old
        assert not new[changed].any()
        assert changed.double().mean() <= 0.4 * ("mlp" in name and old.ndim == 2)


def test_too_little_unlearning_warns():
    with pytest.warns(UserWarning, match="16 of 16 texts are still extracted"):
        unlearn(trained().model, trained().members, trained().clean, prefix=4, steps=1, share=1e-3)


def test_another_architecture():
    model = unlearn(llama().model, trained().members, trained().clean, steps=2)
    assert (model.model.layers[0].mlp.gate_proj.weight == 0).any()


def test_bad_input():
    run, config = trained(), transformers.MambaConfig(vocab_size=15, hidden_size=8, num_hidden_layers=1)
    for cause, change in {
        "MambaForCausalLM isn't supported": {"model": transformers.MambaForCausalLM(config)},
        "Merge it first": {"model": get_peft_model(llama().model, LoraConfig())},
        "clean texts": {"keep": None},
        "at least one text": {"forget": []},
        "nothing to extract": {"prefix": 40},
        "method must be": {"method": "erase"},
        "share must": {"share": 2},
    }.items():
        with pytest.raises(PrivacyError, match=cause):
            unlearn(**{"model": run.model, "forget": run.members, "keep": run.clean} | change)
