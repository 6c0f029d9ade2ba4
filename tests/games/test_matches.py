"""Opponents, progress and resuming."""

import json
import tomllib
from pathlib import Path

import imageio.v2 as imageio
import jax
import numpy as np
import pytest
from environments import Counter
from helpers import SMALL, assert_same, learner_and_actor, read_rows, small, trajectories_of
from jax.flatten_util import ravel_pytree
from judges import lost_lines
from kuhn_poker import KuhnPoker, exploitability
from parlour import AllAtOnce, InRotation, TakingTurns

import bellmax as bx
from bellmax.agents.ppo import ValueEstimates
from bellmax.cli import main
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.findings import findings
from bellmax.games import opponents
from bellmax.games.outcomes import ratings
from bellmax.learning.setup import Setup, final_agent
from bellmax.maths.schedules import Clock
from bellmax.runs.evaluate import default_evaluation

NOUGHTS = "pettingzoo/classic/tictactoe-v3"
QUICK = bx.PPO(network=SMALL, rollout_steps=16, epochs=2)


def untrained(game):
    with bx.make_envs(game) as games:
        return bx.Learner(QUICK, games.spec).policy


def test_the_policy_takes_each_seat_in_turn_against_a_function():
    def first_free(seen):
        assert seen["observation"].dtype == np.int8
        return seen["action_mask"].argmax()

    def naive(seat):
        import pettingzoo

        game = pettingzoo.make("aec", NOUGHTS.removeprefix("pettingzoo/"))
        game.reset()
        for agent in game.agent_iter():
            seen, reward, ended, *_ = game.last()
            if ended and agent == seat:
                return reward
            game.step(None if ended else policy.act(seen)[0] if agent == seat else first_free(seen))

    policy = untrained(NOUGHTS)
    result = bx.evaluate(policy, NOUGHTS, opponent=first_free, episodes=6, num_envs=1)
    assert result.returns.tolist() == [naive("player_1"), naive("player_2")] * 3
    for seat, shares in result.outcomes.items():
        assert shares[{1: "wins", 0: "draws", -1: "losses"}[naive(seat)]] == sum(shares.values()) == 1


def test_a_stored_opponent_remembers_as_it_does_in_act():
    learner, _ = learner_and_actor(bx.PPO(network=small("lstm", frames=2)), NOUGHTS)
    opponent, state = learner.policy, None
    opponent.save("opponent.policy")

    def by_hand(seen):
        nonlocal state
        action, state = opponent.act(seen, None if seen["observation"][..., 0].sum() == 0 else state)
        return action

    policy = untrained(NOUGHTS).sampled()
    results = [bx.evaluate(policy, NOUGHTS, opponent=each, num_envs=1) for each in (Path("opponent.policy"), by_hand)]
    assert_same(*((each.returns, each.lengths) for each in results))


def test_a_function_gets_a_mask_from_info_if_it_takes_one():
    opponents = {"north": lambda seen, mask: mask.argmax() + 1, "south": "random"}
    assert len(bx.evaluate(untrained(AllAtOnce), bx.Env(AllAtOnce, seats=["east"]), opponent=opponents).returns) == 10


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"opponent": lambda seen: 0}, r"opponent in seat 'player_\d' answered 0: the action is masked out"),
        ({"opponent": lambda seen: (4, None)}, r"opponent in seat 'player_\d' answered \(4, None\)"),
        ({"opponent": "randon"}, 'An opponent other than "pool" must be a policy, .* or "random"'),
        ({"opponent": 3}, "a function of the observation, .* but is 3"),
        ({"seats": ["player_3"], "opponent": "random"}, "no seat 'player_3'. Did you mean"),
        ({"seats": ["player_1"]}, "Nobody plays 'player_2'"),
        ({"opponent": {"player_1": "random"}}, "Nobody plays 'player_2'"),
        ({"make": "CartPole-v1", "opponent": "random"}, "need a game"),
        ({"make": "pgx/conect_four"}, "Did you mean 'connect_four'"),
    ],
)
def test_a_fault_in_the_seating_is_named(options, words):
    with pytest.raises(bx.BellmaxError, match=words):
        bx.train(QUICK, bx.Env(**{"make": NOUGHTS} | options), steps=1, progress=False)


