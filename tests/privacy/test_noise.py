"""The noise has the size that is charged, and its source stays secret."""

import io

import numpy as np
import pytest
import torch
from scipy import stats
from support.loops import Case, Loop, labelled, mlp
from torch import nn

from privacy import BatchMemoryManager, DiSK, PrivacyEngine, PrivacyError
from privacy.core import noise
from privacy.core.randomness import Randomness, Source


def silent(dtype=torch.float32):
    """Every gradient is zero, so a step shows its noise alone."""
    records = [(x.to(dtype), y) for x, y in labelled(torch.randn(12, 200))]
    return Case(nn.Linear(200, 100).to(dtype), records, lambda model, batch: (0 * model(batch[0])).mean())


def assert_normal(values, std):
    assert stats.kstest(values.double().flatten() / std, "norm").pvalue > 1e-7
    assert float(values.double().std()) == pytest.approx(std, rel=4.5 / values.numel() ** 0.5)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_are_independent_and_normal(dtype, secure):
    values = torch.full((1_200_001,), torch.nan, dtype=dtype)
    noise.fill(values, 0.3, Randomness(lambda: 0, secure).noise())
    assert_normal(values, 0.3)
    assert 35 < (values.abs() > 4 * 0.3).sum() < 135  # 76 are expected
    for series in (values.double(), values.double().square()):
        spectrum = np.fft.rfft((series - series.mean()) / series.std())
        assert np.abs(np.fft.irfft(np.abs(spectrum) ** 2, len(values))[1:]).max() < 9 * len(values) ** 0.5


@pytest.mark.parametrize(
    "options",
    [{}, {"clipping": "per_layer"}, {"clipping": "automatic"}, {"denoiser": DiSK()}, {"poisson_sampling": False}],
    ids=str,
)
def test_a_step_adds_sigma_times_the_bound(options):
    assert_normal(Loop.of(silent(), batch_size=4, noise_multiplier=1.5, max_grad_norm=2, **options).step(), 3)


def test_no_two_parameters_share_noise():
    case = silent()
    case.model = nn.Sequential(*(nn.Linear(*pair) for pair in [(200, 200), *[(200, 150), (150, 200)] * 10]))
    values = Loop.of(case, noise_multiplier=1.0).step()
    assert_normal(values, 1)
    assert len(values.unique()) > 0.98 * len(values)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_noise_drawn_on_the_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    source, values = Randomness(lambda: 0).noise(), torch.empty(2, 100_000, device=device)
    for row in values:
        noise.fill_on_device(row, 0.3, source)
    assert_normal(values.cpu(), 0.3)
    assert abs(np.corrcoef(values.cpu())[0, 1]) < 0.02


def test_per_layer_bounds_share_one_noise_level():
    loop = Loop.of(silent(), noise_multiplier=1.0, clipping="per_layer", max_grad_norm=[3.0, 4.0])
    assert_normal(loop.step(), 5)


def test_bfloat16_weights_get_noise_that_was_added_in_float32():
    values = Loop.of(silent(torch.bfloat16), noise_multiplier=1.0).step()
    assert float(values.double().std()) == pytest.approx(1, rel=0.04)


def test_secure_mode_adds_the_same_noise_and_says_so():
    loop = Loop.of(silent(), batch_size=4, engine=PrivacyEngine(secure_mode=True), noise_multiplier=1.5)
    assert_normal(loop.step(), 1.5)
    assert "generator is cryptographic holds" in " ".join(str(loop.engine.report(1e-5)).split())


def test_a_split_batch_is_noised_once():
    loop = Loop.of(silent(), noise_multiplier=1.5, lr=12.0)
    before = loop.weights
    with BatchMemoryManager(data_loader=loop.loader, max_physical_batch_size=5, optimizer=loop.optimizer) as parts:
        for batch in parts:
            loop.case.loss(loop.model, batch).backward()
            loop.optimizer.step()
    assert_normal(loop.weights - before, 1.5)


