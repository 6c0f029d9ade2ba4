"""Two masked choices among 65,536, the user's own network, and a policy saved and exported on a trigger."""

import tempfile

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np

import bellmax as bx

NODES = 65_536


class Routing(gym.Env):
    """Each of two packets can go to four nodes, which depend on the request. The first of them is right."""

    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.MultiDiscrete([NODES, NODES])
    reachable = np.random.default_rng(0).choice(NODES, (2, 2, 4), replace=False)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.request = self.np_random.integers(2)
        return self.request, {}

    def action_masks(self):
        return [np.isin(np.arange(NODES), nodes) for nodes in self.reachable[self.request]]

    def step(self, action):
        return self.request, np.mean(action == self.reachable[self.request, :, 0]), True, False, {}


def torso(spec, key):
    return eqx.nn.MLP(spec.shape[0], 16, width_size=16, depth=1, final_activation=jax.nn.tanh, key=key)


network = bx.Network(torso=torso)
agent = bx.PPO(network=network, learning_rate=0.02, rollout_steps=32, epochs=2, batch_size=64)
with tempfile.TemporaryDirectory() as folder:
    run = bx.train(agent, Routing, steps=512, num_envs=4, run_dir=folder, triggers=[bx.Export(every=256)])
    policy = bx.load_policy(f"{folder}/exports/{run.steps}.policy", network=network)

score = bx.evaluate(policy, Routing).returns.mean()
print("the loaded policy scores", score)
assert score == 1
