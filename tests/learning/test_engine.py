"""What an agent is shown of experience, and what is left after a fault."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from environments import Counter
from helpers import SMALL, learner_and_actor, trajectories_of
from numpy.testing import assert_allclose

import bellmax as bx
from bellmax.acting.choice import collector_for
from bellmax.agents import StochasticModel
from bellmax.drivers.choice import driver_for
from bellmax.envs import CartPole

REPLAY = bx.Replay(capacity=100)


def paying(spec, rewards):
    rollout = spec.blank_rollout(len(rewards), 1)
    rollout.steps.first[1:] = False
    rollout.steps.reward[1:, 0] = rewards
    rollout.steps.observation[:, 0, 0] = np.arange(len(rewards) + 1)
    return rollout


def batch_from(agent, spec, rollout):
    learner = bx.Learner(agent, spec, replay=REPLAY)
    learner.learn(rollout)
    engine = learner._engine
    windows, _, weights = engine.source.store.draw(50)
    batch = engine.update.batch(engine.state.statistics, windows, weights)
    return batch, np.asarray(windows.steps.observation[0, :, 0], int)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("normalize", [False, True])
def test_rewards_are_clipped_and_then_scaled(normalize):
    spec = bx.make_envs(Counter).spec
    agent = bx.DQN(network=SMALL, n_step=1, gamma=0.5, reward_clip=2, reward_scale=10, normalize_rewards=normalize)
    batch, rows = batch_from(agent, spec, paying(spec, [-5, 1, 7]))
    size = np.sqrt(np.mean(np.square([-2, 0, 2]))) if normalize else 1  # of the running discounted return
    assert set(rows) == {0, 1, 2}
    assert_allclose(batch.reward[0], np.array([-20, 10, 20])[rows] / size, rtol=1e-5)


def test_the_extras_of_a_step_reach_an_agent_through_replay():
    spec = dataclasses.replace(bx.make_envs(Counter).spec, extras=("cost",))
    rollout = paying(spec, [0, 0, 0])
    rollout.steps.extras["cost"][:, 0] = [9, 5, 6, 7]
    batch, rows = batch_from(bx.DQN(network=SMALL, n_step=1), spec, rollout)
    assert_allclose(batch.extras["cost"][0], 5 + rows)


@pytest.mark.parametrize("env", ["CartPole-v1", CartPole])
def test_the_extras_of_a_decision_reach_an_on_policy_agent(env):
    class Telling(StochasticModel):
        def explore(self, features, *rest):
            return super().explore(features, *rest)._replace(extras={"place": jnp.abs(features.pooled[:, 0])})

    class Agent(bx.REINFORCE):
        def init(self, spec, key):
            networks = super().init(spec, key).model
            return self.trainable(networks._replace(actor=Telling(self.network, spec, key)))

    learner, actor = learner_and_actor(Agent(network=SMALL, normalize_observations=False), env)
    rollout = actor.run(learner.collect_policy, episodes=3)
    shown = trajectories_of(learner, rollout).extras["place"][: len(rollout.valid)]
    assert_allclose(shown, np.abs(rollout.steps.observation[:-1, :, 0]) * rollout.valid)


def test_replay_outlives_a_fault_between_compiled_calls_and_sees_a_gap():
    class Failing(Counter):
        def step(self, action):
            if self.count == 5:
                raise OSError
            return super().step(action)

    agent = bx.DQN(network=SMALL, n_step=1, rollout_steps=1, warmup_steps=0, batch_size=4)
    envs = bx.make_envs(lambda: Failing(-1))
    engine = bx.Learner(agent, envs.spec, replay=REPLAY)._engine
    driver = driver_for(collector_for(envs, 0), engine)
    list(driver.advance(until=2))
    with pytest.raises(bx.BellmaxError, match="OSError"):
        list(driver.advance(until=100))
    assert engine.steps == 2
    list(driver.advance(until=4))
    counts = engine.source.store.draw(200).rollout.steps.observation[..., 0]
    assert set(zip(*counts.tolist(), strict=True)) == {(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)}
