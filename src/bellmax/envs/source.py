"""How to make an environment: from an id, an import path or a factory, with its options."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import gymnasium

from bellmax import features
from bellmax.data import readers
from bellmax.data.declarations import REWARD_PART, Choice, Constraint, Declarations, Set
from bellmax.envs import names
from bellmax.envs.adapters import suites
from bellmax.envs.adapters.interfaces import as_gymnasium, interface_of
from bellmax.envs.adapters.time_step_envs import TimeStepBatch
from bellmax.envs.compiled_env import CompiledEnv
from bellmax.envs.copies import private_copy
from bellmax.envs.failures import FAILURES, what_it_did
from bellmax.envs.layers import freeze_statistics
from bellmax.errors import BellmaxError, EnvError, suggest
from bellmax.settings import Natural, Range, Settings
from bellmax.tf_agents.py_environment import PyEnvironment

DEFAULT_TIMEOUT = 300.0
NO_GAME = "opponent and seats need a game of PettingZoo or pgx, and this environment has one player."
Seconds = Annotated[float, Range("a number above 0, up to 1,000,000", lambda value: 0 < value <= 1e6)]


class Env(Settings):
    """An environment with options. It goes wherever an id or a factory does."""

    make: Any = dataclasses.field(kw_only=False)
    """A Gymnasium id, "module:name", a function or class that makes one environment, or a ready one."""
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keyword arguments for the environment. Each copy of it gets its own copy of them, except for large data."""
    wrappers: tuple[str | Callable[..., Any], ...] = ()
    """Wrappers in order: "TimeLimit(100)" from Gymnasium, "module:Name(key=value)", or in Python a function."""
    reset_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The `options` of every reset."""
    mask_key: str = "action_mask"
    """The key of the action mask in the observation or in info."""
    discount_key: str | None = None
    """The key in info of each step's own discount, which multiplies gamma."""
    info: tuple[str, ...] = ()
    """Keys of numbers in info to keep in rollouts. Their values at the end of episodes are logged."""
    constraints: dict[str, Constraint] = dataclasses.field(default_factory=dict)
    """Limits on numbers in info, by key, which the delivered policy must meet. As a flag: 'hot={per_step=0.01}'."""
    reward_weights: dict[str, float] | tuple[float, ...] | None = None
    """The weights of a reward that is a dict or a vector. Each part is kept in info, as reward/KEY or reward/0."""
    sets: dict[str, Set] = dataclasses.field(default_factory=dict)
    """Parts of the observation that are sets of entities, by path. As a flag: 'items={present="left"}'."""
    choices: dict[str, Choice] = dataclasses.field(default_factory=dict)
    """Choices among such entities, or that depend on each other, by path. As a flag: 'action={among="items"}'."""
    opponent: Any = None
    """Who else plays a game: "random", "pool" of earlier selves, a policy, a function, a name of either, or by seat."""
    seats: tuple[str, ...] = ()
    """The seats that the policy plays. By default all, or with an opponent one in each game, in turn."""
    timeout: Seconds | None = DEFAULT_TIMEOUT
    """Seconds that a worker may take over one step before it is restarted."""
    restarts: Natural = 10
    """How often workers that die or hang are restarted before the run stops."""
    truncation_is_terminal: bool | None = None
    """Treats every truncation as a termination. None does not, but warns if truncations look like terminations."""
    running_statistics: bool = False
    """Lets a wrapper go on normalizing by running statistics, although no policy or checkpoint keeps them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "opponent", storable_opponent(self.opponent))
        if isinstance(weights := self.reward_weights, dict):
            object.__setattr__(self, "reward_weights", {str(name): each for name, each in weights.items()})
        parts = [REWARD_PART + name for name in self.declarations.reward_weights]
        for key in self.constraints if parts else ():
            if key.startswith(REWARD_PART) and key not in parts:
                raise BellmaxError(
                    f"There is a limit on {key!r}, and the reward has no such part. {suggest(key, parts)}"
                )

    @classmethod
    def of(cls, env: Any) -> "Env":
        return env if isinstance(env, Env) else cls(env)

    @property
    def declarations(self) -> Declarations:
        given = self.reward_weights or ()
        weights = given if isinstance(given, dict) else {str(index): each for index, each in enumerate(given)}
        kept = tuple(dict.fromkeys([*self.info, *sorted(self.constraints), *(REWARD_PART + name for name in weights)]))
        return Declarations(
            self.mask_key, kept, self.sets, self.choices, self.seats, self.discount_key, self.constraints, weights
        )

    @property
    def is_factory(self) -> bool:
        """Whether `builder` makes a new environment on each call, which nothing else is stepping."""
        is_function = callable(self.make) and not callable(getattr(self.make, "step", None))
        return is_function or isinstance(self.make, str | type | CompiledEnv) or suites.is_pgx(self.make)

    @property
    def has_own_timeout(self) -> bool:
        """Whether the user chose a timeout. The default does not count, since every stored configuration names it."""
        return self.timeout not in (None, DEFAULT_TIMEOUT)

    @property
    def is_known_batch(self) -> bool:
        """Whether it is known to be a compiled or vector environment before anything is made."""
        if isinstance(self.make, str) and self.make.startswith(("gymnax/", "pgx/")):
            return True
        make = self._named() if isinstance(self.make, str) else self.make
        kind = make if isinstance(make, type) else type(make)
        return issubclass(kind, CompiledEnv | gymnasium.vector.VectorEnv) or suites.is_pgx(kind)

    @property
    def name(self) -> str:
        return names.name_of(self.make)

    def factory(self) -> Callable[..., Any]:
        """Returns the function that makes the environment. Names resolve here, since workers may not know them."""
        if not isinstance(self.make, str):
            is_ready = isinstance(self.make, CompiledEnv) or not (self.is_factory and callable(self.make))
            return (lambda: self.make) if is_ready else self.make
        return Env(self._named()).factory()

    def _named(self) -> Any:
        if suite := suites.factory_for(self.make):
            return suite
        module_name, _, name = self.make.rpartition(":")
        if module_name:
            module = names.import_module(module_name)
            if hasattr(module, name):
                return getattr(module, name)
            if not suites.is_id(name):
                raise BellmaxError(f"There is no environment {self.make!r}. {suggest(name, names.offered_by(module))}")
        return suites.registered(name)

    def portable(self) -> "Env":
        """Returns a copy with every name resolved, for a process that knows none of them."""
        wrappers = tuple(names.wrapper_named(each) if isinstance(each, str) else each for each in self.wrappers)
        return dataclasses.replace(self, make=self.factory(), wrappers=wrappers)

    def builder(self) -> Callable[[], Any]:
        """Returns a function that makes one environment, and that can be sent to a worker."""
        resolved = dataclasses.replace(self.portable(), opponent=None)  # Opponents stay in the parent.

        def build() -> Any:
            try:
                env = _wrapped(resolved.make(**private_copy(resolved.args)), resolved)
                if not resolved.running_statistics:
                    freeze_statistics(env)
                return env
            except BellmaxError:
                raise
            except gymnasium.error.DependencyNotInstalled as error:
                raise BellmaxError(f"The environment needs a package: {error}") from None
            except FAILURES as error:
                ran_its_code = error.__traceback__ and error.__traceback__.tb_next
                raise EnvError(f"Making the environment {what_it_did(error)}.") from error if ran_its_code else None

        return build


class ResetOptions(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, reset_options: dict[str, Any]) -> None:
        super().__init__(env)
        self.reset_options = reset_options

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        # A copy, since environments pop from their options.
        return self.env.reset(seed=seed, options=private_copy(self.reset_options) | (options or {}))


class CostInInfo(gymnasium.Wrapper):
    """Lets Gymnasium's wrappers work on an environment whose `step` also returns a cost."""

    def step(self, action: Any) -> Any:
        return readers.unpack_step(self.env.step(action))


