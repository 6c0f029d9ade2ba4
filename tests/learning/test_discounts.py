"""A discount for each step, from the environment to every kind of target."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL, learner_and_actor, trajectories_of
from parlour import InRotation

import bellmax as bx
from bellmax.datasets.reader import Dataset
from bellmax.tf_agents import array_spec, py_environment
from bellmax.tf_agents import time_step as ts

GAMMA = 0.9


class Waits(gym.Env):
    """Shows the reward and the discount of the step that led here."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(2, np.float32), {}

    def step(self, action):
        shown = self.np_random.random(2, np.float32)
        terminated, truncated = self.np_random.random(2) < 0.1
        return shown, shown[0], terminated, truncated, {} if terminated else {"wait": shown[1]}


WAITS = bx.Env(Waits, discount_key="wait")


def naive_discounts(steps):
    return GAMMA * steps.observation[..., 1] * ~steps.terminated


def collected(env, length=30, **options):
    with bx.make_envs(env, **options) as envs:
        return envs.spec, bx.Actor(envs).run(bx.Learner(bx.PPO(network=SMALL), envs.spec).policy, length=length)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Waits, {"num_envs": 2, "workers": 2}),
        (gym.vector.SyncVectorEnv([Waits] * 2), {}),
        (gym.vector.SyncVectorEnv([Waits] * 2, autoreset_mode="SameStep"), {}),
        (lambda: InRotation([Waits] * 2), {}),
    ],
)
def test_it_arrives_from_every_kind_of_environment(make, options):
    steps = collected(bx.Env(make, discount_key="wait"), **options)[1].steps
    used = ~steps.first & ~steps.terminated
    assert used.sum() > 30
    np.testing.assert_array_equal(steps.discount[used], steps.observation[used][:, 1])


def test_advantages_are_the_naive_ones():
    learner, actor = learner_and_actor(bx.PPO(network=SMALL, gamma=GAMMA, normalize_rewards=False), WAITS)
    rollout = actor.run(learner.collect_policy, length=40)
    values = np.random.default_rng(0).normal(size=(41, 2)).astype(np.float32)
    discounts, naive = naive_discounts(rollout.steps), np.zeros((41, 2))
    for t in reversed(range(40)):
        later = discounts[t + 1] * (values[t + 1] + 0.8 * naive[t + 1])
        naive[t] = rollout.valid[t] * (rollout.steps.reward[t + 1] + later - values[t])
    np.testing.assert_allclose(trajectories_of(learner, rollout).advantages(values, 0.8), naive[:-1], atol=1e-5)


def test_n_step_targets_from_replay_are_the_naive_ones():
    agent = bx.DQN(network=SMALL, gamma=GAMMA, n_step=3, normalize_rewards=False)
    learner, actor = learner_and_actor(agent, WAITS, replay=bx.Replay(capacity=200))
    learner.learn(actor.run(learner.collect_policy, length=40))
    engine = learner._engine
    windows, _, weights = engine.source.store.draw(50)
    batch = engine.update.batch(engine.state.statistics, windows, weights)
    reward, discount, going = np.zeros(50), np.ones(50), np.ones(50, bool)
    for t in (1, 2, 3):
        going &= ~windows.steps.first[t]
        reward += going * discount * windows.steps.reward[t]
        discount *= np.where(going, naive_discounts(windows.steps[t]), 1)
    np.testing.assert_allclose([batch.reward[0], batch.discount[0]], [reward, discount], atol=1e-6)


def test_a_dataset_keeps_it():
    spec, rollout = collected(WAITS)
    with bx.DatasetWriter("data", spec) as writer:
        writer(rollout)
    steps = next(Dataset("data", None).rollouts()).steps
    used = ~steps.first & ~steps.terminated
    assert used.sum() > 15
    np.testing.assert_array_equal(steps.discount[used], steps.observation[used][:, 1])


def test_another_writers_dataset_needs_the_key():
    for name, env in (("with", bx.Env(Waits, info=["wait"])), ("without", Waits)):
        spec, rollout = collected(env)
        with bx.DatasetWriter(name, spec) as writer:
            writer(rollout)
    steps = next(Dataset("with", None, WAITS.declarations).rollouts()).steps
    used = ~steps.first & ~steps.terminated
    np.testing.assert_array_equal(steps.discount[used], steps.observation[used][:, 1])
    with pytest.raises(bx.BellmaxError, match=r'episode 0: The discount info\["wait"\] is missing'):
        bx.train(bx.CQL(network=SMALL), WAITS, dataset="without", steps=1)


def test_it_is_never_ignored():
    with pytest.raises(bx.BellmaxError, match=r'info\["wiat"\] is missing.*Did you mean .wait'):
        collected(bx.Env(Waits, discount_key="wiat"))
    with pytest.raises(bx.BellmaxError, match=r'The discount info\["wait"\] is missing'):
        bx.make_envs(bx.Env(bx.envs.CartPole, discount_key="wait"))
    with pytest.raises(bx.BellmaxError, match="discounts of their own"):
        bx.ReplayBuffer(collected(Waits)[0]).add(collected(WAITS)[1])


class Steady(py_environment.PyEnvironment):
    def observation_spec(self):
        return array_spec.ArraySpec((1,), np.float32)

    def action_spec(self):
        return array_spec.BoundedArraySpec((), np.int32, 0, 1)

    def _reset(self):
        self.total = 0
        return ts.restart([0])

    def _step(self, action):
        self.total += action + 1
        return (ts.termination if self.total > 20 else ts.transition)([self.total], action)


@pytest.mark.thorough
def test_a_run_that_was_stored_without_discounts_goes_on_alike(monkeypatch):
    def trained(folder, triggers=()):
        agent = bx.DQN(network=SMALL, warmup_steps=20)
        options = {"replay": bx.Replay(capacity=500), "resume": True, "progress": False, "triggers": triggers}
        return bx.train(agent, Steady, steps=200, run_dir=folder, **options).policy

    with monkeypatch.context() as patch:
        patch.setattr("bellmax.data.declarations.Declarations.given", lambda self, _: self)
        assert not trained("old", [bx.Every(70, lambda run: run.stop())]).spec.fields
    np.testing.assert_allclose(trained("old").values([3]), trained("new").values([3]), rtol=1e-4)


def test_a_rollout_may_leave_out_discounts_of_1():
    spec, rollout = collected(Steady)
    bx.ReplayBuffer(dataclasses.replace(spec, fields=())).add(rollout)
    rollout.steps.fields = {}
    buffer = bx.ReplayBuffer(spec)
    buffer.add(rollout)
    assert (buffer.sample(4).rollout.steps.discount == 1).all()
