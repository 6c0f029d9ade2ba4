"""Each agent finds a known answer, and each option does what it says."""

import gymnasium as gym
import jax
import numpy as np
import optax
import pytest
from environments import Counter, Cue
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import SMALL, assert_same, learner_and_actor, saved, small, trajectories_of

import bellmax as bx
from bellmax.agents import on_policy
from bellmax.agents.ppo import ValueEstimates
from bellmax.envs import CartPole
from bellmax.learning.setup import final_agent
from bellmax.learning.statistics import REWARD_NORMALIZER
from bellmax.maths.schedules import Clock

REPLAY = bx.Replay(capacity=5000)


class OneShot(gym.Env):
    """One action, paid by `score`."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, action_space, score):
        self.action_space, self.score = action_space, score

    def reset(self, *, seed=None, options=None):
        return np.float32([1]), {}

    def step(self, action):
        return np.float32([0]), float(self.score(action)), True, False, {}


def best_action(agent, space, score, steps=3000):
    replay = REPLAY if hasattr(agent, "n_step") else None
    run = bx.train(agent, lambda: OneShot(space, score), steps=steps, num_envs=8, replay=replay, progress=False)
    return run.policy.act([1])[0], run.metrics


@pytest.mark.thorough
def test_ppo_solves_compiled_cartpole_and_the_policy_solves_gymnasiums():
    policy = bx.train(bx.PPO(), CartPole, steps=100_000, progress=False).policy
    assert bx.evaluate(policy, "CartPole-v1").returns.mean() >= 475


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [bx.TD3, bx.DDPG])
def test_deterministic_agents_find_the_peak(kind):
    agent = kind(network=bx.Network(hidden=(32, 32)), batch_size=64, warmup_steps=500)
    assert best_action(agent, Box(10, 20, ()), lambda action: -((action - 17) ** 2) / 10)[0] == pytest.approx(
        17, abs=0.5
    )


@pytest.mark.thorough
@pytest.mark.long
def test_sac_finds_a_mixed_action_and_holds_its_entropy():
    def score(action):
        return (action["tool"] == 2) - (action["force"] - 1) ** 2

    agent = bx.SAC(network=bx.Network(hidden=(32, 32)), batch_size=64, warmup_steps=500, learning_rate=3e-3)
    action, metrics = best_action(agent, Dict(tool=Discrete(4), force=Box(-2, 2, ())), score, steps=5000)
    assert action["tool"] == 2 and action["force"] == pytest.approx(1, abs=0.15)
    assert metrics["entropy"] == pytest.approx(0.3 * np.log(4) + agent.entropy_per_amount, abs=0.15)


@pytest.mark.thorough
@pytest.mark.parametrize("agent", [bx.DQN(network=SMALL, joint=True), bx.C51(network=SMALL)])
def test_a_joint_head_finds_coupled_choices(agent):
    payoff = np.array([[2.0, -9, -9], [1, 1, 1]])  # on average the second row is far better
    assert best_action(agent, MultiDiscrete([2, 3]), lambda action: payoff[tuple(action)], 6000)[0].tolist() == [0, 0]


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    "agent",
    [
        bx.DQN(
            network=SMALL, gamma=0.5, loss="squared", target_rate=0.05, target_period=1, n_step=1, learning_rate=0.01
        ),
        bx.C51(network=SMALL, gamma=0.5, min_return=0, max_return=4, atoms=21, learning_rate=bx.Schedule(start=0.01)),
    ],
)
@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 2)])
def test_values_converge_to_the_true_ones(agent, terminates, value, optimized):
    class Still(Counter):
        def step(self, action):
            return np.float32([0]), *super().step(action)[1:]

    run = bx.train(agent, lambda: Still(1, terminates), steps=12_000, num_envs=16, replay=REPLAY, progress=False)
    values = run.policy.values(np.float32([0]))
    np.testing.assert_allclose(values if isinstance(agent, bx.C51) else values.max(), value, atol=0.1)


@pytest.mark.thorough
def test_prioritized_recurrent_dqn_remembers():
    agent = bx.DQN(network=small("lstm"), sequence_length=4, batch_size=64, learning_rate=3e-3)
    run = bx.train(
        agent, Cue, steps=5000, num_envs=7, replay=bx.Replay(capacity=2000, prioritized=True), progress=False
    )
    assert bx.evaluate(run.policy, Cue, episodes=50).returns.mean() == 1


def ppo_round(rounds=1, **options):
    learner, actor = learner_and_actor(bx.PPO(network=SMALL, **options), "CartPole-v1")
    return [learner.learn(actor.run(learner.collect_policy, length=64)) for _ in range(rounds)]


@pytest.mark.thorough
def test_ppo_stops_early_on_kl():
    (metrics,) = ppo_round(learning_rate=0.03, max_kl=0.005, epochs=30)
    assert 1 <= metrics["updates"] < 30


def test_an_update_that_max_kl_rejects_is_not_counted():
    """The first batch starts at a divergence of 0. The second sees what that update did, and is turned away."""
    assert ppo_round(2, max_kl=1e-7, learning_rate=0.03)[1]["updates"] == 1


@pytest.mark.parametrize(("target", "weights"), [(1e-9, [2, 4]), (10, [0.5, 0.25])])
def test_the_kl_penalty_adapts(target, weights):
    assert [
        metrics["kl_weight"] for metrics in ppo_round(2, initial_kl_weight=1, kl_target=target, clip=None)
    ] == weights


def test_the_ppo_loss_matches_its_formula():
    agent = final_agent(bx.PPO(network=SMALL, value_clip=0.05, entropy_weight=0.1, initial_kl_weight=0.7))
    learner, actor = learner_and_actor(agent, "CartPole-v1")
    learner.learn(actor.run(learner.collect_policy, length=64))  # Until then the normalizer knows no inputs.
    rollout, old = actor.run(learner.collect_policy, length=64), learner._engine.state
    rng = np.random.default_rng(0)
    new = jax.tree.map(lambda leaf: leaf + 0.3 * rng.standard_normal(leaf.shape, np.float32), old.agent.networks.model)
    estimates = ValueEstimates(*rng.normal(size=(2, 64, 2)).astype(np.float32))
    batch, estimates = trajectories_of(learner, rollout).cut(1, estimates)
    valid = np.asarray(batch.transitions.valid)
    loss, metrics = agent.loss(new, old.agent, batch, estimates, old.clock)

    p, q = (
        np.exp(actor(batch.inputs, None).discrete.log_probs)[valid][:, 0]
        for actor in (agent.model(old.agent), new.actor)
    )
    ratio = (q / p)[np.arange(len(p)), batch.sample.discrete[valid][:, 0]]
    before, advantage, value = (np.asarray(array)[valid] for array in (*estimates, new.critic(batch.inputs)))
    scaled, target = (advantage - advantage.mean()) / advantage.std(), before + advantage
    gain = np.minimum(ratio * scaled, ratio.clip(0.8, 1.2) * scaled)
    error = np.maximum((value - target) ** 2, (value.clip(before - 0.05, before + 0.05) - target) ** 2)
    expected = -gain + 0.5 * error + 0.1 * (q * np.log(q)).sum(-1) + old.agent.kl_weight * (p * np.log(p / q)).sum(-1)
    pulled_back = (scaled + 1).clip(0, 1) * np.maximum(np.log(0.6 / ratio), 0)
    assert pulled_back.any() and 0 < metrics["clip_share"] < 1
    assert loss == pytest.approx((expected + pulled_back).mean(), rel=1e-4)


@pytest.mark.parametrize("count", [1, 7, 256, 257, 1000])
def test_each_epoch_sees_each_sequence_once(count):
    order = np.asarray(jax.jit(on_policy._shuffled, static_argnums=(0, 1, 2))(count, 256, 3, jax.random.key(0)))
    assert order.shape[1] <= 256
    for epoch in order.reshape(3, -1):
        assert sorted(epoch[epoch >= 0]) == list(range(count))


@pytest.mark.thorough
def test_gradient_clipping_bounds_a_step_of_any_optimizer():
    agent = bx.PPO(network=SMALL, optimizer=optax.sgd(1.0), max_grad_norm=0.01, epochs=1)
    learner, actor = learner_and_actor(agent, "CartPole-v1")
    before = saved(learner, "state/agent.networks.model.")
    learner.learn(actor.run(learner.collect_policy, length=64))
    step = jax.tree.map(np.subtract, saved(learner, "state/agent.networks.model."), before)
    assert optax.tree.norm(step) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("length", [1, 50])
def test_the_reward_scale_does_not_depend_on_the_rollout_length(length):
    agent = bx.DQN(network=SMALL, gamma=0.9, normalize_rewards=True, warmup_steps=10**6)
    learner, actor = learner_and_actor(agent, lambda: Counter(24), replay=REPLAY)
    for _ in range(50 // length):
        learner.learn(actor.run(learner.collect_policy, length=length))
    running = np.cumsum(0.9 ** np.arange(24))
    assert learner._engine.state.statistics.return_moments.magnitude(REWARD_NORMALIZER) == pytest.approx(
        max(running.std(), running.max() / 4), rel=1e-4
    )


@pytest.mark.thorough
def test_learning_after_every_step_equals_the_loop_by_hand():
    agent = bx.DQN(network=small("gru", frames=2), warmup_steps=30, rollout_steps=1, batch_size=8, sequence_length=4)
    run = bx.train(
        agent, "CartPole-v1", steps=200, num_envs=2, replay=REPLAY, log_every=70, run_dir="run", progress=False
    )
    learner, actor = learner_and_actor(agent, "CartPole-v1", replay=REPLAY, steps=200)
    updates = 0
    while learner.steps < 200:
        updates += learner.learn(actor.run(learner.collect_policy, length=1))["updates"]
    assert (run.steps, run.metrics["updates"]) == (learner.steps, updates)
    ends = ((saved(each, "state/"), saved(each, "replay/ring/")) for each in (run, learner))
    for ours, theirs in zip(*map(jax.tree.leaves, ends), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_targets_follow_hard_or_soft():
    def follow(updates, **options):
        return bx.DQN(**options).follow(
            np.zeros(1), np.ones(1), Clock.at(0)._replace(updates=jax.numpy.uint32(updates))
        )[0]

    assert [follow(updates, target_period=3) for updates in range(6)] == [0, 0, 1, 0, 0, 1]
    assert follow(0, target_period=1, target_rate=0.25) == 0.25


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ornstein-uhlenbeck", 0.85)])
def test_exploration_noise(noise, correlation):
    class Long(Counter):
        action_space = Box(-10, 10, ())

        def step(self, action):
            return np.float32([0]), 0.0, False, False, {}

    learner, actor = learner_and_actor(bx.DDPG(network=SMALL, noise=noise, warmup_steps=0), Long, 16, replay=REPLAY)
    actions = actor.run(learner.collect_policy, length=400).action
    assert np.corrcoef(actions[1:].ravel(), actions[:-1].ravel())[0, 1] == pytest.approx(correlation, abs=0.04)
    assert actions.std() == pytest.approx(1 / np.sqrt(1 - correlation**2), rel=0.1)


@pytest.mark.thorough
def test_counters_pass_32_bits_and_schedules_hold():
    agent = bx.DQN(
        network=SMALL, epsilon=bx.Schedule(start=1, end=0.125), learning_rate=bx.Schedule(start=1e-3), batch_size=4
    )
    learner, actor = learner_and_actor(agent, lambda: Counter(-1), replay=REPLAY)
    for start in (2**31 - 100, 2**32 - 100):
        learner._engine.load(learner._engine.state._replace(clock=Clock.at(start, 10**6)))
        before = learner.policy
        assert sum(learner.learn(actor.run(learner.collect_policy, length=50))["updates"] for _ in range(10)) == 250
        assert learner.steps == start + 1000 and saved(learner)["state/exploration.epsilon"] == 0.125
        assert_same(*(saved(policy, "model.") for policy in (learner.policy, before)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bx.PPO(learning_rat=1), "Did you mean 'learning_rate'"),
        (lambda: bx.PPO(gamma=1.5), "gamma must be a number from 0 to 1, but is 1.5"),
        (lambda: bx.PPO(epochs=2.5), "epochs must be a whole number"),
        (lambda: bx.PPO(learning_rate=optax.constant_schedule(1)), "or a Schedule"),
        (lambda: bx.Network(memory="rnn"), "'lstm' or 'gru'"),
        (lambda: bx.Network(hidden=(64, 0)), "each of Network's hidden"),
        (lambda: bx.C51(min_return=3, max_return=1), "below"),
        (lambda: bx.Schedule(start=1, share=0.5, steps=10), "has both"),
        (lambda: bx.DQN(epsilon=bx.Schedule(start=100, end=5)), "end of DQN's epsilon must be a number from 0 to 1"),
        (lambda: bx.Replay(correction={"end": 2}), "end of Replay's correction must be a number from 0 to 1"),
        (lambda: bx.ReplayBuffer(bx.Replay()), "spec must be"),
        (lambda: bx.train(bx.PPO(), "CartPole-v1", steps=1, triggers=[bx.Evaluate(1), bx.Evaluate(2)]), "Two of"),
        (lambda: bx.train(bx.PPO, "CartPole-v1", steps=1), "agent must be"),
        (lambda: bx.train(bx.PPO(), "CartPole-v1", steps=1, replay=bx.Replay()), "on-policy"),
        (lambda: bx.train(bx.PPO(), "CartPole-v1", steps=1, resume=True), "run_dir"),
        (lambda: bx.train(bx.PPO(), "CartPole-v1", steps=1, triggers=[print]), "Trigger"),
    ],
)
def test_a_wrong_setting_is_named(make, message):
    with pytest.raises(bx.BellmaxError, match=message):
        make()


def test_c51_normalizes_rewards_only_where_nothing_says_otherwise():
    given = ({}, {"normalize_rewards": False}, {"min_return": 0, "max_return": 1})
    assert [final_agent(bx.C51(**options)).normalize_rewards for options in given] == [True, False, False]


def test_two_critics_cannot_share_a_memory():
    class Twice(bx.SAC):
        def critic_trunks(self, state):
            return state.critic.model.trunk, state.target.trunk

    with pytest.raises(bx.BellmaxError, match="share one memory"):
        learner_and_actor(Twice(network=bx.Network(hidden=(4,), memory="gru")), "Pendulum-v1", replay=REPLAY)