def _wrapped(env: Any, source: Env) -> Any:
    wrappers, reset_options = source.wrappers, source.reset_options
    if interface_of(env) in features.ADAPTERS:
        wrapped = _wrapped_in(wrappers, env)  # A wrapper may give it another interface.
        adapter = features.ADAPTERS.get(str(interface_of(wrapped))) or features.ADAPTERS[str(interface_of(env))]
        return features.load(adapter)(wrapped, reset_options)
    env = features.load(features.PGX)(env) if suites.is_pgx(env) else env
    if isinstance(env, CompiledEnv) and wrappers:
        raise BellmaxError("Gymnasium's wrappers cannot wrap a compiled environment. Subclass it instead.")
    if reset_options and not isinstance(env, gymnasium.Env):
        raise BellmaxError(
            f"reset_options need a single Gymnasium environment, and a {type(env).__name__} is not one. "
            "Give it arguments with Env(args=) instead."
        )
    if isinstance(env, CompiledEnv):
        return env
    env = as_gymnasium(env, source.declarations)
    if isinstance(env, TimeStepBatch) and wrappers:
        raise BellmaxError(
            f"Env(wrappers=) cannot wrap a batch of {env.num_envs} from TF-Agents. Make it with a batch_size of 1, "
            "and use num_envs=."
        )
    if wrappers and isinstance(env, gymnasium.Env) and readers.COST in source.declarations.info:
        env = CostInInfo(env)
    env = _wrapped_in(wrappers, env)
    if isinstance(env, PyEnvironment) and not isinstance(env, gymnasium.Env):
        raise BellmaxError(
            f"Env(wrappers=) takes Gymnasium's wrappers, and {type(env).__name__} is one for TF-Agents. "
            "Apply it in the function that makes the environment."
        )
    return ResetOptions(env, reset_options) if reset_options else env


def _wrapped_in(wrappers: tuple[Any, ...], env: Any) -> Any:
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def storable_opponent(opponent: Any) -> Any:
    """Turns the paths in an opponent into strings, which a configuration can hold."""
    if isinstance(opponent, Mapping):
        return {str(seat): storable_opponent(each) for seat, each in opponent.items()}
    return os.fspath(opponent) if isinstance(opponent, os.PathLike) else opponent
