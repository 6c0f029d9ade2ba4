"""Refuses what cannot fit in memory, from shapes alone. Each figure is a lower bound, so whatever fits passes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bellmax.agents.base import Agent, description
from bellmax.compute.devices import Devices
from bellmax.compute.memory import NotEnoughMemory, available_bytes, bytes_of
from bellmax.data import spaces
from bellmax.data.experience import Rollout
from bellmax.learning.updates.base import LearnerState, Update
from bellmax.learning.updates.off_policy import ReplayUpdate, window_of
from bellmax.settings.tables import flattened

NETWORK_SIZES = ("network.hidden", "network.memory_size", "network.frames", "atoms", "critics")
BATCH_SIZES = ("batch_size", "sequence_length", "burn_in", "n_step", "action_samples", "epochs")
ONLY_WITH_MEMORY = ("network.memory_size", "sequence_length", "burn_in")

UNKNOWN_WIDTH = 2048
"""The width that a rough estimate assumes for the encoders and the user's own modules."""
BYTES_PER_NUMBER = 128
"""Far more than all networks and gradients together take for a number that passes through one of them."""


def require_room_for_learner(update: Update, state: LearnerState, devices: Devices) -> None:
    """Checks a state, given as shapes, and a batch. An update keeps the old state, so that NaN can be rejected."""
    agent = update.agent
    held = bytes_of(state)
    observed = sum(leaf.size for leaf in update.spec.observation.leaves)
    causes = [*_settings(agent, NETWORK_SIZES), f"the observation's size ({observed:,})"]
    _require(2 * held, "The networks and their optimizer need", causes)
    if not isinstance(update, ReplayUpdate):
        return
    length = window_of(update.agent)[0]
    count = update.agent.batch_shape.sequences
    if _is_small(update, (length + 1) * count, held):
        return
    windows = _rollout_shapes(update, length, count)
    _require(held + bytes_of(windows), "A batch needs", _settings(agent, BATCH_SIZES))
    working = _working_bytes(update.learn_drawn, state, windows, jax.ShapeDtypeStruct((count,), np.float32))
    causes = _settings(agent, BATCH_SIZES + NETWORK_SIZES)
    _require(held + working / devices.count, "Learning from a batch needs", causes)


def require_room_for_rounds(update: Update, num_envs: int, actors: int, devices: Devices) -> None:
    """Checks one round of collection and learning, before a run's learner is made."""
    length = update.agent.collection(num_envs).length or 1
    together = 1 if isinstance(update, ReplayUpdate) else actors
    if _is_small(update, _rows(update, length) * num_envs * together):
        return
    state = update.shapes(lambda state: state)
    require_room_for_learner(update, state, devices)
    rollout = _rollout_shapes(update, length, num_envs * together)
    causes = [f"num_envs ({num_envs:,})", *[f"actors ({actors:,})"] * (together > 1)]
    causes += _settings(update.agent, ("rollout_steps",))
    _require(bytes_of((state, rollout)), "A rollout needs", causes)
    _require_room_to_learn(update, state, rollout, devices, bytes_of((state, rollout)), causes)


def require_room_for_rollout(update: Update, rollout: Rollout, devices: Devices) -> None:
    """Checks learning from a rollout of a new shape. The learner and the rollout are already in memory."""
    length, columns = rollout.valid.shape
    if isinstance(update, ReplayUpdate) or _is_small(update, _rows(update, length) * columns):
        return
    causes = [f"the rollout's length ({length:,})", f"num_envs ({columns:,})"]
    state = update.shapes(lambda state: state)
    _require_room_to_learn(update, state, _rollout_shapes(update, length, columns), devices, 0, causes)


def _require_room_to_learn(
    update: Update, state: LearnerState, rollout: Rollout, devices: Devices, held: int, causes: list[str]
) -> None:
    if not isinstance(update, ReplayUpdate):
        working = _working_bytes(update.learn, state, None, rollout)
        causes = causes + _settings(update.agent, BATCH_SIZES + NETWORK_SIZES)
        _require(held + working / devices.count, "Learning from a rollout needs", causes)


def _rows(update: Update, length: int) -> int:
    """Returns the number of rows in each stream. A rollout is padded to a whole sequence."""
    return 1 + max(length, getattr(update.agent, "sequence_length", 1) if update.agent.network.memory else 1)


def _is_small(update: Update, rows: int, held: int = 0) -> bool:
    """Whether a generous estimate fits, which spares small runs the time of tracing."""
    agent = update.agent
    network = agent.network
    layout = update.spec.layout
    inputs = network.frames * sum(leaf.size for leaf in update.spec.observation.leaves)
    outputs = layout.choices * (getattr(agent, "atoms", None) or 1) + layout.amounts
    width = inputs + sum(network.hidden or ()) + network.memory_size + outputs + UNKNOWN_WIDTH
    passes = getattr(agent, "action_samples", 1) * getattr(agent, "critics", 1)
    numbers = width * passes + getattr(agent, "epochs", 0)
    return bool(held + rows * numbers * BYTES_PER_NUMBER < _available())


def _rollout_shapes(update: Update, length: int, columns: int) -> Rollout:
    spec = update.spec.inputs

    def resized(example: Any, *leading: int) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*leading, *leaf.shape[2:]), leaf.dtype), example)

    blank = spec.blank_rollout(1, 1, update.carry)
    rollout = Rollout(resized(blank.steps, length + 1, columns), resized(blank.action, length, columns))
    rollout.extras = resized(blank.extras, length, columns)
    rollout.carry = resized(blank.carry, length + 1, columns)
    if not isinstance(update, ReplayUpdate):
        rollout.log_prob = resized(blank.steps.reward, length, columns)
        if earlier := update.agent.network.frames - 1:
            rollout.history = resized(spaces.zeros(spec.observation, (1, 1)), columns, earlier)
    return rollout


def _working_bytes(function: Callable[..., Any], *shapes: Any) -> int:
    """Returns what XLA says that the program needs beside its arguments and results."""
    try:
        analysis: Any = jax.jit(function).lower(*shapes).compile().memory_analysis()
        return int(analysis.temp_size_in_bytes)
    except Exception:  # A user's agent may need more of a rollout. A real fault shows in the real call.
        return 0


def _available() -> float:
    return available_bytes(jax.local_devices()[0], swapping=True)


def _settings(agent: Agent, names: tuple[str, ...]) -> list[str]:
    """Lists those of the named settings that the agent has and that can be lowered, with their values."""
    values = flattened(description(agent))
    used = [name for name in names if agent.network.memory or name not in ONLY_WITH_MEMORY]
    sizes = {name: np.ravel(values.get(name, ())) for name in used}
    lowerable = {name: each for name, each in sizes.items() if each.dtype.kind == "i" and each.max() > 1}
    return [f"{name} ({' '.join(f'{size:,}' for size in each):.40})" for name, each in lowerable.items()]


def _require(needed: float, subject: str, causes: list[str]) -> None:
    if needed > (available := _available()):
        raise NotEnoughMemory(
            f"{subject} at least {needed / 2**30:,.1f} GiB of memory, and {available / 2**30:,.1f} GiB are free. "
            f"Lower {' or '.join(causes) or 'the size of the observation'}."
        )
