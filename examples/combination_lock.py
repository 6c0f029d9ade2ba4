"""Goals: open a lock whose code is new in every episode. Chance hardly ever finds one of the 7,776."""

import gymnasium as gym
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

import bellmax as bx

DIALS, DIGITS = 5, 6


class Lock(gym.Env):
    """Each step turns one dial up or down."""

    observation_space = Dict({key: MultiDiscrete([DIGITS] * DIALS) for key in ("achieved_goal", "desired_goal")})
    action_space = Discrete(2 * DIALS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dials, self.code = self.np_random.integers(DIGITS, size=(2, DIALS))
        self.turns = 0
        return {"achieved_goal": self.dials, "desired_goal": self.code}, {}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all()

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if self.compute_terminated(achieved_goal, desired_goal, info) else -1.0

    def step(self, action):
        dial, up = divmod(action, 2)
        self.dials[dial] = (self.dials[dial] + (1 if up else -1)) % DIGITS
        self.turns += 1
        goals = self.dials, self.code, {}
        observation = {"achieved_goal": self.dials, "desired_goal": self.code}
        return observation, self.compute_reward(*goals), self.compute_terminated(*goals), self.turns == 25, {}


if __name__ == "__main__":
    policy = bx.train(bx.DQN(), Lock, steps=60_000, replay=bx.Replay(hindsight=True)).policy
    opened = (bx.evaluate(policy, Lock, episodes=100).lengths < 25).mean()
    print(f"It opens {opened:.0%} of the locks.")
    assert opened > 0.8
