"""Recurrent layers and bags of embeddings, against torch's own kernels on one record at a time."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import loops
from support.loops import Case, Steps, clipped_sum, gradients_alone, labelled
from support.zoo import Net
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence


def assert_exact_and_fast(case):
    expected = clipped_sum(gradients_alone(case), 0.3)
    steps = Steps.of(case, max_grad_norm=0.3, lr=0.0)
    torch.testing.assert_close(steps.step(), expected)
    assert steps.steps.why_slow is None
    loop = loops.assert_exact(case, steps=2)
    assert all(one.message.startswith("start") for one in loop.engine.validate(loop.model, loop.loader, case.loss))


@pytest.mark.filterwarnings("ignore:Another PrivacyEngine")
@given(st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]), st.integers(1, 2), *[st.booleans()] * 5)
def test_any_recurrent_layer(kind, layers, bias, batch_first, bidirectional, learns_start, is_half_frozen):
    def forward(m, x):
        start = m.start.expand(-1, len(x), -1).contiguous() if learns_start else None
        start = (start, start.tanh()) if learns_start and kind is nn.LSTM else start
        outputs, last = m.rnn(x if batch_first else x.transpose(0, 1), start)
        return outputs.sin().sum(int(batch_first))[:, -3:] + (last[1] if kind is nn.LSTM else last).sum(0)

    rnn = kind(4, 3, layers, bias=bias, batch_first=batch_first, bidirectional=bidirectional)
    rnn.weight_hh_l0.requires_grad_(not is_half_frozen)
    start = {"start": torch.randn(layers * (1 + bidirectional), 1, 3)} if learns_start else {}
    assert_exact_and_fast(Case(Net(forward, rnn=rnn, **start).double(), labelled(torch.randn(7, 5, 4))))


@pytest.mark.filterwarnings("ignore:Another PrivacyEngine")
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state[0] if kind is nn.LSTMCell else state

    assert_exact_and_fast(Case(Net(forward, cell=kind(4, 3)).double(), labelled(torch.randn(7, 5, 4))))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_in_both_directions(kind):
    def forward(m, packed):
        outputs, last = m.rnn(packed)
        return pad_packed_sequence(outputs)[0].sum(0)[:, 2:5] + (last[1] if kind is nn.LSTM else last).sum(0)

    def collate(records):
        return pack_sequence([x for x, _ in records], enforce_sorted=False), torch.stack([y for _, y in records])

    records = [(torch.randn(length, 4).double(), torch.tensor(length % 3)) for length in (2, 5, 1, 5, 3, 4, 2)]
    model = Net(forward, rnn=kind(4, 3, 2, bidirectional=True)).double()
    loops.assert_exact(Case(model, records, collate=collate), steps=2)


def test_dropout_falls_between_layers_in_training_alone():
    def spread(trains):
        rnn = nn.RNN(1, 50, 2, batch_first=True, dropout=0.5).train(trains)
        case = Case(rnn, [(torch.ones(1, 1),)], lambda model, batch: model(batch[0])[0].sum())
        Steps.of(case).step()
        return float((rnn.weight_ih_l1.grad[0] == 0).float().mean()), bool((rnn.bias_ih_l1.grad == 0).any())

    assert spread(False) == (0, False)
    assert spread(True) == (pytest.approx(0.5, abs=0.35), False)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("has_last", [False, True])
def test_bags_with_offsets_are_computed_together(mode, has_last):
    def loss(model, batch):
        ids, offsets, weights = (part[0] for part in batch)
        bags = model(ids, offsets, weights if mode == "weighted" else None)
        return F.cross_entropy(bags, torch.arange(3))

    bag = nn.EmbeddingBag(9, 3, mode=mode.replace("weighted", "sum"), padding_idx=2, include_last_offset=has_last)
    offsets = [torch.tensor([0, index % 3, 4, 6][: 3 + has_last]) for index in range(8)]
    case = Case(bag.double(), [(torch.randint(9, (6,)), one, torch.randn(6).double()) for one in offsets], loss)
    expected, steps = clipped_sum(gradients_alone(case), 0.3), Steps.of(case, max_grad_norm=0.3)
    torch.testing.assert_close(steps.step(), expected)
    assert steps.steps.why_slow is None


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("function", "is_slow"),
    [
        (lambda h: (h.contiguous().mul_(-3), h.sum())[1], True),
        (lambda h: (h.reshape(1, -1)[0].relu_(), h.sum())[1], True),
        (lambda h: (h.flatten()[0], h.mul_(-3))[0], True),
        (lambda h: h.flatten().mul_(-3)[1:].contiguous().relu_().sum(), False),
    ],
)
def test_a_write_does_not_show_whether_the_final_state_was_viewed_or_copied(function, is_slow, count):
    """Under `vmap`, the state of two layers is contiguous only if there is one unit."""
    model = Net(lambda m, x: function(m.rnn(x)[1]), rnn=nn.GRU(5, 3, 2, batch_first=True)).double()
    case = Case(model, [(x,) for x in torch.randn(count, 4, 5).double()], lambda model, batch: model(*batch))
    expected, steps = clipped_sum(gradients_alone(case), 0.1), Steps.of(case, max_grad_norm=0.1)
    torch.testing.assert_close(steps.step(), expected)
    assert bool(steps.steps.why_slow) == is_slow
