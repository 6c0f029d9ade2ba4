"""Three bandit tasks. As a script: the regret of TF-Agents' agents on one, for each seed, as JSON.

The wheel and the linear task have the constants of TF-Agents' own examples.
"""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

NOISE = 0.01


class Task(NamedTuple):
    draw: Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]
    """So many contexts, and each arm's mean reward in them."""
    batch: int
    """Decisions between rounds of learning."""
    steps: int


def wheel(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    angle, radius = rng.uniform(0, 2 * np.pi, count), np.sqrt(rng.random(count))
    means = np.tile([1.2, 1, 1, 1, 1], (count, 1))
    outer = np.flatnonzero(radius > 0.8)
    means[outer, 1 + (angle[outer] // (np.pi / 2)).astype(int)] = 50
    return radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1), means


def linear(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    contexts = rng.integers(-10, 10, (count, 15))
    return contexts, contexts @ (np.arange(15)[:, None] + np.arange(5))


def digits(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = _digits()
    drawn = rng.integers(len(labels), size=count)
    return images[drawn] / 16, np.eye(10)[labels[drawn]]


@functools.cache
def _digits() -> Any:
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


TASKS = {"wheel": Task(wheel, 64, 12_800), "linear": Task(linear, 16, 4_800), "digits": Task(digits, 16, 4_800)}
ALPHAS = (0.1, 1.0, 10.0)


def their_agent(name: str, alpha: float, features: int, arms: int) -> Any:
    import tensorflow as tf
    from tf_agents.bandits.agents import lin_ucb_agent, linear_thompson_sampling_agent, neural_epsilon_greedy_agent
    from tf_agents.networks import q_network
    from tf_agents.specs import tensor_spec
    from tf_agents.trajectories import time_step

    observation = tensor_spec.TensorSpec((features,), tf.float32)
    specs = time_step.time_step_spec(observation), tensor_spec.BoundedTensorSpec((), tf.int32, 0, arms - 1)
    if name == "LinUCB":
        return lin_ucb_agent.LinearUCBAgent(*specs, alpha=alpha)
    if name == "LinearThompson":
        return linear_thompson_sampling_agent.LinearThompsonSamplingAgent(*specs, alpha=alpha)
    network = q_network.QNetwork(observation, specs[1], fc_layer_params=(50, 50, 50))
    optimizer = tf.compat.v1.train.AdamOptimizer(1e-3)
    return neural_epsilon_greedy_agent.NeuralEpsilonGreedyAgent(*specs, network, optimizer, epsilon=0.05)


def their_regrets(name: str, alpha: float, task: Task, seeds: list[int]) -> list[float]:
    import tensorflow as tf
    from tf_agents.trajectories import time_step, trajectory

    regrets = []
    for seed in seeds:
        tf.keras.utils.set_random_seed(seed)
        rng = np.random.default_rng(seed)
        contexts, means = task.draw(rng, task.steps)
        paid = means + NOISE * rng.normal(size=(task.steps, 1))
        agent = their_agent(name, alpha, contexts.shape[1], means.shape[1])
        agent.initialize()

        @tf.function
        def one_round(seen: Any, rewards: Any, agent: Any = agent) -> Any:
            step = time_step.restart(seen, task.batch)
            decision = agent.collect_policy.action(step)
            outcome = time_step.termination(seen, tf.gather(rewards, decision.action, batch_dims=1))
            experience = trajectory.from_transition(step, decision, outcome)
            agent.train(tf.nest.map_structure(lambda part: part[:, None], experience))
            return decision.action

        rounds = (np.split(np.float32(each), task.steps // task.batch) for each in (contexts, paid))
        arms = np.concatenate([one_round(*pair) for pair in zip(*rounds, strict=True)])
        regrets.append(float((means.max(1) - means[np.arange(task.steps), arms]).sum()))
    return regrets


if __name__ == "__main__":
    task, seeds = TASKS[sys.argv[1]], list(map(int, sys.argv[2:]))
    tried = {"LinUCB": ALPHAS, "LinearThompson": ALPHAS, "NeuralBandit": (0.0,)}
    best = {name: min((their_regrets(name, each, task, seeds) for each in tried[name]), key=sum) for name in tried}
    print(json.dumps(best))
