"""Encoders that are frozen, have a rate of their own, or are shared."""

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import SMALL, assert_same, learner_and_actor, small
from numpy.testing import assert_allclose
from tasks import Quiz

import bellmax as bx
from bellmax.compute import trees
from bellmax.envs import RandomEnv
from bellmax.networks.encoders import Encoder

WIDE = Dict(wide=Box(0, 1, (70,)), narrow=Box(0, 1, (1,)))
REPLAY = bx.Replay(capacity=200)


def rounds(agent, action, count=2, **options):
    """The agent's state before and after."""
    learner, actor = learner_and_actor(agent, lambda: RandomEnv(WIDE, action), **options)
    before = learner._engine.state.agent
    for _ in range(count):
        learner.learn(actor.run(learner.collect_policy, length=20))
    return before, learner._engine.state.agent


@pytest.mark.thorough
def test_a_rate_scales_the_steps_of_that_encoder_alone():
    def steps(rates):
        options = {"optimizer": "sgd", "learning_rate": 0.1, "normalize_observations": False}
        before, after = rounds(bx.REINFORCE(network=SMALL, encoder_rates=rates, **options), Discrete(2), count=1)
        return jax.tree.map(np.subtract, after.model.baseline, before.model.baseline)

    usual, slow = steps({}), steps({"wide": 0.25})
    assert_same(usual.head, slow.head)
    for whole, quarter in zip(*(jax.tree.leaves(each.trunk) for each in (usual, slow)), strict=True):
        assert_allclose(quarter, whole / 4, atol=1e-6)
        assert np.abs(whole).max() > 1e-4


def test_a_frozen_pretrained_encoder_keeps_its_weights_and_state_and_sees_raw_inputs():
    layers = [eqx.nn.Linear(70, 3, key=jax.random.key(1)), eqx.nn.BatchNorm(3, "batch", mode="batch")]
    module, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    state = jax.tree.map(lambda leaf: leaf + 2, state)
    network = small(encoders={"wide": lambda spec, key: (module, state)})
    agent = bx.DQN(network=network, encoder_rates={"wide": 0}, optimizer="adamw", warmup_steps=0)
    learner, actor = learner_and_actor(agent, lambda: RandomEnv(WIDE, Discrete(2)), replay=REPLAY)
    assert learner.learn(actor.run(learner.collect_policy, length=20))["updates"] > 0
    function = learner.policy._engine.function
    index = list(WIDE).index("wide")
    assert_same(function.model.trunk.encoder.parts[index], eqx.filter((module, state), eqx.is_array))
    assert [each.scales for each in function.preprocessor.normalizers] == [key != "wide" for key in WIDE]


@pytest.mark.thorough
def test_critics_take_the_encoder_of_the_policy_to_start_from():
    agent = bx.PPO(network=SMALL, encoder_rates={"wide": 0})
    policy = learner_and_actor(bx.PPO(network=SMALL), lambda: RandomEnv(WIDE, Discrete(2)), seed=5)[0].policy
    encoders = trees.nodes(Encoder, rounds(agent, Discrete(2), start_from=policy)[1].networks.model)
    assert len(encoders) == 2
    for encoder in encoders:
        assert_same(encoder, policy._engine.function.model.trunk.encoder)


def test_a_misspelt_encoder_is_named():
    with pytest.raises(bx.BellmaxError, match=r"encoder_rates names 'wdie'.*Did you mean 'wide'"):
        rounds(bx.PPO(encoder_rates={"wdie": 0}), Discrete(2))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [bx.SAC, bx.TD3])
def test_an_actor_keeps_the_encoder_that_its_critics_train(kind):
    before, after = rounds(
        kind(network=SMALL, share_encoder=True, warmup_steps=0, batch_size=8), Box(0, 1), replay=REPLAY
    )
    assert_same(after.actor.model.trunk.encoder, after.critic.model.trunk.encoder)
    assert (jax.tree.leaves(after.actor.model.trunk)[0] != jax.tree.leaves(before.actor.model.trunk)[0]).any()


@pytest.mark.thorough
def test_ppo_learns_from_images_with_one_encoder():
    def picture(answer):
        return 255 * (np.arange(36).reshape(6, 6, 1) // 9 == answer)

    agent = bx.PPO(network=small("gru"), rollout_steps=32, learning_rate=2e-3, sequence_length=2)
    run = bx.train(agent, lambda: Quiz(Box(0, 255, (6, 6, 1), np.uint8), picture), steps=2_000, progress=False)
    assert len(trees.nodes(Encoder, run._loop.learner.state.agent.networks.model)) == 1
    assert [run.policy.act(picture(answer))[0] for answer in range(4)] == [0, 1, 2, 3]
