"""An off-policy agent that reads a cost from info, written in this one file from public names alone."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest

import bellmax as bx
from bellmax.agents import Exploration, OffPolicyAgent, QModel


class ThriftyDQN(OffPolicyAgent):
    """Learns the value of the reward less the cost times a price."""

    price: float = 0.0

    def objection(self, spec):
        return None if "cost" in spec.info else 'It needs Env(info=("cost",))'

    def init(self, spec, key):
        model = QModel(self.network, spec, key)
        return {"online": self.trainable(model), "target": model}

    def model(self, state):
        return state["online"].model

    def exploration(self, clock):
        return Exploration(epsilon=jnp.float32(0.3))

    def update(self, state, batch, clock, key):
        later = state["target"](batch.next_inputs, batch.next_legal)
        target = batch.reward - self.price * batch.info["cost"] + batch.discount * later.of(later.best())

        def loss(model):
            errors = target - model(batch.inputs, batch.legal).of(batch.action.discrete)
            return batch.mean(errors**2), errors

        online, errors = self.descend(state["online"], loss, clock)
        state = {"online": online, "target": self.follow(state["target"], online.model, clock)}
        return state, {"cost": batch.mean(batch.fields["info/cost"])}, errors


class Toll(gym.Env):
    """The fast road pays 1 at once and the slow one 0.5. The fast one's toll of 1 comes on the next step."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.road = None
        return 0, {}

    def step(self, action):
        if self.road is None:
            self.road = int(action)
            return 1 + self.road, 0.5 + 0.5 * self.road, False, False, {"cost": 0}
        return 0, 0.0, True, False, {"cost": self.road}


class CompiledToll(bx.CompiledEnv):
    observation_space, action_space = Toll.observation_space, Toll.action_space

    def reset(self, key):
        return jnp.int32(0), 0

    def step(self, place, action, key):
        is_start = place == 0
        after = jnp.where(is_start, 1 + action, 0)
        return after, after, is_start * (0.5 + 0.5 * action), ~is_start, False, {"cost": place == 2}


def agent(price):
    settings = {"gamma": 0.9, "n_step": 2, "warmup_steps": 100, "learning_rate": 0.01, "target_rate": 0.1}
    return ThriftyDQN(price=price, network=bx.Network(hidden=(16,)), **settings)


def assert_learned(policy, price):
    np.testing.assert_allclose(policy.values(0), [0.5, 1 - 0.9 * price], atol=0.1)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("env", "options", "price"),
    [
        (CompiledToll, {}, 2.0),
        (Toll, {}, 0.2),
        (Toll, {"workers": 2, "num_envs": 2, "replay": bx.Replay(capacity=2_000, prioritized=True, host=True)}, 2.0),
        (lambda: gym.vector.SyncVectorEnv([Toll] * 2), {}, 2.0),
    ],
    ids=["compiled", "python", "workers", "vector"],
)
def test_it_learns_the_priced_values(env, options, price):
    run = bx.train(agent(price), bx.Env(env, info=("cost",)), steps=1_000, progress=False, **options)
    assert_learned(run.policy, price)
    assert 0 < run.metrics["cost"] < 0.5 and 0 < run.metrics["info_sum/cost"] < 1


@pytest.mark.thorough
def test_it_learns_them_from_a_dataset_and_refuses_one_without_the_cost():
    for folder, info in (("with", ("cost",)), ("without", ())):
        envs = bx.make_envs(bx.Env(Toll, info=info))
        with bx.DatasetWriter(folder, envs.spec) as writer:
            writer(bx.Actor(envs).run(bx.Learner(bx.DQN(), envs.spec).collect_policy, length=300))
    assert_learned(bx.train(agent(2.0), dataset="with", steps=1_000, progress=False).policy, 2.0)
    with pytest.raises(bx.BellmaxError, match="It needs Env"):
        bx.train(agent(2.0), bx.Env(Toll, info=("cost",)), dataset="without", steps=1)
