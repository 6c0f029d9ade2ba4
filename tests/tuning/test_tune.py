"""Studies. Most use a bandit, whose trials are quick, on a task whose score is a setting of the environment."""

import functools
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from environments import Counter
from helpers import SMALL

import bellmax as bx
from bellmax.agents.catalog import AGENTS
from bellmax.cli import main
from bellmax.errors import DivergenceError
from bellmax.runs.experiment import Experiment
from bellmax.storage.folder import read_table
from bellmax.tuning import space

LENGTHS = {"env.args.length": {"low": 1, "high": 40, "whole": True}}
tune = functools.partial(bx.tune, bx.LinUCB(), Counter, steps=50, space=LENGTHS, repeats=2, processes=0, progress=False)


def trials_in(folder):
    return json.loads(Path(folder, "study.json").read_text())["trials"]


@pytest.fixture
def pretend(monkeypatch):
    """Takes a function from a trial's plan to its score, in place of training. Returns the plans that were run."""

    def use(score):
        plans = []

        def run_trial(plan, report):
            plans.append(plan)
            all(report(number, score(plan)) for number in range(1, 6))

        monkeypatch.setattr("bellmax.tuning.study.run_trial", run_trial)
        return plans

    return use


def length(plan):
    return plan.env.args.get("length", 4)


def test_the_search_finds_a_peak_and_prunes_what_is_poor(pretend):
    plans = pretend(lambda plan: -abs(length(plan) - 30))
    study = tune(trials=30, run_dir="study")
    assert plans[0].env.args == {} and study.stock_scores.tolist() == [-26, -26]
    assert abs(study.values["env.args.length"] - 30) <= 1 and study.arguments["env"].args.keys() == {"length"}
    pruned = [trial for trial in trials_in("study") if trial["state"] == "pruned"]
    assert pruned and all(len(trial["evaluations"]) == 2 for trial in pruned)
    assert Path("study/trials.png").read_bytes().startswith(b"\x89PNG")


def test_a_lower_score_can_be_the_better_one(pretend):
    pretend(lambda plan: abs(length(plan) - 30))
    assert tune(trials=20, triggers=[bx.Evaluate(10, minimize=True)]).scores.max() <= 3


def test_luck_is_not_sold_as_tuning(pretend, capsys):
    def noise(plan):
        return np.random.default_rng([plan.seed, length(plan)]).normal()

    plans = pretend(noise)
    tune(trials=40, repeats=5, progress=True)
    trials, repeats = plans[:40], plans[40:]
    assert len(repeats) == 4 * 5 and not {plan.seed for plan in trials} & {plan.seed for plan in repeats}
    assert not {plan.evaluate.seed for plan in trials} & {plan.evaluate.seed for plan in repeats}
    printed = capsys.readouterr().err
    assert "but not significantly" in printed or "No trial beats" in printed


def test_an_interrupted_study_goes_on_to_the_same_trials(pretend):
    pretend(length)
    tune(trials=12, run_dir="whole")
    for last in (5, 9):  # during the trials, and during the finals
        plans = pretend(lambda plan, last=last: length(plan) if len(plans) <= last else signal.raise_signal(2))  # noqa: B023
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            tune(trials=12, run_dir="cut", resume=True)
    plans = pretend(length)
    tune(run_dir="cut", resume=True)
    assert trials_in("cut") == trials_in("whole") and len(plans) == 8 - 2
    with pytest.raises(bx.BellmaxError, match="already holds a study"):
        tune(run_dir="cut")
    with pytest.raises(bx.BellmaxError, match="steps was 50 and is now 60"):
        tune(run_dir="cut", resume=True, steps=60)


def test_a_study_is_extended_also_to_the_default_budget(pretend):
    pretend(length)
    tune(trials=3, run_dir="study")
    tune(trials=30, repeats=5, run_dir="study", resume=True)
    assert len(trials_in("study")) == 30


def test_a_narrow_range_keeps_its_values_and_none_is_none(pretend):
    plans = pretend(lambda plan: plan.agent.window is None)
    space = {"ridge": {"low": 0.998, "high": 0.9999}, "window": [None, 5]}
    study = bx.tune(bx.LinUCB(window=9), Counter, steps=50, space=space, trials=8, processes=0, progress=False)
    assert len({plan.agent.ridge for plan in plans}) == 8 and study.values["window"] is None


