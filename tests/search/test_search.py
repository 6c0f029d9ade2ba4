"""Search plays as well as honest play can, and no better."""

import pickle
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
import support
from helpers import scrambled, small
from ladders import (
    Bet,
    CompiledBet,
    Doors,
    FixedLadder,
    ForgetfulLadder,
    Nim,
    best_return,
    hide_prize,
    lowest,
    steps_during,
)
from tabletop import rock_paper_scissors

import bellmax as bx
from bellmax.cli import main
from bellmax.search import compiled_search, rollouts
from bellmax.search.sources import Simulation


def search(guide=lowest, steps=200, **options):
    return bx.Search(guide, steps=steps, fully_observed=True, **options)


def untrained(env, agent=None, scale=0.5):
    with bx.make_envs(env) as envs:
        return scrambled(bx.Learner(agent or bx.PPO(network=small(), normalize_rewards=False), envs.spec).policy, scale)


def never(observation):
    return 0


def take_one(observation):
    return 1


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("source", ["own", "other", "global", "compiled"])
def test_it_earns_what_honest_play_earns(source):
    env = CompiledBet if source == "compiled" else bx.Env(Bet, args={"source": source})
    guide = untrained(env) if source == "compiled" else never
    with pytest.warns() if source == "global" else np.errstate():  # Evaluation warns of the global generator.
        returns = bx.evaluate(search(guide, steps=150), env, episodes=200).returns
    assert 0.14 < returns.mean() / 2 < 0.34


@pytest.mark.parametrize("source", ["own", "other", "global", "spawned"])
def test_decisions_do_not_depend_on_the_live_generators_and_leave_them_as_they_were(source):
    env, decide, actions = Bet(source), search(never), set()
    observation, _ = env.reset(seed=13)
    for seed in range(6):
        env.np_random, env.other = np.random.default_rng(seed), np.random.RandomState(seed)
        np.random.seed(seed)
        before = pickle.dumps((env, np.random.get_state()))
        decide.reset()
        actions.add(decide(observation, env=env))
        assert pickle.dumps((env, np.random.get_state())) == before
    assert actions == {1} and observation > 0.8


def test_hidden_state_needs_a_function_that_draws_it_anew():
    with pytest.raises(bx.BellmaxError, match="fully_observed"):
        bx.evaluate(bx.Search(never), Doors)
    with pytest.raises(bx.BellmaxError, match="reset draws something"):
        bx.evaluate(search(never), Doors)
    returns = bx.evaluate(bx.Search(never, steps=100, horizon=1, redraw=hide_prize), Doors, episodes=40).returns
    assert (returns == bx.evaluate(take_one, Doors, episodes=40).returns).all() and returns.min() == 0
    with pytest.warns(bx.BellmaxWarning, match="left the first state"):
        bx.evaluate(bx.Search(never, redraw=lambda env, rng: Doors()), Doors, episodes=1)


@pytest.mark.parametrize("how", [None, "replay"])
def test_without_random_steps_it_finds_the_best_episode_within_its_budget(how):
    env, decide, total = FixedLadder(), search(steps=400, copy=how), 0
    observation, info = env.reset(seed=7)
    decide(observation, env=env, info=info)  # The first call also checks the environment.
    decide.reset()
    for _ in range(6):
        taken, action = steps_during(lambda: decide(observation, env=env, info=info))  # noqa: B023
        observation, reward, _, _, info = env.step(action)
        total += reward
        assert taken <= 400
    assert total == pytest.approx(best_return(7))


class ForgetfulAndFixed(ForgetfulLadder, FixedLadder):
    pass


def test_copies_that_lose_their_state_are_replaced_by_replays():
    assert bx.evaluate(search(steps=600), ForgetfulAndFixed, episodes=2).returns == pytest.approx(best_return(7))


