"""An environment written for TF-Agents. Only its import line has changed."""

import numpy as np

import bellmax as bx
from bellmax.tf_agents import array_spec, py_environment
from bellmax.tf_agents import time_step as ts


class Nim(py_environment.PyEnvironment):
    """Take one to three sticks. The opponent plays perfectly, and whoever takes the last stick wins."""

    def __init__(self):
        super().__init__()
        self._random = np.random.default_rng()

    def seed(self, seed):
        self._random = np.random.default_rng(seed)

    def action_spec(self):
        return array_spec.BoundedArraySpec(shape=(), dtype=np.int32, minimum=1, maximum=3)

    def observation_spec(self):
        return {
            "sticks": array_spec.BoundedArraySpec(shape=(12,), dtype=np.int32, minimum=0, maximum=1),
            "legal_moves": array_spec.ArraySpec(shape=(3,), dtype=np.bool_),
        }

    def _observe(self):
        return {"sticks": np.eye(12, dtype=np.int32)[self._sticks], "legal_moves": np.arange(1, 4) <= self._sticks}

    def _reset(self):
        self._sticks = self._random.choice([5, 6, 7, 9, 10, 11])
        return ts.restart(self._observe())

    def _step(self, action):
        self._sticks -= action
        if self._sticks == 0:
            return ts.termination(self._observe(), reward=1.0)
        self._sticks -= self._sticks % 4 or 1
        if self._sticks == 0:
            return ts.termination(self._observe(), reward=-1.0)
        return ts.transition(self._observe(), reward=0.0)


if __name__ == "__main__":
    env = bx.Env(Nim, mask_key="legal_moves")
    run = bx.train(bx.DQN(), env, steps=5_000, num_envs=4)
    score = bx.evaluate(run.policy, env, episodes=50).returns.mean()
    print(f"mean return {score}")
    assert score == 1
