"""A pgx game as a compiled environment that shows the view of whoever is to move."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from bellmax.data.declarations import MASK_KEY
from bellmax.envs.compiled.protocol import CompiledEnv


class Pgx(CompiledEnv):
    """Its observations are laid out as in PettingZoo's classic games, so that a policy can pass between the two."""

    def __init__(self, game: Any) -> None:
        self.game = game
        self.players: int = game.num_players
        self.is_symmetric = type(game).__module__.startswith("pgx.")
        """pgx's own games are written for one policy that plays every seat from the observation alone."""
        shapes = jax.eval_shape(game.init, jax.random.key(0))
        shape = shapes.observation.shape
        is_flags = shapes.observation.dtype == bool
        board = spaces.Box(0, 1, shape, np.int8) if is_flags else spaces.Box(-np.inf, np.inf, shape)
        mask = spaces.Box(0, 1, shapes.legal_action_mask.shape, np.int8)
        self.observation_space = spaces.Dict({"observation": board, MASK_KEY: mask})
        self.action_space = spaces.Discrete(shapes.legal_action_mask.size)

    def reset(self, key: Any) -> tuple[Any, Any]:
        state = self.game.init(key)
        return state, _shown(state)

    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, Any, Any, Any, Any]:
        after = self.game.step(state, action.astype(jnp.int32), key)
        after = jax.tree.map(lambda old, new: jnp.asarray(new, jnp.result_type(old)), state, after)
        return after, _shown(after), after.rewards[state.current_player], after.terminated, after.truncated


def _shown(state: Any) -> dict[str, Any]:
    return {"observation": state.observation, MASK_KEY: state.legal_action_mask}
