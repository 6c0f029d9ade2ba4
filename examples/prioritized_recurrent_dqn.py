"""Recurrent DQN with prioritized replay: ten observation keys, an encoder for each, seven environments."""

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp

import bellmax as bx

SENSORS = {f"sensor{number}": gym.spaces.Box(-2, 2, (8, 3 + number)) for number in range(10)}


class Plant(gym.Env):
    """One sensor flickers up or down as an episode starts. Three steps later, say which way it went."""

    observation_space = gym.spaces.Dict(SENSORS)
    action_space = gym.spaces.Discrete(2)

    def observe(self):
        readings = {name: self.np_random.normal(0, 0.1, space.shape) for name, space in SENSORS.items()}
        readings["sensor4"] += (self.time == 0) * (1 if self.went_up else -1)
        return readings

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.went_up = 0, self.np_random.integers(2)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(self.time == 4 and action == self.went_up), self.time == 4, False, {}


class WindowEncoder(eqx.Module):
    """Averages a window of readings over time, and mixes its channels."""

    mix: eqx.nn.Linear

    def __init__(self, spec, key):
        self.mix = eqx.nn.Linear(spec.shape[1], 4, key=key)

    def __call__(self, window):
        return jax.nn.tanh(self.mix(jnp.mean(window, axis=0)))


network = bx.Network(hidden=(64,), memory="lstm", memory_size=32, encoders=dict.fromkeys(SENSORS, WindowEncoder))
agent = bx.DQN(network=network, sequence_length=8, batch_size=128)
replay = bx.Replay(capacity=10_000, prioritized=True)

if __name__ == "__main__":
    run = bx.train(agent, Plant, steps=8_000, num_envs=7, workers=2, replay=replay)
    score = bx.evaluate(run.policy, Plant, episodes=100).returns.mean()
    print(f"right in {score:.0%} of episodes; without memory it would be half")
    assert score > 0.95
