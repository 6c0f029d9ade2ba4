"""Studies whose jobs are killed, run out of memory or are interrupted, and studies beside each other."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import stored
from environments import Counter
from test_tune import length, pretend, trials_in, tune  # noqa: F401 (a fixture)

import bellmax as bx
from bellmax.cli import main
from bellmax.compute import platforms
from bellmax.runs import jobs
from bellmax.tuning import study, trial

# ruff: noqa: F811 (the fixture's name as an argument)


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_job_whose_process_is_ended_is_run_again(number, capfd):
    def end_once(run):
        if run.steps >= 30 and not Path("ended").exists():
            Path("ended").touch()
            os.kill(os.getpid(), number)

    result = tune(trials=2, space={"env.args.length": [2]}, processes=1, triggers=[bx.Every(10, end_once)], run_dir="s")
    assert Path("ended").exists() and result.values == {} and result.stock_scores.tolist() == [4, 4]
    assert [number for number, _ in trials_in("s")[0]["evaluations"]] == [1, 2, 3, 4, 5]
    assert "Traceback" not in capfd.readouterr().err


def failing(monkeypatch, error, times):
    """The default setting's repeats fail so often."""
    usual, failures = trial.run_experiment, []

    def run_experiment(plan, **options):
        if not plan.env.args and plan.seed >= study.MAX_TRIALS and len(failures) < times:
            failures.append(plan)
            raise error
        return usual(plan, **options)

    monkeypatch.setattr(trial, "run_experiment", run_experiment)


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."),
        bx.BellmaxError("Environment 0: the environment raised MemoryError()."),
    ],
)
def test_a_repeat_that_runs_out_of_memory_does_not_count_against_its_setting(error, monkeypatch):
    failing(monkeypatch, error, times=2)
    result = tune(trials=2, space={"env.args.length": [2]})
    assert result.values == {} and result.stock_scores.tolist() == [4, 4]


def test_a_trial_that_finds_too_little_memory_free_is_run_again(monkeypatch):
    answers = iter([0])
    monkeypatch.setattr("bellmax.replay.store.available_bytes", lambda device: next(answers, 2**40))
    agent = bx.DQN(network=bx.Network(hidden=(4,)), warmup_steps=99)
    options = {"replay": bx.Replay(capacity=99), "repeats": 2, "processes": 0, "progress": False}
    result = bx.tune(agent, Counter, steps=10, space={"learning_rate": [0.1]}, trials=2, **options)
    assert result.stock_scores.tolist() == [4, 4] and next(answers, None) is None


def test_a_repeat_that_never_fits_stops_the_study_without_a_wrong_winner(monkeypatch):
    failing(monkeypatch, MemoryError(), times=jobs.ATTEMPTS)
    options = {"trials": 2, "space": {"env.args.length": [2]}, "run_dir": "study", "resume": True}
    with pytest.raises(bx.BellmaxError, match="ran out of memory 3 times"):
        tune(**options)
    assert not Path("study/best.toml").exists() and tune(**options).values == {}


def test_studies_with_neighbouring_seeds_share_nothing(pretend):
    studies = []
    for seed in (0, 1, 2):
        plans = pretend(lambda plan: plan.agent.ridge)
        space = {name: {"low": 1, "high": 9} for name in ("ridge", "exploration_scale")}
        tune(trials=8, repeats=5, seed=seed, space=space)
        tried = {(plan.agent.ridge, plan.agent.exploration_scale) for plan in plans[1:8]}
        studies.append([tried, {plan.seed for plan in plans}, {plan.evaluate.seed for plan in plans}])
    for sets in zip(*studies, strict=True):
        assert len(set.union(*sets)) == sum(map(len, sets))


def test_a_study_of_version_1_keeps_its_seeds_and_runs_its_killed_jobs_again(pretend):
    shutil.copytree(stored.FORMATS / "2/study", "study")
    stock, path = Path("study/stock.toml"), Path("study/study.json")
    stock.write_text(stock.read_text().replace("seed = 0", "seed = 3"))
    record = json.loads(path.read_text())
    record["trials"][0]["repeats"]["1"] = None
    record["trials"][2] |= {"state": "failed", "error": "Its process died with exit code -9.", "repeats": {}}
    path.write_text(json.dumps(record))
    plans = pretend(length)
    assert main(["resume", "study", "--processes", "0"]) == 0
    assert sorted(plan.seed for plan in plans) == [5, 10_003, 10_004, 10_004]
    assert all(each["state"] == "complete" and None not in each["repeats"].values() for each in trials_in("study"))


def test_a_zero_sum_game_is_scored_on_many_games(pretend):
    plans = pretend(lambda plan: 0)
    bx.tune(bx.PPO(), "pettingzoo/classic/tictactoe-v3", steps=50, trials=2, repeats=2, processes=0, progress=False)
    assert {plan.evaluate.episodes for plan in plans} == {200}


def test_on_an_accelerator_trials_share_one_process(pretend, monkeypatch):
    monkeypatch.setattr(platforms, "of", lambda device: platforms.ACCELERATOR)
    monkeypatch.setattr(jobs, "Process", None)
    plans = pretend(length)
    tune(trials=2, processes="auto")
    assert len(plans) == 2 + 2 * 2
