"""Recurrent PPO with an action squashed into [0, 1], then acting by hand with the policy's state."""

import gymnasium as gym
import numpy as np

import bellmax as bx


class Valve(gym.Env):
    """The wanted opening shows for one step. It has to be held for five."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted, self.time = self.np_random.uniform(0.2, 0.8), 0
        return [self.wanted], {}

    def step(self, action):
        self.time += 1
        return [0.0], -abs(action[0] - self.wanted), self.time == 5, False, {}


agent = bx.PPO(network=bx.Network(memory="lstm"), squash=True, gamma=0.5, initial_log_std=-1.5)
policy = bx.train(agent, Valve, steps=40_000).policy

env, errors = Valve(), []
for seed in range(5):
    (observation, _), state, done = env.reset(seed=seed), None, False
    while not done:
        action, state = policy.act(observation, state)
        observation, reward, done, _, _ = env.step(action)
    print(f"wanted {env.wanted:.2f}, and four steps later chose {action[0]:.2f}")
    errors.append(-reward)
assert np.mean(errors) < 0.05