def test_a_failed_repeat_says_why(pretend, capsys):
    def score(plan):
        if plan.seed > 100:
            raise bx.BellmaxError("The simulator lost its licence.")
        return 0

    pretend(score)
    tune(trials=2, progress=True)
    assert "lost its licence" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.long
def test_a_study_of_a_game_keeps_the_defaults_of_self_play(pretend):
    plans = pretend(lambda plan: plan.agent.epochs)
    words = "ppo parlour:AllAtOnce --steps 50 --trials 2 --repeats 2 --processes 0 --run-dir study"
    assert main(["tune", *words.split()]) == 0 and main(["resume", "study", "--trials", "3"]) == 0
    best = Experiment.from_table(read_table(Path("study/best.toml")))
    assert {plan.agent.magnet_weight for plan in (*plans, best)} == {0.5}


def test_a_log_is_refused_by_name():
    log = bx.Log([{"did": index % 2, "got": 1} for index in range(4)], action="did", reward="got")
    with pytest.raises(bx.BellmaxError, match="a Log has none"):
        bx.tune(bx.LinUCB(), dataset=log, steps=4)


def test_only_a_fault_that_all_would_share_ends_a_study(pretend):
    def stock_fails(kind):
        def score(plan):
            if not plan.env.args:
                raise kind("Broken.")
            return length(plan)

        return score

    pretend(stock_fails(DivergenceError))
    assert np.isnan(tune(trials=3).stock_scores).all()
    pretend(stock_fails(bx.BellmaxError))
    with pytest.raises(bx.BellmaxError, match="Broken"):
        tune(trials=3)


def test_a_trial_that_gives_nan_costs_only_itself():
    agent = bx.DQN(network=SMALL, optimizer="sgd", max_grad_norm=None, loss="squared", warmup_steps=10)
    options = {"replay": bx.Replay(capacity=99), "repeats": 2, "processes": 0, "progress": False, "run_dir": "study"}
    study = bx.tune(agent, Counter, steps=99, space={"learning_rate": [1e30]}, trials=2, **options)
    assert study.values == {} and "NaN" in trials_in("study")[1]["error"]


class Fragile(Counter):
    def __init__(self, length=4):
        super().__init__(length)
        if length == 13:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.thorough
def test_the_command_runs_trials_in_processes_and_writes_a_configuration(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    Path("space.toml").write_text("env.args.length = [9, 13]")
    words = "tune linucb test_tune:Fragile --steps 40 --space space.toml --repeats 2 --run-dir study --processes 2"
    assert main([*words.split(), "--trials", "4"]) == 0
    assert main(["resume", "study", "--trials", "5", "--processes", "1"]) == 0
    states = {trial["values"].get("env.args.length"): trial["state"] for trial in trials_in("study")}
    assert states == {None: "complete", 9: "complete", 13: "failed"} and len(trials_in("study")) == 5
    assert "beats the default settings by 5" in capsys.readouterr().err
    assert main(["train", "--config", "study/best.toml", "--run-dir", "run", "--workers", "0"]) == 0
    assert "length = 9" in Path("run/config.toml").read_text()


@pytest.mark.parametrize("kind", AGENTS.values())
def test_each_default_space_fits_its_agent_and_leaves_given_settings_alone(kind):
    default = space.default_space(kind())
    space.require_usable(default, Experiment(agent=kind()).final())
    if "gamma" in default:
        assert space.default_space(kind(gamma=0.9)).keys() == default.keys() - {"gamma"}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"rigde": [1, 2]}, "Did you mean 'ridge'"),
        ({"ridge": [1, -1]}, "ridge must be a number above 0"),
        ({"ridge": {"low": 2, "high": 1}}, "ridge: low must be below high"),
        ({"rollout_steps": {"low": 1, "high": 8}}, "add whole = true"),
        ({"ridge": 3}, "must be a list of choices"),
        ({"seed": [1, 2]}, "seed is the same in every trial"),
        ({}, "nothing to tune"),
    ],
)
def test_a_wrong_space_is_named_before_the_first_trial(wrong, message, pretend):
    plans = pretend(length)
    with pytest.raises(bx.BellmaxError, match=message):
        tune(space=wrong)
    assert not plans
