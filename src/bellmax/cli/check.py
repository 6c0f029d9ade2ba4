"""`bellmax check` reports in plain words what Bellmax finds in an environment or a table."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.acting.episodes import EpisodeTracker
from bellmax.agents import catalog
from bellmax.cli import check_table, first_command
from bellmax.cli.flags import Parser
from bellmax.cli.plans import add_columns
from bellmax.data import experience, spaces
from bellmax.data.choices import action_paths
from bellmax.data.experience import TimeStep
from bellmax.data.masks import sizes_of
from bellmax.data.sets import leaves_by_path
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec
from bellmax.envs.base import Envs
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.envs.make import make_envs, useful_workers
from bellmax.envs.source import Env
from bellmax.envs.watch import TimeLimitWatch
from bellmax.errors import EnvError, kept_warnings, with_traceback
from bellmax.games import outcomes
from bellmax.games.batch import Games
from bellmax.games.compiled import CompiledGames
from bellmax.games.match import Played
from bellmax.games.scores import Move
from bellmax.maths.intervals import in_digits
from bellmax.settings import Count, checked
from bellmax.settings.schema import from_table
from bellmax.tables.frames import SUFFIXES

ABOUT = """Plays random legal actions in an environment, and reports its spaces, masks, faults, determinism and speed,
the agents that fit, and the command to try first.
For a table of past decisions, it shows how each column will be read."""
SECONDS, BYTES = 5.0, 2**28
"""Random play ends early after this much time or data."""
TIMED_SECONDS, TIMED_STEPS = 0.5, 1_000
ENOUGH_ENDS = 4
"""The number of time-limit endings that justifies a warning. It is lower than in training, since the play is short."""
FEWEST_ENTITIES = 5
"""An action with fewer options than this is not taken for a choice among entities."""


def main(arguments: Sequence[str]) -> int:
    parser = Parser("check", ABOUT, usage="%(prog)s ENV [flags]\n       %(prog)s FILE [flags]")
    parser.add_argument("env.make", metavar="ENV", help="a Gymnasium id or module:name, or the file of a table")
    parser.add_number("--steps", "the most steps to play", default=1000)
    parser.add_settings(Env, "env", skip=("env.make", "env.timeout", "env.restarts"), prefix="env.")
    add_columns(parser)
    flags = parser.read(arguments)
    named = flags["env"]["make"]
    if "log" in flags or set(Path(named.lower()).suffixes) & set(SUFFIXES):
        return check_table.report(named, flags.get("log", {}), _env_words(arguments, named))
    most = checked(flags["steps"], Count, "--steps")
    try:
        with kept_warnings() as messages:
            for heading, text in _report(from_table(Env, flags["env"]), most, _env_words(arguments, named)):
                print(f"{heading:13}{text}")
    except EnvError as error:
        print(f"{'Faults':13}{with_traceback(error)}")
        return 1
    finally:
        for index, message in enumerate(dict.fromkeys(messages)):
            print(f"{'' if index else 'Warnings':13}{message}")
    return 0


def _env_words(arguments: Sequence[str], named: str) -> list[str]:
    """Returns the environment and its flags as they were typed, with the environment first."""
    words = list(arguments)
    words.remove(named)
    own = {place + later for place, word in enumerate(words) if word == "--steps" for later in (0, 1)}
    return [named, *(word for place, word in enumerate(words) if place not in own and not word.startswith("--steps="))]


def _report(env: Env, most: int, env_words: Sequence[str]) -> Iterator[tuple[str, str]]:
    with make_envs(env) as envs:
        spec = envs.spec
        if isinstance(envs, Games):
            yield "Seats", ", ".join(envs.seats)
        for heading, space in (("Observation", spec.observation), ("Action", spec.action)):
            for index, leaf in enumerate(space.leaves):
                yield "" if index else heading, f"{leaf.name}: {leaf}" if leaf is not space else str(leaf)
        for index, words in enumerate([*_declared_sets(spec), *_likely_sets(spec)]):
            yield "" if index else "Sets", words
        played = _play(envs, most)
        steps = _own_turns(envs, played) if isinstance(envs, Games) else experience.stack(played)
        envs.watch(steps)
        if env.truncation_is_terminal is None:
            TimeLimitWatch(envs.warn_once, enough=ENOUGH_ENDS).add(steps)
        yield "Masks", _masks(envs, steps)
        yield "Faults", f"none in {len(played) - 1:,} steps"
        for leaf, values in spaces.pairs(spec.observation, steps.observation):
            if not leaf.contains(values):
                yield "", f"{leaf.name} leaves its declared bounds: it ran from {values.min():g} to {values.max():g}"
        yield from _games(envs) if isinstance(envs, Games) else [("Episodes", _episodes(steps))]
        yield "Determinism", _determinism(envs, played)
        rate = None if isinstance(envs, CompiledEnvs | CompiledGames) else _steps_per_second(envs)
        yield "Speed", _speed(envs, rate)
        yield "Agents", catalog.fitting(spec)
        ends = np.count_nonzero(steps.last)
        length = np.count_nonzero(~steps.first[: np.flatnonzero(steps.last.any(1))[-1] + 1]) / ends if ends else None
        for index, words in enumerate(first_command.advice(env_words, spec, rate, length, bool(envs.seats))):
            yield "" if index else "Try first", words


def _own_turns(games: Games, moves: Sequence[Move]) -> TimeStep:
    """Returns the turns of the seats that learn, one seat after another, as a single column."""
    seats = games.seating(games.source.opponent).candidates
    return experience.stack([move.steps[seat] for seat in seats for move in moves if move.has_turn[seat, 0]])


def _games(games: Games) -> Iterator[tuple[str, str]]:
    results, moves, is_contest = games.trial
    if not results:
        yield "Games", f"none ended in {moves:,.0f} moves"
        return
    kind = {
        True: "one seat's gain is the others' loss",
        False: "they are not zero-sum",
        None: "all ended alike, so random play cannot tell whether they are zero-sum",
    }[is_contest]
    yield "Games", f"{len(results)} ended, after {moves:,.0f} moves on average; {kind}"
    played = [Played(result, np.ones(len(games.seats), bool)) for result in results]
    shares = outcomes.shares(played, games.seats)
    for seat, mean in zip(games.seats, np.mean([result.returns for result in results], axis=0), strict=True):
        won = f", and wins {shares[seat]['wins']:.0%}" if is_contest else ""
        yield "", f"in random play {seat} returns {mean:,.3g}{won}"


def _masks(envs: Envs, steps: TimeStep) -> str:
    spec = envs.spec
    if spec.masked:
        legal = spec.unpack(steps.mask)[..., : spec.layout.choices].sum(-1).mean()
        return f"from {envs.mask_source}; on average {legal:.3g} of {spec.layout.choices:,} choices are legal"
    if spec.layout.sizes:
        return f'none; they would come from action_masks(), or as "{envs.source.mask_key}" in the observation or info'
    return "none"


def _play(envs: Envs, count: int) -> list[Any]:
    """Plays randomly, and returns the steps, or in a game the moves."""
    play = (step for step, _ in envs.random_play(seed=0))
    steps = [next(play)]
    deadline = time.monotonic() + SECONDS
    count = min(count, BYTES // sum(leaf.nbytes for leaf in jax.tree.leaves(steps)) + 1)
    while len(steps) <= count and time.monotonic() < deadline:
        steps.append(next(play))
    return steps


def _episodes(steps: TimeStep) -> str:
    ended = EpisodeTracker(steps.first.shape[1]).add(steps)
    if not len(ended["return"]):
        return "none ended; if none ever does, add gymnasium.wrappers.TimeLimit"
    return (
        f"{len(ended['return'])} ended, {np.count_nonzero(steps.truncated)} of them by a time limit; "
        f"random play returns {ended['return'].mean():,.4g}, at a mean length of {ended['length'].mean():,.0f}"
    )


def _determinism(envs: Envs, played: list[Any]) -> str:
    again = _play(envs, len(played) - 1)
    pairs = zip(*(jax.tree.leaves(list(map(_shown, steps))) for steps in (played[: len(again)], again)), strict=False)
    if not all(np.array_equal(first, second, equal_nan=True) for first, second in pairs):
        return "the same seed and actions gave other results; draw all randomness from self.np_random"
    snapshot = envs.snapshot()
    with make_envs(envs.source) as fresh, kept_warnings() as problems:
        fresh.restore(snapshot)
    if problems:
        return "the same seed gives the same steps, but a resumed run will have to start new episodes"
    return "the same seed gives the same steps, and a run can resume exactly"


def _shown(step: TimeStep | Move) -> Any:
    return step if isinstance(step, TimeStep) else list(itertools.compress(step.steps, step.has_turn[:, 0]))


def _steps_per_second(envs: Envs) -> float:
    """Returns the mean rate of random play. Resets count too, since they are the slow part of some simulators."""
    seconds: list[float] = []
    for _, spent in itertools.islice(envs.random_play(seed=0), 1, TIMED_STEPS):
        seconds.append(spent)
        if len(seconds) % 3 == 0 and sum(seconds) > TIMED_SECONDS:
            break
    return envs.num_envs * len(seconds) / sum(seconds)


def _speed(envs: Envs, rate: float | None) -> str:
    if rate is None:
        return "compiled, so it runs in one loop with the learner"
    workers, _ = useful_workers(envs, 8)
    advice = "workers would not speed up 8 environments"
    if workers:
        advice = f"8 environments would get {workers} worker{'s' * (workers > 1)}"
    return f"{in_digits(rate, 2)} steps a second; {advice} here"


def _declared_sets(spec: EnvSpec) -> Iterator[str]:
    for each in spec.sets:
        choosers = ", ".join(part.path for part in spec.options.parts if part.among == each.path)
        use = f"{choosers} chooses among them" if choosers else "no choice is among them"
        yield f"{each.path} has up to {spec.rows[each.path]:,} entities{' with links' * bool(each.links)}; {use}"


def _likely_sets(spec: EnvSpec) -> Iterator[str]:
    """Yields advice for each discrete action that has as many options as some set or array has rows, or one more."""
    arrays = {path: leaf for path, leaf in leaves_by_path(spec.observation).items() if path not in spec.counts}
    for path, leaf in zip(action_paths(spec.action), spec.action.leaves, strict=True):
        sizes = set(sizes_of(leaf))
        if len(sizes) != 1 or (size := sizes.pop()) < FEWEST_ENTITIES or path in dict(spec.choices):
            continue
        if declared := next((name for name, rows in spec.rows.items() if rows == size), None):
            yield (
                f"{leaf.name} has {size:,} options, like the set {declared}. If it picks one of those entities, add "
                f'Env(choices={{"{path}": Choice(among="{declared}")}}), or {_choice_flag(path, declared)}.'
            )
        else:
            yield from _undeclared(path, leaf, size, arrays)


def _undeclared(path: str, choice: ArraySpec, size: int, arrays: Mapping[str, ArraySpec]) -> Iterator[str]:
    tables = [name for name, array in arrays.items() if len(array.shape) == 2 and size in array.shape]
    flags = [
        name for name, each in arrays.items() if each.shape == (size,) and each.categorical and max(each.high) == 1
    ]
    lists = [name for name, array in arrays.items() if array.shape == (size,) and name not in flags]
    if (rows := next(iter(tables or lists), None)) is None:
        for array in arrays.values():
            if len(array.shape) == 2 and array.shape[0] == size - 1 != array.shape[1]:  # A square is probably a board.
                yield (
                    f"{choice.name} has {size:,} options, one more than {array.name} has rows. If it picks one of "
                    "those entities or none, add a row for none, with a feature that marks it, and check again for "
                    "the declaration."
                )
        return
    present = f'present="{flags[0]}"' if flags else ""
    caveat = f" Leave present out unless {flags[0]} marks the rows in use." if flags else ""
    layout = "" if arrays[rows].shape[0] == size else " Transpose it, so that each has a row."
    yield (
        f"{choice.name} has {size:,} options, like an axis of {arrays[rows].name}. If it picks one of those "
        f'entities, declare Env(sets={{"{rows}": Set({present})}}, choices={{"{path}": Choice(among="{rows}")}}), '
        f"or --env.sets '{rows}={{{present}}}' {_choice_flag(path, rows)}.{caveat}{layout}"
    )


def _choice_flag(path: str, among: str) -> str:
    return f"--env.choices '{path}={{among=\"{among}\"}}'"
