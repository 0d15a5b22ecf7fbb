"""What takes the place of each name of Opacus's that doesn't exist here."""

import sys
from importlib.machinery import ModuleSpec
from typing import Any

from privacy.errors import PrivacyError

_NORMS = (
    "Per-example gradients carry no noise, and most are never formed. For their norms, pass diagnostics=True to "
    "make_private and read optimizer.diagnostics. For gradients of public data, use torch.func.vmap and "
    "torch.func.grad on copy.deepcopy(model)."
)
_ONE_STEP = "optimizer.step() clips, adds noise and charges at once. After it, each .grad is the noisy gradient."
_SPLIT = "To split a batch, use: from privacy import BatchMemoryManager"
_HOOKS = (
    "There are no hooks to switch. A pass on fakes or under torch.no_grad() needs nothing, and a step on public data "
    "goes inside `with optimizer.public():`."
)
_MAKE_PRIVATE = "Pass the plain model, optimizer and DataLoader to PrivacyEngine().make_private."
_FIX = "Use opacus.validators.ModuleValidator.fix(model), or for pretrained BatchNorm privacy.freeze_batch_norm(model)."
_ACCOUNT = (
    "Use engine.accountant or engine.report(delta). To choose the noise, use make_private_with_epsilon or the command "
    "`privarena account`."
)
_KEEP = "Keep importing it from opacus: it works with this engine."
_RANKS = "Pass the plain model under torchrun: the engine keeps the ranks in step."
_ADAPTIVE = 'Use make_private(clipping="adaptive").'
_TIGHT = "Leave it out: the engine finds the least noise that meets the target."

PARAMETER = {"grad_sample": _NORMS, "summed_grad": _ONE_STEP}
MODEL = {
    **dict.fromkeys(["per_sample_gradient_norms", "get_norm_sample", "get_clipping_coef"], _NORMS),
    **dict.fromkeys(["enable_hooks", "disable_hooks", "add_hooks"], _HOOKS),
    **dict.fromkeys(["set_grad_sample_to_none", "del_grad_sample"], "Use optimizer.zero_grad()."),
    **dict.fromkeys(["allow_grad_accumulation", "forbid_grad_accumulation"], f"A step takes one batch. {_SPLIT}"),
}
OPTIMIZER = {
    "grad_samples": _NORMS,
    **dict.fromkeys(["pre_step", "clip_and_accumulate", "add_noise", "scale_grad", "accumulate"], _ONE_STEP),
    **dict.fromkeys(["signal_skip_step", "virtual_step"], f"Opacus's BatchMemoryManager doesn't work here. {_SPLIT}"),
    "_check_skip_next_step": "Read optimizer.step_was_skipped after step().",
    "step_hook": "Use optimizer.attach_step_hook(function).",
    "generator": "The noise's generator is secret. For a test, pass insecure_noise_seed to make_private.",
    "privacy_engine": "Keep the PrivacyEngine, and call its get_epsilon(delta).",
}
ENGINE = {
    **dict.fromkeys(["attach", "detach"], _MAKE_PRIVATE),
    "get_privacy_spent": "Use engine.get_epsilon(delta), or engine.accountant.get_privacy_spent(delta=...).",
    "secure_rng": "With secure_mode=True, the engine draws from OpenSSL's generator and hands out none.",
    "dataset": "Read loader.dataset. Use one engine for each data set.",
}
ACCOUNTANT = {
    "get_optimizer_hook_fn": "The optimizer from make_private charges each step itself, so leave the hook out.",
    "DEFAULT_ALPHAS": "Leave alphas out, or pass a list of your own.",
}
ARGUMENTS = {
    **dict.fromkeys(["alphas", "epsilon_tolerance", "eps_error", "delta_error"], _TIGHT),
    "normalize_clipping": 'Use clipping="automatic".',
}
# Both as attributes of the package and as its modules, for a script in which "opacus" has become "privacy".
IMPORTS = {
    **dict.fromkeys(["GradSampleModule", "GradSampleModuleFastGradientClipping", "grad_sample"], _MAKE_PRIVATE),
    **dict.fromkeys(["DPOptimizer", "optimizers", "DPDataLoader", "data_loader"], _MAKE_PRIVATE),
    **dict.fromkeys(["accountants", "RDPAccountant", "PRVAccountant", "get_noise_multiplier"], _ACCOUNT),
    **dict.fromkeys(["layers", "schedulers"], _KEEP),
    **dict.fromkeys(["validators", "ModuleValidator"], f"{_FIX} Import UnsupportedModuleError from privacy."),
    **dict.fromkeys(["distributed", "DifferentiallyPrivateDistributedDataParallel"], _RANKS),
    **dict.fromkeys(["utils", "wrap_data_loader"], f"{_SPLIT}, or loader.split(n). Keep other utilities from opacus."),
    "PrivacyEngineAdaptiveClipping": _ADAPTIVE,
    "privacy_engine": "Use: from privacy import PrivacyEngine",
    "lightning": "Call make_private in configure_optimizers, and return its loader from train_dataloader.",
}


class OpacusNameError(PrivacyError, AttributeError):
    """`hasattr` is false for such a name."""


def replacement(table: dict[str, str], name: str) -> str:
    return f"{name} is Opacus's, and doesn't exist here. {table[name]}"


def missing(table: dict[str, str], owner: object, name: str) -> AttributeError:
    if name in table:
        return OpacusNameError(replacement(table, name))
    return AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package == "privacy" and rest in IMPORTS:
            raise ImportError(replacement(IMPORTS, rest), name=name)
        return None


sys.meta_path.append(_Finder)
