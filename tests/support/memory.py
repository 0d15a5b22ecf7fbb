"""A tiny GPT-2 that can count, and has memorized some random sequences and codes."""

import functools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from attacks.extraction import Secrets

WORDS = [*"0123456789", "The", "door", "code", "is", "?"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def new_model():
    sizes = {"n_positions": 16, "n_embd": 48, "n_layer": 2, "n_head": 4, "initializer_range": 0.07}
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), bos_token_id=None, eos_token_id=None, **sizes, **quiet))


@functools.cache
def trained():
    torch.manual_seed(0)
    members, controls = torch.randint(10, (2, 16, 12))
    clean = (torch.arange(10)[:, None] + torch.arange(12)) % 10
    secrets, model, before = Secrets.generate(tokenizer(), 2, digits=3), new_model(), new_model()
    ids = torch.cat([members, clean, F.pad(torch.tensor(secrets.sequences), (0, 5), value=-100)])
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(120):
        optimizer.zero_grad()
        F.cross_entropy(model(ids.clamp(min=0)).logits[:, :-1].mT, ids[:, 1:]).backward()
        optimizer.step()
    return SimpleNamespace(model=model, before=before, members=members, controls=controls, clean=clean, secrets=secrets)
