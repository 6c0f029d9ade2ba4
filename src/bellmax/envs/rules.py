"""Calls a user's rule, and keeps the state of each episode apart. It loads no JAX, so it also runs in a worker."""

import abc
import contextlib
import copy
import inspect
import pickle
import random
import uuid
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bellmax.data import spaces
from bellmax.data.experience import TimeStep
from bellmax.data.masks import Warn
from bellmax.data.spaces import ArraySpec, Space
from bellmax.envs.copies import package_of
from bellmax.envs.failures import FAILURES, what_it_did
from bellmax.envs.rule_images import RuleImage, is_environment
from bellmax.errors import BellmaxError, RuleError

RANDOM = "random"
EXTRAS = ("mask", "info", "env")
"""The arguments that a rule gets beside the observation, if it has parameters of these names."""
BY_POSITION = ""
COMPARED_STEPS = 20
"""For this many steps of its second episode, a rule that has state but no `reset` is compared with a fresh copy."""
WATCHED_BYTES = 2**20
"""In episodes side by side, a rule is checked after every call until its images add up to this size."""

Place = tuple[int, int]
"""A seat, which is 0 outside games, and the index of an environment."""
Adjustment = Callable[[TimeStep, Any], Any]
"""A function of a batch's step and the rule's actions there, which returns the actions to take."""


class View(NamedTuple):
    """An environment and its last results, exactly as it gave them."""

    observation: Any
    info: Any
    env: Any


class Question(NamedTuple):
    mask: Any
    is_first: bool


class Planner(abc.ABC):
    """Looks ahead in copies of the environment. It goes wherever a rule does, but must first meet the environments."""

    @abc.abstractmethod
    def answering(self, envs: Any) -> Callable[[Place, View, Question, Warn], Any]:
        """Returns the function that decides in these `Envs`. It keeps the state of each place apart by itself."""


class Rule(NamedTuple):
    """A function that chooses actions. `function` is None for uniformly random legal actions."""

    function: Callable[..., Any] | None
    name: str
    extras: tuple[str, ...] = ()
    observed: str | None = BY_POSITION
    """The parameter that takes the observation, or None if the rule takes only extras."""
    adjustment: Callable[[], Adjustment] | None = None
    """Makes the function through which an actor passes each batch of the rule's actions."""
    planner: Planner | None = None
    """If it is given, `function` comes from it once the environments are known."""

    @classmethod
    def of(cls, function: Callable[..., Any], name: str | None = None) -> "Rule":
        name = name or getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        if isinstance(function, type):
            with naming_failures(f"Making the rule {name}"):
                function = function()
        if not callable(function):
            raise BellmaxError(f"A rule is a function of the observation, and {name} cannot be called.")
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # Some built-in functions declare no parameters.
            return cls(function, name)
        extras = tuple(each for each in EXTRAS if each in parameters)
        if next(iter(parameters), None) not in EXTRAS:
            return cls(function, name, extras)
        required = (each.name for each in parameters.values() if each.default is each.empty)
        return cls(function, name, extras, next((each for each in required if each not in EXTRAS), None))

    @property
    def has_reset(self) -> bool:
        return reset_of(self.function) is not None

    def answer(self, function: Any, view: View, mask: Any) -> Any:
        """Calls the rule's function, or a copy of it."""
        offered = {"mask": mask, "info": view.info, "env": "env" in self.extras and as_written(view.env)}
        named = {name: offered[name] for name in self.extras}
        if self.observed == BY_POSITION:
            return function(view.observation, **named)
        return function(**named, **({self.observed: view.observation} if self.observed else {}))


def as_written(env: Any) -> Any:
    """Returns the environment without the layers that Bellmax puts around it."""
    while package_of(env) == "bellmax" and (inner := vars(env).get("original", vars(env).get("env"))) is not None:
        env = inner
    return env


def reset_of(function: Any) -> Callable[[], Any] | None:
    """Returns the `reset` of a callable object, or of the object that a method belongs to."""
    owner = function.__self__ if inspect.ismethod(function) else function
    reset = getattr(owner, "reset", None)
    return reset if callable(reset) and not isinstance(owner, type) and not is_environment(owner) else None


