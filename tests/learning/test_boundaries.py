"""Nothing leaks across the end of an episode, and a time limit is not a termination."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from environments import CompiledCounter, Counter, ShortOrLong
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import SMALL, assert_same, learner_and_actor, random_steps, saved, small, trajectories_of

import bellmax as bx
from bellmax.agents.batches import transitions_of
from bellmax.envs import CartPole, RandomEnv
from bellmax.maths import returns


def two_episodes(terminated):
    """Rewards 1, 1, the end, and then an episode that pays 100."""
    rollout = bx.make_envs(Counter).spec.blank_rollout(5, 1)
    steps = rollout.steps
    steps.first[:, 0], steps.reward[:, 0] = [1, 0, 0, 1, 0, 0], [0, 1, 1, 0, 100, 100]
    (steps.terminated if terminated else steps.truncated)[2] = True
    return transitions_of(rollout, 0.9, 1.0)


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.81), (True, 0.0)])
def test_n_steps_stop_at_the_end(terminated, discount):
    summed, arrival = returns.n_step(two_episodes(terminated), 3)
    np.testing.assert_allclose(
        [summed.reward[0, 0], summed.discount[0, 0], arrival[0, 0]], [1.9, discount, 2], rtol=1e-6
    )


@pytest.mark.parametrize(("terminated", "advantage"), [(False, 9), (True, -9)])
def test_advantages_bootstrap_from_the_final_observation(terminated, advantage):
    values = jnp.array([0.0, 10, 20, 500, 600, 700])[:, None]
    assert returns.advantages(two_episodes(terminated), values, 0.95)[1, 0] == pytest.approx(advantage)


class LikeEnvPool(gym.vector.VectorEnv):
    """Resets on the next step, ignores seeds, and offers nothing of Gymnasium's own vector classes."""

    metadata, num_envs = {}, 2
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def reset(self, *, seed=None, options=None):
        self.counts = np.zeros((2, 1), np.float32)
        return self.counts, {"players": {"env_id": np.arange(2)}}

    def step(self, action):
        self.counts[:] = (self.counts + 1) % 5
        return self.counts, 1.0 * (self.counts[:, 0] > 0), np.zeros(2, bool), self.counts[:, 0] == 4, {}


COUNTERS = {
    "in process": lambda: bx.make_envs(Counter, num_envs=2),
    "workers": lambda: bx.make_envs(Counter, num_envs=2, workers=2),
    "compiled": lambda: bx.make_envs(CompiledCounter, num_envs=2),
    "envpool": lambda: bx.make_envs(LikeEnvPool()),
    **{
        mode.name: lambda mode=mode: bx.make_envs(SyncVectorEnv([Counter] * 2, autoreset_mode=mode))
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_a_counter_through_every_adapter(kind):
    with COUNTERS[kind]() as envs:
        agent = bx.DQN(network=SMALL, n_step=1, normalize_observations=True, warmup_steps=10**6)
        learner = bx.Learner(agent, envs.spec, replay=bx.Replay(capacity=23))
        actor = bx.Actor(envs)
        for _ in range(5):
            rollout = actor.run(learner.collect_policy, length=7)
            learner.learn(rollout)
            counts, valid = rollout.steps.observation[..., 0], rollout.valid
            assert set(zip(counts[:-1][valid], counts[1:][valid], strict=True)) == {(0, 1), (1, 2), (2, 3), (3, 4)}
            assert (rollout.steps.truncated == (counts == 4)).all() and not rollout.steps.terminated.any()
    assert learner.steps == 56
    (moments,) = learner._engine.state.statistics.preprocessor.moments
    assert (moments.rows, moments.mean[0]) == (56, pytest.approx(1.5))
    drawn = learner._engine.source.store.draw(500).rollout.steps.observation[..., 0]
    assert set(zip(*drawn.tolist(), strict=True)) == {(0, 1), (1, 2), (2, 3), (3, 4)}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_members_that_end_at_different_times(mode):
    vector = SyncVectorEnv([lambda: Counter(2, terminates=True), lambda: Counter(3)], autoreset_mode=mode)
    steps = random_steps(bx.make_envs(bx.Env(vector, info=("count",))), 7)
    assert steps.observation[..., 0].T.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1], [0, 1, 2, 3, 0, 1, 2, 3]]
    assert steps.terminated.sum(0).tolist() == [2, 0] and steps.truncated.sum(0).tolist() == [0, 2]
    assert (steps.reward == ~steps.first).all()
    assert (steps.info["count"] == steps.observation[..., 0])[~steps.first].all()


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("env", [Counter, CompiledCounter])
def test_three_step_episodes_are_reported_as_such(env):
    rows = []
    agent = bx.PPO(network=SMALL, rollout_steps=5, epochs=1)
    watch = bx.Every(20, lambda run: rows.append(run.metrics))
    run = bx.train(agent, lambda: env(3), steps=200, num_envs=2, triggers=[watch], progress=False)
    assert {(row["return"], row["length"]) for row in rows[1:]} == {(3, 3)}
    result = bx.evaluate(run.policy, lambda: env(3), episodes=7)
    assert result.returns.tolist() == result.lengths.tolist() == [3] * 7


