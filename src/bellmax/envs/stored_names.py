"""Decides which names in a stored `Env` may be imported and called without the user's consent.

Those are the code of the user's own project, and the ids, environment classes and wrapper classes of installed
packages, with arguments that cannot name a file or more code. Nothing that lies in the stored folder is imported.
"""

import importlib.util
import inspect
import re
import sys
import sysconfig
from collections.abc import Container, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from bellmax.envs import names
from bellmax.envs.source import Env
from bellmax.settings.tables import tagged
from bellmax.storage.imports import GuardedImportError, lies_in

INSTALL_FOLDERS = {"site-packages", "dist-packages"}
PATH_OR_CODE = re.compile(r"[/\\~(]|\w[.:][A-Za-z_]|^\.\.?$")
FILE_OR_CODE_KEY = re.compile(
    r"(path|(?<!pro)file|filename|folder|dir|directory)s?(?![a-z])"
    r"|(?<![a-z])(save|record|log|logging|out|output|root"
    r"|url|host|address|entry|module|executable|cmd|command)(?![a-z])"
)
READ_ONLY_KEYS = ("xml_file",)
"""The arguments that name a file which is only read, such as the model of Gymnasium's MuJoCo environments."""


class Refusal(NamedTuple):
    text: str
    """The text that the user must give to allow it."""
    reason: str


class StoredNames(NamedTuple):
    """Judges names that were stored in `folder`. `allowed` holds the texts that the user gave."""

    folder: Path | None
    allowed: Container[str]

    def of_env(self, env: Env) -> Iterator[Refusal]:
        reason, is_own = self._judge_make(env.make)
        if reason:
            yield Refusal(env.make, reason)
        for key, value in () if is_own else (*env.args.items(), *env.reset_options.items()):
            if (text := f"{key}={tagged(value)}") not in self.allowed and _may_name_file_or_code(key, value):
                yield Refusal(text, "may give an installed environment a file to write or code to run")
        for wrapper in env.wrappers:
            if isinstance(wrapper, str) and wrapper not in self.allowed and (reason := self._judge_wrapper(wrapper)):
                yield Refusal(wrapper, reason)
        yield from self.of_player(env.opponent)

    def of_player(self, player: Any) -> Iterator[Refusal]:
        """Judges a baseline or an opponent, which may be one for each seat."""
        for each in player.values() if isinstance(player, Mapping) else [player]:
            if isinstance(each, str) and each not in self.allowed and names.FUNCTION.fullmatch(each):
                module, _, name = each.partition(":")
                if reason := self._judge_import(module):
                    yield Refusal(each, reason)
                elif not _is_own(module, names.member_named(module, name, kind="function")):
                    yield Refusal(each, "is not a function of your own project")

    def _judge_make(self, make: Any) -> tuple[str | None, bool]:
        """Returns the reason to refuse `make`, or None, and whether it is the user's own code."""
        if not isinstance(make, str):
            return None, not is_installed(getattr(make, "__module__", None) or "__main__")
        module, _, name = make.rpartition(":")
        is_allowed = make in self.allowed
        if module and not is_allowed and (reason := self._judge_import(module)):
            return reason, False
        if module and hasattr(loaded := names.import_module(module), name):
            member = getattr(loaded, name)
            is_own = _is_own(module, member)
            # PettingZoo's convention: these two functions wrap the class `raw_env` of the same module.
            made = getattr(loaded, "raw_env", member) if name in ("env", "parallel_env") else member
            is_safe = is_allowed or is_own or _is_environment(made)
            return None if is_safe else "is neither an environment class nor a part of your own project", is_own
        entry = gymnasium.registry[name].entry_point if name in gymnasium.registry else None
        home = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", None)
        return None, home is not None and not is_installed(home)

    def _judge_wrapper(self, text: str) -> str | None:
        call = names.WrapperCall.parse(text)
        if reason := self._judge_import(call.module):
            return reason
        wrapper = names.member_named(call.module, call.name, kind="wrapper")
        if _is_own(call.module, wrapper):
            return None
        if not (isinstance(wrapper, type) and _is_environment(wrapper)):
            return "is neither a wrapper class nor a part of your own project"
        keys = list(inspect.signature(wrapper.__init__).parameters)[2:]  # type: ignore[misc]
        arguments = [*zip(keys + [""] * len(call.arguments), call.arguments, strict=False), *call.keywords.items()]
        if any(_may_name_file_or_code(key, value) for key, value in arguments):
            return "may give an installed wrapper a file to write or code to run"
        return None

    def _judge_import(self, module: str) -> str | None:
        """Returns the reason to refuse a module, or None. Each parent package is imported only after it has passed."""
        parts = module.split(".")
        if not all(re.fullmatch(r"[\w-]+", part) for part in parts) or "__main__" in parts:
            return "does not name a module that can be imported safely"
        for count in range(1, len(parts) + 1):
            name = ".".join(parts[:count])
            if self._came_with_folder(name):
                return "is code that came with the folder"
            if _is_standard(name):
                return "is a part of Python itself"
            names.import_module(name)
        return None

    def _came_with_folder(self, module: str) -> bool:
        try:
            spec = _spec_of(module)
        except GuardedImportError:
            return True
        if self.folder is None:
            return False
        if spec is None:  # A command that runs inside the folder keeps the current directory off `sys.path`.
            return lies_in(Path.cwd(), self.folder) and PathFinder.find_spec(module, [str(Path.cwd())]) is not None
        is_inside = spec.has_location and lies_in(Path(str(spec.origin)), self.folder)
        return is_inside and not _runs_from_installation(module)


