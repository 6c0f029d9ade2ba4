"""Plays numbered episodes. Each depends on the seed and its number alone, so all policies meet the same ones."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.collectors import Collector, collector_for
from bellmax.acting.episodes import EpisodeTracker, arrivals_of, over_episodes
from bellmax.acting.rules import Player, playable
from bellmax.data.experience import Rollout
from bellmax.envs.base import Envs, member_seed
from bellmax.games.batch import Games
from bellmax.games.collector import GameCollector
from bellmax.games.match import Played

Observer = Callable[[Rollout], None]


class Episode(NamedTuple):
    seed: int
    """The seed that the simulator's `reset` got."""
    metrics: dict[str, float]
    """Its `return` and `length`, and the kept info under names such as `info_sum/cost`."""
    steps: int
    """The steps that it took in the simulator. In a game, those of all seats count."""
    is_cut: bool
    observed: float | None = None
    """The sum of all its observations, which shows whether two episodes were the same one."""
    game: Played | None = None


class Scorer:
    """Plays episodes with one policy or rule. Several scorers may take turns on a batch."""

    def __init__(self, player: Player, envs: Envs, seed: int, opponent: Any = None) -> None:
        self._player = playable(player)
        self._envs = envs
        self._seed = seed
        self._collector: Collector
        if isinstance(envs, Games):
            self._collector = GameCollector(envs, seed, opponent)
        else:
            self._collector = collector_for(envs, seed, resets=False)
        self.steps = 0
        """The steps that the simulators have taken so far."""

    @property
    def at_once(self) -> int:
        return self._collector.at_once(self._player)

    def play(self, numbers: Iterable[int], limit: int, observer: Observer = lambda piece: None) -> list[Episode]:
        """Returns the episodes in the order of their numbers. One that a worker's death broke off is played again."""
        waiting, ended = collections.deque(numbers), dict[int, Episode]()
        with self._collector.restarting_afterwards():
            while waiting:
                count = min(len(waiting), self.at_once)
                playing = [waiting.popleft() for _ in range(count)]
                ended |= {playing[index]: episode for index, episode in self._round(playing, limit, observer)}
                waiting.extendleft(number for number in playing if number not in ended)
        return [ended[number] for number in sorted(ended)]

    def _round(self, numbers: list[int], limit: int, observer: Observer) -> Iterator[tuple[int, Episode]]:
        """Plays one episode in each of the first environments, and yields each with its environment's index."""
        collector, spec = self._collector, self._envs.spec
        seeds = collector.begin(self._player, {number: member_seed(self._seed, number) for number in numbers})
        if isinstance(collector, GameCollector):
            for piece in collector.pieces(self._player, limit):
                observer(piece)
            for game in collector.match.ended:
                steps, is_cut = int(game.result.decisions.sum()), bool(collector.was_cut[game.game])
                self.steps += steps
                yield game.game, Episode(seeds[game.game], _metrics_of(game), steps, is_cut, game=game)
            return
        tracker, observed, ended = EpisodeTracker(collector.columns, spec.info), np.zeros(collector.columns), {}
        for piece in collector.pieces(self._player, limit):
            stepped = (
                piece.valid.any(1).sum() * collector.columns if self._envs.steps_idle_members else piece.valid.sum()
            )
            self.steps += int(stepped)
            observer(piece)
            for values in spec.observation.flatten(piece.steps.observation):
                sums = values[:-1].reshape(*piece.valid.shape, -1).sum(-1, dtype=np.float64)
                observed += np.where(piece.valid, sums, 0).sum(0)
            found = tracker.add(arrivals_of(piece.steps))
            names = [name for name in found if name in ("return", "length") or name.startswith("info")]
            for row, index in enumerate(np.nonzero(piece.steps.last[1:] & piece.valid)[1].tolist()):
                ended[index] = {name: float(found[name][row]) for name in names}
        for index, metrics in ended.items():
            is_cut = bool(collector.was_cut[index])
            yield index, Episode(seeds[index], metrics, int(metrics["length"]), is_cut, float(observed[index]))


def _metrics_of(game: Played) -> dict[str, float]:
    """Returns the means over the seats that the policy took."""
    result, own = game.result, game.seats
    metrics = {"return": result.returns[own].mean(), "length": result.decisions[own].max()}
    metrics["decisions"] = result.decisions[own].mean()
    for key, rows in result.info.items():
        last, total, count = rows[:, own].mean(1)
        metrics |= {f"info/{key}": last, **over_episodes(key, total, count)}
    return {name: float(value) for name, value in metrics.items()}
