from functools import partial

import pytest
from torch_geometric.nn import GCNConv

from attacks.audit import canary_audit
from privacy import PrivacyEngine


@pytest.mark.parametrize(("way", "bands"), [("make_private", 1), ("private_steps", 2)])
def test_a_graph_network_can_be_audited(way, bands):
    start = partial(
        getattr(PrivacyEngine(), way), noise_multiplier=1, max_grad_norm=1, bands=bands, insecure_noise_seed=0
    )
    audit = canary_audit(GCNConv(2, 64), **{way: start}, steps=30, seed=0)
    assert not audit.refuted
    assert 0.4 < audit.mu <= 1
