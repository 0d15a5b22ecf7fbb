"""Ways of saving memory and time, and of gaining accuracy, each against the per-example loop."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from support.loops import Case, Loop, assert_exact, clipped_sum, flat, gradients_alone, labelled, mlp, trainable
from support.zoo import FAST, SLOW, net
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


def single(case):
    case.model.float()
    case.records = [(x.float(), y) for x, y in case.records]
    return case


def scaled_steps(scaler, unscale=False, spoil=False, dtype=torch.float16):
    torch.manual_seed(0)
    loop = Loop.of(single(mlp()), max_grad_norm=1.5, noise_multiplier=0.1, insecure_noise_seed=0)
    loop.case.records[0][0].fill_(1e6 if spoil else 0)
    for batch in (batch for _ in range(3) for batch in loop.loader):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = loop.case.loss(loop.model, batch)
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(loop.optimizer)
            assert nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0) == 0
        scaler.step(loop.optimizer)
        scaler.update()
    return loop


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("scale", [0.5, 2.0**16, 2.0**100])
def test_a_grad_scaler_leaves_the_update_as_it_is(scale, unscale):
    off, scaler = torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu", scale, growth_interval=1)
    found = scaled_steps(scaler, unscale).weights
    assert found.equal(scaled_steps(off).weights)
    torch.testing.assert_close(found, scaled_steps(off, dtype=torch.float32).weights, atol=2e-4, rtol=0)


def test_an_overflow_skips_no_step_and_moves_no_scale():
    loop = scaled_steps(scaler := torch.amp.GradScaler("cpu"), spoil=True)
    assert (scaler.get_scale(), loop.engine.accountant.history) == (2.0**16, [(0.1, 1.0, 3)])
    assert loop.weights.isfinite().all()


def test_small_gradients_survive_float16_in_a_large_batch():
    case = single(mlp(600))
    case.loss = lambda model, batch: 1e-5 * F.cross_entropy(model(batch[0]), batch[1])
    expected, loop = clipped_sum(gradients_alone(case), 1.0), Loop.of(case)
    x, y = next(iter(loop.loader))
    with torch.autocast("cpu", torch.float16):
        case.loss(loop.model, (x.requires_grad_(), y)).backward()
    loop.optimizer.step()
    assert (600 * flat(p.grad for p in loop.model.parameters()) - expected).norm() < 0.02 * expected.norm()
    assert 0 < x.grad.norm() < 1e-5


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


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", [*list(FAST)[::4], "gpt2", next(iter(SLOW))])
def test_a_users_records_share_one_clip(name, split):
    case = (FAST | SLOW)[name]()
    ids = [("ann", "bo", "ann", "cy", "ann", "bo", "di")[index % 7] for index in range(len(case.records))]
    each = list(zip(ids, gradients_alone(case), strict=True))
    users = [[parts for owner, parts in each if owner == user] for user in set(ids)]
    means = [[sum(part) / len(records) for part in zip(*records, strict=True)] for records in users]
    bound = float(torch.stack([flat(parts).norm() for parts in means]).median())
    loop = Loop.of(case, batch_size=4, user_ids=ids, max_grad_norm=bound, lr=0.0)
    for _ in range(2):
        for batch in loop.loader.split(2 if split else 4):
            case.loss(loop.model, batch).backward()
            loop.optimizer.step()
        found = 4 * flat(p.grad for p in trainable(loop.model))
        torch.testing.assert_close(found, clipped_sum(means, bound), atol=1e-6 * bound, rtol=1e-6)


def test_users_are_sampled_whole_and_accounted_as_users():
    case, ids = mlp(60), torch.arange(60) // 3
    case.records = [(torch.full((5,), float(user)).double(), y) for user, (_, y) in zip(ids, case.records, strict=True)]
    loop = Loop.of(case, batch_size=10, user_ids=ids, noise_multiplier=2.0, insecure_noise_seed=1)
    counts = torch.stack([x[:, 0].long().bincount(minlength=20) for _ in range(100) for x, _ in loop.loader])
    assert set(counts.unique().tolist()) == {0, 3}
    assert float((counts > 0).double().mean()) == pytest.approx(0.5, abs=0.03)
    loop.epochs(1)
    assert loop.engine.accountant.history == [(2.0, 0.5, 2)]
    assert "all the records of any one person" in str(loop.engine.report(1e-5))
    with pytest.raises(PrivacyError, match="don't compose"):
        Loop.of(mlp(), engine=loop.engine)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"user_ids": [1, 2]}, "one id for each"),
        ({"user_ids": [None, *range(11)]}, "missing"),
        ({"user_ids": [torch.nan, *range(11)]}, "missing"),
        ({"user_ids": ["1", *range(11)]}, "mixes text"),
        ({"user_ids": [1, 1.0, 2, 2.0] * 3}, "the 2 users"),
        ({"user_ids": [0, 1] * 6}, "the 2 users"),
        ({"user_ids": range(12), "poisson_sampling": False}, "poisson_sampling"),
    ],
)
def test_bad_user_ids(options, cause):
    with pytest.raises(PrivacyError, match=cause):
        Loop.of(mlp(), batch_size=4, **options)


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


def test_a_mean_over_the_batch_in_float16_is_refused():
    def step(term):
        case = single(mlp(256))
        case.loss = lambda model, batch: F.cross_entropy(out := model(batch[0]), batch[1]) + term(out.abs())
        loop = Loop.of(case)
        with torch.autocast("cpu", torch.float16):
            return loop.step()

    assert step(lambda sizes: sizes.float().mean()).norm() > 1
    with pytest.raises(PrivacyError, match=r"\.float\(\)"):
        step(torch.mean)


@pytest.mark.parametrize("where", ["collate_fn", "as the loader gave it"])
def test_sorting_the_records_of_users_is_refused(where):
    case, plain = mlp(), mlp().collate
    if where == "collate_fn":
        case.collate = lambda records: plain(sorted(records, key=lambda record: float(record[0][0])))
    else:
        case.loss = lambda model, batch: F.cross_entropy(model(batch[0].flip(0)), batch[1].flip(0))
    with pytest.raises(PrivacyError, match=where):
        Loop.of(case, batch_size=4, user_ids=torch.arange(12) % 4).step()


@pytest.mark.filterwarnings("ignore:backward")
def test_a_mask_of_ones_does_not_vouch_for_the_order_of_views():
    case = net(lambda m, x, mask: m.head(x * mask), 1)
    case.records = labelled(torch.randn(8, 4, 6), torch.ones(8, 4, 6))
    case.loss = lambda model, b: F.cross_entropy(model(*(torch.cat(one.unbind(1)) for one in b[:2])), b[2].repeat(4))
    with pytest.raises(PrivacyError, match="each augmented view"):
        Loop.of(case).step()


def test_a_collate_fn_may_mask_at_random_but_not_shuffle():
    def step(change):
        case, plain = mlp(40), mlp().collate
        case.collate = lambda records: (*change(*plain(records)), torch.ones(len(records), 5))
        case.loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])
        return Loop.of(case, batch_size=4, user_ids=torch.arange(40) % 4).step()

    assert step(lambda x, y: (x * (torch.rand_like(x) > 0.1), y)).norm() > 0
    with pytest.raises(PrivacyError, match="in the order it got them"):
        step(lambda x, y: (x[order := torch.randperm(len(x))], y[order]))
