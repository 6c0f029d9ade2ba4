"""Small games whose right play is known."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv


class Matrix(ParallelEnv):
    """Both seats see the same cue and act at once. `pays(left's action, right's, cue)` gives the two rewards."""

    metadata = {"name": "matrix"}
    possible_agents = ["left", "right"]

    def __init__(self, pays, actions=2, rounds=1, cues=1, shows_seat=False):
        self.pays, self.rounds, self.cues, self.shows_seat = pays, rounds, cues, shows_seat
        self.actions = Discrete(actions) if isinstance(actions, int) else actions

    def observation_space(self, agent):
        return Box(-1, 9, (2,))

    def action_space(self, agent):
        return self.actions

    def shown(self):
        self.cue = self.rng.integers(self.cues) if self.cues else self.rng.uniform(-1, 1)
        return {agent: np.float32([self.cue, self.shows_seat and agent == "right"]) for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.rng, self.round, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.shown(), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents = self.possible_agents
        rewards = dict(zip(agents, map(float, self.pays(actions["left"], actions["right"], self.cue)), strict=True))
        self.round += 1
        self.agents = agents[:] if self.round < self.rounds else []
        return self.shown(), rewards, *(dict.fromkeys(agents, each) for each in (not self.agents, False, {}))


def roles(**options):
    return Matrix(lambda left, right, cue: [(left, right) == (0, 1)] * 2, **options)


def keep_apart(**options):
    return Matrix(lambda left, right, cue: [left != right] * 2, **options)


def follow_the_cue(**options):
    return Matrix(lambda left, right, cue: [left == right == cue] * 2, cues=2, **options)


def rock_paper_scissors(**options):
    return Matrix(lambda left, right, cue: np.multiply([0, 1, -1][(left - right) % 3], [1, -1]), actions=3, **options)


def tug_of_war(cues=2):
    """It is zero-sum. The left seat gains by saying whether the cue is positive, and the right one by denying it."""

    def pays(left, right, cue):
        return np.multiply(int(left == (cue > 0)) - int(right != (cue > 0)), [1, -1])

    return Matrix(pays, cues=cues)


class Vault(Matrix):
    """Random play never earns `prize`, which takes the action `key` from `needed` seats in all of 12 rounds.

    With `coin`, the seats also toss for a small stake, so that random play looks like a contest.
    """

    def __init__(self, key=0, prize=(1, 1), needed=2, coin=0.0, base=0.0):
        super().__init__(self.paid, actions=3, rounds=12, shows_seat=True)
        self.key, self.prize, self.needed, self.coin, self.base = key, prize, needed, coin, base

    def paid(self, left, right, cue):
        self.hits = np.equal([left, right], self.key) + (self.hits if self.round else np.zeros(2))
        if self.round < self.rounds - 1:
            return 0, 0
        opened = self.hits == self.rounds
        prize = np.array(self.prize[:: 1 if opened[0] else -1]) * (opened.sum() == self.needed)
        return prize + self.base + self.coin * self.rng.choice([-1, 1]) * np.array([1, -1])


class Script(AECEnv):
    """Each entry of `moves` is a mover and what its move pays each seat. `ante` is paid at the reset."""

    metadata = {"name": "script"}
    possible_agents = ["first", "second"]

    def __init__(self, moves, ante=(0, 0)):
        self.moves, self.ante = moves, ante

    def observation_space(self, agent):
        return Discrete(9)

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return self.count

    def reset(self, seed=None, options=None):
        self.agents, self.count, self.agent_selection = list(self.possible_agents), 0, self.moves[0][0]
        self.rewards, self._cumulative_rewards = (dict(zip(self.agents, self.ante, strict=True)) for _ in range(2))
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = dict(zip(self.agents, self.moves[self.count][1], strict=True))
        self._accumulate_rewards()
        self.count += 1
        self.terminations = dict.fromkeys(self.agents, self.count == len(self.moves))
        self.agent_selection = self.moves[self.count % len(self.moves)][0]


class Table(NamedTuple):
    """The fields of pgx's `State`, and two of the game's own."""

    current_player: Any
    order: Any
    actions: Any
    rewards: Any
    observation: Any = np.zeros(1, np.float32)
    terminated: Any = np.False_
    truncated: Any = np.False_
    legal_action_mask: Any = np.ones(2, bool)
    made: Any = np.int32(0)

    @property
    def _step_count(self):
        return self.made

    def replace(self, **fields):
        return self._replace(made=fields.pop("_step_count", self.made), **fields)


class Round(pgx.Env):
    """Players move once each, blind and in a shuffled order. `pays(actions, moves made)` goes by order of play."""

    id, version = "round", "v0"

    def __init__(self, pays, players=2):
        self.pays, self.players = pays, players

    @property
    def num_players(self):
        return self.players

    def _init(self, key):
        order = jax.random.permutation(key, self.players).astype(jnp.int32)
        blank = jnp.zeros(self.players, jnp.float32)
        return jax.tree.map(jnp.asarray, Table(current_player=order[0], order=order, actions=blank, rewards=blank))

    def _step(self, state, action, key):
        made = state.made
        actions = state.actions.at[made - 1].set(action.astype(jnp.float32))
        rewards = jnp.zeros_like(actions).at[state.order].set(jnp.float32(self.pays(actions, made)))
        mover = state.order[made % self.players]
        return state.replace(current_player=mover, actions=actions, rewards=rewards, terminated=made == self.players)

    def _observe(self, state, player_id):
        return jnp.zeros(1, jnp.float32)
