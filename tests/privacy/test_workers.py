"""Loader workers under `private_steps`."""

import resource

import pytest
import torch
from support.loops import Steps, clipped_sum, gradients_alone
from support.zoo import FAST, PER_RECORD
from torch_geometric.loader import DataLoader


def allow_few_open_files(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@pytest.mark.parametrize("name", ["gcn", "texts"])
def test_a_worker_opens_no_file_for_each_record(name):
    case = (FAST | PER_RECORD)[name]()
    expected, records = 12 * clipped_sum(gradients_alone(case), 1.0), case.records * 12
    loader = DataLoader(records, len(records), num_workers=1, timeout=30, worker_init_fn=allow_few_open_files)
    torch.testing.assert_close(Steps.of(case, loader=loader).step(), expected)
