"""Relabelled goals, against the episodes that they came from."""

import collections

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import SMALL, assert_same, saved, small

import bellmax as bx
from bellmax.data.experience import join
from bellmax.goals.hindsight import Hindsight
from bellmax.policies.policy import engine_of

HINDSIGHT = bx.Replay(capacity=5_000, hindsight=True)


class Walk(gym.Env):
    """A walk on a line with a pit at -3. A state and a goal also show their episode and time, which nothing pays."""

    action_space = Discrete(2)
    observation_space = Dict({key: Box(-np.inf, np.inf, (3,)) for key in ("achieved_goal", "desired_goal")})

    def __init__(self, length=12, ends_at_goal=True, pit=-3):
        self.length, self.ends_at_goal, self.pit = length, ends_at_goal, pit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([0, self.np_random.integers(2**20), 0])
        return self.observe(), {"toll": 0}

    def observe(self):
        return {"achieved_goal": self.state, "desired_goal": np.float32([4, -1, -1])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal[0] - desired_goal[0]) - info["toll"]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.ends_at_goal and bool(achieved_goal[0] == desired_goal[0])

    def step(self, action):
        self.state = self.state + np.float32([1 if np.ravel(action)[0] > 0 else -1, 0, 1])
        info = {"toll": self.state[2] % 2, "wait": 1 / self.state[2]}
        judged = (*self.observe().values(), info)
        terminated = self.compute_terminated(*judged) or self.state[0] == self.pit
        return self.observe(), self.compute_reward(*judged), terminated, self.state[2] == self.length, info


class Glide(Walk):
    action_space = Box(-1, 1, (1,))


def kept(env, **options):
    return bx.Env(env, info=["toll"], **options)


def endless(length):
    return kept(Walk, args={"length": length, "ends_at_goal": False, "pit": None})


def real_and_relabelled(env, remembers=False, rounds=40):
    with bx.make_envs(env, num_envs=3) as envs:
        learner, actor = bx.Learner(bx.DQN(network=SMALL), envs.spec), bx.Actor(envs)
        carry = engine_of(learner.collect_policy).function.blank_state(1).carry
        hindsight = Hindsight(envs, envs.spec, 4, carry, remembers, seed=0)
        rollouts = [actor.run(learner.collect_policy, length=7) for _ in range(rounds)]
        return join(rollouts), join([piece for rollout in rollouts for piece in hindsight.relabelled(rollout)])


@pytest.mark.parametrize(("remembers", "ends_at_goal"), [(False, True), (True, True), (False, False)])
def test_each_relabelled_step_is_a_real_one_judged_for_a_later_goal(remembers, ends_at_goal):
    real, told = real_and_relabelled(kept(Walk, discount_key="wait", args={"ends_at_goal": ends_at_goal}), remembers)
    states = real.steps.observation["achieved_goal"]
    actions = {tuple(states[t + 1, column]): real.action[t, column] for t, column in np.argwhere(real.valid)}
    steps = told.steps[:, 0]
    achieved, desired = steps.observation["achieved_goal"], steps.observation["desired_goal"]
    assert told.valid.sum() > 1_000 and steps.terminated.any()
    for t in np.flatnonzero(told.valid) + 1:
        (place, episode, time), goal = achieved[t], desired[t]
        assert tuple(goal) in actions and goal[1] == episode and goal[2] >= time
        assert achieved[t - 1, 1:].tolist() == [episode, time - 1] and (desired[t - 1] == goal).all()
        assert told.action[t - 1, 0] == actions[place, episode, time] and not steps.last[t - 1]
        assert steps.reward[t] == -abs(place - goal[0]) - time % 2
        assert steps.terminated[t] == (place == -3 or (ends_at_goal and place == goal[0]))
        assert steps.discount[t] == 1 / time or place in (4, -3)
    assert achieved[steps.first, 2].any() != remembers


def test_a_steps_goals_are_uniform_over_what_follows_it():
    _, told = real_and_relabelled(endless(length=5), rounds=150)
    seen = told.steps[1:].observation
    times = (seen[key][told.valid][:, 2].astype(int).tolist() for key in ("achieved_goal", "desired_goal"))
    counts = collections.Counter(zip(*times, strict=True))
    tellings = told.valid.sum() / 5
    assert tellings == pytest.approx(4 * 3 * 150 * 7 / 6, rel=0.05)
    expected = {(time, goal): 1 / (6 - time) for time in range(1, 6) for goal in range(time, 6)}
    assert {pair: count / tellings for pair, count in counts.items()} == pytest.approx(expected, abs=0.03)