def test_disk_filters_noise_to_the_known_variance():
    steps = Loop.of(silent(), noise_multiplier=1.0, denoiser=DiSK(0.4)).epochs(15)
    assert_normal(steps[-1], (0.4 / 1.6) ** 0.5)
    assert_normal((steps[-1] - 0.6 * steps[-2]) / 0.4, 1)


def run(**options):
    torch.manual_seed(0)
    np.random.seed(0)
    loop = Loop.of(silent(), batch_size=6, noise_multiplier=1.0, **options)
    batches = [batch for _ in range(3) for batch in loop.loader]
    return loop, torch.cat([batch[0] for batch in batches]), loop.epochs(1)


def test_noise_and_sampling_ignore_the_global_seed():
    (_, records, steps), (_, other_records, other_steps) = run(), run()
    assert not records.equal(other_records)
    assert np.abs(np.corrcoef([*steps, *other_steps]) - np.eye(4)).max() < 0.05


@pytest.mark.parametrize(
    "options",
    [lambda: {"insecure_noise_seed": 987654321}, lambda: {"noise_generator": torch.Generator().manual_seed(3)}],
)
def test_a_fixed_seed_repeats_and_voids_the_claim(options):
    (loop, records, steps), (_, other_records, other_steps) = run(**options()), run(**options())
    assert records.equal(other_records)
    assert steps[1].equal(other_steps[1])
    assert not steps[0].equal(steps[1])
    report = loop.engine.report(1e-5)
    assert "void against anyone who knows" in str(report)
    assert "987654321" not in f"{report.to_dict()} {loop.optimizer.state_dict()} {loop.optimizer}"


@pytest.mark.parametrize("options", [{}, {"insecure_noise_seed": 1}], ids=str)
def test_a_resumed_run_never_replays_noise(options):
    first, _, steps = run(**options)
    first.engine.save_checkpoint(path=(file := io.BytesIO()), module=first.model, optimizer=first.optimizer)
    torch.manual_seed(0)
    second = Loop.of(silent(), batch_size=6, noise_multiplier=1.0, **options)
    second.engine.load_checkpoint(path=io.BytesIO(file.getvalue()), module=second.model, optimizer=second.optimizer)
    assert np.abs(np.corrcoef([*steps, *second.epochs(1)]) - np.eye(4)).max() < 0.05


def test_the_engine_leaves_the_global_generator_to_the_model():
    loop = Loop.of(mlp(), noise_multiplier=1.0)
    before = torch.get_rng_state()
    loop.step()
    assert torch.get_rng_state().equal(before)


def test_secure_mode_takes_no_seed():
    with pytest.raises(PrivacyError, match="secure_mode"):
        Loop.of(mlp(), engine=PrivacyEngine(secure_mode=True), insecure_noise_seed=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_tail_has_no_end(dtype):
    class Unlucky(Source):
        """Gives the least value eight times over."""

        def words(self, count):
            self.draws = getattr(self, "draws", 0) + 1
            return np.zeros(count, np.uint64) if self.draws <= 8 else super().words(count)

    noise.fill(pair := torch.empty(2, dtype=dtype), 1.0, Unlucky(np.random.SeedSequence(0)))
    assert 8 * 16 * np.log(2) < float(pair.square().sum()) / 2 < 8 * 16 * np.log(2) + 10  # past 13 deviations


def test_redrawing_the_tail_keeps_its_shape(monkeypatch):
    monkeypatch.setattr(noise, "_TAIL", 0.25)  # so that a quarter of the radii are redrawn, to many depths
    noise.fill(values := torch.empty(1_000_000), 1.0, Randomness(lambda: 0).noise())
    assert_normal(values, 1)
    assert stats.kstest(values[: 1 << 19].view(2, -1).square().sum(0) / 2, "expon").pvalue > 1e-7
