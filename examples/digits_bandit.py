"""scikit-learn's handwritten digits as a contextual bandit: name the digit, and learn only whether that was right."""

import gymnasium as gym
from sklearn.datasets import load_digits

import bellmax as bx

IMAGES, DIGITS = load_digits(return_X_y=True)
SEEN, UNSEEN = range(1500), range(1500, len(DIGITS))


class Digits(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (64,))
    action_space = gym.spaces.Discrete(10)

    def __init__(self, rows):
        self.rows = rows

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.np_random.integers(self.rows.start, self.rows.stop)
        return IMAGES[self.row] / 16, {}

    def step(self, action):
        return IMAGES[self.row] / 16, float(action == DIGITS[self.row]), True, False, {"best_reward": 1.0}


for agent in (bx.LinUCB(), bx.LinearThompson()):
    run = bx.train(agent, bx.Env(Digits, args={"rows": SEEN}, info=("best_reward",)), steps=3_000)
    accuracy = bx.evaluate(run.policy, lambda: Digits(UNSEEN), episodes=500, num_envs=50).returns.mean()
    print(f"{type(agent).__name__}: total regret {run.metrics['total_regret']:.0f}, unseen digits {accuracy:.0%} right")
    assert accuracy > 0.7  # Guessing gets a tenth.
