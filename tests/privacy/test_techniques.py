"""Ways of saving memory and time, and of gaining accuracy, each against the per-example loop."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from support.loops import Case, Loop, assert_exact, clipped_sum, flat, gradients_alone, labelled, mlp
from support.zoo import FAST, net
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from privacy import BatchMemoryManager, DiSK, PrivacyEngine, PrivacyError


def checkpointed(reentrant, wrap=checkpoint):
    def forward(m, x):
        def block(x):
            return wrap(lambda y: m.b(y).tanh() * m.a.bias.exp(), m.a(x).tanh(), use_reentrant=False)

        return m.head(m.slow(wrap(block, m.a(x), use_reentrant=reentrant)))

    return net(forward, 6, a=nn.Linear(6, 6), b=nn.Linear(6, 6), slow=nn.PReLU())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_see_the_look_ahead_and_change_nothing(reentrant):
    def weights(wrap):
        torch.manual_seed(0)
        loop = Loop.of(checkpointed(reentrant, wrap), denoiser=DiSK(0.3), max_grad_norm=0.5, lr=1.0)
        loop.epochs(4)
        return loop.weights

    torch.testing.assert_close(weights(checkpoint), weights(lambda function, x, **_: function(x)))
    assert_exact(checkpointed(False))


def test_checkpointing_frees_activations():
    def forward(m, x):
        def block(x):
            held.append(weakref.ref((hidden := m.a(x).tanh()).untyped_storage()))
            return hidden.sin()

        return m.head(checkpoint(block, x, use_reentrant=False))

    held, loop = [], Loop.of(net(forward, 6, a=nn.Linear(6, 6)))
    loss = loop.case.loss(loop.model, next(iter(loop.loader)))
    assert held[0]() is None
    loss.backward()
    assert len(held) > 1


def lora(name, **options):
    case = FAST[name]()
    targets = {"gpt2": ["c_attn", "c_fc", "wte"], "llama": ["q_proj", "down_proj"]}[name]
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False, fan_in_fan_out=name == "gpt2", **options)
    case.model = get_peft_model(case.model, config).double()
    return case


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Model has `tie_word")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [FAST["gpt2"], lambda: lora("gpt2"), lambda: lora("llama", use_dora=True)])
def test_hugging_face_checkpointing_with_and_without_adapters(make, reentrant):
    case = make()
    expected = clipped_sum(gradients_alone(case), 0.01)
    case.model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert (Loop.of(case, max_grad_norm=0.01).step() - expected).norm() < 1e-5 * expected.norm()


VIEWS = {
    "flattened in the loop": lambda model, x, y: F.cross_entropy(model(x.flatten(0, 1)), y.repeat_interleave(4)),
    "one call each": lambda model, x, y: sum(F.cross_entropy(model(view + 1), y) for view in x.unbind(1)) / 4,
    "joined in the model": lambda model, x, y: F.cross_entropy(model(x).flatten(0, 1), y.repeat_interleave(4)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_the_views_of_an_example_share_one_clip(name):
    case = Case(mlp().model, labelled(torch.randn(12, 4, 5)), lambda model, batch: VIEWS[name](model, *batch))
    loop = assert_exact(case)
    assert loop.engine.validate(loop.model, loop.loader, case.loss) == []


def test_views_in_an_order_that_cannot_be_known_are_refused():
    case = mlp()
    case.loss = lambda model, batch: F.cross_entropy(model(torch.cat([batch[0], -batch[0]])), batch[1].repeat(2))
    with pytest.warns(UserWarning, match="backward"), pytest.raises(PrivacyError, match="each augmented view"):
        Loop.of(case).step()


def test_a_batch_of_many_parts_holds_one_part_at_a_time():
    loop, held = Loop.of(mlp(400), lr=400.0), []
    before, expected = loop.weights, clipped_sum(gradients_alone(loop.case), 1.0)
    with BatchMemoryManager(data_loader=loop.loader, max_physical_batch_size=8, optimizer=loop.optimizer) as parts:
        for batch in parts:
            held.append(weakref.ref(batch[0].untyped_storage()))
            loop.case.loss(loop.model, batch).backward()
            loop.optimizer.step()
            assert sum(one() is not None for one in held) <= 2
    torch.testing.assert_close(before - loop.weights, expected)


def test_an_average_is_of_the_weights_and_not_of_the_look_ahead():
    loop = Loop.of(mlp(), denoiser=DiSK(0.2), noise_multiplier=1.0)
    averaged, path = AveragedModel(loop.model), []
    for _ in range(4):
        loop.step()
        averaged.update_parameters(loop.model)
        path.append(loop.weights)
    torch.testing.assert_close(flat(averaged.parameters()), torch.stack(path).mean(0))


def test_channels_last_weights_stay_so_at_the_look_ahead():
    def forward(m, x):
        hidden = m.a(x)
        assert hidden.is_contiguous(memory_format=torch.channels_last)
        return m.head(hidden.mean((2, 3)))

    case = net(forward, 2, 5, 5, a=nn.Conv2d(2, 6, 3))
    case.model.to(memory_format=torch.channels_last)
    assert_exact(copy.deepcopy(case))
    Loop.of(case, denoiser=DiSK()).epochs(3)


@pytest.mark.parametrize("way", ["before", "after", "in place", "a layer", "the whole step"])
def test_compiled_code_gives_the_exact_step(way):
    torch.compiler.reset()
    case, options = FAST["gpt2"](), {"backend": "aot_eager"}
    expected = clipped_sum(gradients_alone(case), 0.01)
    if way == "before":
        case.model = torch.compile(case.model, **options)
    elif way == "a layer":
        case.model.transformer.h[0].compile(**options)
    loop = Loop.of(case, max_grad_norm=0.01, lr=0.0)
    if way == "after":
        loop.model = torch.compile(loop.model, **options)
    elif way == "in place":
        loop.model.compile(**options)
    step = torch.compile(loop.step, **options) if way == "the whole step" else loop.step
    for batch in (batch for _ in range(2) for batch in loop.loader):
        torch.testing.assert_close(step(batch), expected, atol=1e-8, rtol=1e-6)


def test_diagnostics_are_opt_in_and_marked():
    case = mlp()
    case.records[3][0][0] = torch.nan
    norms = torch.stack([flat(parts).norm() for parts in gradients_alone(case)])
    quiet = Loop.of(copy.deepcopy(case))
    quiet.step()
    assert quiet.optimizer.diagnostics is None
    with pytest.warns(UserWarning, match="not private"):
        loop = Loop.of(case, diagnostics=True, max_grad_norm=float(norms.nanquantile(0.25)))
    for batch in loop.loader.split(5):
        case.loss(loop.model, batch).backward()
        loop.optimizer.step()
    found = loop.optimizer.diagnostics
    assert (found.examples, found.zeroed, found.share_clipped) == (12, 1, pytest.approx(8 / 11))
    assert found.median_norm == pytest.approx(float(norms.nanmedian()))
    assert "NOT PRIVATE" in str(found)


def test_secure_sums_lie_on_a_grid_that_owes_nothing_to_the_data():
    case = mlp(16)
    expected = clipped_sum(gradients_alone(case), 1.0)
    found = Loop.of(case, engine=PrivacyEngine(secure_mode=True), noise_multiplier=2.0**-6).step()
    assert (found * 2**18).equal((found * 2**18).round())
    assert (found - expected).abs().max() < 6 * 2**-6


@pytest.mark.filterwarnings("ignore:backward")
def test_a_mask_of_ones_does_not_vouch_for_the_order_of_views():
    case = net(lambda m, x, mask: m.head(x * mask), 1)
    case.records = labelled(torch.randn(8, 4, 6), torch.ones(8, 4, 6))
    case.loss = lambda model, b: F.cross_entropy(model(*(torch.cat(one.unbind(1)) for one in b[:2])), b[2].repeat(4))
    with pytest.raises(PrivacyError, match="each augmented view"):
        Loop.of(case).step()


def test_another_input_of_the_batchs_size_does_not_vouch_for_the_order_of_views():
    case = net(lambda m, x, ids: m.head(x * (ids >= 0).all()), 6)
    case.loss = lambda model, b: F.cross_entropy(model(torch.cat([b[0], -b[0]]), b[1]), b[1].repeat(2))
    with pytest.raises(PrivacyError, match="each augmented view"):
        Loop.of(case).step()


def test_targets_that_the_loop_flattened_may_go_into_the_model():
    case = net(lambda m, x, y: F.cross_entropy(m.head(x).flatten(0, 1), y), 4, 6)
    case.loss = lambda model, batch: model(batch[0], batch[1].repeat_interleave(4))
    assert_exact(case)
