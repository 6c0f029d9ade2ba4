"""Measures what the vitals behind the findings cost, and writes the table of docs/diagnosis.md.

A machine's speed wanders by more than that, so a learner with them and one without take turns on the same rollouts.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tables import write_row

import bellmax as bx
from bellmax.learning import programs
from bellmax.runs.metrics import reward_extremes, reward_sums

PAGE = Path(__file__).resolve().parents[1] / "docs/diagnosis.md"
SECONDS = 20
WORKLOADS = {
    "PPO, CartPole": (bx.PPO(), "CartPole-v1"),
    "DQN, CartPole": (bx.DQN(warmup_steps=0), "CartPole-v1"),
    "SAC, Pendulum": (bx.SAC(warmup_steps=0), "Pendulum-v1"),
}


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def sum_rewards(samples: dict[str, np.ndarray]) -> None:
    reward_sums(samples, 0.99)
    reward_extremes(samples)


def cost(agent: Any, env: str) -> float:
    """As a share of a round of collecting and learning."""
    with bx.make_envs(env, num_envs=agent.default_num_envs) as envs:
        actor, length = bx.Actor(envs), agent.collection(envs.num_envs).length
        measuring = bx.Learner(agent, envs.spec)
        programs._shared.cache_clear()  # So that the second learner is traced without them.
        plain = bx.Learner(agent, envs.spec)
        ones = np.ones(length * envs.num_envs)
        samples = {"reward": ones, "age": ones, "return": ones[:1], "length": ones[:1], "cut": np.ones((1, 2))}

        rollout = actor.run(measuring.collect_policy, length=length)
        measuring.learn(rollout)
        with (
            mock.patch("bellmax.learning.updates.off_policy.vitals_of", return_value={}),
            mock.patch("bellmax.learning.updates.on_policy.vitals_of_trajectories", return_value={}),
            mock.patch("bellmax.learning.updates.base.Update._clipping", return_value={}),
        ):
            assert "exploration" not in plain.learn(rollout)

        rounds, end = [], time.perf_counter() + SECONDS
        while time.perf_counter() < end:
            rounds.append([])
            for order in [(measuring, plain), (plain, measuring)] * 4:  # Some vitals come once in eight rounds.
                collecting, rollout = timed(actor.run, measuring.collect_policy, length=length)
                learning = {learner: timed(learner.learn, rollout)[0] for learner in order}
                extra = learning[measuring] - learning[plain] + timed(sum_rewards, samples)[0]
                rounds[-1].append((extra, collecting + learning[plain]))
    extras, wholes = np.sum(rounds, 1).T
    return float(np.median(extras / wholes))


if __name__ == "__main__":
    for name, workload in WORKLOADS.items():
        write_row(PAGE, "cost", name, [f"{cost(*workload):.1%}"])
