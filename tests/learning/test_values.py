"""A value depends on nothing that the network does not see, and every real transition can be learned from."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from environments import Counter
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import SMALL, learner_and_actor, scrambled, small
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import bellmax as bx
from bellmax.agents import ActionCritic
from bellmax.data.experience import Sample, Span
from bellmax.data.specs import EnvSpec
from bellmax.networks.trunk import Inputs
from bellmax.replay.ring import Ring
from bellmax.replay.store import ReplayStore

ONE_ROW = Inputs(np.ones((1, 1, 1), np.float32), np.ones((1, 1), bool), {})


def spec_of(action, masked=False):
    return EnvSpec.of(Box(0, 1000, (1,)), action, masked=masked)


@pytest.mark.parametrize("agent", [bx.DQN(network=SMALL), bx.DQN(network=SMALL, joint=True), bx.C51(network=SMALL)])
def test_a_mask_changes_no_legal_actions_value(agent):
    learner = bx.Learner(agent, spec_of(MultiDiscrete([2, 3]), masked=True), replay=bx.Replay(capacity=9))
    model, action = scrambled(learner.policy)._engine.function.model, np.zeros((1, 1, 2), np.int32)
    few, every = (model(ONE_ROW, np.array([[legal]], bool)).of(action) for legal in ([1, 0, 1, 0, 1], [1] * 5))
    assert_allclose(few, every, rtol=1e-6)


@pytest.mark.thorough
def test_dqn_learns_one_value_under_both_masks(optimized):
    class Sometimes(gym.Env):
        observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return np.float32([1]), {"action_mask": np.array([1, self.np_random.integers(2)])}

        def step(self, action):
            return np.float32([1]), 5.0 * action, True, False, {}

    run = bx.train(bx.DQN(network=SMALL, learning_rate=bx.Schedule(start=0.02)), Sometimes, steps=4000, progress=False)
    values = [run.policy.values(np.float32([1]), mask=[True, second])[0] for second in (False, True)]
    assert_allclose(values, 0, atol=0.1)


def episode(spec, length):
    """It shows its step number, and only its end pays."""
    rollout = spec.blank_rollout(length, 1)
    rollout.steps.observation[:, 0, 0] = np.arange(length + 1)
    rollout.steps.first[1:] = False
    rollout.steps.terminated[-1] = True
    rollout.steps.reward[-1] = 1
    return bx.Rollout(rollout.steps, rollout.action)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("network", [SMALL, small(frames=3), small("gru")])
@pytest.mark.parametrize("length", [1, 6])
def test_each_transition_of_a_lone_episode_is_drawn_with_its_true_target(network, length):
    spec = spec_of(Discrete(2))
    agent = bx.DQN(network=network, gamma=0.5, normalize_observations=False, normalize_rewards=False)
    learner = bx.Learner(agent, spec, replay=bx.Replay(capacity=99))
    learner.learn(episode(spec, length))
    engine = learner._engine
    windows, _, weights = engine.source.store.draw(200)
    batch = engine.update.batch(engine.state.statistics, windows, weights)
    shown = np.asarray(batch.inputs.observation[batch.inputs.burn_in :])
    step = shown.reshape(*batch.valid.shape, -1)[..., -1]  # the newest frame
    valid, left = np.asarray(batch.valid), length - step
    assert set(step[0]) == set(range(length)) and valid[0].all()
    assert_allclose(batch.reward[valid], np.where(left <= 3, 0.5 ** (left - 1), 0)[valid])
    assert_allclose(batch.discount[valid], np.where(left <= 3, 0, 0.125)[valid])


PROGRAMS = {}


@given(
    pieces=st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 9]), st.booleans()), min_size=1, max_size=12)
)
@settings(max_examples=20)
def test_each_stored_transition_leads_one_window_of_its_own_stream(pieces):
    spec, context = EnvSpec.of(Box(0, 2**20, (), np.int32), Discrete(2)), 2
    store = ReplayStore(Ring(bx.Replay(), 400, window=7, context=context, whole=False), spec)
    read = PROGRAMS.setdefault("read", jax.jit(store.ring.read))
    positions, ends = [0, 0], set()
    for actor, length, gap in pieces:
        positions[actor] += 50 * gap
        rollout = spec.blank_rollout(length, 2)
        rollout.stream, rollout.position = 2 * actor + np.arange(2), np.full(2, positions[actor])
        rollout.steps.observation[:] = 1000 * rollout.stream + positions[actor] + np.arange(length + 1)[:, None]
        rollout.steps.first[:] = False
        store.add(rollout, Span.of(rollout))
        positions[actor] += length
        ends |= set(rollout.steps.observation[1:].ravel().tolist())
    leading = np.asarray(store._state.weights[0]).ravel() > 0
    windows = jax.tree.map(np.asarray, read(store._state, np.arange(400)))
    rows, valid = windows.steps.observation[context:, leading], windows.valid[context:, leading]
    assert sorted(rows[1]) == sorted(ends)
    expected = np.logical_and.accumulate([[row + ahead in ends for row in rows[0]] for ahead in range(1, 5)])
    assert (valid == expected).all() and (np.diff(rows, axis=0)[valid] == 1).all()


@pytest.mark.parametrize("kind", [bx.PPO, bx.REINFORCE])
def test_a_rollout_of_an_earlier_policy_is_mentioned_once(kind):
    learner, actor = learner_and_actor(kind(network=SMALL, normalize_observations=False), Counter)
    rollouts = [actor.run(learner.collect_policy, length=15) for _ in range(3)]
    learner.learn(rollouts[0])
    with pytest.warns(bx.BellmaxWarning, match="earlier or another policy"):
        learner.learn(rollouts[1])
    learner.learn(rollouts[2])


def test_a_critic_sees_amounts_as_replay_holds_them_and_its_slope_leads_only_inward():
    spec = spec_of(Dict([("up", Box(0, np.inf, ())), ("count", Box(0, 2**63 - 1, (), np.int64))]))
    critic = ActionCritic(bx.Network(hidden=()), spec, jax.random.key(0), count=1)
    features, raw = np.ones(1, np.float32), np.float32([-3, 6.7])
    held = spec.layout.encode(spec.layout.decode(Sample(np.zeros(0, int), raw), np), (), np)
    assert held.continuous.tolist() == [0, 7] and critic(features, raw) == critic(features, held.continuous)

    def slope(sign, amounts):
        return jax.grad(lambda amounts: sign * critic(features, amounts)[0])(jnp.float32(amounts))[0]

    inside = abs(slope(1, [3, 7]))
    assert inside > 0 and sorted([slope(1, raw), slope(-1, raw)]) == [-inside, 0]


class Fare(gym.Env):
    """A trip pays 100 and 30 more by train, less the squared distance of the speed from 0.5."""

    observation_space, action_space = Box(0, 1, (1,)), Dict(by_train=Discrete(2), speed=Box(-1, 1, ()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1]), {}

    def step(self, action):
        return np.float32([1]), 100 + 30 * action["by_train"] - 40 * float(action["speed"] - 0.5) ** 2, True, False, {}


def test_critics_with_atoms_value_a_mixed_action_in_the_environments_units_also_from_a_file(optimized):
    agent = bx.SAC(network=bx.Network(hidden=(32, 32)), atoms=51, batch_size=64)
    bx.train(agent, Fare, steps=3_000, progress=False, verdict=False).policy.save("fare.policy")
    policy = bx.load_policy("fare.policy")
    action, _ = policy.act([1.0])
    assert action["by_train"] == 1 and action["speed"] == pytest.approx(0.5, abs=0.15)
    assert policy.state_value([1.0]) == pytest.approx(130, abs=2)
    with pytest.raises(bx.BellmaxError, match="normalized rewards"):
        bx.SAC(atoms=51, normalize_rewards=False)
