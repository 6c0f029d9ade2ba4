"""Rollouts and tree search as single compiled calls, for a policy in an environment that is written in JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.compute import trees
from bellmax.data import spaces
from bellmax.data.experience import TimeStep
from bellmax.errors import import_extra
from bellmax.games.seat_input import with_seats
from bellmax.maths.distributions import ILLEGAL
from bellmax.policies.function import PolicyFunction, PolicyState
from bellmax.search.compiled import Board, CompiledSimulator, key_data
from bellmax.search.guides import PolicyGuide, advice_of
from bellmax.search.sandbox import Sandbox
from bellmax.search.simulators import Position
from bellmax.search.tree import priors_of

LEAST_BATCH = 8


def can_compile(sandbox: Sandbox) -> bool:
    """A rule is never traced, and in a game a policy would need a memory for each seat."""
    simulator, guide = sandbox.simulator, sandbox.guide
    is_jax = isinstance(simulator, CompiledSimulator) and isinstance(guide, PolicyGuide)
    return is_jax and not (simulator.seats and guide.has_memory)


def compiled_rollouts(
    sandbox: Sandbox, root: Position, actions: Sequence[bytes], seeds: Sequence[int], horizon: int
) -> np.ndarray:
    simulator, guide = sandbox.simulator, sandbox.guide
    assert isinstance(guide, PolicyGuide)
    size = max(1 << (len(actions) - 1).bit_length(), LEAST_BATCH)  # Each size is compiled once.
    rows = [row % len(actions) for row in range(size)]
    batch = simulator.rows.action_batch([actions[row] for row in rows])
    first = spaces.to_storage(simulator.spec.action, batch, (size,))
    keys, memory = np.array([key_data(seeds[row]) for row in rows]), root.memory.get(root.seat, guide.blank)
    program = guide.policy.program(_rollouts, simulator, guide, horizon, has_users_code=True)
    returns, lengths = program(guide.policy.arrays, root.env, memory, first, keys)
    simulator.steps += int(np.asarray(lengths)[: len(actions)].sum())
    return np.asarray(returns, np.float64)[: len(actions)]


def _advice(
    function: PolicyFunction, guide: PolicyGuide, with_values: bool, step: TimeStep, seat: Any, memory: PolicyState
) -> tuple[Any, ...]:
    step = dataclasses.replace(step, fields={})
    if guide.seat_numbers is not None:
        step = with_seats(step, jnp.asarray(guide.seat_numbers)[seat], False, jnp)
    return advice_of(function, with_values, step, memory)


def _rollouts(
    function: PolicyFunction,
    simulator: CompiledSimulator,
    guide: PolicyGuide,
    horizon: int,
    root: Board,
    memory: PolicyState,
    first: Any,
    keys: Any,
) -> tuple[Any, Any]:
    """Returns the row of each rollout, as for `Rollouts`, and its length."""
    mover, count = simulator.seat_at(root), len(keys)

    def advance(carry: Any) -> Any:
        number, boards, memory, action, returns, lengths, is_going = carry
        boards, step, rewards, seat = jax.vmap(simulator.transition)(boards, action)
        earned, lengths = jnp.where(is_going, rewards[:, mover], 0), lengths + is_going
        is_going &= ~step.last
        is_cut, values = is_going & (seat == mover) & (number >= horizon), 0.0
        if guide.has_values:
            values = jax.lax.cond(
                number >= horizon,
                lambda: _advice(function, guide, True, step, seat, memory)[2],
                lambda: jnp.zeros(count, jnp.float32),
            )
        returns += jnp.stack([earned, is_cut, jnp.where(is_cut, guide.unit * values, 0)], -1)
        is_going &= (number < horizon) | ((seat != mover) & (number < horizon + len(simulator.seats)))
        chosen, _, _, memory = _advice(function, guide, False, step, seat, memory)
        leaves = zip(simulator.spec.action.flatten(chosen), simulator.spec.action.flatten(action), strict=True)
        action = simulator.spec.action.unflatten([new.astype(old.dtype) for new, old in leaves])
        return number + 1, boards, memory, action, returns, lengths, is_going

    boards = jax.vmap(simulator.reseeded, (None, 0))(root, keys)
    memory = jax.tree.map(lambda leaf: jnp.repeat(leaf, count, 0), memory)
    start = 1, boards, memory, first, jnp.zeros((count, 3)), jnp.zeros(count, jnp.int32), jnp.ones(count, bool)
    end = jax.lax.while_loop(lambda carry: carry[-1].any(), advance, start)
    return end[4], end[5]


def compiled_tree_search(sandbox: Sandbox, root: Position, steps: int) -> bytes:
    """Searches a zero-sum game of two players with mctx. Each simulation takes one step."""
    simulator, guide = sandbox.simulator, sandbox.guide
    assert isinstance(guide, PolicyGuide)
    program = guide.policy.program(_tree_search, simulator, guide, steps, has_users_code=True)
    move = program(guide.policy.arrays, root.env, root.advice.scores, np.float32(root.advice.value))
    simulator.steps += steps
    return simulator.rows.actions(np.asarray(move))[0]


def _tree_search(
    function: PolicyFunction,
    simulator: CompiledSimulator,
    guide: PolicyGuide,
    steps: int,
    root: Board,
    scores: Any,
    value: Any,
) -> Any:
    mctx = import_extra("mctx", "games")

    def logits_of(scores: Any) -> Any:
        return jnp.maximum(jnp.log(priors_of(scores, jnp)), ILLEGAL)

    def expand(_: None, key: Any, action: Any, boards: Board) -> Any:
        mover = simulator.seat_at(boards)
        boards, step, rewards, seat = jax.vmap(simulator.transition)(boards, action)
        _, scores, values, _ = _advice(function, guide, True, step, seat, guide.blank)
        discount = jnp.where(step.last, 0.0, jnp.where(seat == mover, 1.0, -1.0))
        outputs = {"prior_logits": logits_of(scores[:, 0]), "value": jnp.where(step.last, 0, guide.unit * values)}
        return mctx.RecurrentFnOutput(reward=rewards[0, mover], discount=discount, **outputs), boards

    start = mctx.RootFnOutput(prior_logits=logits_of(scores), value=value[None], embedding=trees.rows(root, None))
    illegal = ~root.state.legal_action_mask[None]
    return mctx.gumbel_muzero_policy(None, jax.random.key(0), start, expand, steps, illegal, gumbel_scale=0.0).action
