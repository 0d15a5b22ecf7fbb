import functools
import gc

import pytest
import torch
from hypothesis import settings
from matplotlib.layout_engine import ConstrainedLayoutEngine

from privarena.data import embedded, tabular
from privarena.runner import overrides
from privarena.tasks.utility import baseline

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "layout: fit the margins of the plots, as the product does")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests import


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _bundled_data_read_once():
    """Each command reads its data afresh. These two are slow to parse, and their files never change."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((embedded, "nci"), (tabular, "breast_cancer")):
            patch.setattr(module, name, functools.cache(getattr(module, name)))
        yield


@pytest.fixture(autouse=True, scope="session")
def _same_words_composed_once():
    """Words that name Hydra may bring a config folder or the working folder, so they are composed every time."""
    compose = overrides._compose
    recent = functools.lru_cache(64)(compose)

    def composed(words):
        return compose(words) if any("hydra" in word for word in words) else recent(tuple(words))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overrides, "_compose", composed)
        yield


@pytest.fixture(autouse=True)
def _short_baselines(monkeypatch):
    """Most runs here don't read their baseline. The module's sweep in test_deployment.py trains a whole one."""
    monkeypatch.setattr(baseline, "_LEAST_STEPS", 10)
    monkeypatch.setattr(baseline, "_LEAST_STEPS_OF_GRAPHS", 10)
    monkeypatch.setattr(baseline, "_MOST_EPOCHS", 1)
    monkeypatch.setattr(baseline, "_TREES", 20)


@pytest.fixture(autouse=True)
def _plots_without_layout(request, monkeypatch):
    """Plots are drawn whole, but fitting their margins takes most of the time. Tests marked `layout` do that too."""
    if not request.node.get_closest_marker("layout"):
        monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)


@pytest.fixture
def fresh_accelerate(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("CI", "true")  # or TRL sends telemetry
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
