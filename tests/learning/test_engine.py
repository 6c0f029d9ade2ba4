"""What an agent is shown of experience, and what is left after a fault."""

import numpy as np
import pytest
from environments import Counter
from helpers import SMALL
from numpy.testing import assert_allclose

import bellmax as bx
from bellmax.acting.collectors import collector_for
from bellmax.drivers.choice import driver_for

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