def test_the_pool_stays_spread_over_the_whole_run():
    learner, _ = learner_and_actor(QUICK, NOUGHTS)
    members, rng = opponents.OpponentPool(1000), np.random.default_rng(0)
    members.use_policy(learner._engine.collect_policy)
    joined = {}
    for steps in range(0, 100_000, 500):
        members.count(500)
        joined.setdefault(members._members[-1], steps)
        members.choose(rng.random(1000) < 0.5, rng)
    assert [joined[each] for each in members._members] == list(range(0, 100_000, 8_000))
    shares = {policy: games.mean() for policy, games in members.playing(np.ones(1000, bool))}
    assert len(shares) == 14 and shares[members.newest] == pytest.approx(0.5, abs=0.06)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("agent", "game"),
    [
        (bx.PPO(network=small("gru", frames=2), rollout_steps=8, epochs=1), bx.Env(TakingTurns, opponent="pool")),
        (bx.DQN(network=small("gru"), warmup_steps=50, batch_size=16), bx.Env(AllAtOnce, info=["total"])),
        (bx.PPO(network=SMALL, rollout_steps=8, epochs=1), "pgx/tic_tac_toe"),
    ],
    ids=["pool", "replay", "compiled"],
)
def test_a_resumed_run_ends_with_the_same_bits(agent, game, monkeypatch):
    monkeypatch.setattr(opponents, "FIRST_PERIOD", 10)
    options = {"steps": 600, "num_envs": 2, "progress": False, "resume": True}
    whole = bx.train(agent, game, run_dir="whole", **options)
    for stop in (200, 400):
        bx.train(agent, game, run_dir="parts", triggers=[bx.Every(stop, lambda run: run.stop())], **options)
    assert_same(whole.policy, bx.train(agent, game, run_dir="parts", **options).policy)


@pytest.mark.thorough
@pytest.mark.long
def test_self_play_has_defaults_of_its_own_which_a_run_keeps(monkeypatch):
    def stored(agent, game, folder):
        bx.train(agent, game, steps=1, run_dir=folder, progress=False)
        return Path(folder, "config.toml").read_text()

    assert "magnet_weight = 0.5" in stored(QUICK, KuhnPoker, "self")
    assert "magnet_weight = 0.0" in stored(QUICK, bx.Env(KuhnPoker, opponent="random"), "fixed")
    assert "magnet_weight = 0.0" in stored(bx.PPO(network=SMALL, magnet_weight=0), KuhnPoker, "given")
    assert "magnet_weight = 0.5" in stored(bx.preset("ppo-textbook", network=SMALL)["agent"], KuhnPoker, "preset")
    monkeypatch.setattr("bellmax.games.task.SELF_PLAY", {bx.PPO: {"magnet_weight": 0.9}})
    bx.train(QUICK, KuhnPoker, steps=500, run_dir="self", resume=True, progress=False)
    assert "magnet_weight = 0.5" in Path("self/config.toml").read_text()


@pytest.mark.thorough
@pytest.mark.long
def test_a_contest_is_scored_against_random_play_and_a_team_by_itself(capsys):
    run = bx.train(QUICK, NOUGHTS, steps=2_000, run_dir="run")
    assert "as player_1 it wins" in capsys.readouterr().err and Path("run/best.policy").exists()
    for seat in ("player_1", "player_2"):
        assert sum(run.metrics[f"eval_{outcome}/{seat}"] for outcome in ("wins", "draws", "losses")) == 1
    team = bx.train(QUICK, "pettingzoo/mpe/simple_spread-v4", steps=1, triggers=[bx.Evaluate(1, episodes=2)])
    assert team.metrics["eval_return"] < 0 and "eval_margin" not in team.metrics