def test_limits_are_kept_or_refused_by_name():
    limits = {"wear": bx.Constraint(per_episode=3)}
    result = bx.evaluate(search(steps=400), bx.Env(FixedLadder, constraints=limits), episodes=1)
    assert result.returns == pytest.approx(best_return(7, most_wear=3)) != best_return(7) and not result.exceeded
    with pytest.warns(bx.BellmaxWarning, match="no way to keep the limits"):
        bx.evaluate(search(), bx.Env(FixedLadder, constraints={"wear": bx.Constraint(per_episode=1)}), episodes=1)
    for guide, env, words in (never, Bet, "are random"), (lowest, lambda: FixedLadder(99), "further ahead"):
        with pytest.raises(bx.BellmaxError, match=f"Search keeps limits.*{words}"):
            bx.evaluate(search(guide, steps=50), bx.Env(env, constraints=limits))


def test_the_layout_of_the_batch_changes_no_decision():
    returns = [
        bx.evaluate(search(never, steps=80), Bet, episodes=12, **layout).returns.tolist()
        for layout in ({"num_envs": 1}, {"num_envs": 3}, {"num_envs": 4, "workers": 2})
    ]
    assert returns[0] == returns[1] == returns[2] and any(returns[0])


class Tally(FixedLadder):
    clock = [0]
    time = property(lambda self: self.clock[0], lambda self, time: self.clock.__setitem__(0, time))


class Wearing(Bet):
    wear = 0

    def step(self, bets):
        Wearing.wear += 1
        return self.reset()[0], -Wearing.wear, True, False, {}


class Reseeding(Bet):
    def reset(self, *, seed=None, options=None):
        self.kept = seed
        return super().reset(seed=seed)

    def step(self, bets):
        self.np_random = np.random.default_rng([self.kept, self.time])
        return super().step(bets)


class Keyed(Bet):
    def reset(self, *, seed=None, options=None):
        self.key = jax.random.key(seed)
        return super().reset(seed=seed)


@pytest.mark.parametrize(
    ("guide", "env", "words"),
    [
        (lowest, Tally, "would disturb the live one"),
        (never, Wearing, "share Wearing.wear"),
        (never, Reseeding, "seed that it keeps in .*kept"),
        (never, "Blackjack-v1", "reset draws something"),
        (never, Keyed, "would know the future"),
        (never, rock_paper_scissors, "take turns"),
        (never, lambda: gym.vector.SyncVectorEnv([Bet]), "batch"),
    ],
)
def test_refusals(guide, env, words):
    with pytest.raises(bx.BellmaxError, match=words):
        bx.evaluate(search(guide), env)


class Logged(Bet):
    log = []

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, bets):
        self.log.append(bets)
        return super().step(bets)


def test_its_checks_leave_the_global_generator_alone_and_it_names_a_shared_log():
    env = Logged("global")
    observation, _ = env.reset(seed=5)
    before = pickle.dumps(np.random.get_state())
    with pytest.warns(bx.BellmaxWarning, match=r"also change Logged\.log"):
        search(never)(observation, env=env)
    with pytest.raises(bx.BellmaxError, match="random"):
        bx.solve(never, Logged("global"))
    assert pickle.dumps(np.random.get_state()) == before


class Patience(Bet):
    """Stopping pays 1 at once, and waiting pays 2 after 50 steps."""

    def step(self, stops):
        self.time += 1
        return (
            np.float32([self.np_random.random()]),
            stops or 2 * (self.time == 50),
            stops or self.time == 50,
            False,
            {},
        )


def test_without_a_critic_a_quick_end_does_not_pass_for_better_than_the_rules_later_reward():
    assert bx.evaluate(search(never, steps=60), Patience, episodes=2).returns.tolist() == [2, 2]


def test_a_critics_errors_do_not_lead_it_away_from_a_policy_that_is_as_good():
    def flat():
        return gym.wrappers.TransformReward(FixedLadder(30), lambda reward: 1.0)

    policy, env = untrained(flat), flat()
    observation, info = env.reset(seed=0)
    decide = search(policy, horizon=2)
    for _ in range(20):
        action = decide(observation, env=env, info=info)
        assert action == policy.act(observation, mask=info["action_mask"])[0]
        observation, _, _, _, info = env.step(action)


