"""A batch of Python environments, in this process or in workers. Where they run never changes the result."""

import abc
import functools
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import cloudpickle
import numpy as np

from bellmax import features
from bellmax.data import checks
from bellmax.data.experience import TimeStep
from bellmax.envs.adapters.base import derived_seed
from bellmax.envs.base import Envs
from bellmax.envs.buffers import step_buffers
from bellmax.envs.python import suspects
from bellmax.envs.python.group import Group
from bellmax.envs.python.pool import WorkerPool
from bellmax.envs.python.repeatability import REPLAY_SECONDS
from bellmax.envs.python.runner import Description
from bellmax.envs.rules import Question, RuleCopies
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, WarnOnce, warn
from bellmax.settings import checked
from bellmax.settings.schema import at_most


def python_batch(
    source: Env, warn_once: WarnOnce, build: Callable[[], Any], num_envs: int, workers: int, helping: bool = False
) -> "PythonBatch":
    """Makes the environments, and then picks the class of the batch, since their kind is unknown until they exist."""
    checked(num_envs, Annotated[int, at_most(65_536)], "For environments written in Python, num_envs")
    group: WorkerPool | Group
    if workers:
        group = WorkerPool(source, num_envs, workers, helping)
    else:
        group = Group(build, source.builder(), range(num_envs), source.declarations)
    try:
        first, *others = group.apply(Group.describe)
        for index, other in enumerate(others, 1):
            if other.seats != first.seats:
                raise BellmaxError(f"Environment {index} has the seats {other.seats}, and the first has {first.seats}.")
            for own, theirs in zip(first.specs, other.specs, strict=True):
                if theirs != own:
                    own.require_same(theirs, "environment 0", f"Environment {index}")
        batch_class = features.load(first.batch_class) if first.batch_class else PythonEnvs
        return batch_class(source, warn_once, num_envs, group, first)
    except BaseException:
        group.close(owned=source.is_factory)
        raise


class PythonBatch(Envs):
    shows_simulators = True

    def __init__(
        self, source: Env, warn_once: WarnOnce, num_envs: int, group: WorkerPool | Group, description: Description
    ) -> None:
        super().__init__(source, num_envs, warn_once)
        self.group = group
        self.mask_source = description.mask_source
        self.has_running_statistics = description.has_running_statistics
        self._is_restarting = True
        self._derives_seeds = description.derives_seeds
        self._sent_rules: dict[uuid.UUID, bytes] = {}
        if isinstance(group, WorkerPool):
            self.workers = len(group.workers)
            self.buffers = group.share_buffers(description.specs)
        else:
            self.buffers = step_buffers(description.specs, num_envs)
            group.attach(self.buffers)
        self._places = [functools.partial(self._place, number) for number in range(len(self.buffers))]
        for message in group.apply(Group.take_warnings):
            warn_once(message)
        self._set_spec(description)

    @abc.abstractmethod
    def _set_spec(self, description: Description) -> None: ...

    def _exchange(self, actions: Sequence[Any]) -> list[TimeStep]:
        """Takes a batch of actions for each buffer, and returns a batch of steps for each."""
        for buffer, action in zip(self.buffers, actions, strict=True):
            for column, value in zip(buffer.action, buffer.spec.action.flatten(action), strict=True):
                if np.shape(value) != column.shape:
                    raise BellmaxError(f"A batch of actions must have shape {column.shape}, but has {np.shape(value)}.")
                column[...] = value
        for message in self.group.step() or ():
            self.warn_once(message)
        self._is_restarting = False
        steps = [buffer.read(place) for buffer, place in zip(self.buffers, self._places, strict=True)]
        if self.source.truncation_is_terminal:
            for step in steps:
                checks.make_terminal(step)
        return steps

    def _place(self, buffer: int, index: int) -> str:
        return self.group.apply(Group.places, buffer)[index]

    def restart(self, seed: int | None = None, players: int | None = None) -> None:
        self._is_restarting = True
        self.group.restart(seed, players)

    def begin(self, seeds: Sequence[int]) -> list[int]:
        self._is_restarting = True
        self.group.begin(seeds)
        return [derived_seed(seed) if self._derives_seeds else seed for seed in seeds]

    def simulators(self) -> list[Any]:
        return [runner.env for runner in (self.group.own if isinstance(self.group, WorkerPool) else self.group).runners]

    def awaits_action(self) -> np.ndarray:
        return np.full(self.num_envs, not self._is_restarting)

    def answers(self, rule: RuleCopies, questions: Mapping[int, Question], step: TimeStep, seat: int) -> dict[int, Any]:
        """A rule runs in this process, unless it reads simulators that lie in workers."""
        if not self.workers or "env" not in rule.rule.extras:
            views = dict(self.group.apply(Group.views, set(questions), seat, rule.rule.extras))
            return rule.answers(views, questions, seat, self.warn_once)
        # A replacement worker lacks the rule. Its episodes are all new, so the rule goes with every first step.
        is_needed = rule.token not in self._sent_rules or any(each.is_first for each in questions.values())
        sent = self._pickled(rule) if is_needed else None
        replies = self.group.apply(Group.answers, rule.token, sent, questions, seat)
        rule.has_state |= any(has_state for _, has_state in replies)
        return {index: answer for answers, _ in replies for index, answer in answers.items()}

    def _pickled(self, rule: RuleCopies) -> bytes:
        if rule.token not in self._sent_rules:
            try:
                self._sent_rules[rule.token] = cloudpickle.dumps(rule.rule)
            except Exception as error:
                raise BellmaxError(
                    f"The rule {rule.rule.name} asks for env=, so it must run in the workers, and it cannot be sent "
                    f"there: {error}. Use workers=0."
                ) from None
        return self._sent_rules[rule.token]

    def check_repeatability(self) -> None:
        starts = {each.first_observation for each in self.group.apply(Group.describe)}
        if len(starts - {None}) > 1:
            self.warn_once(suspects.message())
        else:
            seconds = min(REPLAY_SECONDS, (self.source.timeout or math.inf) / 4)  # A worker must not seem to hang.
            self.group.apply(Group.check_repeatability, self.num_envs, seconds)

    def conclude(self, stays_open: bool = False) -> None:
        super().conclude()
        for message in self.group.conclude(stays_open or not self.source.is_factory):
            self.warn_once(message)

    def _set_attr(self, name: str, value: Any) -> None:
        self.group.set_attr(name, value)

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self.group.call(name, args, kwargs)

    def ask(self, helper: type, *arguments: Any) -> Any:
        """Calls a helper in the first environment's process, where it is created once as `helper(env, warn)`."""
        return self.group.apply(Group.ask, helper, *arguments)[0]

    def info_keys(self) -> list[str]:
        return self.group.info_keys()

    def snapshot(self) -> Any:
        return self.group.apply(Group.snapshot)

    def restore(self, snapshot: Any) -> None:
        self._is_restarting = False
        problems = {index: problem for index, problem in enumerate(self.group.restore(snapshot)) if problem}
        for message in self.group.apply(Group.take_warnings):
            self.warn_once(message)
        if problems:
            warn(
                f"Environments {list(problems)} cannot be restored, because {next(iter(problems.values()))}. They "
                "start new episodes, and may lose state that they kept from one episode to the next, so this run "
                "will differ from an uninterrupted one."
            )

    def close(self) -> None:
        self.group.close(owned=self.source.is_factory)


class PythonEnvs(PythonBatch):
    def _set_spec(self, description: Description) -> None:
        (self.spec,) = description.specs

    def step(self, action: Any) -> TimeStep:
        return self._exchange((action,))[0]
