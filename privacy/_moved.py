"""Import paths and names of earlier releases. Each warns, and forwards to what has taken its place."""

import sys
import warnings
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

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
    "accounting.opacus_history.View": "integrations.opacus.AccountantView",
    "accounting.planning.least_noise": "accounting.planning.calibrate_noise_multiplier",
    "clipping.rows.ListedOwners": "tracing.layouts.RaggedSampleIndex",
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


def forwarder(module: str) -> Any:
    """A `__getattr__` for the module of this full name, old or current."""
    old = module.removeprefix("privacy.")

    def find(name: str) -> Any:
        renamed = NAMES.get(f"{old}.{name}")
        for path in [renamed] if renamed else [f"{home}.{name}" for home in MODULES.get(old, [])]:
            home, _, new_name = path.rpartition(".")
            if not name.startswith("__") and hasattr(found := import_module(f"privacy.{home}"), new_name):
                warnings.warn(f"{module}.{name} is now privacy.{path}.", DeprecationWarning, stacklevel=2)
                return getattr(found, new_name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _OldModules:
    """Imports each of `MODULES` as an empty module that forwards."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("privacy.") or (homes := MODULES.get(name.removeprefix("privacy."))) is None:
            return None
        return ModuleSpec(name, self, is_package=not homes)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = [import_module(f"privacy.{home}") for home in MODULES[module.__name__.removeprefix("privacy.")]]
        vars(module)["__all__"] = [name for home in homes for name in vars(home) if not name.startswith("_")]
        vars(module)["__getattr__"] = forwarder(module.__name__)


sys.meta_path.append(_OldModules())
