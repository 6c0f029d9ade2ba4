"""Several environments stepped in turn, in this process or inside a worker."""

import math
import pickle
import uuid
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeVar

from bellmax import features
from bellmax.data.declarations import Declarations
from bellmax.envs import attributes, failures
from bellmax.envs.adapters.base import Adapter, ForeignEnv
from bellmax.envs.base import member_seed
from bellmax.envs.buffers import StepBuffer
from bellmax.envs.python.repeatability import RepeatabilityCheck
from bellmax.envs.python.runner import Description, EnvRunner, Runner
from bellmax.envs.python.tenancy import Tenancy
from bellmax.envs.python.variables import ids_of, outside_of
from bellmax.envs.rules import Question, RuleCopies, View
from bellmax.errors import BellmaxError, WarnOnce

Result = TypeVar("Result")


class Group:
    """Steps the environments at `indices`. `build` returns each one, and `factory` is the function that made them."""

    def __init__(self, build: Callable[[], Any], factory: Any, indices: range, declared: Declarations) -> None:
        self._factory = factory
        self.runners: list[Runner] = []
        self._warnings: list[str] = []
        # A worker's own warnings would never reach the user's filters.
        self._warn_once = warn_once = WarnOnce(self._warnings.append)
        self._rules: dict[uuid.UUID, RuleCopies] = {}
        try:
            for index in indices:
                env = build()
                runner = features.load(env.runner) if isinstance(env, ForeignEnv) else EnvRunner
                self.runners.append(runner(env, index, declared, warn_once))
            if len({id(_innermost(runner.env)) for runner in self.runners}) < len(indices):
                raise BellmaxError(
                    "The same environment object was given for several environments. "
                    "Pass its class, or a function that makes a new one on each call."
                )
        except BaseException:
            self._close_all()
            raise
        self._tenancy = Tenancy((runner.env for runner in self.runners), self._reseed)
        first = self.runners[:1] if 0 in indices else []
        self._checks = [RepeatabilityCheck(runner, factory, self._tenancy.other_batches) for runner in first]
        self._steps = [check.step for check in self._checks] + [runner.step for runner in self.runners[len(first) :]]

    def _reseed(self) -> None:
        """Reseeds after another batch has used the simulators, since its seed would repeat its episodes here."""
        for runner in self.runners:
            runner.restart(member_seed(runner.seed or 0, runner.index, generation=runner.steps), runner.episodes_left)

    def apply(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a method of this class. `WorkerPool.apply` makes the same call in all of its groups."""
        return method(self, *arguments)

    def describe(self) -> list[Description]:
        return [runner.description for runner in self.runners]

    def places(self, buffer: int) -> list[str]:
        return [runner.place(buffer) for runner in self.runners]

    def info_keys(self) -> list[str]:
        return list({str(key) for runner in self.runners for slot in runner.slots for key in slot.info_keys})

    def take_warnings(self) -> list[str]:
        messages = self._warnings.copy()
        self._warnings.clear()
        return messages

    def attach(self, buffers: Sequence[StepBuffer]) -> None:
        for runner in self.runners:
            runner.attach(buffers)

    def step(self) -> list[str] | None:
        """Steps every environment, and returns the new warnings, if there are any."""
        self._tenancy.take()
        for step in self._steps:
            step()
        return self.take_warnings() if self._warnings else None

    def check_repeatability(self, copies: int, seconds: float) -> None:
        for check in self._checks:
            check.begin(copies, seconds)

    def conclude(self, stays_open: bool) -> list[str]:
        """Finishes the repeatability check, and returns the new warnings."""
        for check in self._checks:
            if check.is_pending:
                self._tenancy.take()
                check.conclude(stays_open)
        return self.take_warnings()

    def _forget_recording(self) -> None:
        for check in self._checks:
            check.forget()

    def restart(self, seed: int | None, players: int | None, generation: int = 0) -> None:
        self._tenancy.take()
        for runner in self.runners:
            own_seed = None if seed is None else member_seed(seed, runner.index, generation)
            runner.restart(own_seed, math.inf if players is None else int(runner.index < players))

    def begin(self, seeds: Sequence[int]) -> None:
        self._tenancy.take()
        for runner in self.runners:
            plays = runner.index < len(seeds)
            runner.restart(seeds[runner.index] if plays else None, int(plays))

    def views(self, indices: Container[int], seat: int, extras: Container[str]) -> list[tuple[int, View]]:
        """Returns the views of the episodes under way. What a rule does not ask for need not leave a worker."""
        unwanted = {name: None for name in ("info", "env") if name not in extras}
        due = (runner for runner in self.runners if runner.index in indices and not runner.needs_reset)
        return [(runner.index, runner.view(seat)._replace(**unwanted)) for runner in due]

    def answers(self, token: uuid.UUID, sent: bytes | None, questions: Mapping[int, Question], seat: int) -> list[Any]:
        """Runs a rule beside the environments. Returns its answers, and whether it has shown state."""
        if sent and token not in self._rules:
            self._rules[token] = RuleCopies(pickle.loads(sent))
        if not (views := dict(self.views(questions, seat, ("info", "env")))):
            return []
        rule = self._rules[token]
        return [(rule.answers(views, questions, seat, self._warn_once), rule.has_state)]

    def set_attr(self, name: str, value: Any) -> None:
        self._forget_recording()
        for runner in self.runners:
            runner.set_attr(name, value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if self.runners and attributes.is_method(self.runners[0].env, name):
            self._forget_recording()
        return [runner.call(name, args, kwargs) for runner in self.runners]

    def ask(self, helper: type, *arguments: Any) -> list[Any]:
        return [runner.ask(helper, *arguments) for runner in self.runners if runner.index == 0]

    def snapshot(self) -> list[Any]:
        shared = ids_of(outside_of(self.runners[0].env, self._factory)) if self.runners else set()
        return [runner.snapshot(shared) for runner in self.runners]

    def restore(self, snapshots: Sequence[Any]) -> list[str | None]:
        self._tenancy.take()
        self._forget_recording()
        return [runner.restore(snapshots[runner.index]) for runner in self.runners]

    def close(self, owned: bool = True) -> None:
        """Closes the environments if they are `owned`. An object that the caller made is the caller's to close."""
        if self._tenancy.leave() and owned:
            self._close_all()

    def _close_all(self) -> None:
        for runner in self.runners:
            failures.close(runner.env)


def _innermost(env: Any) -> Any:
    env = getattr(env, "unwrapped", env)
    return env.original if isinstance(env, Adapter) else env
