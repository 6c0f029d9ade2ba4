"""Comparisons are paired, and their intervals hold the truth as often as they claim."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from comparisons import SCORES, coverage
from environments import Counter
from helpers import SMALL, learner_and_actor
from plants import Days, Integrator, Tank, by_hand, by_simulator, idle, proportional
from scipy import stats

import bellmax as bx
from bellmax.cli import main


def made_up(**returns):
    return bx.Comparison(
        {
            name: bx.Evaluation(np.array(each, float), np.ones(len(each)), seeds=np.arange(len(each)))
            for name, each in returns.items()
        }
    )


def test_differences_are_those_of_a_plain_loop_and_much_surer_than_the_means():
    rivals = {"one": Integrator(0.5), "same": Integrator(0.5), "other": Integrator(0.52)}
    result = bx.compare(rivals, Tank, episodes=30, seed=0)
    gaps = by_hand(rivals["other"], Tank(), result.seeds) - by_hand(rivals["one"], Tank(), result.seeds)
    lead, student = result.difference("other", "one"), stats.ttest_1samp(gaps, 0).confidence_interval()
    assert lead.value == pytest.approx(gaps.mean(), rel=1e-3)
    assert 1 <= (lead.high - lead.low) / (student.high - student.low) + 1e-3 < 1.4
    assert lead.high - lead.low < (result.mean("one").high - result.mean("one").low) / 10
    assert result.difference("one", "other") == pytest.approx((-lead.value, -lead.high, -lead.low))
    assert result.difference("one", "same").value == 0 and "score the same in all 30 episodes" in str(result)


@pytest.mark.parametrize("name", SCORES)
def test_the_interval_holds_the_truth(name):
    assert coverage(name, episodes=50, repeats=400) >= 0.93


@pytest.mark.parametrize("episodes", [2, 3, 5, 10])
def test_also_for_a_few_episodes_of_normal_or_mostly_equal_returns(episodes):
    assert min(coverage(name, episodes, repeats=400) for name in ("normal", "wins, draws and losses")) >= 0.92


def test_a_few_equal_results_prove_little_unless_the_episodes_were_the_same():
    assert made_up(a=[1] * 4, b=[0] * 4).outcome("a", "b") == "undecided"
    assert made_up(a=[1] * 6, b=[0] * 6).outcome("a", "b") == "wins"  # as in the sign test
    assert made_up(a=[1] * 10).mean("a").low == pytest.approx(0.025**0.1, abs=0.03)  # as by Clopper and Pearson
    assert bx.evaluate("random", Counter, episodes=3).interval == (4, 4, 4)
    assert bx.evaluate("random", Counter, episodes=1).interval == (4, -np.inf, np.inf)


def test_it_says_when_the_episodes_cannot_tell_and_how_many_would():
    random = np.random.default_rng(0)
    noise = stats.zscore(random.normal(size=20), ddof=1)
    result = made_up(a=0.2 + noise, b=np.zeros(20))
    needed = int(result.episodes_needed("a", "b"))
    assert re.search(rf"20 episodes cannot tell a from b.*About {needed} would tell", str(result))
    again = [made_up(a=0.2 + random.normal(size=needed), b=np.zeros(needed)).outcome("a", "b") for _ in range(200)]
    assert 0.65 < again.count("wins") / 200 < 0.9


def test_vary_shows_a_lead_that_reverses_and_kept_info_is_compared():
    steady = {"one": lambda seen: [1.0], "two": lambda seen: [2.0]}
    result = bx.compare(steady, bx.Env(Tank, info=("pumped",)), episodes=12, vary={"outflow": np.array([0.8, 2.0])})
    low, high = result.variations
    assert (low.args, high.args) == ({"outflow": 0.8}, {"outflow": 2.0})
    assert [each.outcome("one", "two") for each in (result, low.comparison, high.comparison)] == [
        "wins",
        "wins",
        "loses",
    ]
    np.testing.assert_allclose(
        high.comparison.returns["two"], by_hand(steady["two"], Tank(2.0), result.seeds), rtol=1e-5
    )
    assert result.difference("two", "one", "info_mean/pumped").value == 1
    assert "reverses with outflow=2.0." in str(result) and "pumped per step: one 1, two 2" in str(result)


@pytest.mark.parametrize(
    "options", [{"env": Days}, {"env": Days()}, {"env": Days, "workers": 2}], ids=["class", "object", "workers"]
)
def test_episodes_that_follow_each_other_are_the_same_for_all(options):
    policy = learner_and_actor(bx.PPO(network=SMALL), Days)[0].policy
    result = bx.compare({"policy": policy, "rule": idle, "random": "random"}, episodes=7, **options)
    assert result.outcome("policy", "rule") == result.outcome("policy", "random") == "ties"


def test_a_lead_is_no_surer_than_a_mean_that_rests_on_a_few_equal_returns():
    result = made_up(a=[500] * 5, b=[30, 40, 35, 45, 38])
    assert result.difference("a", "b").low == pytest.approx(result.mean("a").low - 38, abs=10)


def test_a_run_its_folder_and_its_policy_are_the_same_player_and_a_far_input_is_noted():
    run = bx.train(bx.PPO(network=SMALL), Tank, steps=200, run_dir="run", progress=False)
    players = {"run": run, "folder": "run", "file": Path("run/last.policy"), "policy": run.policy}
    result = bx.compare(players, Tank, episodes=3, vary={"outflow": [100]})
    assert len({tuple(returns) for returns in result.returns.values()}) == 1
    assert "For run, observation[0] is -" in result.variations[0].comparison.notes[0]


def test_in_a_game_all_meet_the_same_opponent():
    rivals = {"first": lambda seen, mask: mask.argmax(), "random": "random", "again": "random"}
    result = bx.compare(rivals, "pettingzoo/classic/tictactoe-v3", episodes=12)
    assert result.outcome("random", "again") == "ties" and "as player_2 it wins" in str(result)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"policies": [idle]}, "takes a dict of policies and rules by name"),
        ({"policies": {"mine": 3}}, "The entry 'mine' must be a policy"),
        ({"policies": {"mine": lambda seen: seen[9]}}, "While 'mine' played: The rule <lambda> raised IndexError"),
        ({"vary": {"outflw": [1]}}, "With outflw=1: Making the environment raised TypeError"),
        ({"vary": {"outflow": 2}}, r"vary\['outflow'\] must be a list"),
        ({"vary": {"a": range(100), "b": range(100)}}, "10,000 combinations"),
        ({"vary": {"outflow": [1]}, "env": Tank()}, "Pass its id, class or function"),
        ({"episodes": 0}, "^episodes must be"),
    ],
)
def test_a_wrong_argument_is_named(arguments, words):
    with pytest.raises(bx.BellmaxError, match=words):
        bx.compare(**{"policies": {"idle": idle}, "env": Tank} | arguments)


def test_a_wrong_name_or_metric_is_named():
    with pytest.raises(bx.BellmaxError, match="Did you mean 'mine'"):
        made_up(mine=[1, 2]).difference("mien", "mine")
    with pytest.raises(bx.BellmaxError, match="no metric 'cost'"):
        made_up(mine=[1, 2]).mean("mine", "cost")


def test_the_commands_take_rules(capsys):
    line = "compare plants:by_simulator plants:idle --env plants:Tank --workers 0 --episodes 8 --vary outflow=0.5,2"
    assert main([*line.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    varied = result["variations"][1]
    assert varied["args"] == {"outflow": 2} and varied["differences"]["plants:idle"]["return"]["low"] > 0
    expected = by_hand(by_simulator, Tank(2), result["seeds"], ("env", "info"))
    np.testing.assert_allclose(varied["returns"]["plants:by_simulator"], expected, rtol=1e-5)
    assert main(["eval", "plants:Integrator", "--env", "plants:Tank", "--workers", "0"]) == 0
    assert f"mean return {bx.evaluate(Integrator(), Tank).interval}" in capsys.readouterr().out
    assert main(["compare", "plants:idle", "random"]) == 2 and "Give it with --env" in capsys.readouterr().err


def test_episodes_are_saved_as_a_table(capsys):
    line = "record plants:proportional --env plants:Tank --env.info pumped --episodes 2 --out steps.csv"
    assert main(line.split()) == 0
    with Path("steps.csv").open(newline="") as stream:
        rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(stream)]
    for number, expected in enumerate(bx.evaluate(proportional, Tank, episodes=2).returns):
        assert sum(row["reward"] for row in rows if row["episode"] == number) == pytest.approx(expected, rel=1e-5)
    for row in rows:
        assert (
            row["action"] == pytest.approx(proportional([row["observation[0]"]])[0], abs=1e-5) == row['info["pumped"]']
        )


@pytest.mark.thorough
def test_a_rule_is_filmed_and_a_games_table_names_the_seats():
    Path("lean.py").write_text("def rule(seen, env):\n    return int(env.unwrapped.state[2] > 0)\n")
    assert main(["record", "lean:rule", "--env", "CartPole-v1", "--max-episode-steps", "5"]) == 0
    assert Path("play.gif").read_bytes().startswith(b"GIF")
    game = "pettingzoo/classic/tictactoe-v3"
    learner_and_actor(bx.PPO(network=SMALL), game)[0].policy.save("game.policy")
    assert main(["record", "game.policy", "--env", game, "--opponent", "self", "--out", "game.csv"]) == 0
    assert {line.split(",")[1] for line in Path("game.csv").read_text().splitlines()} == {
        "seat",
        "player_1",
        "player_2",
    }