@contextlib.contextmanager
def naming_failures(subject: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():  # The user needs only the rule's own lines.
            frames = frames.tb_next
        raise RuleError(f"{subject} {what_it_did(error)}.") from error.with_traceback(frames)


def read_answer(rule: Rule, space: Space, answer: Any, warn_once: Warn, role: str = "") -> list[Any]:
    """Returns the checked arrays of a rule's action. `role` says in a message whom the rule plays in a game."""
    try:
        return [_checked(rule, leaf, value, warn_once) for leaf, value in spaces.pairs(space, answer)]
    except BellmaxError as error:
        raise refusal(rule, answer, role, str(error)) from None


def _checked(rule: Rule, leaf: ArraySpec, value: Any, warn_once: Warn) -> Any:
    if isinstance(value, int | np.integer) and not leaf.shape and leaf.low[0] <= value <= leaf.high[0]:
        return value  # The usual answers skip the slow checks.
    is_floats = type(value) is np.ndarray and value.shape == leaf.shape and value.dtype.kind == leaf.dtype.kind == "f"
    if is_floats and np.isfinite(value).all() and leaf.contains(value):
        return value
    is_single = leaf.size == 1 and (np.isscalar(value) or getattr(value, "size", None) == 1)
    value = np.reshape(value, leaf.shape) if is_single else value
    stored = leaf.to_storage(value)
    if leaf.categorical:
        return stored
    if leaf.outside(stored).any():
        warn_once(
            f"The rule {rule.name} answered with a value outside the bounds of {leaf.name}, {leaf}. "
            "Such answers are clipped to the bounds, as a policy's are."
        )
    return np.clip(value, *leaf.bounds)


def refusal(rule: Rule, answer: Any, role: str, reason: str) -> RuleError:
    return RuleError(f"The rule {rule.name}{role} answered {answer!r:.80}: {reason}")


class RuleCopies:
    """Answers for a rule in several environments, so that no two episodes under way share its state.

    A rule with `reset` is copied for each place. Any other is used as it is, until a call is seen to change its state.
    The place that made the change then keeps the original, and the others get copies of the rule as it was before.
    A rule that cannot be copied is always used as it is. `live` has the ids of the parts of the environments.
    """

    def __init__(self, rule: Rule, live: Container[int] = ()) -> None:
        self.rule = rule._replace(adjustment=None)  # It may be sent to a worker.
        self.token = uuid.uuid4()
        self._live = live
        with naming_failures(f"Copying the rule {rule.name}"):
            self._fresh, self._untouched = RuleImage(rule.function, live), self._image_of(rule.function)
        self.holds_another_environment = self._fresh.holds_another_environment
        self._is_copied = rule.has_reset and not self._fresh.uncopyable
        self.has_state = bool(self._fresh.uncopyable)
        """Whether the original may have changed. Its copies then start from another state, or share some with it."""
        self._fresh_generators = self._fresh.generators()
        self._own: dict[Place, Any] = {}
        self._calls = 0
        self._compared: tuple[Place, Any] | None = None
        self._comparisons_left = 0 if rule.has_reset or self._fresh.uncopyable else COMPARED_STEPS
        self._sharing = self._fresh.uncopyable and f"holds {self._fresh.uncopyable}, which cannot be copied"

    def _image_of(self, function: Any) -> bytes:
        return RuleImage(function, self._live, is_for_comparing=True).data

    def answers(self, views: Mapping[int, View], questions: Mapping[int, Question], seat: int, warn: Warn) -> Any:
        """Returns the rule's answer in each environment that has a view, by its index."""
        if self.rule.planner and (decide := self.rule.function):
            return {index: decide((seat, index), view, questions[index], warn) for index, view in views.items()}
        is_side_by_side, answers = len(views) > 1, {}
        with naming_failures(f"The rule {self.rule.name}"):
            for index, view in views.items():
                answers[index] = copy.deepcopy(
                    self._answer((seat, index), view, questions[index])
                )  # It may reuse an array.
                self._watch((seat, index), is_side_by_side)
        if self._sharing and is_side_by_side:
            warn(
                f"The rule {self.rule.name} {self._sharing}, so episodes that are under way share that. If its "
                "answers depend on it, use num_envs=1, or keep that state in plain attributes of the rule's object."
            )
        if self._comparisons_left < 0:
            self._comparisons_left = 0
            warn(
                f"The answers of the rule {self.rule.name} depend on earlier episodes, because it keeps state and has "
                "no reset(). Make it an object whose reset() forgets the last episode."
            )
        return answers

    def _answer(self, place: Place, view: View, question: Question) -> Any:
        if question.is_first and place in self._own and self._comparisons_left > 0:
            self._compared = place, self._fresh.copy()
        if place not in self._own and (self._is_copied or self.has_state):
            self._own[place] = self.rule.function if self._fresh.uncopyable else self._fresh.copy()
            question = question._replace(is_first=True)
        function = self._own.get(place, self.rule.function)
        if question.is_first and (reset := reset_of(function)):
            reset()
        answer = self.rule.answer(function, view, question.mask)
        if self._compared and self._compared[0] == place and self._comparisons_left > 0:
            self._compare(self._compared[1], answer, view, question)
        return answer

    def _watch(self, place: Place, is_side_by_side: bool) -> None:
        """Looks whether a call has changed the original. That takes time, so mostly it is done at powers of 2."""
        self._calls += 1
        is_cheap = is_side_by_side and self._calls * len(self._untouched) < WATCHED_BYTES
        if self.has_state or not (is_cheap or self._calls.bit_count() == 1):
            return
        if self._image_of(self.rule.function) != self._untouched:
            self.has_state = True
            is_beyond_copies = self._is_copied or RuleImage(self.rule.function, self._live).data == self._fresh.data
            self._own.setdefault(place, self.rule.function)
            if is_beyond_copies:
                self._sharing, self._comparisons_left = (
                    "keeps state in its class, or in a global that its methods use",
                    0,
                )

    def _compare(self, fresh: Any, answer: Any, view: View, question: Question) -> None:
        before = self._random_state()
        other = self.rule.answer(fresh, view, question.mask)
        if self._random_state() != before:  # A rule that draws random numbers answers differently anyway.
            self._comparisons_left = 0
        else:
            self._comparisons_left = self._comparisons_left - 1 if repr(other) == repr(answer) else -1

    def _random_state(self) -> bytes:
        return pickle.dumps((np.random.get_state(), random.getstate())) + self._fresh.generators()

    def checksum(self) -> int | None:
        """Returns a checksum of the rule's state, or None while play has not changed it."""
        used = list(self._own.values()) or [self.rule.function]
        state = [*(RuleImage(each, self._live).data for each in used), self._fresh.generators()]
        return None if set(state) == {self._fresh.data, self._fresh_generators} else zlib.crc32(b"".join(state))
