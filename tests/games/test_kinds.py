"""What Bellmax concludes about a game: its interface, its seats, whether it is zero-sum, and which rewards count."""

import functools
import json
from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL
from tabletop import Matrix, Round, Script, Vault, roles

import bellmax as bx
from bellmax.cli import main
from bellmax.envs.compiled.classic import CartPole
from bellmax.storage.folder import RunFolder

QUICK = bx.PPO(network=SMALL, rollout_steps=16, epochs=2)
UNLEARNED = "gets a reward that follows none of its own actions"


def untrained(game):
    with bx.make_envs(game) as games:
        return bx.Learner(QUICK, games.spec).policy


@functools.cache
def keyholder():
    """A policy that always takes the same action in a vault, and that action."""
    policy = untrained(vault)
    return policy, int(policy.act(np.zeros(2))[0])


def vault(**options):
    game = Vault(**options)
    game.shows_seat = False
    return game


@pytest.mark.parametrize("options", [{}, {"base": -3.0}, {"coin": 0.25}], ids=["nothing", "a cost", "a side bet"])
def test_a_team_is_scored_as_a_team_whatever_random_play_earns(options):
    policy, key = keyholder()
    result = bx.evaluate(policy, bx.Env(vault, args={"key": key, **options}), episodes=12)
    assert result.returns.tolist() == [1 + options.get("base", 0)] * 12 and not result.outcomes


@pytest.mark.parametrize(("prize", "base"), [((1, -1), 0), ((0.5, -0.5), 0.5)])
def test_a_contest_that_random_play_always_draws_is_scored_against_random_play(prize, base):
    policy, key = keyholder()
    result = bx.evaluate(policy, bx.Env(vault, args={"key": key, "prize": prize, "base": base, "needed": 1}))
    assert result.returns.tolist() == [1] * 10 and result.outcomes["right"]["wins"] == 1


def test_the_commands_draw_no_conclusion_from_no_evidence(capsys):
    policy, key = keyholder()
    policy.save("team.policy")
    assert not main(["check", "tabletop:Vault"])
    assert "random play cannot tell whether they are zero-sum" in capsys.readouterr().out
    game = ["--env", f"{__name__}:vault", "--env.args", f"key={key}", "--workers", "0"]
    assert not main(["eval", "team.policy", *game, "--json"])
    assert json.loads(capsys.readouterr().out)["mean_return"] == 1


@pytest.mark.thorough
@pytest.mark.long
def test_a_study_scores_a_team_as_a_team():
    policy, key = keyholder()
    agent, game = bx.PPO(network=SMALL, rollout_steps=16, learning_rate=0), bx.Env(vault, args={"key": key})
    options = {"trials": 2, "repeats": 2, "processes": 0, "space": {"epochs": [1, 2]}, "progress": False}
    assert bx.tune(agent, game, steps=5, start_from=policy, **options).stock_scores.tolist() == [1, 1]


class Revealed(Matrix):
    """The seats toss for a stake. Once `is_open`, both also pay a fee that varies."""

    is_open = False

    def __init__(self):
        super().__init__(self.paid, shows_seat=True)

    def paid(self, left, right, cue):
        return self.rng.choice([-1, 1]) * np.array([1, -1]) - Revealed.is_open * self.rng.uniform(5, 6)


@pytest.mark.thorough
def test_training_revises_the_guess_for_its_scores_its_best_policy_and_its_findings(monkeypatch, capsys):
    def reveal(run):
        monkeypatch.setattr(Revealed, "is_open", run.steps > 2_000)

    run = bx.train(QUICK, Revealed, steps=6_000, run_dir="run", triggers=[bx.Every(1, reveal)])
    rows = [row for row in run.history if "eval_return" in row]
    assert "eval_margin" in rows[0] and "eval_margin" not in rows[-1] and -6 < rows[-1]["eval_return"] < -5
    best = bx.policies.storage.score_in(RunFolder(Path("run")).best_policy())
    assert best == max(row["eval_return"] for row in rows if "eval_margin" not in row)
    assert "random play" not in " ".join(run.findings) and "it wins" not in capsys.readouterr().err


@pytest.mark.thorough
def test_a_contest_ends_with_a_word_on_mixed_strategies(capsys):
    bx.train(QUICK, "kuhn_poker:KuhnPoker", steps=400)
    assert "it can be exploited, so use policy.sampled()" in capsys.readouterr().err


