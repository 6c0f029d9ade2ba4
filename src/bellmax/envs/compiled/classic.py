"""Gymnasium's CartPole-v1 and Pendulum-v1 as compiled environments, with the same constants."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bellmax.data.naming import stored_as
from bellmax.envs.compiled_env import CompiledEnv


@stored_as("physics", "time")
class PhysicalState(NamedTuple):
    physics: Float[Array, " N"]
    time: Int[Array, ""]


class CartPole(CompiledEnv):
    """Balance a pole on a cart (Barto, Sutton and Anderson 1983) for 500 steps."""

    _MAX_ANGLE = np.deg2rad(12)
    _HIGH = np.array([4.8, np.inf, 2 * _MAX_ANGLE, np.inf], np.float32)
    observation_space = Box(-_HIGH, _HIGH)
    action_space = Discrete(2)

    def reset(self, key: PRNGKeyArray) -> tuple[PhysicalState, Array]:
        physics = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return PhysicalState(physics, jnp.int32(0)), physics

    def step(
        self, state: PhysicalState, action: Array, key: PRNGKeyArray
    ) -> tuple[PhysicalState, Array, float, Array, Array]:
        gravity, pole_mass, total_mass, half_length, seconds = 9.8, 0.1, 1.1, 0.5, 0.02
        _, speed, angle, spin = state.physics
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (jnp.where(action == 1, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin) / total_mass
        spin_rate = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / total_mass))
        acceleration = push - pole_mass * half_length * spin_rate * cos / total_mass
        physics = state.physics + seconds * jnp.stack([speed, acceleration, spin, spin_rate])
        fallen = (jnp.abs(physics[0]) > 2.4) | (jnp.abs(physics[2]) > self._MAX_ANGLE)
        return PhysicalState(physics, state.time + 1), physics, 1.0, fallen, state.time + 1 >= 500


class Pendulum(CompiledEnv):
    """Swing a pendulum up and hold it there, for 200 steps."""

    observation_space = Box(np.array([-1, -1, -8], np.float32), np.array([1, 1, 8], np.float32))
    action_space = Box(-2, 2, (1,))

    def reset(self, key: PRNGKeyArray) -> tuple[PhysicalState, Array]:
        physics = jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([jnp.pi, 1])
        return PhysicalState(physics, jnp.int32(0)), self._observe(physics)

    def step(
        self, state: PhysicalState, action: Array, key: PRNGKeyArray
    ) -> tuple[PhysicalState, Array, Array, bool, Array]:
        gravity, seconds = 10.0, 0.05
        (angle, spin), torque = state.physics, jnp.clip(action[0], -2, 2)
        from_upright = (angle + jnp.pi) % (2 * jnp.pi) - jnp.pi
        cost = from_upright**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(spin + seconds * (1.5 * gravity * jnp.sin(angle) + 3 * torque), -8, 8)
        physics = jnp.stack([angle + seconds * spin, spin])
        return PhysicalState(physics, state.time + 1), self._observe(physics), -cost, False, state.time + 1 >= 200

    def _observe(self, physics: Array) -> Array:
        return jnp.stack([jnp.cos(physics[0]), jnp.sin(physics[0]), physics[1]])
