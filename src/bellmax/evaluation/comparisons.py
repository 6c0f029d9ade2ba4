"""Compares policies and rules on the same episodes, so that the luck of an episode cancels out of a difference."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from bellmax.acting.rules import Player, player_of
from bellmax.envs.base import Envs
from bellmax.envs.python.counters import counters_of, set_back
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, RuleError, suggest
from bellmax.evaluation.costs import cost_in_words
from bellmax.evaluation.scores import Evaluation, Playing, metrics_of
from bellmax.games import outcomes
from bellmax.maths.intervals import Interval, are_mostly_equal, episode_interval, in_digits
from bellmax.policies.ranges import warn_of

COMPARED_EPISODES = 50
COMPARISON_SEED = 2_000_000
"""It differs from the seed of `Evaluate`, because the episodes that chose a best policy would flatter it."""
MOST_VARIATIONS = 1_000
POWER = 2.8
"""A true difference of this many standard errors comes out significant in four comparisons of five."""
HOPELESS = 100_000
ALL_ALIKE = "Every seed gave the same episode, so this says nothing about other starting points."
INFO_WORDS = {"info_mean": "per step", "info_sum": "summed over an episode", "info": "on an episode's last step"}


class Variation(NamedTuple):
    """A comparison that was repeated with other arguments of the environment."""

    args: dict[str, Any]
    comparison: "Comparison"

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.args.items())


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it to read it in words."""

    evaluations: dict[str, Evaluation]
    """Each one's episodes, by its name."""
    variations: tuple[Variation, ...] = ()
    """One for each combination of the values in `vary`."""
    notes: tuple[str, ...] = ()
    """What limits the result, such as an input that lay far outside a policy's training range."""

    @property
    def seeds(self) -> np.ndarray:
        """The seed that each episode's `reset` got."""
        return next(iter(self.evaluations.values())).seeds

    @property
    def returns(self) -> dict[str, np.ndarray]:
        """The return of each episode, by name."""
        return {name: each.returns for name, each in self.evaluations.items()}

    @property
    def is_deterministic(self) -> bool:
        """Whether the first one's episodes were all the same, as they are on a single instance of a problem."""
        return next(iter(self.evaluations.values())).is_deterministic

    def mean(self, name: str, metric: str = "return") -> Interval:
        """Returns the mean of a metric over the episodes that gave it, with its 95% interval."""
        scores, own = self._scores(name, metric), self.evaluations[name]
        return _interval_of(scores, own.unseen_returns if metric == "return" else (), own.is_deterministic)

    def difference(self, a: str, b: str, metric: str = "return") -> Interval:
        """Returns by how much `a` exceeds `b` in the same episode, on average, with a 95% interval.

        `metric` is "return", "length", or a key of `Env(info=)` as "info/KEY", "info_sum/KEY" or "info_mean/KEY".
        """
        gaps = self._scores(a, metric) - self._scores(b, metric)
        one, other, unseen = self.evaluations[a], self.evaluations[b], list[float]()
        if are_mostly_equal(given := _finite(gaps)):
            # Where the two never differed, a further episode may differ by as much as episodes do from each other.
            widest = np.abs(given).max() or np.ptp(_finite(self._scores(a, metric)))
            unseen += [-widest, widest]
        if metric == "return":
            unseen += [each - other.returns.mean() for each in one.unseen_returns]
            unseen += [one.returns.mean() - each for each in other.unseen_returns]
        return _interval_of(gaps, unseen, one.is_deterministic and other.is_deterministic)

    def episodes_needed(self, a: str, b: str) -> float:
        """Returns about how many episodes would show a difference of the size seen, or infinity if it is 0."""
        gaps = self._scores(a, "return") - self._scores(b, "return")
        if len(gaps) < 2:
            return 10
        needed = (POWER * gaps.std(ddof=1) / gaps.mean()) ** 2 if gaps.mean() else math.inf
        return float(f"{max(needed + 4, 2 * len(gaps), 10):.2g}")

    def _scores(self, name: str, metric: str) -> np.ndarray:
        if name not in self.evaluations:
            raise BellmaxError(f"Nothing in this comparison is named {name!r}. {suggest(name, self.evaluations)}")
        if metric not in (metrics := metrics_of(self.evaluations[name])):
            raise BellmaxError(f"The comparison has no metric {metric!r}. {suggest(metric, metrics)}")
        return metrics[metric].astype(np.float64)

    def outcome(self, a: str, b: str) -> Literal["wins", "loses", "ties", "undecided"]:
        """Says how `a` fares against `b`. They tie only if their returns were the same in every episode."""
        lead, is_tie = self.difference(a, b), np.array_equal(self.returns[a], self.returns[b])
        return "wins" if lead.low > 0 else "loses" if lead.high < 0 else "ties" if is_tie else "undecided"

    def verdict(self, a: str, b: str, words: Mapping[str, str] = {}) -> str:
        """Says in a sentence or two how `a` fares against `b`. `words` may replace their names."""
        one, other, count = words.get(a, a), words.get(b, b), len(self.seeds)
        subject = one[0].upper() + one[1:] if a in words else one
        match self.outcome(a, b):
            case "wins":
                return f"{subject} beats {other} by {self.difference(a, b)}."
            case "loses":
                return f"{subject} loses to {other} by {self.difference(b, a)}."
            case "ties":
                return f"{subject} and {other} score the same in all {counted(count)}."
        needed = self.episodes_needed(a, b)
        remedy = f"About {needed:,.0f} would tell." if needed <= HOPELESS else f"Not even {HOPELESS:,} might tell."
        return f"{counted(count)} cannot tell {one} from {other}: the difference is {self.difference(a, b)}. {remedy}"

    @property
    def info_metrics(self) -> dict[str, str]:
        """The metrics of kept info that every policy and rule gave, with the words for each. Costs are left out."""
        every = [metrics_of(each) for each in self.evaluations.values()]
        first = next(iter(self.evaluations.values()))
        keys = [key for key in first.info if key not in first.constraints]
        named = {f"{prefix}/{key}": f"{key} {words}" for key in keys for prefix, words in INFO_WORDS.items()}
        return {name: words for name, words in named.items() if all(np.isfinite(each[name]).any() for each in every)}

    def reversals(self, a: str, b: str) -> list[Variation]:
        """Returns the variations in which the lead is significant, and goes the other way than without them."""
        opposite = "loses" if self.difference(a, b).value >= 0 else "wins"
        return [each for each in self.variations if each.comparison.outcome(a, b) == opposite]

    def costs_in_words(self) -> Iterator[str]:
        """Yields a sentence for each one's cost against each limit."""
        for name, result in self.evaluations.items():
            yield from (f"Under {name}, {cost_in_words(result, key)}." for key in result.constraints)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        first, *others = names = list(self.evaluations)
        width = max(map(len, names))
        yield f"Mean return on the same {counted(len(self.seeds))}:"
        for name, each in self.evaluations.items():
            yield f"  {name:{width}}  {self.mean(name)}" + f"; {outcomes.in_words(each.outcomes)}" * bool(each.outcomes)
        yield from (self.verdict(first, other) for other in others)
        yield from self.costs_in_words()
        for metric, words in self.info_metrics.items():
            means = ", ".join(f"{name} {in_digits(self.mean(name, metric).value)}" for name in names)
            gaps = "".join(f"; {first} minus {other} is {self.difference(first, other, metric)}" for other in others)
            yield f"{words}: {means}{gaps}."
        yield from [ALL_ALIKE] * self.is_deterministic
        yield from self.notes
        for variation in self.variations:
            varied = variation.comparison
            means = ", ".join(f"{name} {in_digits(varied.mean(name).value)}" for name in names)
            yield f"With {variation.label}: {means}"
            yield from (f"  {varied.verdict(first, other)}" for other in others)
            yield from (f"  {line}" for line in (*varied.costs_in_words(), *varied.notes))
        for other in others:
            if reversals := self.reversals(first, other):
                yield f"The order of {first} and {other} reverses with {'; '.join(each.label for each in reversals)}."


