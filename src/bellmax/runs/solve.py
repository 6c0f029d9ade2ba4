"""`solve` and `solve_all`, with their progress display, their workers and Ctrl-C."""

import contextlib
import functools
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from bellmax.acting.rules import Player
from bellmax.envs.make import Workers, cores
from bellmax.envs.source import Env, Seconds
from bellmax.errors import BellmaxError, WarnOnce
from bellmax.runs.best_episode import stored_actions
from bellmax.runs.display import Display
from bellmax.runs.jobs import Job, JobOutcome, JobRunner, Reporter
from bellmax.runs.run import Run
from bellmax.runs.signals import Signals
from bellmax.search.planner import checked_copy, guide_of
from bellmax.search.python import Copy
from bellmax.search.sharing import leaving_undisturbed
from bellmax.search.solution import Solution
from bellmax.search.solving import Instance, Solver
from bellmax.search.sources import private_source
from bellmax.settings import Count, Natural, checked
from bellmax.storage.folder import RunFolder

DEFAULT_STEPS = 100_000


def solve(
    policy: Any,
    env: Any,
    *,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    copy: Copy = None,
    progress: bool = True,
) -> Solution:
    """Returns the best actions that it finds for the episode that `reset(seed=seed, options=options)` starts.

    The result is never worse than the policy's own episode. Ctrl-C ends the search, and returns the best so far.

    Args:
        policy: What guides the search: a policy, its file or run, a rule, "module:function" or "random".
            A run that has kept a best episode also starts from that.
        env: A single environment whose steps are not random, in any form that `make_envs` takes. A ready one is
            copied, and never stepped.
        seed: The seed of the episode. A compiled environment's `reset` gets `jax.random.key(seed)`.
        options: The options of its reset, which may describe the instance.
        steps: The most simulator steps, replays included. The default is 100,000, unless `seconds` is given.
        seconds: The time after which the search ends. The policy's own episode and the checks are always finished.
        copy: How to copy the environment, as for `Search`.
        progress: Shows progress and a summary on standard error.
    """
    instance = _instance(seed, options, steps, seconds)
    work, started = _work(policy, env, copy, _known_actions(policy), is_portable=False), time.perf_counter()
    with (
        _stopping() as signals,
        Display("Searching for the best actions.", 1, progress, {"best": "best return"}) as display,
    ):

        def report(spent: int, best: float) -> bool:
            done = max(spent / instance.steps, (time.perf_counter() - started) / instance.seconds)
            display.update(spent, {"best": best}, done)
            return signals.received is None

        solution: Solution = work(instance, report)
        display.say(str(solution))
    return solution


def solve_all(
    policy: Any,
    env: Any,
    *,
    seeds: Iterable[int] | None = None,
    options: Iterable[Mapping[str, Any] | None] | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    copy: Copy = None,
    workers: int | Literal["auto"] = 0,
    progress: bool = True,
) -> list[Solution]:
    """Returns what `solve` gives for each instance, in order. Each has the whole budget of `steps` or `seconds`.

    After Ctrl-C, the instances that have not begun get the policy's own episode.

    Args:
        policy: As for `solve`.
        env: As for `solve`.
        seeds: The seed of each instance. The default is 0 for all.
        options: The options of each instance's reset.
        steps: As for `solve`.
        seconds: As for `solve`.
        copy: As for `solve`.
        workers: The number of processes that each solve one instance at a time. With 0 this process does, and "auto"
            is one for each core. With a budget of steps, it never changes the results.
        progress: Shows progress and a line for each instance on standard error.
    """
    instances = [_instance(*pair, steps, seconds) for pair in _paired(seeds, options)]
    size = min(cores() if checked(workers, Workers, "workers") == "auto" else int(workers), len(instances))
    work, warn_once = _work(policy, env, copy, _known_actions(policy), is_portable=size > 0), WarnOnce()
    solutions: dict[int, Solution] = {}
    spent: dict[int, int] = {}
    display = Display(f"Searching for the best actions in {len(instances):,} instances.", len(instances) or 1, progress)

    def report(number: int, steps: int, best: float) -> bool:
        spent[number] = steps
        display.update(sum(spent.values()), {}, len(solutions))
        return signals.received is None

    def finish(number: int, outcome: JobOutcome) -> None:
        for message in outcome.warnings:
            warn_once(message)
        if outcome.error:
            raise type(outcome.error)(f"Instance {number}: {outcome.error}")
        solutions[number] = found = outcome.result
        limits = "" if found.meets_limits else " It does not meet the limits."
        display.say(
            f"Instance {number}: {found.episode_return:,.6g}, against {found.policy_return:,.6g} alone.{limits}"
        )

    with _stopping() as signals, display, contextlib.closing(JobRunner(size, "workers")) as runner:
        runner.run(
            Job(functools.partial(work, each), functools.partial(report, number), functools.partial(finish, number))
            for number, each in enumerate(instances)
        )
    return [solutions[number] for number in range(len(instances))]


def _instance(seed: Any, options: Any, steps: Any, seconds: Any) -> Instance:
    steps, seconds = checked(steps, Count | None, "steps"), checked(seconds, Seconds | None, "seconds")
    if options is not None and not isinstance(options, Mapping):
        raise BellmaxError(f"The options of a reset must be a dict, but are {options!r:.80}.")
    steps = steps or (math.inf if seconds else DEFAULT_STEPS)
    return Instance(checked(seed, Natural, "seed"), options, steps, seconds or math.inf)


def _paired(seeds: Any, options: Any) -> list[tuple[Any, Any]]:
    given = [each for each in (seeds, options) if each is not None]
    if not given or not all(isinstance(each, Iterable) and not isinstance(each, Mapping | str) for each in given):
        raise BellmaxError("solve_all needs a list of seeds or a list of options, with one entry for each instance.")
    seeds, options = (None if each is None else list(each) for each in (seeds, options))
    seeds, options = seeds or [0] * len(options or ()), options or [None] * len(seeds or ())
    if len(seeds) != len(options):
        raise BellmaxError(f"There are {len(seeds)} seeds and {len(options)} options. Give one of each per instance.")
    return list(zip(seeds, options, strict=True))


def _known_actions(policy: Any) -> Sequence[Any]:
    if isinstance(policy, Run):
        return policy.best_episode.actions if policy.best_episode else ()
    is_folder = isinstance(policy, str | os.PathLike) and Path(policy).is_dir()
    return stored_actions(RunFolder(Path(policy))) if is_folder else ()


def _work(policy: Any, env: Any, copy: Copy, known: Sequence[Any], is_portable: bool) -> Callable[..., Solution]:
    player, copy = guide_of(policy), checked_copy(copy)
    source = private_source(env, player, copy)
    given = Env.of(env)
    live = None if is_portable or given.is_factory else given.make
    return functools.partial(_solved, player, source.portable() if is_portable else source, live, copy, known)


def _solved(
    player: Player, source: Env, live: Any, copy: Copy, known: Sequence[Any], instance: Instance, report: Reporter
) -> Solution:
    with leaving_undisturbed(live, lambda _: None):  # All steps are the search's, so a log of them is no surprise.
        return Solver(player, source, copy, instance, known).solve(report)


@contextlib.contextmanager
def _stopping() -> Iterator[Signals]:
    """Ctrl-C only ends the search. SIGTERM also ends the program."""
    with Signals() as signals:
        yield signals
    if signals.received != signal.SIGINT:
        signals.pass_on()
