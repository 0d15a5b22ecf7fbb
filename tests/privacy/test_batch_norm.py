"""Pretrained BatchNorm, frozen with one call."""

import copy
import pickle

import pytest
import torch
from support.loops import Loop, Steps, assert_exact, clipped_sum, gradients_alone
from support.zoo import stack
from torch import nn

from privacy import PrivacyError, freeze_batch_norm, to_standard_module


def pretrained():
    case = stack(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), shape=(2, 7))
    case.model(3 + torch.randn(9, 2, 7).double())
    return case


def test_it_stays_frozen_and_trains_exactly_in_both_loops():
    case = pretrained()
    layer, keys = case.model[0][1], list(case.model.state_dict())
    statistics = [buffer.clone() for buffer in layer.buffers()]
    assert freeze_batch_norm(case.model).train() is case.model
    for model in (case.model, copy.deepcopy(case.model), pickle.loads(pickle.dumps(case.model))):
        assert [one.training for one in model.eval().train()[0]] == [True, False, True]
    assert_exact(case)
    expected = clipped_sum(gradients_alone(case), 1.0)
    with pytest.warns(UserWarning, match="Another"):
        torch.testing.assert_close(Steps.of(case).step(), expected)
    torch.testing.assert_close(list(layer.buffers()), statistics)
    assert (type(layer), list(case.model.state_dict())) == (nn.BatchNorm1d, keys)


def test_a_layer_without_statistics_is_named():
    with pytest.raises(PrivacyError, match=r"1 \(BatchNorm1d\) has no stored statistics"):
        freeze_batch_norm(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, track_running_stats=False)))
    with pytest.warns(UserWarning, match="initial ones"):
        freeze_batch_norm(nn.BatchNorm2d(2))


def test_its_pickle_needs_only_torch_and_it_can_be_unfrozen():
    freeze_batch_norm((case := pretrained()).model)
    (loop := Loop.of(case)).step()
    for stored in (pickle.dumps(loop.model), pickle.dumps(copy.deepcopy(to_standard_module(loop.model)))):
        assert b"privacy" not in stored
        model = pickle.loads(pickle.dumps(copy.deepcopy(pickle.loads(stored))))
        assert [one.training for one in model.train()[0]] == [True, False, True]
    for one in (model, case.model):
        assert freeze_batch_norm(one, False).train()[0][1].training
