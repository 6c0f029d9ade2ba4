"""Checks that a search in copies of an environment cannot know what the live one is going to do."""

import contextlib
import types
from typing import Any

import jax
import numpy as np

from bellmax.envs.copies import GENERATORS
from bellmax.envs.failures import FAILURES
from bellmax.envs.python.variables import assign, attributes_of
from bellmax.errors import BellmaxError
from bellmax.search.checks import Result, random_steps
from bellmax.search.compiled import looks_like_a_key
from bellmax.search.images import EnvImage, borrowed, unwrapped
from bellmax.search.simulators import Position, Simulator

TRIAL_SEEDS = 8
DISCRETE_TRIAL_SEEDS = 64
"""Observations without floats recur, so more resets are worth it to find two that begin alike."""
MOST_PAIRS = 16
MARKED_SEED = 1_234_567_891
"""No other attribute has this value by accident."""
USE_REDRAW = "Give Search a function for redraw= that draws it anew."


def require_reachable_randomness(env: Any, advice: str = USE_REDRAW) -> None:
    """Refuses a generator that cannot be reseeded, whose copy would show what the live environment is going to draw."""
    for each in attributes_of(env):
        kind = type(each.value)
        is_named_so = kind.__name__.lower() in ("generator", "random", "randomstate", "rng", "prng")
        is_jax_key = isinstance(each.value, jax.Array) and looks_like_a_key(each.value)
        if is_jax_key or (is_named_so and not isinstance(each.value, (*GENERATORS, types.GeneratorType))):
            raise BellmaxError(
                f"The environment draws from {each.name}, which Bellmax cannot reseed, so a copy would know the "
                f"future. {advice}"
            )


def _future(simulator: Simulator, root: Position, shared: list[Any], seed: int = 0) -> list[Result]:
    with borrowed(shared, 1):
        return random_steps(simulator, simulator.restore(root, 0), seed=seed)


def require_unused_seed(simulator: Simulator, env: Any, shared: list[Any]) -> None:
    """Refuses an environment that keeps the seed of its reset, and makes new generators from it as it steps."""
    root = simulator.save(position := simulator.start(env, MARKED_SEED))
    kept = [each for each in attributes_of(env) if type(each.value) is int and each.value == MARKED_SEED]
    if not kept or simulator.at_once == 1:
        return
    for each in kept:
        assign(each, MARKED_SEED + 1)
    other, future = simulator.save(position), _future(simulator, root, shared)
    if _future(simulator, other, shared) != future == _future(simulator, root, shared):
        raise BellmaxError(
            f"The environment's steps depend on the seed that it keeps in {' or '.join(e.name for e in kept)}, so a "
            f"copy would know the future. Draw from self.np_random instead. {USE_REDRAW}"
        )


def require_nothing_hidden(simulator: Simulator, env: Any, shared: list[Any]) -> None:
    """Two episodes that look the same must go on alike once they get the same random numbers."""
    has_floats = any(leaf.dtype.kind == "f" for leaf in simulator.spec.observation.leaves)
    roots, pairs = dict[bytes, Position](), 0
    for seed in range(TRIAL_SEEDS if has_floats else DISCRETE_TRIAL_SEEDS):
        with borrowed(shared, seed):
            root = simulator.save(simulator.start(env, seed))
        if (alike := roots.setdefault(root.row, root)) is root:
            continue
        future, pairs = _future(simulator, alike, shared, seed), pairs + 1
        if _future(simulator, root, shared, seed) != future == _future(simulator, alike, shared, seed):
            raise BellmaxError(
                "Search has fully_observed=True, but episodes that begin with the same observation go on differently "
                "even with the same random numbers. So reset draws something that the observation does not show, and "
                f"a copy would know it. {USE_REDRAW}"
            )
        if pairs == MOST_PAIRS:
            return


def check_redraw(simulator: Simulator, env: Any) -> None:
    """Warns of a function for `redraw` that changes nothing, such as one that only returns a new environment."""
    redraw, root = simulator.redraw, simulator.save(simulator.start(env, 0))
    simulator.restore(root, 0)  # This names any error in the function.
    if not redraw or not isinstance(root.env, EnvImage):
        return
    copies = [root.env.copy()[0] for _ in range(TRIAL_SEEDS)]
    for seed, each in enumerate(copies):
        redraw(unwrapped(each), np.random.default_rng(seed))
    images = set()
    with contextlib.suppress(*FAILURES):  # An environment that needs a function for `copy` cannot be compared.
        images = {EnvImage(each).data for each in copies}
    if len(images) == 1:
        simulator.warn_once(
            "The function for redraw= left the first state of an episode the same for different generators. It must "
            "change the environment that it is given, in place, with numbers from the given generator."
        )
