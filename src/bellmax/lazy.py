"""Names that load on first use, so that workers and `bellmax --help` never wait for JAX."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def lazy_names(package: str, modules: dict[str, str], subpackages: tuple[str, ...] = ()) -> Callable[[str], Any]:
    """A module's `__getattr__`, given the names that live in each submodule, with spaces between."""
    homes = {name: module for module, names in modules.items() for name in names.split()}

    def load(name: str) -> Any:
        if name in subpackages:
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return load


def old_module(path: str, modules: dict[str, str]) -> None:
    """Keeps `from PATH import NAME` working for names that have moved, given as to `lazy_names`."""
    parent, _, name = path.rpartition(".")
    module = sys.modules[path] = ModuleType(path)
    vars(module)["__getattr__"] = lazy_names("bellmax", modules)
    setattr(sys.modules[parent], name, module)
