"""Several optimizers over parts of one model, which take one private step together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from privacy.errors import PrivacyError


class JoinedOptimizer(Optimizer):
    """Its groups and its state are those of `optimizers`, so their own schedulers go on working.

    A record's gradient is then clipped once, over all of their parameters, and the ledger is charged once.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        if not optimizers or not all(isinstance(one, Optimizer) for one in optimizers):
            raise PrivacyError("optimizer must be a torch optimizer, or a list of them.")
        for one in (one for one in optimizers if isinstance(one, LBFGS | SparseAdam)):
            raise PrivacyError(f"{type(one).__name__} can't step on a dense noisy gradient. Use another optimizer.")
        self.optimizers = list(optimizers)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise PrivacyError("A parameter is in two of the optimizers. Give each parameter to one.")
        super().__setstate__({"defaults": {}})  # which sets up the hooks, and unlike __init__ makes no groups

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for one in self.optimizers for group in one.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.__setstate__({"state": self.state, "param_groups": groups})

    @property
    def state(self) -> defaultdict[Tensor, Any]:  # type: ignore[override]
        return defaultdict(dict, {key: value for one in self.optimizers for key, value in one.state.items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here."""
        if len(state["param_groups"]) != len(self.param_groups):
            raise PrivacyError("Add or remove a group in the optimizer that it belongs to.")
        groups = iter(state["param_groups"])
        for one in self.optimizers:
            own = [next(groups) for _ in one.param_groups]
            held = {key: state["state"][key] for group in own for key in group["params"] if key in state["state"]}
            one.__setstate__({"state": defaultdict(dict, held), "param_groups": own})

    def __reduce__(self) -> Any:
        return JoinedOptimizer, (self.optimizers,)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise PrivacyError("There are several optimizers. Add the group to the one that is to step it.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        value = None if closure is None else closure()
        for one in self.optimizers:
            one.step()
        return value
