"""Compiled programs are shared within a process, and that never changes a result."""

import json
import random
import subprocess
import sys

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import runner

import bellmax as bx
from bellmax.agents import OffPolicyAgent, QModel
from bellmax.envs import CartPole

GLOBALS = {"gain": 1.0}
PROBES = np.random.default_rng(0).normal(0, 0.05, (6, 4)).astype(np.float32)
SHORT = {"rollout_steps": 8, "epochs": 1, "batch_size": 8}


class Encoder(eqx.Module):
    def __init__(self, spec, key):
        pass

    def __call__(self, x):
        return GLOBALS["gain"] * x


class OwnModel(QModel):
    def values(self, features, legal):
        return super().values(features._replace(pooled=GLOBALS["gain"] * features.pooled), legal)


class OwnAgent(OffPolicyAgent):
    def init(self, spec, key):
        return self.trainable(OwnModel(self.network, spec, key))

    def model(self, state):
        return state.model

    def update(self, state, batch, clock, key):
        return state, {}, batch.reward


class Windy(bx.CompiledEnv):
    observation_space, action_space = Box(-9, 9, (4,)), Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(4)

    def step(self, state, action, key):
        gusts = GLOBALS["gain"] * np.arange(3_000.0)  # large enough for a printed program to abbreviate
        return state + 1, jnp.asarray(gusts)[1_500 + state] * jnp.ones(4) / 1e4, 1.0 * action, False, state == 4


def trained(agent, env, gain=1.0, **options):
    """Numbers from training, acting, evaluating, exporting and loading."""
    GLOBALS["gain"] = gain
    triggers = [bx.Evaluate(32, episodes=2, max_episode_steps=30)]
    run = bx.train(agent, env, steps=32, num_envs=2, triggers=triggers, progress=False, **options)
    policies = [run.policy]
    if not isinstance(agent, OwnAgent):
        run.policy.save("p.policy")
        policies.append(bx.load_policy("p.policy", network=agent.network))
    run.policy.export("p.stablehlo")
    ask = "probabilities" if isinstance(agent, bx.PPO) else "values"
    return {
        "metrics": [run.metrics.get(name) for name in ("eval_return", "value_loss")],
        "answers": [getattr(policy, ask)(PROBES[0]).tolist() for policy in policies],
        "actions": run.policy.act_batch(PROBES)[0].tolist(),
        "returns": bx.evaluate(run.policy, env, episodes=2, max_episode_steps=30).returns.tolist(),
        "exported": runner("p.stablehlo")[0]({"observation": PROBES})["action"].tolist(),
    }


def from_a_table(labels):
    rows = [{"x": number, "offer": labels[number % 2], "paid": number % 2} for number in range(20)]
    log = bx.Log(rows, action="offer", reward="paid")
    policy, learner = bx.train(bx.LinUCB(), dataset=log, progress=False).policy, bx.Learner(bx.LinUCB(), log.spec)
    policy.save("p.policy")
    return [repr(each.spec.table.actions) for each in (policy, bx.load_policy("p.policy"), learner.collect_policy)]


def ppo(**settings):
    return bx.PPO(network=bx.Network(hidden=(4,), **settings.pop("network", {})), **SHORT, **settings)


ENCODED = ppo(network={"encoders": {"observation": Encoder}})
OWN = OwnAgent(network=bx.Network(hidden=(4,)), warmup_steps=8)
RUNS = {
    "encoder": lambda: trained(ENCODED, "CartPole-v1"),
    "encoder, another global": lambda: trained(ENCODED, "CartPole-v1", gain=-3.0),
    "model": lambda: trained(OWN, "CartPole-v1", replay=bx.Replay(capacity=50)),
    "model, another global": lambda: trained(OWN, "CartPole-v1", gain=-3.0, replay=bx.Replay(capacity=50)),
    "environment": lambda: trained(ppo(), Windy),
    "environment, another global": lambda: trained(ppo(), Windy, gain=-3.0),
    "built in": lambda: trained(ppo(), CartPole),
    "built in, other numbers": lambda: trained(ppo(gamma=0.5, learning_rate=0.1, reward_scale=3), CartPole),
    "integers": lambda: from_a_table((0, 1)),
    "truth values": lambda: from_a_table((False, True)),
    "floats": lambda: from_a_table((0.0, 1.0)),
}


def test_a_policy_runs_the_code_of_its_own_run():
    with bx.make_envs("CartPole-v1") as envs:
        answers = []
        for GLOBALS["gain"] in (1.0, -1.0):
            learner = bx.Learner(
                ppo(network={"encoders": {"observation": Encoder}}, normalize_observations=False), envs.spec
            )
            answers.append(learner.policy.probabilities(GLOBALS["gain"] * np.ones(4)))
    np.testing.assert_array_equal(*answers)


def test_labels_that_compare_equal_keep_their_types():
    for labels in ((0, 1), (False, True), (0.0, 1.0)):
        assert from_a_table(labels) == [repr(labels)] * 3


@pytest.mark.thorough
@pytest.mark.long
def test_in_any_order_each_run_gives_what_it_gives_in_a_fresh_process():
    def fresh(name):
        return json.loads(subprocess.check_output([sys.executable, __file__, name]))

    expected = {name: fresh(name) for name in RUNS}
    assert len(set(map(json.dumps, expected.values()))) == len(RUNS)
    for name in random.Random(0).sample(2 * list(RUNS), 2 * len(RUNS)):
        assert RUNS[name]() == expected[name], name


if __name__ == "__main__":
    print(json.dumps(RUNS[sys.argv[1]]()))