def counted(episodes: int, kind: str = "") -> str:
    return f"{episodes:,} {kind}episode{'s' * (episodes != 1)}"


def _finite(scores: np.ndarray) -> np.ndarray:
    return scores[np.isfinite(scores)]


def _interval_of(scores: np.ndarray, unseen: Iterable[float], is_deterministic: bool) -> Interval:
    given = _finite(scores)
    return episode_interval(given, unseen, is_deterministic) if len(given) else Interval(*[math.nan] * 3)


def compare(
    policies: Mapping[str, Any],
    env: Any,
    *,
    episodes: int = COMPARED_EPISODES,
    seed: int = COMPARISON_SEED,
    vary: Mapping[str, Iterable[Any]] | None = None,
    num_envs: int | None = None,
    workers: int | Literal["auto"] = 0,
    max_episode_steps: int | None = None,
    opponent: Any = None,
) -> Comparison:
    """Plays several policies and rules on the same episodes.

    Args:
        policies: Whatever `evaluate` scores, by name. The words of the result compare the first with each other one.
        env: Anything that `make_envs` takes, or its result.
        episodes: The number of episodes that each plays.
        seed: The seed of the episodes.
        vary: Lists of values for arguments of the environment. The comparison is repeated for each combination.
        num_envs: How many episodes are played at once. The default is one, or one for each worker.
        workers: The processes that step the environments, as for `make_envs`.
        max_episode_steps: Cuts longer episodes, as for `evaluate`.
        opponent: In a game, the opponent that each of them plays against, as for `evaluate`.
    """
    if not isinstance(policies, Mapping) or not policies:
        example = '{"policy": run.policy, "rule": rule}'
        raise BellmaxError(
            f"compare takes a dict of policies and rules by name, such as {example}, not {policies!r:.80}."
        )
    players = {str(name): player_of(each, f"The entry {name!r}") for name, each in policies.items()}
    playing = Playing(episodes, seed, num_envs, workers, max_episode_steps, opponent)
    return compared(players, env, playing, vary or {})


