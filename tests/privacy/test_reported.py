"""Models and loops from public bug reports on Opacus, PyG and transformers: each is exact, or refused."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as geometric
import transformers
from peft import IA3Config, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from support.loops import Case, Loop, assert_exact, labelled, mlp
from support.zoo import Net, case, gnn, gpt2, net, text_case
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

from privacy import PrivacyEngine, PrivacyError

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def bags():
    def collate(records):
        tokens, labels = zip(*records, strict=True)
        return torch.cat(tokens), torch.tensor([0, *map(len, tokens[:-1])]).cumsum(0), torch.stack(labels)

    model = Net(lambda m, *inputs: m.head(m.bag(*inputs)), bag=nn.EmbeddingBag(20, 6), head=nn.Linear(6, 3))
    records = [(torch.randint(20, (length,)), torch.randint(3, ())) for length in (3, 5, 1, 7, 2, 4, 4, 9)]
    return Case(model.double(), records, collate=collate)


def packed():
    made = net(lambda m, x, n: m.head(m.rnn(pack_padded_sequence(x, n, True, False))[1][-1]), 1, rnn=nn.GRU(6, 6))
    made.records = labelled(torch.randn(8, 5, 6), torch.tensor([3, 5, 1, 2, 5, 4, 2, 3]))
    return made


def vit():
    config = transformers.ViTConfig(**SMALL, image_size=8, patch_size=4, num_labels=3)
    return case(transformers.ViTForImageClassification(config), 3, 8, 8, loss=lambda m, b: m(b[0], labels=b[1]).loss)


def t5():
    config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=8, num_layers=2, decoder_start_token_id=0)
    return text_case(transformers.T5ForConditionalGeneration(config).eval(), "")


def mixtral(**options):
    experts = {"num_local_experts": 3, "num_key_value_heads": 2, "experts_implementation": "eager"}
    config = transformers.MixtralConfig(vocab_size=40, **SMALL, **experts, **options)
    return text_case(transformers.MixtralForCausalLM(config), "")


def adapted(kind, **options):
    made = gpt2()
    made.model = get_peft_model(made.model, kind(task_type="CAUSAL_LM", **options)).double()
    return made


def with_loss(loss):
    made = mlp()
    made.loss = lambda model, batch: loss(model, *batch)
    return made


def adversarial(model, x, y):
    (slope,) = torch.autograd.grad(F.cross_entropy(model(start := x.clone().requires_grad_()), y), start)
    return F.cross_entropy(model(x + 0.1 * slope.sign()), y)


def after_a_convolution(layer, use):
    def forward(m, x, edge_index, batch):
        return m.head(geometric.global_max_pool(*use(m.layer, m.conv(x, edge_index), edge_index, batch)))

    made = gnn(lambda g: g.GCNConv(24, 24))
    made.model = Net(forward, conv=geometric.GCNConv(24, 24), layer=layer, head=nn.Linear(24, 3)).double()
    return made


EXACT = {
    "bags with offsets": bags,
    "packed sequences": packed,
    "vit": vit,
    "t5": t5,
    "mixtral": mixtral,
    "prompt tuning": lambda: adapted(PromptTuningConfig, num_virtual_tokens=2),
    "prefix tuning": lambda: adapted(PrefixTuningConfig, num_virtual_tokens=2),
    "ia3": lambda: adapted(IA3Config),
    "a critic, on real and fake": lambda: with_loss(lambda m, x, y: m(torch.ones_like(x)).exp().mean() - m(x).mean()),
    "adversarial training": lambda: with_loss(adversarial),
    "top-k pooling": lambda: after_a_convolution(geometric.TopKPooling(24), lambda f, x, e, b: f(x, e, None, b)[:4:3]),
    "graph norm": lambda: after_a_convolution(geometric.GraphNorm(24), lambda f, x, e, b: (f(x, b), b)),
    "graph transformer": lambda: after_a_convolution(
        geometric.GPSConv(24, None, norm=None), lambda f, x, e, b: (f(x, e, b), b)
    ),
}
REFUSED = {
    "mixed": lambda: after_a_convolution(geometric.GraphNorm(24), lambda f, x, e, b: (f(x), b)),
    "aux_loss": lambda: mixtral(output_router_logits=True, router_aux_loss_coef=1.0),
    "whole batch": lambda: with_loss(lambda m, x, y: m(torch.cat([x, torch.ones_like(x)])).mean()),
}


def problems(made):
    found = PrivacyEngine().validate(made.model, DataLoader(made.records, 4, collate_fn=made.collate), made.loss)
    return [one for one in found if one.kind != "slow"]


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    assert problems(EXACT[name]()) == []
    assert_exact(EXACT[name](), steps=2, tolerance=1e-5)


@pytest.mark.parametrize("cause", REFUSED)
def test_refused(cause):
    assert problems(REFUSED[cause]())
    with pytest.raises(PrivacyError, match=cause):
        Loop.of(REFUSED[cause]()).step()


@pytest.mark.parametrize("bad", [1.0, torch.nan])
def test_a_convolution_of_large_maps_in_several_chunks(bad):
    layers = [nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 4, 2, 2), nn.ConvTranspose2d(4, 8, 2), nn.Flatten()]
    records = [(x.float(), y) for x, y in labelled(torch.randn(40, 8, 8, 8))]
    records[5][0][0, 0, 0] = bad
    assert_exact(Case(nn.Sequential(*layers), records), steps=2, tolerance=1e-4)