def test_a_compiled_loop_draws_a_new_start_every_time():
    learner, actor = learner_and_actor(bx.PPO(network=SMALL), CartPole)
    steps = actor.run(learner.collect_policy, length=2000).steps
    starts = steps.observation[steps.first]
    assert len(np.unique(starts, axis=0)) == len(starts) >= 100


def test_evaluation_favours_neither_short_nor_long_episodes():
    learner, _ = learner_and_actor(bx.PPO(network=SMALL), ShortOrLong)
    result = bx.evaluate(learner.policy, lambda: ShortOrLong(chance=True), episodes=300, num_envs=200)
    assert len(result.returns) == 300 and (result.lengths == 40).mean() == pytest.approx(0.5, abs=0.09)


@pytest.mark.thorough
def test_evaluation_never_runs_without_end():
    learner, _ = learner_and_actor(bx.PPO(network=SMALL), Counter)
    for env in (Counter, CompiledCounter):
        assert bx.evaluate(learner.policy, env(-1), episodes=2, max_episode_steps=40).lengths.tolist() == [40, 40]
    with pytest.warns(bx.BellmaxWarning, match="100,000"):
        assert bx.evaluate(learner.policy, CompiledCounter(-1), episodes=1).lengths.tolist() == [100_000]


def test_collecting_by_episodes_takes_no_step_that_it_does_not_return():
    taken = []

    def make():
        return gym.wrappers.TransformReward(ShortOrLong(), lambda reward: taken.append(reward) or reward)

    learner, actor = learner_and_actor(bx.REINFORCE(network=SMALL), make, num_envs=4)
    rollout = actor.run(learner.collect_policy, episodes=11)
    assert rollout.steps.last.sum() == 11 and rollout.valid.sum() == len(taken)
    assert actor.run(learner.collect_policy, length=2).steps.first[1].all()


def test_reinforce_weighs_episodes_and_not_steps():
    """The loss is the mean over episodes of return times log-probability, however long each is."""
    agent = bx.REINFORCE(network=SMALL, baseline=False, gamma=1.0, normalize_rewards=False)
    learner, actor = learner_and_actor(agent, ShortOrLong, num_envs=16)
    rollout = actor.run(learner.collect_policy, episodes=16)
    trajectories = trajectories_of(learner, rollout)
    loss, _ = agent.loss(learner._engine.state.agent.model, trajectories, learner._engine.state.clock)
    worth = rollout.steps.reward.sum(0)
    assert set(worth) == {1, 2}
    assert loss == pytest.approx(-np.mean(worth * (rollout.log_prob * rollout.valid).sum(0)), rel=1e-5)


@pytest.mark.thorough
def test_reinforce_takes_the_long_way_when_it_pays():
    agent = bx.REINFORCE(network=SMALL, gamma=1.0, learning_rate=0.02)
    policy = bx.train(agent, ShortOrLong, steps=30_000, progress=False).policy
    assert bx.evaluate(policy, ShortOrLong, episodes=1).returns[0] == 2


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [bx.PPO, bx.REINFORCE, bx.SAC])
def test_what_invalid_rows_hold_changes_nothing(kind):
    extra = {"warmup_steps": 0, "batch_size": 32, "updates_per_step": 0.1} if kind is bx.SAC else {}
    agent = kind(network=small("gru"), normalize_observations=True, normalize_rewards=True, **extra)
    envs = bx.make_envs(lambda: RandomEnv(Box(-1, 1, (2,)), Box(-1, 1, (2,)), max_episode_steps=6), num_envs=2)
    options, results = {"replay": bx.Replay(capacity=200)} if extra else {}, []
    rollout = bx.Actor(envs).run(bx.Learner(agent, envs.spec, **options).collect_policy, length=32)
    for filler in (0, 1e6):
        filled = jax.tree.map(np.array, rollout)
        for array in jax.tree.leaves((filled.action, filled.sample, filled.log_prob, filled.steps.reward[1:])):
            array[~rollout.valid] = filler
        filled.steps.observation[rollout.steps.terminated] = filler
        learner = bx.Learner(agent, envs.spec, **options)
        results.append((learner.learn(filled), saved(learner, "state/")))
    assert results[0][0]["updates"] > 0
    assert_same(*results)
