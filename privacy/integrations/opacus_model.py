"""The attributes of Opacus's wrapper and of its parameters, on a model that isn't wrapped.

They are put on the classes, and answer only for a model that `make_private` has had. So the model holds none of them,
and its copies and pickles stay ordinary.
"""

import copy
import functools
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakSet

from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from privacy import _opacus_names
from privacy._opacus_names import OpacusNameError
from privacy.errors import PrivacyError
from privacy.tracing.attachment import recorder_of, to_standard_module

_PREFIX = "_module."
_models: WeakSet[nn.Module] = WeakSet()


def add_idioms(model: nn.Module) -> None:
    _models.add(model)
    for name, value in _ATTRIBUTES.items():
        if not hasattr(type(model), name):
            setattr(type(model), name, _OnPrivateModels(type(model), name, value))
    for name in _opacus_names.PARAMETER:
        if not hasattr(nn.Parameter, name):
            setattr(nn.Parameter, name, _Absent(name))
    if not isinstance(vars(model).get("load_state_dict"), _Load):
        vars(model)["load_state_dict"] = _Load(model, model.load_state_dict)


def without_prefix(state: Any, model: nn.Module) -> Any:
    """`state`, less the "_module." that Opacus's wrapper puts before every key."""
    is_wrapped = isinstance(state, Mapping) and all(str(key).startswith(_PREFIX) for key in state)
    if not is_wrapped or "_module" in model._modules:
        return state
    state = copy.copy(state)
    if hasattr(state, "_metadata"):
        state._metadata = copy.copy(state._metadata)
    consume_prefix_in_state_dict_if_present(state, _PREFIX)
    return state


class _Load:
    def __init__(self, model: nn.Module, plain: Callable[..., Any]) -> None:
        functools.update_wrapper(self, plain, updated=())
        self._model, self._plain = model, plain

    def __call__(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return self._plain(without_prefix(state_dict, self._model), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self._plain],)


class _OnPrivateModels:
    def __init__(self, owner: type, name: str, value: Callable[[nn.Module], Any]) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __get__(self, model: nn.Module | None, kind: type | None = None) -> Any:
        asker: Any = kind if model is None else model
        with suppress(AttributeError):  # a subclass may have this name from a later base
            return getattr(super(self._owner, asker), self._name)
        if model is None:
            return self
        if model not in _models or any(
            self._name in own for own in (model._modules, model._parameters, model._buffers)
        ):
            raise AttributeError(self._name)  # on which nn.Module looks in the usual places
        return self._value(model)


class _Absent:
    """Where Opacus has given a parameter this attribute, that is found first."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, parameter: Any, kind: type | None = None) -> Any:
        if parameter is None:
            return self
        raise OpacusNameError(_opacus_names.replacement(_opacus_names.PARAMETER, self._name))


class _Refused:
    """Any use of this names the replacement. nn.Module would swallow the message of an AttributeError."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self._name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise PrivacyError(_opacus_names.replacement(_opacus_names.MODEL, self._name))

    __call__ = __getitem__ = __iter__ = __len__ = __float__ = __gt__ = __lt__ = _refuse

    def __getattr__(self, name: str) -> Any:
        raise OpacusNameError(_opacus_names.replacement(_opacus_names.MODEL, vars(self).get("_name", "add_hooks")))


def _scriptable(model: nn.Module) -> Callable[[], nn.Module]:
    """torch.jit.script asks for this. It compiles `forward` from its source, so it gets an ordinary copy."""
    return lambda: copy.deepcopy(model) if recorder_of(model) else model


_ATTRIBUTES: dict[str, Callable[[nn.Module], Any]] = {
    "_module": lambda model: model,
    **dict.fromkeys(
        ["to_standard_module", "remove_hooks", "cleanup"], lambda model: functools.partial(to_standard_module, model)
    ),
    **{name: functools.partial(_Refused, name) for name in _opacus_names.MODEL},
    "__prepare_scriptable__": _scriptable,
}
