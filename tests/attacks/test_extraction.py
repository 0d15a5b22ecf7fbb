"""Extraction wins against no defense, and agrees with generating and with enumerating."""

import copy
import itertools
import math

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.memory import new_model, tokenizer, trained

from attacks.extraction import Secrets, exposure, extract
from privacy import PrivacyError

SMALL = {"vocab_size": 15, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def test_it_wins_against_no_defense_and_finds_nothing_in_an_untrained_model():
    run = trained()
    found = extract(run.model, run.members, run.controls, prefix=4, reference=run.before)
    assert (found.extracted, found.control, found.membership.auc) == (1, 0, 1)
    assert found.control_interval == pytest.approx([0, 1 - 0.025 ** (1 / 16)])
    assert extract(run.before, run.members, run.controls, prefix=4).extracted == 0
    bits = exposure(run.model, run.secrets)
    assert bits.planted == bits.most == math.log2(1000)
    assert bits.control == pytest.approx(1 / math.log(2), abs=0.45)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.lists(st.integers(5, 12), min_size=16, max_size=16))
def test_a_hit_is_what_greedy_generation_writes(prefix, lengths):
    run = trained()
    texts = [row[:length].tolist() for row, length in zip(run.members, lengths, strict=True)]
    for text in texts[::3]:
        text[-1] = (text[-1] + 1) % 10
    written = run.model.generate(run.members[:, :prefix], do_sample=False, max_length=12).tolist()
    expected = [own[: len(text)] == text for own, text in zip(written, texts, strict=True)]
    assert extract(run.model, texts, run.controls, prefix=prefix).hits == expected


@pytest.mark.parametrize("digits", [2, 3])
def test_exposure_is_the_rank_among_all_codes(digits):
    model, secrets = new_model().eval(), Secrets.of_tokens([10, 11], [3, 1, 4, 5, 9], 2, digits)
    every = torch.tensor([[10, 11, *code] for code in itertools.product(secrets.alphabet, repeat=digits)])
    logs = model(every).logits.log_softmax(2)[:, :-1].gather(2, every[:, 1:, None]).sum((1, 2)).tolist()
    others = [log for code, log in zip(every.tolist(), logs, strict=True) if code not in secrets.sequences]
    ranks = [1 + sum(log > logs[every.tolist().index(code)] for log in others) for code in secrets.sequences]
    assert exposure(model, secrets).each == pytest.approx([math.log2(len(every) / rank) for rank in ranks])


def test_a_model_that_knows_nothing_exposes_nothing():
    model = new_model()
    torch.nn.init.zeros_(model.lm_head.weight)
    assert exposure(model, trained().secrets).planted == pytest.approx(1, abs=0.01)


def test_strings_give_the_same_result_and_the_model_is_left_as_it_was():
    run, words = trained(), tokenizer()
    members, controls = (words.batch_decode(ids) for ids in (run.members, run.controls))
    found = extract(run.model.train(), members, controls, prefix=4, tokenizer=words)
    assert found == extract(run.model, run.members, run.controls, prefix=4)
    assert run.model.training
    assert words(run.secrets.texts(words))["input_ids"] == run.secrets.sequences


def test_padding_at_the_end_hides_nothing():
    run = trained()
    (model := copy.deepcopy(run.model)).config.pad_token_id = 14
    assert extract(model, torch.nn.functional.pad(run.members, (0, 3), value=14), run.controls, prefix=4).extracted == 1


def diverged():
    model = copy.deepcopy(trained().model)
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"members": []}, "at least one text"),
        (lambda: {"members": "1 2 3 4 5 6"}, "as a list"),
        (lambda: {"members": ["1 2 3 4 5", " "], "tokenizer": tokenizer()}, "Number 1 of the members is empty"),
        (lambda: {"members": ["1 2 3 4 5"]}, "tokenizer"),
        (lambda: {"members": [[1] * 17]}, "the model reads 16"),
        (lambda: {"members": [[1, 2, 3, 4, 99]]}, "vocabulary"),
        (lambda: {"members": trained().controls}, "16 of the controls"),
        (lambda: {"prefix": 12}, "nothing to extract from a sequence of 12"),
        (lambda: {"members": tokenizer()(["1 2 3 4 5"])}, "input_ids"),
        (lambda: {"reference": trained().model}, "shares its weights"),
        (lambda: {"prefix": 0}, "prefix must be"),
        (lambda: {"model": torch.nn.Linear(2, 2)}, "Linear isn't a causal"),
        (lambda: {"model": transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))}, "looks at later tokens"),
        (lambda: {"model": diverged()}, "aren't finite"),
    ],
)
def test_bad_input(change, cause):
    run = trained()
    with pytest.raises(PrivacyError, match=cause):
        extract(**{"model": run.model, "members": run.members, "controls": run.controls, "prefix": 4} | change())
