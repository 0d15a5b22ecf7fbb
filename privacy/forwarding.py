"""Keeping the import paths and names of earlier releases. Each warns, and forwards to what has taken its place."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Forwarding:
    """For paths inside `package`: each old module with those that hold its names now, and each renamed name.

    An old module with no successor was a package. Once installed, each is imported as an empty module that forwards.
    """

    package: str
    modules: dict[str, list[str]]
    names: dict[str, str]

    def install(self) -> "Forwarding":
        sys.meta_path.append(self)
        return self

    def getattr_for(self, module: str) -> Callable[[str], Any]:
        """A `__getattr__` for the module of this full name, old or current."""
        old = module.removeprefix(f"{self.package}.")

        def find(name: str) -> Any:
            renamed = self.names.get(f"{old}.{name}")
            for path in [renamed] if renamed else [f"{home}.{name}" for home in self.modules.get(old, [])]:
                home, _, new_name = f"{self.package}.{path}".rpartition(".")
                if not name.startswith("__") and hasattr(found := import_module(home), new_name):
                    warnings.warn(f"{module}.{name} is now {home}.{new_name}.", DeprecationWarning, stacklevel=2)
                    return getattr(found, new_name)
            raise AttributeError(f"module {module!r} has no attribute {name!r}")

        return find

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        homes = self.modules.get(name.removeprefix(f"{self.package}.")) if name.startswith(f"{self.package}.") else None
        return None if homes is None else ModuleSpec(name, self, is_package=not homes)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(f"{self.package}.")
        homes = [import_module(f"{self.package}.{home}") for home in self.modules[old]]
        vars(module)["__all__"] = [name for home in homes for name in vars(home) if not name.startswith("_")]
        vars(module)["__all__"] += [key.rpartition(".")[2] for key in self.names if key.rpartition(".")[0] == old]
        vars(module)["__getattr__"] = self.getattr_for(module.__name__)
