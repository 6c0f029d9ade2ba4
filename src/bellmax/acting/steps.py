"""Collecting as pure functions: one step of acting, and a whole rollout where the environment is compiled."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.agents.base import NO_BUDGET
from bellmax.compute import trees
from bellmax.compute.devices import spread
from bellmax.compute.keys import KeyData, held_key, next_key
from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.naming import stored_as
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.policies.function import Decision, PolicyFunction, PolicyState


@stored_as("policy", "key")
class ActingState(NamedTuple):
    """The state that acting passes from one step to the next."""

    policy: PolicyState
    key: KeyData
    """One key for the batch, or one for each row where each episode has its own seed."""


class CollectorState(NamedTuple):
    """The state of a collector of compiled environments."""

    envs: Any
    step: TimeStep
    acting: ActingState
    own: Any = None
    """Any further state that a feature's collector keeps."""
    budget: Any = np.int32(NO_BUDGET)
    """The number of real transitions that may still be collected."""


def act(
    function: PolicyFunction, observation: Any, mask: Any, first: Any, state: ActingState
) -> tuple[Decision, ActingState]:
    if state.key.ndim > 1:
        return jax.vmap(functools.partial(_act_alone, function))((observation, mask, first), state)
    kept, key = next_key(state.key)
    if function.exploration is not None and function.exploration.longest_hold is not None:
        key = held_key(state.key, function.exploration.longest_hold)
    spec = function.model.spec
    observation = spec.joins(observation, jnp)
    legal = spec.inputs.fitted_to(observation, batch=1).unpack(mask, jnp)
    decision, policy_state = function(observation, legal, first, state.policy, key)
    return decision, ActingState(policy_state, kept)


def _act_alone(function: PolicyFunction, inputs: Any, state: ActingState) -> tuple[Decision, ActingState]:
    observation, mask, first, memory = trees.rows((*inputs, state.policy), None)
    decision, after = act(function, observation, mask, first, ActingState(memory, state.key))
    return trees.rows(decision, 0), after._replace(policy=trees.rows(after.policy, 0))


def collect(
    function: PolicyFunction, envs: CompiledEnvs, length: int, start: CollectorState
) -> tuple[CollectorState, Rollout, Any]:
    """Returns the new state, the rollout, and the environments' first fault in it."""

    def step(state: CollectorState, _: None) -> tuple[CollectorState, Any]:
        batch = state.envs._replace(members=spread(state.envs.members, axis=0))
        now = spread(state.step, axis=0)
        decision, acting = act(function, now.observation, now.mask, now.first, state.acting)
        batch, arrival = envs.transition_if(state.budget > 0, batch, decision.action)
        budget = state.budget - (~arrival.first).sum(dtype=jnp.int32)
        return CollectorState(batch, arrival, acting, budget=budget), (decision, (arrival, acting.policy.carry))

    end, (decisions, arrivals) = jax.lax.scan(step, start, length=length)
    opening = (start.step, start.acting.policy.carry)
    steps, carry = jax.tree.map(lambda row, rest: jnp.concatenate([row[None], rest]), opening, arrivals)
    rollout = Rollout(steps, **decisions._asdict(), carry=carry, history=start.acting.policy.history)
    return end, rollout, envs.find_fault(steps[1:])


def adapted_state(old: PolicyState, blank: PolicyState) -> PolicyState:
    """Returns the state for another policy, which keeps the parts of the old one that fit."""
    carry = {name: _kept_if_fits(old.carry.get(name), zeros) for name, zeros in blank.carry.items()}
    return PolicyState(_kept_if_fits(old.history, blank.history), carry, _kept_if_fits(old.noise, blank.noise))


def _kept_if_fits(old: Any, blank: Any) -> Any:
    old_leaves = jax.tree.leaves(old)
    leaves, structure = jax.tree.flatten(blank)
    fits = list(map(np.shape, old_leaves)) == list(map(np.shape, leaves))
    return jax.tree.unflatten(structure, old_leaves) if fits else blank