@pytest.mark.parametrize(("steps", "count", "games"), [(3_000, 1, 25), (60_000, 17, 31), (3_000_000, 20, 500)])
def test_default_evaluations_and_their_probes_stay_within_their_share(steps, count, games, monkeypatch):
    envs = bx.make_envs(lambda: InRotation([lambda: Counter(length=6)]))
    monkeypatch.setattr(type(envs), "default_opponent", "random")
    (evaluation,) = default_evaluation(envs, bx.DQN(), steps)
    assert count * (games + 10) * 6 <= 0.07 * steps and not default_evaluation(envs, bx.DQN(), 100)
    assert (envs.trial.moves, steps // evaluation.every, evaluation.episodes) == (6, count, games)


@pytest.mark.thorough
def test_one_ready_game_serves_for_training_and_scoring():
    run = bx.train(QUICK, KuhnPoker(), steps=400, progress=False)
    assert "eval_wins/dealer" in run.metrics and 0 < run.evaluation_steps <= 40


@pytest.mark.thorough
def test_a_fixed_opponent_gives_outcomes_in_training():
    bx.train(QUICK, bx.Env(NOUGHTS, opponent="random"), steps=60, num_envs=4, run_dir="run", progress=False)
    row = read_rows("run")[0]
    assert row["wins/player_1"] + row["draws/player_1"] + row["losses/player_1"] == pytest.approx(1)
    assert "eval_return" not in row


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize(("rate", "is_found"), [(1e-9, True), (3e-3, False)])
def test_a_policy_that_is_no_better_than_random_play_is_found(rate, is_found, optimized):
    agent = bx.PPO(network=SMALL, learning_rate=rate, rollout_steps=64)
    scoring = bx.Evaluate(2_000, episodes=60, sampled=True)
    findings = bx.train(agent, "pgx/tic_tac_toe", steps=40_000, triggers=[scoring], progress=False).findings
    assert ["margin over random play is not significantly better" in each for each in findings] == [True] * is_found


def test_a_board_gets_wider_filters_and_its_own_defaults():
    def setup(game):
        with bx.make_envs(f"pettingzoo/classic/{game}-v3") as games:
            return Setup.chosen_for(final_agent(bx.PPO(), games.spec), games.spec)

    board, few_cells = setup("connect_four"), setup("tictactoe")
    assert [(layer.channels, layer.side) for layer in board.spec.rules.encodings[0].convolutions] == [(64, 4)]
    assert (board.agent.epochs, few_cells.agent.epochs) == (4, 10)


@pytest.mark.thorough
def test_the_magnet_adds_its_divergence_to_the_loss_and_follows_slowly():
    def after_a_round(weight):
        agent = bx.PPO(network=SMALL, magnet_weight=weight, magnet_rate=0.25, learning_rate=0.01, epochs=4)
        learner, actor = learner_and_actor(agent, "CartPole-v1")
        before = learner._engine.state.agent
        rollout = actor.run(learner.collect_policy, length=64)
        return before, learner.learn(rollout), learner._engine.state.agent, trajectories_of(learner, rollout)

    before, weak, after, batch = after_a_round(1e-3)
    assert after_a_round(30.0)[1]["magnet_kl"] < weak["magnet_kl"] / 3
    expected = jax.tree.map(lambda old, new: 0.75 * old + 0.25 * new, before.magnet, after.networks.model.actor)
    np.testing.assert_allclose(ravel_pytree(after.magnet)[0], ravel_pytree(expected)[0], atol=1e-6)

    batch, estimates = batch.cut(64, ValueEstimates(*np.zeros((2, 64, 2), np.float32)))
    arguments = (after.networks.model, after, batch, estimates, Clock.at(0))
    losses = [bx.PPO(magnet_weight=weight).loss(*arguments)[0] for weight in (1.0, 3.0)]
    models, options = (after.networks.model.actor, after.magnet), [np.full((64, 2, 1), option) for option in (0, 1)]
    new, old = (np.exp(list(map(model(batch.inputs, None).discrete.log_prob, options))) for model in models)
    assert (losses[1] - losses[0]) / 2 == pytest.approx((new * np.log(new / old)).sum(0)[batch.valid].mean(), rel=1e-2)


def test_ratings_recover_the_strengths_behind_the_results():
    true = np.array([400.0, -100, 150, 0])
    chances = 1 / (1 + 10 ** ((true - true[:, None]) / 400)) * (1 - np.eye(4))
    np.testing.assert_allclose(ratings(1e6 * chances), true, atol=0.1)
    assert np.isfinite(ratings(np.array([[0, 10], [0, 0]]))).all()


def first_legal(observation):
    return observation["action_mask"].argmax()


@pytest.mark.thorough
def test_the_commands_understand_games(capsys):
    def printed(*words):
        assert not main(words)
        return capsys.readouterr().out

    assert "one seat's gain is the others' loss" in (report := printed("check", NOUGHTS))
    assert "player_1, player_2" in report and "can resume exactly" in report
    quick = ("--steps", "300", "--rollout-steps", "8", "--network.hidden", "8", "--workers", "0")
    printed("train", "ppo", NOUGHTS, *quick, "--run-dir", "first", "--env.opponent", "pool")
    printed("train", "ppo", NOUGHTS, *quick, "--run-dir", "second", "--env.opponent", "first")
    assert "Against random, as player_1 it wins" in printed("eval", "first")
    assert "Against first, as player_1 it wins" in printed("eval", "second")
    assert "first_legal, as player_1 it wins" in printed("eval", "first", "--opponent", f"{__name__}:first_legal")
    assert "Rating" in printed("eval", "first", "second", "--sampled")
    table = json.loads(printed("eval", "first", "second", "--json"))
    assert table["players"] == ["first", "second", "random"] and table["ratings"][-1] == 0
    np.testing.assert_allclose(np.array(table["points"]) + np.transpose(table["points"]), 1 - np.eye(3))
    assert "first, after" in printed("diagnose", "first")
    printed("record", "first", "--env.args", "screen_height=240")
    assert len(imageio.mimread("play.gif")) >= 6


def test_the_judges_know_perfect_and_poor_play():
    equilibrium = {"": (0, 0, 0), "c": (1 / 3, 0, 1), "b": (0, 1 / 3, 1), "cb": (0, 1 / 3, 1)}  # Kuhn (1950)
    table = np.array(list(equilibrium.values()))
    assert exploitability(lambda seen: seen[3:] @ table @ seen[:3]) == pytest.approx(0, abs=1e-6)
    assert exploitability(lambda seen: 0.5) == pytest.approx(11 / 24)
    assert lost_lines(first_legal) > 100


@pytest.mark.thorough
@pytest.mark.parametrize(("agent", "steps"), [(bx.PPO(), 500_000), (bx.DQN(), 300_000)], ids=["PPO", "DQN"])
@pytest.mark.long
def test_self_play_masters_tic_tac_toe(agent, steps, optimized):
    run = bx.train(agent, "pgx/tic_tac_toe", steps=steps, progress=False)
    assert lost_lines(lambda seen: run.policy.act(seen)[0]) == 0 and not run.findings


@pytest.mark.parametrize(
    ("greedy", "sampled", "found"),
    [
        ([0.6, -0.1], [0.2, 0.25], ["needs_chance"]),
        ([0.1, 0.1], [0.07, 0.07], []),
        ([0, 0], [0.02, 0], ["no_progress"]),
    ],
)
def test_progress_in_a_game_of_luck_goes_by_the_sampled_policy(greedy, sampled, found):
    bx.train(QUICK, KuhnPoker, steps=300, run_dir="run", progress=False)
    settings = tomllib.loads(Path("run/config.toml").read_text())
    settings["evaluate"] = [each | {"episodes": 500} for each in settings["evaluate"]]
    rows = [
        {"steps": 1 + row, "updates": 1, "episodes": 1, "eval_margin_deviation": 2.6, "sampled_margin_deviation": 2.6}
        | {"eval_margin": greedy[row > 5], "sampled_margin": sampled[row > 5] + row / 1e4}
        for row in range(20)
    ]
    assert [each.name for each in findings(Evidence(rows, settings))] == found
