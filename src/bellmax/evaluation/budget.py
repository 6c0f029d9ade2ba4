"""Plays a comparison within a number of simulator steps, without knowing how long the episodes will be."""

from collections.abc import Callable, Iterable
from typing import Any

from bellmax.acting.collectors import MAX_EPISODE_STEPS
from bellmax.acting.rules import Player
from bellmax.data.experience import Rollout
from bellmax.envs.base import Envs
from bellmax.evaluation.comparisons import Comparison
from bellmax.evaluation.episodes import Episode, Observer, Scorer
from bellmax.evaluation.scores import summed_up

ENDLESS = 3
"""An episode is taken never to end if it is cut at this many times the length of the longest that did end."""


class InterruptedPlayError(Exception):
    """A signal has arrived while episodes were being played."""


class BudgetedPlay:
    """Lets several policies and rules play the same episodes in turn, for as long as the steps last.

    An episode is started only if one as long as the longest so far would end in time, because leaving out those that
    had to be cut favours short ones.
    """

    def __init__(self, envs: Envs, steps: int, seed: int, opponent: Any, is_stopped: Callable[[], bool]) -> None:
        self.envs = envs
        self.left = steps
        self._seed = seed
        self._opponent = opponent
        self._is_stopped = is_stopped
        self._scorers: dict[str, tuple[Scorer, Observer | None]] = {}
        self._episodes: dict[str, list[Episode]] = {}
        self.endless: dict[str, int] = {}
        """The steps after which an episode that seemed never to end was cut, by the name of who played it."""

    def scorer(self, player: Player) -> Scorer:
        return Scorer(player, self.envs, self._seed, self._opponent)

    def longest(self, name: str) -> int:
        return max(max(each.steps for each in self._episodes[name]), 1)

    def affords(self, episodes: int, length: float) -> bool:
        """Whether all could play so many episodes, beside one more whose episodes have this length."""
        due = sum(max(episodes - len(each), 0) * self.longest(name) for name, each in self._episodes.items())
        return due + episodes * length <= self.left

    def add(self, name: str, player: Player, share: float, observer: Observer | None = None) -> bool:
        """Lets one more play its first episode, within a share of the steps left. It stays if that episode ends."""
        scorer = self.scorer(player)
        count = scorer.at_once if self.envs.steps_idle_members else 1
        episodes = self.played(scorer, range(count), int(share * self.left), observer)
        if len(episodes) == count:
            self._scorers[name], self._episodes[name] = (scorer, observer), episodes
        return len(episodes) == count

    def remove(self, name: str) -> None:
        self._scorers.pop(name, None)
        self._episodes.pop(name, None)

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
        try:
            episodes = scorer.play(numbers, limit, watch)
        finally:
            self.left -= scorer.steps - before
        return episodes[: next((index for index, each in enumerate(episodes) if each.is_cut), None)]

    def _limit(self, scorer: Scorer, count: int, steps: int) -> int:
        """Returns the length at which episodes must be cut. In one move of a game, every seat may take a step."""
        return min(steps // (self._width(scorer, count) * max(len(self.envs.seats), 1)), MAX_EPISODE_STEPS)

    def _width(self, scorer: Scorer, count: int) -> int:
        """Returns the number of simulators that are stepped for so many episodes."""
        return -(-count // scorer.at_once) * self.envs.num_envs if self.envs.steps_idle_members else count

    def _cost(self, names: Iterable[str], end: int) -> int:
        """Returns the steps that these may need to finish the episodes up to number `end`."""
        due = {name: end - len(self._episodes[name]) for name in names}
        return sum(self._width(self._scorers[name][0], max(due[name], 0)) * self.longest(name) for name in due)

    def play_on(self, most: int, failed: Callable[[str, Exception], None]) -> None:
        """Plays until each has `most` episodes or the steps run out. `failed` may raise the error that it is given."""
        while (done := min(map(len, self._episodes.values()))) < most:
            ends = range(min(done + self.envs.num_envs, most), done, -1)
            if (end := next((end for end in ends if self._cost(self._scorers, end) <= self.left), None)) is None:
                return
            for place, name in enumerate(names := list(self._scorers)):
                steps = self.left - self._cost(names[place + 1 :], end)
                try:
                    if not self._extend(name, end, steps):
                        return
                except InterruptedPlayError:
                    raise
                except Exception as error:
                    failed(name, error)
                    self.remove(name)
                    break

    def _extend(self, name: str, end: int, steps: int) -> bool:
        (scorer, observer), episodes = self._scorers[name], self._episodes[name]
        if numbers := range(len(episodes), end):
            episodes += self.played(scorer, numbers, steps, observer)
            if len(episodes) < end and (limit := self._limit(scorer, len(numbers), steps)) >= ENDLESS * self.longest(
                name
            ):
                self.endless[name] = limit
        return len(episodes) >= end

    def comparison(self) -> Comparison:
        count = min(map(len, self._episodes.values()))
        return Comparison({name: summed_up(each[:count], self.envs) for name, each in self._episodes.items()})
