"""Collecting as pure functions: one step of acting, and a whole rollout where the environment is compiled."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bellmax.compute.devices import spread
from bellmax.compute.keys import KeyData, next_key
from bellmax.data.experience import Rollout, TimeStep
from bellmax.envs.compiled.batch import BatchState, CompiledEnvs
from bellmax.policies.function import Decision, PolicyFunction, PolicyState


class ActingState(NamedTuple):
    """What acting passes from one step to the next."""

    policy: PolicyState
    key: KeyData


class CollectorState(NamedTuple):
    """Where collection from compiled environments stands."""

    envs: BatchState
    step: TimeStep
    mind: ActingState


def act(
    behaviour: PolicyFunction, observation: Any, mask: Any, first: Any, mind: ActingState
) -> tuple[Decision, ActingState]:
    kept, key = next_key(mind.key)
    decision, state = behaviour(observation, behaviour.model.spec.unpack(mask, jnp), first, mind.policy, key)
    return decision, ActingState(state, kept)


def collect(
    behaviour: PolicyFunction, envs: CompiledEnvs, length: int, start: CollectorState
) -> tuple[CollectorState, Rollout, Any]:
    """Returns the new place, the rollout, and the environments' first fault in it."""

    def step(place: CollectorState, _: None) -> tuple[CollectorState, Any]:
        place = place._replace(envs=place.envs._replace(members=spread(place.envs.members, axis=0)))
        place = place._replace(step=spread(place.step, axis=0))
        decision, mind = act(behaviour, place.step.observation, place.step.mask, place.step.first, place.mind)
        state, arrival = envs.transition(place.envs, decision.action)
        return CollectorState(state, arrival, mind), (decision, (arrival, mind.policy.carry))

    end, (decisions, arrivals) = jax.lax.scan(step, start, length=length)
    opening = (start.step, start.mind.policy.carry)
    steps, carry = jax.tree.map(lambda row, rest: jnp.concatenate([row[None], rest]), opening, arrivals)
    return (
        end,
        Rollout(steps, **decisions._asdict(), carry=carry, history=start.mind.policy.history),
        envs.find_fault(steps[1:]),
    )
