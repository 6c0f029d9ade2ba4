"""From a plant's PID controller to a policy that earns more within a limit, and on to an exported program."""

from pathlib import Path

import gymnasium as gym
import jax
import numpy as np

import bellmax as bx


class Oven(gym.Env):
    """A tunnel oven bakes faster when it is hotter, but above 240 °C the batch is scorched.

    The action is the burner's power in kilowatts. The load on the belt drifts, and takes heat with it.
    """

    observation_space = gym.spaces.Box(0, 400, (2,))  # the temperature in °C, and the load in kg
    action_space = gym.spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.celsius, self.load, self.minute = self.np_random.uniform(215, 225), self.np_random.uniform(80, 120), 0
        return self.observe(), {}

    def observe(self):
        return np.float32([self.celsius, self.load])

    def step(self, action):
        power = float(action[0])
        self.celsius += 0.3 * (power - 0.15 * (self.celsius - 20) - 0.2 * self.load) + self.np_random.normal(0, 1)
        self.load += 0.1 * (100 - self.load) + self.np_random.normal(0, 5)
        self.minute += 1
        euros = 0.1 * (self.celsius - 180) - 0.02 * power
        return self.observe(), euros, False, self.minute == 60, {"scorched": self.celsius > 240}


class PID:
    """The controller in use today. It holds a cautious 220 °C, because it does not look at the load."""

    def reset(self):
        self.integral = 0.0

    def __call__(self, observation):
        error = 220 - observation[0]
        self.integral += 0.1 * error
        return np.clip([50 + 2 * error + self.integral], 0, 100)


oven = bx.Env(Oven, constraints={"scorched": bx.Constraint(per_step=0.01)})
run = bx.train(bx.PPO(), oven, steps=200_000, start_from=PID())

result = bx.compare({"policy": run.policy, "PID": PID()}, oven, episodes=300)
print(result)
assert run.meets_limits and result.difference("policy", "PID").low > 0
assert result.evaluations["policy"].cost("scorched").low <= 0.01

# The policy needs the PID no more, and its export needs no Bellmax.
run.policy.export("oven.stablehlo")
program = jax.export.deserialize(bytearray(Path("oven.stablehlo").read_bytes()))
print("At 235 °C with 110 kg, burn", program.call({"observation": np.float32([[235, 110]])})["action"][0, 0], "kW.")