class PaysTheFallen(Matrix):
    """The left seat leaves after one round, and is paid in the next."""

    def __init__(self):
        super().__init__(None)

    def step(self, actions):
        leaver = self.agents.pop(0)
        return self.shown(), {"left": 1.0, "right": 1.0}, {leaver: True}, {}, {}


def tipped(actions, made):
    return jnp.where(made == 1, jnp.stack([0.0, 1 + actions[0]]), 0)


@pytest.mark.parametrize(
    ("game", "seat"),
    [
        (lambda: Script([("first", (0, 1)), ("second", (0, 0))]), "second"),
        (lambda: Script([("first", (0, 1))]), "second"),
        (lambda: Script([("first", (0, 0)), ("second", (1, -1))], ante=(-1, -1)), "first"),
        (bx.Env(lambda: Script([("first", (-1, 1))]), seats=["second"], opponent="random"), "second"),
        (PaysTheFallen, "left"),
        (Round(tipped), "player_1"),
    ],
    ids=["before the first turn", "never moves", "at the reset", "by the opponent", "after leaving", "pgx"],
)
def test_a_reward_that_is_reported_and_not_learned_from_gets_a_message(game, seat):
    with pytest.warns(bx.BellmaxWarning, match=f"Seat '{seat}' {UNLEARNED}") as caught:
        bx.evaluate(untrained(game), game, episodes=2)
    assert len(caught) == 1


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("game", [PaysTheFallen, Round(tipped)], ids=["python", "compiled"])
def test_training_gives_that_message_too(game):
    with pytest.warns(bx.BellmaxWarning, match=UNLEARNED):
        bx.train(QUICK, game, steps=1, progress=False)


@pytest.mark.parametrize(("pays", "mean"), [((-1, 1), 0), ((1, 1), 1)], ids=["a fold", "a team"])
def test_a_reward_that_the_mover_learns_from_gets_none(pays, mean):
    game = functools.partial(Script, [("first", pays)])
    assert bx.evaluate(untrained(game), game, opponent="self", episodes=2).returns.tolist() == [mean] * 2
    assert bx.evaluate(untrained(game), game, opponent="random", episodes=2).returns.mean() == mean


@pytest.mark.parametrize("seat", range(3))
def test_the_seats_of_pgx_are_in_the_order_of_play(seat):
    game = Round(lambda actions, made: (made == 3) * (jnp.float32([10, 20, 30]) + actions), players=3)
    game = bx.Env(game, seats=[f"player_{seat}"], opponent=lambda seen: 1)
    policy = untrained(game)
    own = policy.act({"observation": np.zeros(1), "action_mask": np.ones(2)})[0]
    result = bx.evaluate(policy, game, episodes=20)
    assert set(result.returns) == {10 * (seat + 1) + own} and set(result.opponent_returns) == {(52 - 10 * seat) / 2}


def test_player_0_opens_every_game_of_tic_tac_toe():
    stones = set()

    def reply(seen):
        stones.add(int(seen["observation"].sum()))
        return seen["action_mask"].argmax()

    game = bx.Env("pgx/tic_tac_toe", seats=["player_0"], opponent=reply)
    bx.evaluate(untrained(game), game, episodes=20)
    assert {1, 3} <= stones <= {1, 3, 5, 7}


@pytest.mark.parametrize("last", [None, lambda: 0])
def test_a_parallel_game_may_have_an_attribute_named_last(last):
    game = roles()
    game.last = last
    assert bx.evaluate(untrained(game), game, opponent="self").lengths.tolist() == [1] * 10


class WithoutBase:
    """The old Gym's interface, from a class that inherits nothing."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)
    possible_agents = ("rover",)

    def reset(self):
        return 0

    def step(self, action):
        return 1, 1.0, True, {}


class Decorated(gym.Wrapper):
    possible_agents, batched, batch_size = ("rover",), True, 5

    def observation_spec(self):
        return None

    action_spec = last = observation_spec


class Compiled(CartPole):
    possible_agents = ("rover",)


@pytest.mark.parametrize("env", [WithoutBase, Decorated(gym.make("CartPole-v1")), Compiled])
def test_attributes_of_another_interface_do_not_change_an_environments_own(env):
    with bx.make_envs(env) as envs:
        assert not envs.seats and envs.reset(0).first.tolist() == [True]
