"""A model's call in training mode, with a key and state."""

import functools

import equinox as eqx
import jax
import numpy as np
import pytest
from environments import Counter
from helpers import assert_same, learner_and_actor, runner, saved
from numpy.testing import assert_allclose
from tasks import Quiz

import bellmax as bx
from bellmax.networks.custom import Custom, in_training
from bellmax.networks.trunk import Inputs


def batch_norm(spec=None, key=None):
    return eqx.nn.BatchNorm(1, axis_name="batch", mode="ema")


def test_dropout_follows_the_key_in_training_and_is_off_otherwise():
    network = bx.Network(torso=lambda spec, key: eqx.nn.Dropout(0.25))
    model = learner_and_actor(bx.DQN(network=network, dueling=False), Counter)[0].policy._engine.function.model
    inputs = Inputs(np.ones((1, 2000, 1), np.float32), np.ones((1, 2000), bool), {})

    def twice(model):
        return [model(inputs, None).scores[0, :, 0, 0] for _ in range(2)]

    usual = np.asarray(twice(model))
    first, again, other = (np.asarray(in_training(model, jax.random.key(seed), twice)[0]) for seed in (0, 0, 1))
    assert usual.all() and (first == again).all()
    assert_allclose(first[first != 0], usual[0, 0] / 0.75, rtol=1e-5)
    for one, another in ((first[0], first[1]), (first[0], other[0])):
        assert np.mean((one == 0) & (another == 0)) == pytest.approx(0.25**2, abs=0.02)


def test_a_call_in_training_leaves_its_statistics_in_the_model():
    model = {"layer": Custom(batch_norm())}
    values = np.float32([[1], [5]])

    @jax.jit
    def train(model):
        return in_training(model, jax.random.key(0), lambda model: model["layer"](values))

    outputs, trained = train(model)
    assert_allclose(outputs, [[-1], [1]], atol=1e-4)
    assert_allclose(trained["layer"](np.float32([[3], [7]])), [[0], [2]], atol=1e-4)
    assert jax.tree.structure(trained) == jax.tree.structure(model)


def regularized(spec, key):
    layers = [eqx.nn.Linear(spec.shape[0], 16, key=key), eqx.nn.BatchNorm(16, "batch", mode="batch")]
    return eqx.nn.Sequential([*layers, eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.1)])


OWN = bx.Network(torso=regularized)
OFF = {"network": OWN, "warmup_steps": 64, "batch_size": 32}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("agent", "options"),
    [
        (bx.DQN(**OFF, target_period=1, target_rate=0.1, learning_rate=0.01), {"replay": bx.Replay(capacity=999)}),
        (bx.PPO(network=OWN, rollout_steps=32, learning_rate=3e-3), {}),
    ],
    ids=["DQN", "PPO"],
)
def test_they_learn_resume_and_export(agent, options):
    train = functools.partial(bx.train, agent, Quiz, steps=4_000, num_envs=8, resume=True, progress=False, **options)
    whole = train(run_dir="whole")
    train(run_dir="cut", triggers=[bx.Every(2_000, lambda run: run.stop())])
    assert_same(train(run_dir="cut").policy, whole.policy)

    policy = bx.load_policy("whole", network=OWN)
    counts = [leaf for leaf in saved(policy, "model.head.torso.state").values() if leaf.ndim == 0]
    assert counts == [whole.metrics["updates"]]
    for path in ("policy.stablehlo", "policy.onnx"):
        policy.export(path)
        assert runner(path)[0]({"observation": np.float32([[0], [1], [2], [3]])})["action"].tolist() == [0, 1, 2, 3]
    if isinstance(agent, bx.DQN):
        assert_same(*(saved(whole, f"state/agent.{name}.head.torso.state") for name in ("target", "online.model")))


def test_each_step_of_the_optimizer_drops_other_units():
    """A weight behind a unit that was dropped in every step would keep its first value."""

    class Probe(bx.agents.OnPolicyAgent):
        def init(self, spec, key):
            return self.trainable(bx.agents.StochasticModel(self.network, spec, key))

        def model(self, state):
            return state.model

        def update(self, state, trajectories, clock, key):
            def loss(model, batch, _):
                return model.head(np.ones((1, 1), np.float32)).sum(), {}

            return self.descend_in_batches(state, loss, trajectories, None, clock, key)

    def torso(spec, key):
        return eqx.nn.Sequential([eqx.nn.Lambda(lambda x: x.repeat(400)), eqx.nn.Dropout(0.5)])

    learner, actor = learner_and_actor(Probe(network=bx.Network(torso=torso), epochs=2), Counter)
    before = saved(learner.policy)["model.head.output.weight"]
    learner.learn(actor.run(learner.collect_policy, length=4))
    assert np.mean(saved(learner.policy)["model.head.output.weight"] == before) == pytest.approx(0.25, abs=0.07)


class Keyless(eqx.Module):
    dropout: eqx.nn.Dropout

    def __call__(self, x):
        return self.dropout(x)


class KeepsTheKey(Keyless):
    def __call__(self, x, key=None):
        return self.dropout(x)


@pytest.mark.parametrize("module", [Keyless, KeepsTheKey])
def test_dropout_that_gets_no_key_stays_off_and_is_mentioned(module):
    agent = bx.PPO(network=bx.Network(torso=lambda spec, key: module(eqx.nn.Dropout())), epochs=1)
    with pytest.warns(bx.BellmaxWarning, match="The torso has dropout, which stays off"):
        learner, actor = learner_and_actor(agent, Counter)
        assert learner.learn(actor.run(learner.collect_policy, length=4))["updates"] == 1
