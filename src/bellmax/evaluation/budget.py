"""Plays a comparison within a number of simulator steps, without knowing how long the episodes will be."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from bellmax.acting.collectors import MAX_EPISODE_STEPS
from bellmax.acting.rules import Player
from bellmax.data.experience import Rollout
from bellmax.envs.base import Envs
from bellmax.envs.python.counters import counters_of, read_again, set_back
from bellmax.envs.python.variables import Variable
from bellmax.errors import EnvError
from bellmax.evaluation.comparisons import Comparison
from bellmax.evaluation.episodes import Episode, Observer, Scorer
from bellmax.evaluation.scores import summed_up

ENDLESS = 3
"""An episode is taken never to end if it is cut at this many times the length of the longest that did end."""


class InterruptedPlayError(Exception):
    """A signal has arrived while episodes were being played."""


class Entrant(NamedTuple):
    scorer: Scorer
    observer: Observer | None
    is_optional: bool
    episodes: list[Episode]

    @property
    def longest(self) -> int:
        return max([1, *(each.steps for each in self.episodes)])


class BudgetedPlay:
    """Lets several policies and rules play the same episodes in turn, for as long as the steps last.

    An episode is started only if one as long as the longest so far would end in time, because leaving out those that
    had to be cut favours short ones.
    """

    def __init__(
        self, new_envs: Callable[[], Envs], steps: int, seed: int, opponent: Any, is_stopped: Callable[[], bool]
    ) -> None:
        """`new_envs` gives each entrant its environments, which are its own as far as the simulator allows."""
        self.envs = new_envs()
        self.left = steps
        self._new_envs = new_envs
        self._seed = seed
        self._opponent = opponent
        self._is_stopped = is_stopped
        self._entrants: dict[str, Entrant] = {}
        self._first_counters = counters_of(self.envs.simulators())
        self._counters: dict[Scorer, list[Variable]] = {}
        self.endless: dict[str, int] = {}
        """The steps after which an episode that seemed never to end was cut, by the name of who played it."""

    def longest(self, name: str) -> int:
        return self._entrants[name].longest

    def affords(self, episodes: int, length: float) -> bool:
        """Whether all could play so many episodes, beside one more whose episodes have this length."""
        due = sum(max(episodes - len(each.episodes), 0) * each.longest for each in self._entrants.values())
        return due + episodes * length <= self.left

    def new_envs(self) -> Envs:
        return self._new_envs() if self._entrants else self.envs

    def scorer(self, player: Player, envs: Envs) -> Scorer:
        return Scorer(player, envs, self._seed, self._opponent)

    def add(self, name: str, player: Player, observer: Observer | None = None, is_optional: bool = False) -> bool:
        """Lets one more play its first episode, and returns whether that ended in time, so that it stays.

        One that `is_optional` leaves the comparison if the simulator fails under it, or if its episodes do not end.
        """
        entrant = self._entrants[name] = Entrant(self.scorer(player, self.new_envs()), observer, is_optional, [])
        count = entrant.scorer.at_once if self.envs.steps_idle_members else 1
        if not self._extend(name, count, self.left // 2 if len(self._entrants) == 1 else self.left):
            self._entrants.pop(name, None)
        return name in self._entrants

    def played(self, scorer: Scorer, numbers: range, steps: int, observer: Observer | None = None) -> list[Episode]:
        """Plays episodes within these steps, and returns those before the first that had to be cut."""

        def watch(piece: Rollout) -> None:
            if self._is_stopped():
                raise InterruptedPlayError
            if observer:
                observer(piece)

        if (limit := self._limit(scorer, len(numbers), steps)) < 1:
            return []
        before = scorer.steps
        set_back(self._counters.get(scorer, self._first_counters))  # Entrants may have to share one simulator.
        try:
            episodes = scorer.play(numbers, limit, watch)
        finally:
            self.left -= scorer.steps - before
            self._counters[scorer] = read_again(self._first_counters)
        return episodes[: next((index for index, each in enumerate(episodes) if each.is_cut), None)]

    def _limit(self, scorer: Scorer, count: int, steps: int) -> int:
        """Returns the length at which episodes must be cut. In one move of a game, every seat may take a step."""
        return min(steps // (self._width(scorer, count) * max(len(self.envs.seats), 1)), MAX_EPISODE_STEPS)

    def _width(self, scorer: Scorer, count: int) -> int:
        """Returns the number of simulators that are stepped for so many episodes."""
        return -(-count // scorer.at_once) * self.envs.num_envs if self.envs.steps_idle_members else count

    def _cost(self, entrants: Iterable[Entrant], end: int) -> int:
        """Returns the steps that these may need to finish the episodes up to number `end`."""
        return sum(self._width(each.scorer, max(end - len(each.episodes), 0)) * each.longest for each in entrants)

    def play_on(self, most: int) -> None:
        """Plays until each has `most` episodes, or the steps run out."""
        while (done := self._count()) < most:
            ends = range(min(done + self.envs.num_envs, most), done, -1)
            if not (end := next((end for end in ends if self._cost(self._entrants.values(), end) <= self.left), 0)):
                return
            waiting = dict(self._entrants)
            for name in list(waiting):
                entrant = waiting.pop(name)
                if self._extend(name, end, self.left - self._cost(waiting.values(), end)):
                    continue
                if not entrant.is_optional or (name in self._entrants and name not in self.endless):
                    return
                self._entrants.pop(name, None)

    def _extend(self, name: str, end: int, steps: int) -> bool:
        """Plays one entrant's episodes up to number `end`, and returns whether they all ended."""
        entrant = self._entrants[name]
        if not (numbers := range(len(entrant.episodes), end)):
            return True
        if entrant.is_optional:  # It must not use up the steps of the others.
            steps = min(steps, max(steps // 2, self._cost([entrant], end) * ENDLESS))
        try:
            entrant.episodes.extend(self.played(entrant.scorer, numbers, steps, entrant.observer))
        except EnvError:  # A simulator need not survive actions that nobody would take.
            if not entrant.is_optional:
                raise
            del self._entrants[name]
            return False
        limit = self._limit(entrant.scorer, len(numbers), steps)
        if len(entrant.episodes) < end and limit >= ENDLESS * entrant.longest:
            self.endless[name] = limit
        return len(entrant.episodes) >= end

    def _count(self) -> int:
        return min(len(each.episodes) for each in self._entrants.values())

    def comparison(self) -> Comparison:
        episodes = {name: each.episodes[: self._count()] for name, each in self._entrants.items()}
        return Comparison({name: summed_up(each, self.envs) for name, each in episodes.items()})
