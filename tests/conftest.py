import gc

import pytest
import torch
from hypothesis import settings

from privarena.tasks.utility import baseline

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests import


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _short_baselines(monkeypatch):
    """Most runs here don't read their baseline. The module's sweep in test_deployment.py trains a whole one."""
    monkeypatch.setattr(baseline, "_LEAST_STEPS", 10)
    monkeypatch.setattr(baseline, "_LEAST_STEPS_OF_GRAPHS", 10)
    monkeypatch.setattr(baseline, "_MOST_EPOCHS", 1)


@pytest.fixture
def fresh_accelerate(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("CI", "true")  # or TRL sends telemetry
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
