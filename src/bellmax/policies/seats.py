"""Whether a policy from a game acts by its seat, and so must be told which one it plays."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bellmax.compute.precision import in_32_bits
from bellmax.data.seats import SEAT_PATH, UNKNOWN
from bellmax.errors import BellmaxError, suggest
from bellmax.maths.distributions import ILLEGAL
from bellmax.networks.things import Features
from bellmax.policies.function import PolicyFunction
from bellmax.policies.models import Legal, StochasticModel
from bellmax.policies.values import QModel

CLEAR_PREFERENCE = 0.2
"""A smaller difference between seats is taken for noise. It is a share of the widest gap between the
probabilities or values of two actions on any kept turn, or a share of half a continuous action's range.
"""


def seated(function: PolicyFunction, name: str) -> PolicyFunction:
    """The policy that plays this seat wherever it is put."""
    spec = function.model.spec
    if not spec.game:
        raise BellmaxError("This policy was not trained in a game, and so has no seats.")
    names = spec.seats if function.seat is None else (function.seat,)
    if names and name not in names:  # Not every policy file lists its seats.
        raise BellmaxError(f"This policy does not play the seat {name!r}. {suggest(name, names)}")
    return dataclasses.replace(function, seat=name)


def may_need_seat(function: PolicyFunction) -> bool:
    """A quick test that compiles nothing."""
    seats = function.preprocessor.seats
    return function.seat is None and seats is not None and bool(seats.strength > 0)


@in_32_bits
def acts_by_seat(function: PolicyFunction) -> Bool[Array, ""]:
    """Whether a seat clearly prefers another action than the policy takes without one, on any of the kept turns."""
    function = function.greedy()
    seats = function.preprocessor.seats
    assert seats is not None
    is_used = seats.probes[SEAT_PATH][:, 0] != UNKNOWN
    legal = function.model.spec.unpack(seats.probe_masks, jnp)
    unseated = seats.probes | {SEAT_PATH: jnp.full_like(seats.probes[SEAT_PATH], UNKNOWN)}
    first, state = jnp.ones_like(is_used), function.blank_state(len(is_used))
    features = [function.perceive(observation, first, state)[0] for observation in (seats.probes, unseated)]
    own, bare = (function.choose(each, legal, None, None)[1] for each in features)
    gaps = [jnp.abs(own.continuous - bare.continuous)]
    if own.discrete.size:
        table = _preferences(function, features[0], legal, is_used)
        chosen = [jnp.take_along_axis(table, each.discrete[..., None], -1)[..., 0] for each in (own, bare)]
        gaps.append(chosen[0] - chosen[1])
    return (is_used[:, None] & (jnp.concatenate(gaps, -1) > CLEAR_PREFERENCE)).any()


def _preferences(
    function: PolicyFunction, features: Features, legal: Legal, is_used: Bool[Array, " N"]
) -> Float[Array, "N D K"]:
    """How far each option lies below the best one, as a share of the widest such gap."""
    model = function.model
    if isinstance(model, QModel):
        scores = model.option_values(features, legal)
        is_legal = scores > ILLEGAL / 2
    elif isinstance(model, StochasticModel):
        scores = function.sampled().chances(features, legal)
        is_legal = scores > 0
    else:
        return function.chances(features, legal)
    below_best = scores - scores.max(-1, keepdims=True)
    widest = jnp.where(is_legal & is_used[:, None, None], -below_best, 0).max()
    return jnp.where(widest > 0, below_best / widest, 0)