def _spec_of(module: str) -> ModuleSpec | None:
    """Finds a module without importing it. Its package must have been imported."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    package = module.rpartition(".")[0]
    return importlib.util.find_spec(module) if not package or hasattr(sys.modules[package], "__path__") else None


def _homes(module: str) -> list[Path]:
    """Returns the entries of `sys.path` that provide a module's outermost package."""
    spec = _spec_of(module.partition(".")[0])
    if spec is None:
        return []
    return [Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""] if place]


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or Path(sysconfig.get_path("stdlib")) in _homes(module)


def _runs_from_installation(module: str) -> bool:
    """Returns whether a module is installed. A virtual environment or Bellmax itself may lie in a policy's folder."""
    is_bellmax = module.partition(".")[0] == "bellmax"
    return is_bellmax or any(home.name in INSTALL_FOLDERS and home != Path.cwd() for home in _homes(module))


def is_installed(module: str) -> bool:
    """Returns whether a module belongs to Python, Bellmax or an installed package. All others are the user's."""
    if module == "__main__":
        return False
    if _is_standard(module) or module.partition(".")[0] == "bellmax" or INSTALL_FOLDERS & set(module.split(".")):
        return True
    scripts = Path(sysconfig.get_path("scripts"))
    return any(
        home.name in INSTALL_FOLDERS or home == scripts or any(home.glob("*.dist-info")) for home in _homes(module)
    )


def _is_own(module: str, member: Any) -> bool:
    """Returns whether a member is the user's code, and not one that their module imported, such as `os.mkdir`."""
    if is_installed(module):
        return False
    home, name = getattr(member, "__module__", None), getattr(member, "__name__", None)
    is_offered_there = isinstance(name, str) and getattr(sys.modules.get(str(home)), name, None) is member
    return not (is_offered_there and is_installed(str(home)))


def _is_environment(member: Any) -> bool:
    """Recognizes an environment or its class by its methods. An environment of pgx has `init` instead of `reset`."""
    step, *starts = (callable(getattr(member, name, None)) for name in ("step", "reset", "init"))
    return step and any(starts)


def _may_name_file_or_code(key: Any, value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_may_name_file_or_code(f"{key} {inner}", part) for inner, part in value.items())
    if isinstance(value, list | tuple | set):
        return any(_may_name_file_or_code(key, part) for part in value)
    if key in READ_ONLY_KEYS or not (isinstance(value, str | bytes) or value is True):
        return False
    return bool(FILE_OR_CODE_KEY.search(str(key).lower()) or PATH_OR_CODE.search(str(value)))
