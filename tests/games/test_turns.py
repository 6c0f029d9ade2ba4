"""A column holds one seat's own turns, as PettingZoo's own loop shows them."""

import collections
import functools
import itertools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL, assert_same, learner_and_actor, small
from parlour import SEATS, AllAtOnce, InRotation, Mortal, TakingTurns

import bellmax as bx
from bellmax.acting.collectors import collector_for
from bellmax.data import experience
from bellmax.envs import RandomEnv
from bellmax.games.backlog import MAX_LEAD


def replayed(kind, record):
    """For each seat, (observation, reward, terminated, truncated, action) of every turn."""
    turns, game = collections.defaultdict(list), kind()
    for seed, moves in record:
        result = game.reset(seed=seed)
        if kind is TakingTurns:
            for agent, action in zip(game.agent_iter(), moves, strict=False):
                observation, *rest, _ = game.last()
                turns[agent].append((observation.tolist(), *rest, action))
                game.step(action)
            continue
        result = (result[0], {}, {}, {})
        for actions in [*moves, {}]:
            for agent, observation in result[0].items():
                rest = (each.get(agent, 0) for each in result[1:4])
                turns[agent].append((observation.tolist(), *rest, actions.get(agent)))
            result = game.step(actions) if actions else None
    return turns


def turns_in(rollout, column):
    """Without the idle rows, which repeat the observation before them."""
    steps, turns = rollout.steps[:, column], []
    for row in range(1, len(rollout.valid)):
        seen = steps.observation[row].tolist()
        is_repeat = seen == steps.observation[row - 1].tolist() and steps.first[row] and not steps.last[row]
        if rollout.valid[row, column] or not is_repeat:
            action = None if steps.last[row] else rollout.action[row, column]
            turns.append((seen, steps.reward[row], steps.terminated[row], steps.truncated[row], action))
    return turns


