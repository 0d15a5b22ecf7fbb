"""The import paths and names of earlier releases."""

from privacy.forwarding import Forwarding

_TRACER = "fallback graph independence losses plan probe recompute recorder scaling shared tape trace tracked"
_REPORTING = "assumptions chart render report statement verify"

# An old module, and the modules that hold its names now. All are inside `privacy`.
MODULES: dict[str, list[str]] = {
    **{f"clipping.{name}": [f"tracing.{name}"] for name in _TRACER.split()},
    **{f"accounting.{name}": [f"reporting.{name}"] for name in _REPORTING.split()},
    "accounting.ledger_file": ["ledger_file"],
    "accounting.losses": ["accounting.pld"],
    "accounting.observations": ["tracing.observations"],
    "accounting.renyi": ["accounting.rdp"],
    "clipping": [],
    "clipping.checks": ["tracing.checks"],
    "clipping.clip": ["core.clipping"],
    "clipping.factors": ["core.factors"],
    "clipping.gradients": ["core.gradients"],
    "clipping.gram": ["core.ghost_norm"],
    "clipping.nested": ["core.nested"],
    "clipping.replay": ["tracing.replay"],
    "clipping.rows": ["core.sample_index", "tracing.layouts"],
    "clipping.rules": ["tracing.rules"],
    "clipping.shared": ["tracing.shared", "core.rules"],
    "optim.bands": ["core.banded_noise"],
    "optim.noise": ["core.noise"],
    "optim.optimizer": ["tracing.optimizer"],
    "optim.release": ["core.mechanism"],
    "randomness": ["core.randomness"],
    "ranks": ["core.ranks"],
    "sampling": [],
    "sampling.draws": ["tracing.batches"],
    "sampling.generators": ["tracing.generators"],
    "sampling.loader": ["tracing.loader"],
    "sampling.records": ["core.records"],
    "sampling.users": ["tracing.users", "core.records"],
    "trainer": ["integrations.trainer"],
    "validation": ["tracing.validation"],
}
NAMES = {
    "accounting.ledger.Stated": "accounting.ledger.DeclaredEntry",
    "accounting.opacus_history.View": "integrations.opacus_accountant.AccountantView",
    "accounting.opacus_history.ReadOnlyHistory": "accounting.opacus_history.History",
    "integrations.opacus.AccountantView": "integrations.opacus_accountant.AccountantView",
    "accounting.planning.least_noise": "accounting.planning.calibrate_noise_multiplier",
    "clipping.rows.ListedOwners": "core.pairs.RaggedSampleIndex",
    "clipping.rows.Owners": "core.sample_index.SampleIndex",
    "clipping.rows.Rows": "core.sample_index.SampleAxis",
    "optim.bands.Bands": "core.banded_noise.BandedNoise",
    "optim.noise.fine": "core.noise.fill_float64",
    "optim.noise.on_device": "core.noise.fill_on_device",
    "optim.noise.snap": "core.noise.round_to_grid",
    "optim.optimizer.Mechanism": "core.mechanism.Mechanism",
    "options.Chosen": "options.Options",
    "sampling.draws.Draw": "tracing.batches.IssuedBatch",
    "sampling.draws.Draws": "tracing.batches.IssuedBatches",
    "sampling.draws.Place": "core.sampler.BatchPosition",
}
forwarder = Forwarding("privacy", MODULES, NAMES).install().getattr_for