def test_an_episode_without_end_is_relabelled_too():
    assert real_and_relabelled(endless(length=-1), rounds=150)[1].valid.sum() > 3 * 3_500


def trained(agent, env, **options):
    return bx.train(agent, kept(env), steps=400, num_envs=2, progress=False, **{"replay": HINDSIGHT, **options})


@pytest.mark.thorough
def test_workers_and_a_resume_change_no_bit():
    agent = bx.DQN(network=small("gru"), warmup_steps=100, batch_size=8, sequence_length=4)
    options = {"replay": bx.Replay(capacity=5_000, hindsight=True, prioritized=True)}
    whole = trained(agent, Walk, run_dir="whole", **options)
    trained(agent, Walk, run_dir="run", triggers=[bx.Every(170, lambda run: run.stop())], **options)
    assert_same(trained(agent, Walk, run_dir="run", resume=True, workers=2, **options).policy, whole.policy)
    assert whole.steps < 400 + 32 and whole.metrics["updates"] == (whole.steps - 100) // 4
    assert np.count_nonzero(saved(whole)["replay/ring/weights.0"]) > 2 * whole.steps


@pytest.mark.thorough
@pytest.mark.parametrize(("agent", "env"), [(bx.C51, Walk), (bx.SAC, Walk), (bx.TD3, Glide), (bx.DDPG, Glide)])
def test_every_agent_with_replay_takes_it(agent, env):
    replay = bx.Replay(capacity=5_000, hindsight=True, host=agent is bx.TD3)
    run = trained(agent(network=SMALL, warmup_steps=300, batch_size=8), env, replay=replay, run_dir="run")
    assert run.metrics["updates"] and np.count_nonzero(saved(run)["replay/ring/weights.0"]) > 2 * run.steps


class Unjudged(gym.Env):
    action_space, observation_space = Walk.action_space, Walk.observation_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("CartPole-v1", "needs a Dict observation with the keys 'achieved_goal'"),
        (Unjudged, r"needs the environment's compute_reward\("),
        (Walk, r"compute_reward misses the key 'toll'.*Env\(info=\)"),
        (gym.vector.SyncVectorEnv([Walk]), "in place of a compiled or vector environment"),
    ],
)
def test_what_an_environment_lacks_is_named(env, words):
    with pytest.raises(bx.BellmaxError, match=words):
        bx.train(bx.DQN(network=SMALL), env, steps=100, replay=HINDSIGHT, progress=False)


def test_a_reward_that_compute_reward_does_not_give_is_doubted():
    with pytest.warns(bx.BellmaxWarning, match="where compute_reward gives"):
        real_and_relabelled(kept(Walk, wrappers=["ClipReward(0, 1)"]))


def test_it_is_refused_where_no_environment_is_at_hand():
    spec = bx.make_envs(Walk).spec
    for user, attempt in {
        "a Learner": lambda: bx.Learner(bx.DQN(), spec, replay=HINDSIGHT),
        "a ReplayBuffer": lambda: bx.ReplayBuffer(spec, replay=HINDSIGHT),
        "a ReplayServer": lambda: bx.ReplayServer("table", spec, agent=bx.DQN(), replay=HINDSIGHT),
        "actors": lambda: bx.train(bx.DQN(), Walk, steps=1, replay=HINDSIGHT, actors=1),
        "a dataset": lambda: bx.train(bx.DQN(), dataset="data", steps=1, replay=HINDSIGHT),
    }.items():
        with pytest.raises(bx.BellmaxError, match=f"cannot go with {user}"):
            attempt()


@pytest.mark.thorough
def test_a_run_that_never_reaches_its_goal_is_told_of_hindsight():
    unpaid = bx.Env(Walk, wrappers=["ClipReward(0, 0)"])
    (finding,) = bx.train(bx.DQN(network=SMALL, warmup_steps=20), unpaid, steps=100, progress=False).findings
    assert finding.endswith("with Replay(hindsight=True).")


