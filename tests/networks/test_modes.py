"""A model's call in training mode, with a key and state."""

import equinox as eqx
import jax
import numpy as np
import pytest
from environments import Counter
from helpers import learner_and_actor
from numpy.testing import assert_allclose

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


def test_a_module_whose_state_no_agent_would_update_is_refused():
    with pytest.raises(bx.BellmaxError, match="The torso has state of its own"):
        learner_and_actor(bx.PPO(network=bx.Network(torso=batch_norm)), Counter)
