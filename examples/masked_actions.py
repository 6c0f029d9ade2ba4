"""Two masked choices among 65,536, the user's own network, and a policy saved and exported on a trigger."""

import tempfile

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np

import bellmax as bx


class Routing(gym.Env):
    """Send two packets to different nodes that are up. A node pays its capacity less its load."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.observation_space = gym.spaces.Box(0, 1, (nodes, 2))
        self.action_space = gym.spaces.MultiDiscrete([nodes, nodes])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.table = self.np_random.random((self.nodes, 2), np.float32)
        self.up = (self.np_random.random(self.nodes) < 0.5) | (np.arange(self.nodes) < 2)
        return self.table, {}

    def action_masks(self):
        return self.up

    def step(self, action):
        assert self.up[action].all() and action[0] != action[1]
        return self.table, np.mean(self.table[action] @ [1, -1]), True, False, {}


def routing(nodes):
    choices = {"action": bx.Choice(among="observation", distinct=True)}
    return bx.Env(Routing, args={"nodes": nodes}, sets={"observation": bx.Set()}, choices=choices)


def node(spec, key):
    return eqx.nn.MLP(spec.shape[0], 16, width_size=16, depth=1, activation=jax.nn.tanh, key=key)


network = bx.Network(encoders={"observation": node})
agent = bx.PPO(network=network, rollout_steps=64)
with tempfile.TemporaryDirectory() as folder:
    run = bx.train(agent, routing(12), steps=3_072, run_dir=folder, triggers=[bx.Export(every=3_072)])
    policy = bx.load_policy(f"{folder}/exports/{run.steps}.policy", network=network)

score = bx.evaluate(policy, routing(65_536), episodes=4, num_envs=1).returns.mean()
print(f"Trained on 12 nodes, the loaded policy scores {score:.3f} of 1 among 65,536.")
assert score > 0.9