class Line(gym.Env):
    """Arriving at the goal pays 1. There is a pit at -3, and no `compute_terminated`."""

    action_space = Discrete(2)
    observation_space = Dict({key: Box(-np.inf, np.inf, (1,)) for key in ("achieved_goal", "desired_goal")})

    def __init__(self, goal=2, ends=True, radius=None):
        self.goal, self.ends, self.radius = np.float32([goal]), ends, radius

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = np.float32([0]), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = abs(achieved_goal[0] - desired_goal[0])
        return float(distance == 0) if self.radius is None else -distance

    def step(self, action):
        self.place, self.time = self.place + np.float32(2 * action - 1), self.time + 1
        has_arrived = abs(self.place - self.goal)[0] <= (self.radius or 0)
        terminated = (has_arrived and self.ends) or self.place[0] == -3
        reward = Line.compute_reward(self, self.place, self.goal, {})
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, terminated, self.time == 12, {}


class Stubbed(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class Passing(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        pass


class NeverEnding(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return False


@pytest.mark.parametrize(
    ("make", "args", "radius"),
    [
        (Line, {}, 0),
        (Line, {"goal": 99}, 0),
        (Line, {"ends": False}, -1),
        (Line, {"goal": 4, "radius": 1}, 1),
        (Line, {"goal": 99, "radius": 1}, -1),
        (Stubbed, {}, 0),
        (Passing, {}, 0),
        (NeverEnding, {}, 0),
    ],
)
def test_relabelled_episodes_end_where_the_real_ones_do(make, args, radius):
    told = real_and_relabelled(bx.Env(make, args=args))[1]
    later = told.valid[:, 0] & (np.arange(len(told.valid)) > len(told.valid) // 4)
    steps = told.steps[1:, 0][later]
    place, goal = (steps.observation[key][:, 0] for key in ("achieved_goal", "desired_goal"))
    assert (place == goal).sum() > 50
    np.testing.assert_array_equal(steps.terminated, (abs(place - goal) <= radius) | (place == -3))


@pytest.mark.thorough
@pytest.mark.long
def test_no_value_exceeds_the_one_reward_that_an_episode_can_pay():
    agent = bx.DQN(network=SMALL, warmup_steps=200)
    policy = bx.train(agent, Line, steps=6_000, replay=HINDSIGHT, progress=False).policy
    assert policy.values({"achieved_goal": [1], "desired_goal": [2]}).max() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("factor", [100, 0.01])
def test_a_wrapper_that_scales_a_sparse_reward_is_named_once(factor):
    scaled = bx.Env(Line, wrappers=[lambda env: gym.wrappers.TransformReward(env, lambda reward: factor * reward)])
    with pytest.warns(bx.BellmaxWarning, match=f"A step paid {factor}, where compute_reward gives 1") as caught:
        real_and_relabelled(scaled)
    assert len(caught) == 1


class ForBatches(Line):
    def compute_reward(self, achieved_goal, desired_goal, infos):
        assert all(info == {} for info in infos) and len(infos) == len(achieved_goal)
        return (achieved_goal[:, 0] == desired_goal[:, 0]).astype(float)

    def compute_terminated(self, achieved_goal, desired_goal):
        return (achieved_goal == desired_goal).all(axis=1)


class Restless(Line):
    """Its function draws a number, moves the goal, and writes to its arguments."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        has_arrived = achieved_goal[0] == desired_goal[0]
        self.goal += self.np_random.random()
        achieved_goal -= desired_goal
        return has_arrived


class StubWrapper(gym.Wrapper):
    def compute_reward(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


@pytest.mark.parametrize("make", [ForBatches, Restless, lambda: StubWrapper(Line())])
def test_functions_written_for_another_library_give_the_same_rows_and_leave_the_environment_alone(make):
    def rows(make):
        with bx.make_envs(make) as envs:
            learner, actor = bx.Learner(bx.DQN(network=SMALL), envs.spec), bx.Actor(envs)
            carry = engine_of(learner.collect_policy).function.blank_state(1).carry
            hindsight = Hindsight(envs, envs.spec, 4, carry, False, seed=0)
            told = [
                piece for _ in range(30) for piece in hindsight.relabelled(actor.run(learner.collect_policy, length=7))
            ]
            return [piece.steps for piece in told], envs.call("goal"), envs.call("np_random")[0].random()

    assert_same(rows(make), rows(Line))
