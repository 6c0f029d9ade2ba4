"""Each finding, on a run that is broken in that way."""

import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL, assert_same, read_rows
from tasks import LatePay, Quiz, Shift

import bellmax as bx
from bellmax.cli import main
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.findings import findings, remarks
from bellmax.evaluation.verdict import Verdict

thorough = pytest.mark.thorough
QUICK = {"network": SMALL, "rollout_steps": 16, "learning_rate": 0.01, "epochs": 2}


def diagnosed(agent, env, steps, **options):
    run = bx.train(agent, env, steps=steps, run_dir="run", **options)
    record = json.loads(Path("run/findings.json").read_text())
    assert record["version"] == 1 and run.findings == [
        f"{each['verdict']} {each['advice']}" for each in record["findings"]
    ]
    return {each["name"]: text for each, text in zip(record["findings"], run.findings, strict=True)}


class Corridor(gym.Env):
    """Three cells that look alike, and the middle one swaps left and right. Only chance gets through."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.cell = max(self.cell + (1 if action != (self.cell == 1) else -1), 0)
        self.time += 1
        return np.float32([0]), -1.0, self.cell == 3, self.time == 100, {}


class Fickle(Quiz):
    """Nothing can be earned after the step `until`."""

    def __init__(self, until):
        super().__init__()
        self.left = until

    def step(self, action):
        self.left -= 1
        return super().step(action if self.left > 0 else -1)


@pytest.mark.filterwarnings("error")
def test_a_healthy_run_gets_none_and_logs_its_vitals(capsys):
    assert not diagnosed(bx.PPO(**QUICK), Quiz, 6_000)
    assert "Finding" not in capsys.readouterr().err
    last = read_rows("run")[-1]
    assert last["value"] == pytest.approx(last["earned_value"], abs=0.1) and last["gradient_norm"] > 0
    assert last["clipped_inputs"] == last["dead_units"] == 0 and last["exploration"] < 0.1
    assert main(["diagnose", "run", "--env", "tasks:Quiz"]) == 0
    assert re.search(r"no findings.\sOn \d+ new episodes, the policy scores 1 ", capsys.readouterr().out)


@pytest.mark.filterwarnings("error")
def test_no_reward_is_a_line_of_the_summary_and_of_the_command(capsys):
    found = diagnosed(bx.PPO(**QUICK), lambda: Quiz(pay=lambda *_: 0), 500)
    assert list(found) == ["no_reward"] and f"Finding: {found['no_reward']}" in capsys.readouterr().err
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert main(["diagnose", "run"]) == 0
    assert f"- {found['no_reward']}" in capsys.readouterr().out
    assert before == {path: path.read_bytes() for path in before}


def test_no_updates():
    assert list(diagnosed(bx.DQN(network=SMALL), Quiz, 100)) == ["no_updates"]


def test_no_progress():
    found = diagnosed(bx.PPO(**QUICK), lambda: Quiz(show=lambda _: [0]), 6_000)
    assert "check that the observation shows what matters" in found["no_progress"]


def test_collapse_says_where_the_best_policy_is():
    found = diagnosed(bx.PPO(**QUICK), lambda: Fickle(500), 6_000, triggers=[bx.Evaluate(1_000)])
    assert list(found) == ["collapse"] and "The best policy is run/best.policy" in found["collapse"]


@thorough
def test_runaway_values(optimized):
    """The deadly triad: the trained network is its own target, at a high rate."""
    options = {"network": bx.Network(layer_norm=False), "normalize_rewards": False, "double": False, "n_step": 1}
    agent = bx.DQN(**options, target_period=1, learning_rate=0.01, normalize_observations=False)
    assert "was really earned" in diagnosed(agent, "CartPole-v1", 10_000)["runaway_values"]


def test_exploration_died():
    agent = bx.PPO(**QUICK | {"learning_rate": 3.0})
    assert "Raise entropy_weight" in diagnosed(agent, lambda: Quiz(show=lambda _: [0]), 6_000)["exploration_died"]


def test_actions_at_a_bound_are_a_finding_only_in_a_run_that_is_stuck(capsys):
    def make():
        return Quiz(action_space=Box(0, 1, ()), pay=lambda action, answer: -abs(action - 5 - answer))

    assert not diagnosed(bx.PPO(**QUICK), make, 6_000) and "Widen the bounds" in capsys.readouterr().err
    stuck = [row | {"saturated_actions": 1.0} for row in log_of(np.zeros(100), np.zeros((100, 10)))]
    assert "actions_at_bounds" in [each.name for each in findings(Evidence(stuck, {}))]


@pytest.mark.thorough
def test_greedy_is_worse(capsys):
    assert diagnosed(bx.PPO(**QUICK), Corridor, 6_000).keys() - {"no_progress"} == {
        "greedy_is_worse",
        "loses_to_random_play",
    }
    assert main(["diagnose", "run", "--env", f"{__name__}:Corridor"]) == 0
    assert "The greedy policy scores -100, far below" in capsys.readouterr().out


def test_so_says_the_end_of_a_run_that_evaluates():
    assert "greedy_is_worse" in diagnosed(bx.PPO(**QUICK), Corridor, 6_000, triggers=[bx.Evaluate(3_000)])


def test_short_gamma():
    found = diagnosed(bx.PPO(**QUICK, gamma=0.5), lambda: LatePay(40, deciding=1), 8_000)
    assert "after about 40 steps" in found["short_gamma"] and "gamma=0.99" in found["short_gamma"]


def test_dwarfed_rewards():
    def make():
        return Shift(10, lambda _, random: -1e9 if random.random() < 0.01 else 1, terminates=True)

    assert "A reward of -1e+09 dwarfs" in diagnosed(bx.PPO(**QUICK), make, 3_000)["dwarfed_rewards"]


@pytest.mark.thorough
def test_clipped_targets():
    agent = bx.C51(network=SMALL, min_return=0, max_return=0.5, warmup_steps=100)
    assert "Widen min_return" in diagnosed(agent, Quiz, 1_000)["clipped_targets"]


def test_coarse_inputs():
    def make():
        return Quiz(Box(0, np.inf, (1,), np.float64), lambda answer: [1.7e9 + answer])

    assert "subtract that offset" in diagnosed(bx.PPO(**QUICK), make, 500)["coarse_inputs"]


def test_asking_for_findings_changes_no_bits():
    def train(*triggers):
        return bx.train(bx.PPO(**QUICK), Quiz, steps=500, triggers=triggers, progress=False).policy

    assert_same(train(), train(bx.Every(100, lambda run: {"found": len(run.findings)})))


def test_a_folder_that_is_no_run_is_named(capsys):
    Path("empty").mkdir()
    assert main(["diagnose", "empty"]) != 0 and "empty" in capsys.readouterr().err


def log_of(means, noise):
    """A hundred rows of ten episodes each."""
    returns = means[:, None] + noise
    rows = [{"return": each.mean(), "return_deviation": each.std()} for each in returns]
    return [row | {"steps": 100 * n, "episodes": 10 * n, "updates": n} for n, row in enumerate(rows, 1)]


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        (np.zeros(100), ["no_progress"]),
        (np.linspace(0, 2, 100), []),
        (np.minimum(np.arange(100.0), 3), []),
        (np.interp(np.arange(100), [0, 50, 80], [0, 5, 0]), ["collapse"]),
    ],
    ids=["flat", "slow", "quick", "collapsed"],
)
def test_noise_seldom_changes_the_verdict(means, expected):
    noises = np.random.default_rng(0).normal(size=(100, 100, 10))
    verdicts = [[each.name for each in findings(Evidence(log_of(means, noise), {}))] for noise in noises]
    assert verdicts.count(expected) >= 90


@pytest.mark.parametrize(("plateau", "is_rising"), [(100, True), (55, False), (0, False)])
def test_a_run_that_ends_on_the_rise_says_so(plateau, is_rising):
    rows = [{"steps": step, "episodes": 10 * step, "return": min(step, plateau)} for step in range(1, 101)]
    words = " ".join(remarks(Evidence([row | {"updates": 1} for row in rows], {})))
    assert "from 63 in the third quarter to 88 in the last" in words if is_rising else not words


def test_a_few_noisy_episodes_cannot_tell():
    """As when TD3 solves MountainCarContinuous after two failed episodes."""
    returns = [-30, -35, 80, 90, *[93] * 8]
    rows = [{"steps": 1000 * n, "episodes": n, "updates": n, "return": each} for n, each in enumerate(returns, 1)]
    evidence = Evidence([row | {"saturated_actions": 0.95} for row in rows], {})
    assert not findings(evidence) and "cannot tell" in " ".join(remarks(evidence))


def noisy_arms(lead):
    random = np.random.default_rng(0)
    return lambda: Quiz(action_space=Discrete(3), pay=lambda action, _: lead * (action == 1) + random.normal())


@pytest.mark.filterwarnings("ignore:The environment gave other results")
@pytest.mark.thorough
@pytest.mark.parametrize("agent", [bx.LinUCB(), bx.LinearThompson(), bx.NeuralBandit(network=SMALL)], ids=type)
def test_a_bandit_that_finds_the_best_arm_at_once_has_no_finding(agent):
    for seed in range(3):
        assert not bx.train(agent, noisy_arms(lead=2), steps=2_000, log_every=500, seed=seed, progress=False).findings


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The environment gave other results")
def test_a_bandit_that_gains_nothing_has_one():
    assert "no_progress" in diagnosed(bx.LinUCB(), noisy_arms(lead=0), 3_000)


def test_a_fall_in_training_confirms_a_fall_in_two_compared_episodes():
    def found(late):
        rows = [
            {"steps": row, "updates": row, "episodes": 5 * row, "return": late * (row > 9), "return_deviation": 10}
            for row in range(1, 21)
        ]
        returns = {"policy": np.array([-50.0, -130.0]), "start": np.zeros(2)}
        played = bx.Comparison({name: bx.Evaluation(each, np.ones(2)) for name, each in returns.items()})
        evidence = Evidence(rows, {"start_from": "first.policy"}, verdict=Verdict(played))
        return [each.name for each in findings(evidence)]

    assert "no_progress" in found(late=-80) and "no_progress" not in found(late=0)


def test_unchanged_policy():
    assert list(diagnosed(bx.PPO(**QUICK | {"learning_rate": 0}), Quiz, 300)) == ["unchanged_policy"]


@pytest.mark.thorough
def test_a_started_run_is_judged_by_its_greedy_policy_also_after_a_resume(capsys):
    """Training pays for other answers than the environment that the run is scored in."""
    good = bx.train(bx.PPO(**QUICK), Quiz, steps=15_000).policy

    def mislead(run):
        run.envs.set_attr("pay", wrong_answers)

    with pytest.warns(bx.BellmaxWarning, match="pay"):
        found = diagnosed(bx.PPO(**QUICK), Quiz, 4_000, start_from=good, triggers=[bx.Every(1, mislead)])
    assert "worse than at the start. The policy loses to the policy at step 0 by 0." in found["no_progress"]
    assert "still rising" not in capsys.readouterr().err

    options = {"steps": 600, "start_from": good, "run_dir": "stopped", "resume": True}
    bx.train(bx.PPO(**QUICK), Quiz, **options, triggers=[bx.Every(200, lambda run: run.stop())])
    assert not bx.train(bx.PPO(**QUICK), Quiz, **options).findings
    assert "The policy and the policy at step 0 score the same in all" in capsys.readouterr().err


def wrong_answers(action, answer):
    return action != answer