@pytest.mark.parametrize("kind", [TakingTurns, AllAtOnce])
@pytest.mark.parametrize("length", [1, 6, 150])
def test_columns_match_a_naive_replay(kind, length):
    with bx.make_envs(kind, num_envs=2) as games:
        policy, actor = bx.Learner(bx.PPO(network=SMALL), games.spec).collect_policy, bx.Actor(games)
        rollouts = [actor.run(policy, length=length) for _ in range(300 // length)]
        records = games.call("record")
    for before, after in itertools.pairwise(rollouts):
        assert_same(before.steps[-1], after.steps[0])
        assert (after.position == before.position + length).all()
    rollout = experience.join(rollouts)
    assert rollout.valid.shape == (300, 6) and not (rollout.steps.last[:-1] & rollout.valid).any()
    for game, record in enumerate(records):
        expected = replayed(kind, record[1:])  # The first reset only finds the spec.
        for seat, name in enumerate(SEATS):
            found = turns_in(rollout, 2 * seat + game)
            assert len(found) > 20 and found == expected[name][: len(found)]


@pytest.mark.parametrize("kind", [TakingTurns, AllAtOnce])
def test_evaluation_adds_up_all_that_a_seat_is_paid(kind):
    with bx.make_envs(bx.Env(kind, seats=["east"], opponent="random", info=["total"])) as games:
        result = bx.evaluate(bx.Learner(bx.PPO(network=SMALL), games.spec).policy, games, episodes=30)
        record = games.call("record")[0][1:]
    games = [replayed(kind, [each]) for each in record]
    totals = np.array([[sum(turn[1] for turn in game[seat]) for seat in SEATS] for game in games])
    assert result.returns.tolist() == totals[:, 1].tolist()
    assert result.opponent_returns.tolist() == totals[:, [0, 2]].mean(1).tolist()
    assert result.lengths.tolist() == [sum(turn[-1] is not None for turn in game["east"]) for game in games]
    assert result.info["total"].tolist() == [game["east"][-1][0][2] for game in games]
    assert result.outcomes["east"]["wins"] == np.mean(totals[:, 1] > totals.mean(1))


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("game", [TakingTurns, bx.Env(TakingTurns, opponent="random"), "pgx/tic_tac_toe"])
def test_each_seat_has_a_memory_of_its_own_turns(game):
    learner, actor = learner_and_actor(bx.PPO(network=small("gru", frames=3)), game)
    engine = learner._engine
    staleness = jax.jit(engine.update.staleness)
    for _ in range(4):
        rollout = engine.update.prepare(actor.run(learner.collect_policy, length=9))
        assert rollout.valid.any() and staleness(engine.state, rollout) < 1e-12


def test_a_seat_that_hardly_moves_loses_no_turn_and_holds_up_no_other():
    class Count(gym.Env):
        observation_space, action_space = Box(0, np.inf, ()), Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.count = 0
            return 0, {}

        def step(self, action):
            self.count += 1
            return self.count, 1, False, False, {}

    game = functools.partial(InRotation, [Count, Count], [0] * 9 + [1])
    learner, actor = learner_and_actor(bx.PPO(network=small("gru")), game, num_envs=1)
    with pytest.warns(bx.BellmaxWarning, match=f"{MAX_LEAD} turns more than another"):
        rollout = experience.join([actor.run(learner.collect_policy, length=50) for _ in range(8)])
    for column, count in enumerate(rollout.valid.sum(0)):
        seen = rollout.steps.observation[:, column]
        assert count > 40 and seen[:-1][rollout.valid[:, column]].tolist() == list(range(count))
        assert seen[1:][rollout.valid[:, column]].tolist() == list(range(1, count + 1))


def test_the_compiled_loop_collects_what_single_moves_do():
    with bx.make_envs("pgx/tic_tac_toe", num_envs=3) as games:
        policy = bx.Learner(bx.PPO(network=small("gru", frames=2)), games.spec)._engine.collect_policy
        single = collector_for(games, 0)
        expected = [single.collect(policy, 10) for _ in range(3)]
        whole = collector_for(games, 0)
        state, collect = whole.state_for(policy), jax.jit(whole.collect_purely, static_argnums=1)
    for each in expected:
        state, rollout, _ = collect(policy.function, 10, state)
        assert_same((each.steps, each.action, each.history), (rollout.steps, rollout.action, rollout.history))
        np.testing.assert_allclose(each.log_prob, rollout.log_prob, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.long
def test_a_policy_passes_between_pgx_and_pettingzoo():
    def first_free(seen):
        return seen["action_mask"].argmax()

    names = ("pgx/connect_four", "pettingzoo/classic/connect_four-v3")
    policy = bx.train(bx.PPO(network=SMALL, rollout_steps=8), names[0], steps=1, progress=False).policy
    games = [bx.evaluate(policy, name, opponent=first_free, episodes=12) for name in names]
    assert set(zip(games[0].returns, games[0].lengths, strict=True)) == set(
        zip(games[1].returns, games[1].lengths, strict=True)
    )


@pytest.mark.thorough
def test_workers_change_no_bits():
    agent = bx.PPO(network=SMALL, rollout_steps=16)
    runs = [bx.train(agent, TakingTurns, steps=300, num_envs=3, workers=n, progress=False) for n in (0, 2)]
    assert_same(*(run.policy for run in runs))


def test_a_dead_workers_games_begin_anew():
    with bx.make_envs(Mortal, workers=1) as games, pytest.warns(bx.BellmaxWarning, match="Restart 1 of"):
        rollout = bx.Actor(games).run(bx.Learner(bx.PPO(network=SMALL), games.spec).collect_policy, length=200)
    moves = rollout.steps.observation[..., 1]
    assert rollout.valid[100:].any() and (moves[1:] > moves[:-1])[rollout.valid].all()


def test_evaluation_makes_up_for_a_game_that_died_with_its_worker():
    with bx.make_envs(Mortal, workers=1) as games, pytest.warns(bx.BellmaxWarning, match="Restart 1 of"):
        result = bx.evaluate(bx.Learner(bx.PPO(network=SMALL), games.spec).policy, games, opponent="self")
    assert len(result.returns) == 10


def test_whole_games_are_counted_and_cut():
    endless = functools.partial(InRotation, [lambda: gym.make("MountainCar-v0").unwrapped] * 2)
    learner, actor = learner_and_actor(bx.REINFORCE(network=SMALL), "pgx/tic_tac_toe")
    assert actor.run(learner.collect_policy, episodes=5).steps.terminated[1:].sum() == 10
    learner, _ = learner_and_actor(bx.PPO(network=SMALL), endless)
    result = bx.evaluate(learner.policy, endless, episodes=3, max_episode_steps=20, opponent="self")
    assert len(result.returns) == 3 and (result.lengths <= 10).all() and (result.returns <= -9).all()


class Scored(AllAtOnce):
    """Those who terminate are shown nothing but their score."""

    due = 7

    def reset(self, seed=None, options=None):
        self.options = options
        return super().reset(seed)

    def step(self, actions):
        seen, rewards, ended, cut, _ = super().step(actions)
        infos = {agent: self.info() | {"score": int(ended[agent] or cut[agent])} for agent in seen}
        return {agent: seen[agent] for agent in seen if not ended[agent]}, rewards, ended, cut, infos


def test_a_last_turn_without_an_observation_keeps_its_info():
    learner, actor = learner_and_actor(bx.PPO(network=SMALL), bx.Env(Scored, info=["score"]))
    steps = actor.run(learner.collect_policy, length=40).steps
    assert steps.terminated.any() and (steps.info["score"][steps.terminated] == 1).all()


def test_attributes_are_the_games_own_and_its_reset_options():
    games = bx.make_envs(bx.Env(Scored, reset_options={"level": 1}))
    games.set_attr("reset_options", {"level": 2})
    next(games.random_play(seed=0))
    assert (games.call("due"), games.call("options")) == ([7], [{"level": 2}])


def test_an_opponent_needs_a_seat():
    with pytest.raises(bx.BellmaxError, match="leaves none to the opponent"):
        bx.make_envs(bx.Env(AllAtOnce, seats=SEATS, opponent="random"))


class Forgetful(TakingTurns):
    def step(self, action):
        mover, owed = self.agent_selection, self._cumulative_rewards[self.agent_selection]
        super().step(action)
        if action is not None:
            self._cumulative_rewards[mover] += owed


class Lingering(TakingTurns):
    def _was_dead_step(self, action):
        pass


class Crashing(TakingTurns):
    def step(self, action):
        return 1 / 0 if self.agent_selection == "east" else super().step(action)


class Blind(AllAtOnce):
    def observe(self, agent):
        return super().observe(agent) * (np.nan if agent == "south" else 1)


class Misshapen(AllAtOnce):
    def observe(self, agent):
        return super().observe(agent)[: 3 - (agent == "east")]


class Vanishing(AllAtOnce):
    def step(self, actions):
        observations, rewards, *_, infos = super().step(actions)
        return observations, rewards, {}, {}, infos


@pytest.mark.parametrize(
    ("game", "words"),
    [
        (Lingering, r"Game 0 of unruly, move \d+.*has finished, but stays in agents"),
        (Crashing, r"Game 0 of unruly, move \d+, seat 'east': the environment raised ZeroDivisionError"),
        (Blind, r"Game 0 of unruly, move \d+, seat 'south': observation.*nan"),
        (Misshapen, r"Game 0 of unruly, move 0, seat 'east': observation must have shape"),
        (Vanishing, r"Game 0 of unruly.*has left agents without a last turn"),
    ],
)
def test_a_fault_names_the_game_and_the_seat(game, words):
    with pytest.raises(bx.BellmaxError, match=words):
        bx.train(bx.PPO(network=SMALL), game, steps=1, num_envs=1, progress=False)


def test_rewards_that_are_never_cleared_are_doubted():
    with bx.make_envs(Forgetful) as games, pytest.warns(bx.BellmaxWarning, match="last.. reports another reward"):
        assert games.trial.results


@pytest.mark.thorough
def test_seats_with_other_spaces_are_trained_in_turn():
    sizes = [functools.partial(RandomEnv, Box(0, 1, (size,)), Discrete(size), masked=True) for size in (2, 3, 2)]
    game, agent = functools.partial(InRotation, sizes), bx.PPO(network=SMALL, rollout_steps=8)
    with pytest.raises(bx.BellmaxError, match=r"spaces differ.*Seat 'seat_1'.*seats=\['seat_0', 'seat_2'\], opponent="):
        bx.train(agent, game, steps=1)
    outer = bx.train(agent, bx.Env(game, seats=["seat_0", "seat_2"], opponent="random"), steps=1, progress=False).policy
    inner = bx.train(agent, bx.Env(game, seats=["seat_1"], opponent=outer), steps=1, progress=False).policy
    assert (outer.spec.observation.shape, inner.spec.observation.shape) == ((2,), (3,))
    with pytest.raises(bx.BellmaxError, match="Seat 'seat_0' does not fit the opponent"):
        bx.evaluate(inner, bx.Env(game, seats=["seat_1"]), opponent=inner)
