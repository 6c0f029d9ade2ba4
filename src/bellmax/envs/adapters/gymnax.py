"""A gymnax environment as a compiled one."""

from typing import Any

import gymnax
import jax
import jax.numpy as jnp

from bellmax.envs.adapters.base import gymnasium_space
from bellmax.envs.compiled_env import CompiledEnv
from bellmax.errors import BellmaxError, suggest


class Gymnax(CompiledEnv):
    """Calls `step_env`, because gymnax's `step` drops the final observation and treats time limits as terminal."""

    def __init__(self, name: str, **args: Any) -> None:
        if name not in gymnax.registered_envs:
            raise BellmaxError(f"gymnax has no environment {name!r}. {suggest(name, gymnax.registered_envs)}")
        settings = {key: args.pop(key) for key in list(args) if hasattr(gymnax.make(name)[1], key)}
        self.env, params = gymnax.make(name, **args)
        self.params = params.replace(**settings)
        self.observation_space = gymnasium_space(self.env.observation_space(self.params))
        self.action_space = gymnasium_space(self.env.action_space(self.params))

    def reset(self, key: Any) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation

    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, ...]:
        observation, after, reward, done, info = self.env.step_env(key, state, action, self.params)
        endless = self.params.replace(max_steps_in_episode=2**31 - 1)
        terminated = done & self.env.step_env(key, state, action, endless)[3]  # XLA shares the common work.
        if hasattr(self.env, "is_truncated"):  # From version 1 on, `done` leaves the time limit out.
            done |= self.env.is_truncated(after, self.params)
        after = jax.tree.map(
            lambda old, new: jnp.asarray(new, jnp.result_type(old)).reshape(jnp.shape(old)), state, after
        )
        info = {name: info[name] for name in info if name != "discount"}  # It is 0 at a time limit too.
        return after, observation, jnp.squeeze(reward), jnp.squeeze(terminated), jnp.squeeze(done & ~terminated), info