def compared(players: Mapping[str, Player], env: Any, playing: Playing, vary: Mapping[str, Any]) -> Comparison:
    """Does the work of `compare`. The variations come first, so that a misspelt argument costs no time."""
    variations = []
    for args in _combinations(env, vary):
        source = Env.of(env)
        try:
            varied, far = _played(players, dataclasses.replace(source, args=source.args | args), playing)
        except BellmaxError as error:
            raise type(error)(f"With {Variation(args, Comparison({})).label}: {error}") from error.__cause__
        notes = tuple(f"For {name}, {next(iter(inputs.values()))}" for name, inputs in far.items() if inputs)
        variations.append(Variation(args, Comparison(varied, notes=notes)))
    evaluations, far = _played(players, env, playing)
    for inputs in far.values():
        warn_of(inputs, stacklevel=4)
    return Comparison(evaluations, tuple(variations))


def _played(
    players: Mapping[str, Player], env: Any, playing: Playing
) -> tuple[dict[str, Evaluation], dict[str, dict[str, str]]]:
    """Returns each one's evaluation, and the inputs that lay far outside its training range.

    Each gets new environments, or else finds the simulator's counters as the first did, so that all meet the same
    episodes even where those follow each other, as the days of a back-test do.
    """
    evaluations, far, counters, earlier = {}, {}, None, None
    playing = dataclasses.replace(playing, is_paired=True)
    for name, player in players.items():
        with playing.opened(env, beside=earlier) as envs:
            set_back(counters := counters_of(envs.simulators()) if counters is None else counters)
            try:
                evaluations[name], far[name], opponent, _ = playing.played(player, envs)
            except RuleError as error:
                raise RuleError(f"While {name!r} played: {error}") from error.__cause__
        playing, earlier = dataclasses.replace(playing, opponent=opponent), envs  # The first settles a game's opponent.
    return evaluations, far


def _combinations(env: Any, vary: Any) -> list[dict[str, Any]]:
    if not isinstance(vary, Mapping):
        raise BellmaxError(f'vary must give lists of values by name, as in {{"demand": [80, 130]}}, not {vary!r:.80}.')
    if not vary:
        return []
    if isinstance(env, Envs) or not Env.of(env).is_factory:
        raise BellmaxError("vary makes the environment anew with other arguments. Pass its id, class or function.")
    lists = {}
    for name, values in vary.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        lists[name] = [each.item() if isinstance(each, np.generic) else each for each in values] if is_list else []
        if not lists[name]:
            raise BellmaxError(f"vary[{name!r}] must be a list of one or more values, but is {values!r:.80}.")
    if (count := math.prod(map(len, lists.values()))) > MOST_VARIATIONS:
        raise BellmaxError(f"vary has {count:,} combinations of values, and the limit is {MOST_VARIATIONS:,}.")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
