"""How to make an environment: from an id, an import path or a factory, with its options."""

import dataclasses
import importlib
import itertools
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from bellmax.envs.protocol import CompiledEnv
from bellmax.errors import BellmaxError, EnvError, suggest
from bellmax.settings import CODE, Natural, Positive, Settings


class Env(Settings):
    """An environment with options. It goes wherever an id or a factory does."""

    make: Any = dataclasses.field(kw_only=False)
    """A Gymnasium id, "module:name", a function or class that makes one environment, or a ready one."""
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keyword arguments for the environment."""
    mask_key: str = "action_mask"
    """The key of the action mask in the observation or in info."""
    info: tuple[str, ...] = ()
    """Keys of numbers in info to keep in rollouts. Their values at the end of episodes are logged."""
    timeout: Positive | None = 300.0
    """Seconds that a worker may take over one step before it is restarted."""
    restarts: Natural = 10
    """How often workers that die or hang are restarted before the run stops."""

    @classmethod
    def of(cls, env: Any) -> "Env":
        return env if isinstance(env, Env) else cls(env)

    @property
    def is_factory(self) -> bool:
        """Whether `build` gives an environment that nobody else is stepping."""
        return isinstance(self.make, str | type | CompiledEnv) or (
            callable(self.make) and not hasattr(self.make, "step")
        )

    @property
    def name(self) -> str:
        """Text that makes the same environment in another program, where there is such a text."""
        if isinstance(self.make, str):
            return self.make
        module, name = getattr(self.make, "__module__", "__main__"), getattr(self.make, "__qualname__", "")
        # The outermost package that offers it is the likeliest to keep doing so.
        homes = itertools.accumulate(module.split("."), "{}.{}".format) if module != "__main__" else ()
        return next(
            (f"{home}:{name}" for home in homes if getattr(sys.modules.get(home), name, None) is self.make), CODE
        )

    def factory(self) -> Callable[..., Any]:
        """Resolves a name here, so that workers can make environments that only this process registered."""
        if not isinstance(self.make, str):
            return self.make if self.is_factory and not isinstance(self.make, CompiledEnv) else lambda: self.make
        module_name, _, name = self.make.rpartition(":")
        if module_name:
            module = _import(module_name)
            if hasattr(module, name):
                return Env(getattr(module, name)).factory()
        try:
            registered = gymnasium.spec(name)
        except gymnasium.error.Error as error:
            hint = suggest(name, [n for n in dir(module) if n[0] != "_"]) if module_name else error
            raise BellmaxError(f"There is no environment {self.make!r}. {hint}") from None
        # Bellmax checks every step itself.
        return lambda **args: gymnasium.make(registered, **{"disable_env_checker": True, **args})

    def builder(self) -> Callable[[], Any]:
        """A function that makes one environment, and that can be sent to a worker."""
        factory, args = self.factory(), self.args

        def build() -> Any:
            try:
                return factory(**args)
            except BellmaxError:
                raise
            except gymnasium.error.DependencyNotInstalled as error:
                raise BellmaxError(f"The environment needs a package: {error}") from None
            except Exception as error:
                raise EnvError(f"Making the environment raised {error!r}.") from error

        return build


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise BellmaxError(f"There is no module {name!r} in this folder or among the installed ones.") from None
        raise EnvError(f"Importing {name!r} raised {error!r}.") from error
