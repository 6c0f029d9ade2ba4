"""A task that has been solved stays solved."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Graph, GraphInstance

import bellmax as bx

pytestmark = pytest.mark.thorough


class Linked(gym.Env):
    """Pays 1 for saying whether the two marked nodes of a ring of four are linked."""

    observation_space = Graph(Box(0, 1, (1,)), Discrete(1))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        ring, self.answer = self.np_random.permutation(4), int(self.np_random.integers(2))
        nodes = np.zeros((4, 1), np.float32)
        nodes[ring[[0, 2 - self.answer]]] = 1
        self.shown = GraphInstance(nodes, np.zeros(4, int), np.stack([ring, np.roll(ring, 1)], 1))
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.answer), True, False, {}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_ppo_keeps_a_policy_whose_episodes_all_pay_alike(seed, optimized):
    env = bx.Env(Linked, sets={"observation": bx.Set(limit=4, edge_limit=4)})
    triggers = [bx.Evaluate(2_000, episodes=20)]
    run = bx.train(bx.PPO(), env, steps=30_000, seed=seed, triggers=triggers, progress=False)
    scores = [row["eval_return"] for row in run.history if "eval_return" in row]
    assert set(scores[len(scores) // 3 :]) == {1} and not run.findings
