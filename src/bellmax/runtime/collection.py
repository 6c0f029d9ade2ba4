"""Collecting as pure functions: one step of acting, and a whole rollout where the environment is compiled."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bellmax import backend
from bellmax.backend import KeyData
from bellmax.envs.compiled import BatchState, CompiledEnvs
from bellmax.experience import Rollout, TimeStep
from bellmax.policies.behaviour import Behaviour, Decision, PolicyState
from bellmax.sharding import spread


class Mind(NamedTuple):
    """What acting passes from one step to the next."""

    policy: PolicyState
    key: KeyData


class Place(NamedTuple):
    """Where collection from compiled environments stands."""

    envs: BatchState
    step: TimeStep
    mind: Mind


def act(behaviour: Behaviour, observation: Any, mask: Any, first: Any, mind: Mind) -> tuple[Decision, Mind]:
    kept, key = backend.next_key(mind.key)
    decision, state = behaviour(observation, behaviour.model.spec.unpack(mask, jnp), first, mind.policy, key)
    return decision, Mind(state, kept)


def collect(behaviour: Behaviour, envs: CompiledEnvs, length: int, start: Place) -> tuple[Place, Rollout, Any]:
    """Returns the new place, the rollout, and the environments' first fault in it."""

    def step(place: Place, _: None) -> tuple[Place, Any]:
        place = place._replace(envs=place.envs._replace(members=spread(place.envs.members, axis=0)))
        place = place._replace(step=spread(place.step, axis=0))
        decision, mind = act(behaviour, place.step.observation, place.step.mask, place.step.first, place.mind)
        state, arrival = envs.transition(place.envs, decision.action)
        return Place(state, arrival, mind), (decision, (arrival, mind.policy.carry))

    end, (decisions, arrivals) = jax.lax.scan(step, start, length=length)
    opening = (start.step, start.mind.policy.carry)
    steps, carry = jax.tree.map(lambda row, rest: jnp.concatenate([row[None], rest]), opening, arrivals)
    return (
        end,
        Rollout(steps, **decisions._asdict(), carry=carry, history=start.mind.policy.history),
        envs.find_fault(steps[1:]),
    )