def test_an_older_policy_file_has_no_critic_and_is_searched_by_rollouts():
    policy = bx.load_policy(Path(__file__).parents[1] / "data/formats/2/reinforce")
    with pytest.raises(bx.BellmaxError, match="no critic"):
        policy.state_value(np.zeros(4))
    options = {"episodes": 2, "max_episode_steps": 60}
    alone, searched = (bx.evaluate(each, "CartPole-v1", **options).returns for each in (policy, search(policy, 100)))
    assert (searched > alone).all()


def test_it_says_when_its_budget_allows_no_search():
    with pytest.warns(bx.BellmaxWarning, match="too few steps"):
        bx.evaluate(search(never, steps=2), Bet, episodes=1)


@pytest.mark.parametrize("sticks", [5, 6, 7, 9])
def test_the_tree_finds_the_winning_move_from_a_poor_rule_or_policy(sticks):
    game = Nim(sticks)
    game.reset()
    for guide in take_one, untrained(lambda: Nim(sticks)):
        assert search(guide, steps=600)(sticks, env=game) == sticks % 4 and game.sticks == sticks


def test_it_is_an_opponent_and_a_rival_and_can_be_recorded():
    game = bx.Env(Nim, args={"sticks": 7}, seats=["second"])
    assert (bx.evaluate("random", game, opponent=search(take_one), episodes=6).returns == -1).all()
    assert bx.train(bx.PPO(network=small()), bx.Env(Nim, opponent=search(take_one, 20)), steps=40, verdict=False).steps
    assert bx.compare({"search": search(), "rule": lowest}, FixedLadder, episodes=2).difference("search", "rule")[0] > 0
    Path("planner.py").write_text(
        "import bellmax, ladders\nsearch = bellmax.Search(ladders.lowest, steps=400, fully_observed=True)"
    )
    assert main(["record", "planner:search", "--out", "episode.csv", "--env", "ladders:FixedLadder"]) == 0
    assert np.nansum(np.genfromtxt("episode.csv", delimiter=",", names=True)["reward"]) == pytest.approx(best_return(7))


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("name", ["pgx/tic_tac_toe", "pettingzoo/classic/tictactoe-v3"])
def test_an_untrained_policy_with_search_does_not_lose_to_random_play(name):
    policy = untrained(name, scale=0.05)
    assert bx.evaluate(policy, name, opponent="random", episodes=20).returns.min() == -1
    assert bx.evaluate(search(policy, 600), name, opponent="random", episodes=20).returns.min() >= 0


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("env", "agent"),
    [
        (bx.envs.Pendulum, bx.PPO(network=small("gru"), share_encoder=True, normalize_rewards=False)),
        ("pgx/backgammon", None),
    ],
    ids=["pendulum", "backgammon"],
)
def test_compiled_rollouts_give_what_single_steps_give(env, agent):
    sandbox = Simulation.probed(bx.Env(env)).sandbox(untrained(env, agent)._engine, None, None, print)
    simulator, root = sandbox.simulator, sandbox.simulator.start(None, 0)
    sandbox.guide.advise([root], True)
    arguments = sandbox, root, [root.advice.action] * 3, [1, 2, 3], 5
    expected, steps = rollouts.played_rollouts(*arguments), simulator.steps
    np.testing.assert_allclose(compiled_search.compiled_rollouts(*arguments), expected, rtol=1e-3, atol=1e-4)
    assert simulator.steps == 2 * steps and sandbox.guide.has_values


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("kind", ["in process", "compiled", "games"])
@pytest.mark.parametrize("action", support.ACTIONS)
def test_any_action_space_goes_with_masks_sets_and_memory(action, kind):
    cell = support.Cell("ppo", action, "LSTM", action != "continuous", None, kind, sets=True)
    with cell.make_envs() as envs:
        policy = scrambled(bx.Learner(cell.make_agent(), envs.spec).policy)
        decide = bx.Search(policy, steps=40, horizon=2, fully_observed=True)
        assert bx.evaluate(decide, envs, episodes=2, max_episode_steps=5).lengths.min() > 0  # An illegal action raises.
