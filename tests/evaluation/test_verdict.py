"""Every run ends with a verdict on its policy, which is true, costs little and changes nothing."""

import os
import shlex
import signal
import threading
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import SMALL, assert_same, small
from judged import QUICK, SLOW, names_found, train
from plants import Days, Integrator, Tank, acting, by_hand, by_simulator, idle, proportional
from tasks import Quiz

import bellmax as bx
from bellmax.cli import main
from bellmax.envs import Pendulum
from bellmax.runs import display


def test_a_loss_to_the_baseline_is_a_finding_and_a_plain_loop_confirms_it(capsys, monkeypatch):
    monkeypatch.setattr(display, "LINE_SECONDS", 0)
    run = train(settings=SLOW, baseline=Integrator(), run_dir="run")
    result, said = run.comparison, capsys.readouterr().err
    assert list(result.returns) == ["policy", "baseline"] and names_found()[0] == "loses_to_baseline"
    for name, rule in ("policy", acting(run.policy)), ("baseline", Integrator()):
        np.testing.assert_allclose(result.returns[name], by_hand(rule, Tank(), result.seeds), rtol=1e-4)
    assert f"loses to the baseline by {result.difference('baseline', 'policy')}" in run.findings[0]
    assert f"the policy scores {result.mean('policy')}" in said and "  baseline -" in said
    assert f"Evaluation took {run.evaluation_steps:,} steps" in said and "There is no finding" not in said


def test_a_win_is_no_finding_and_the_run_says_what_it_checked(capsys):
    run = train(steps=6_000, baseline=idle)
    assert not run.findings and "The policy beats the baseline" in run.verdict
    assert "There is no finding. The run was checked for: a loss to the baseline;" in capsys.readouterr().err


class Counted(Tank):
    seen = threading.local()  # Bellmax takes this for no state of the environment.

    def step(self, action):
        Counted.seen.steps += 1
        return super().step(action)


@pytest.mark.parametrize("steps", [100, 700, 4_000])
@pytest.mark.parametrize(("baseline", "share"), [(None, 0.1), (proportional, 0.5)])
@pytest.mark.parametrize("env", [Counted, lambda: gym.vector.SyncVectorEnv([Counted] * 8)], ids=["single", "vector"])
def test_evaluation_keeps_to_its_share_of_the_steps(env, baseline, share, steps):
    def simulated(**options):
        Counted.seen.steps = 0
        return train(env, steps, **options), Counted.seen.steps

    (_, without), (run, total) = simulated(verdict=False), simulated(baseline=baseline)
    assert 0.9 * run.evaluation_steps <= total - without <= run.evaluation_steps <= share * run.steps
    assert run.comparison or "cannot tell" in run.verdict


class Global(Tank):
    def step(self, action):
        return super().step(action + np.random.normal(0, 0.1))


class Scenarios(Tank):
    @classmethod
    def afresh(cls):
        cls.number = 0
        return cls

    def reset(self, **options):
        Scenarios.number += 1
        self.outflow = Scenarios.number % 3
        return super().reset(**options)


@pytest.mark.filterwarnings("ignore:.*(same seed|np.random|numpy|share)")
@pytest.mark.parametrize(
    "env", [lambda: Tank, Tank, lambda: Global, Scenarios.afresh], ids=["class", "object", "generator", "counter"]
)
def test_it_changes_no_bits_and_no_rows_and_can_be_turned_off(env):
    def trained(**options):
        np.random.seed(0)
        run = train(env(), 800, **options)
        return run, [{name: row[name] for name in row.keys() - {"time", "steps_per_second"}} for row in run.history]

    (silent, rows), (judged, judged_rows) = trained(verdict=False), trained(baseline=Integrator())
    assert_same(silent.policy, judged.policy)
    assert rows == judged_rows and judged.comparison
    assert (silent.comparison, silent.verdict, silent.evaluation_steps) == (None, None, 0)


@pytest.mark.parametrize("env", [lambda: Days, Days], ids=["class", "object"])
def test_episodes_that_follow_each_other_are_the_same_for_both(env):
    run = train(env(), baseline=idle)
    assert run.comparison.outcome("policy", "baseline") == "ties" and np.ptp(run.comparison.returns["policy"]) > 0


def test_a_run_of_one_round_is_not_called_stuck():
    assert not [each for each in train(Quiz, 100, QUICK | {"rollout_steps": 64}).findings if "at first" in each]


def test_its_episodes_are_not_those_that_chose_the_policy():
    stop = bx.Evaluate(1_000, seed=2_000_000, stop_at=-1e9)
    run = train(steps=100_000, triggers=[stop], baseline=idle)
    assert not set(run.comparison.seeds) & set(bx.evaluate(idle, Tank, seed=stop.seed).seeds)


class Endless(Tank):
    def step(self, action):
        return *super().step(action)[:2], False, False, {}


@pytest.mark.filterwarnings("ignore::bellmax.OutOfRangeWarning")
@pytest.mark.parametrize(
    ("env", "steps", "reason"),
    [("plants:Tank", 150, "are too few"), ("test_verdict:Endless", 1_000, "No training episode has ended")],
)
def test_where_it_cannot_tell_it_gives_a_command_that_can(env, steps, reason, capsys):
    run = train(env, steps, run_dir="my run")
    assert run.comparison is None and "cannot tell" in run.verdict and reason in run.verdict
    command = shlex.split(run.verdict.partition("run: bellmax ")[2])
    assert main([*command, "--episodes", "2", "--workers", "0"]) == 0
    assert "Mean return on the same 2 episodes" in capsys.readouterr().out


def test_a_policy_that_never_ends_its_episode_is_not_scored_by_the_others():
    class Trap(Tank):
        """Sampled actions end an episode, and so do most starts. Greedy ones lie near the middle, and do not."""

        def step(self, action):
            return np.array([self.level, 0]), -1.0, bool(abs(action[0] - 2) > 0.5 or self.level < 7), False, {}

    run = train(Trap, 3_000, SLOW)
    assert run.comparison is None and "had not ended" in run.verdict and run.evaluation_steps <= 303


def test_a_simulator_with_a_single_licence_is_scored_in_the_copy_that_trained():
    made = []

    def licensed():
        made.append(Tank())
        assert len(made) == 1
        return made[0]

    run = train(licensed, 1_000, num_envs=1, baseline=idle)
    np.testing.assert_allclose(
        run.comparison.returns["baseline"], by_hand(idle, Tank(), run.comparison.seeds), rtol=1e-5
    )


def test_a_rival_whose_episodes_do_not_end_leaves_the_policy_its_steps():
    class Swamp(Quiz):
        """One start in four ends only by the action 0, so most constant actions never end it."""

        def step(self, action):
            is_stuck = self.answer == 0 and action != 0
            return self.shown, float(action == self.answer), not is_stuck, False, {}

    run = train(Swamp, 10_000)
    assert len(run.comparison.seeds) > 50 and run.evaluation_steps <= run.steps / 10


def test_a_fault_in_the_baseline_shows_before_training_or_else_costs_no_policy():
    with pytest.raises(bx.BellmaxError, match="The rule <lambda> raised IndexError"):
        train(baseline=lambda seen: seen[7], run_dir="run")
    assert not Path("run").exists()
    with pytest.warns(bx.BellmaxWarning, match="could not be evaluated. The rule <lambda> raised IndexError"):
        run = train(Tank(), 400, baseline=lambda seen: seen[7])
    assert run.steps == 400 and "cannot tell" in run.verdict


def test_a_resumed_or_interrupted_run_ends_with_the_same_verdict(capsys):
    whole = train(run_dir="whole")
    train(run_dir="parts", triggers=[bx.Every(1_000, lambda run: run.stop())])

    def interrupt(run):
        monitor.is_armed = run.steps >= 2_000

    class monitor(Tank):
        is_armed = False

        def step(self, action):
            if monitor.is_armed:
                monitor.is_armed = False
                os.kill(os.getpid(), signal.SIGTERM)
            return super().step(action)

    resumed = train(run_dir="parts", resume=True)
    with pytest.raises(SystemExit):
        train(monitor, run_dir="cut", triggers=[bx.Every(1, interrupt)])
    assert not Path("cut/verdict.json").exists()
    for other in resumed, train(monitor, run_dir="cut", resume=True), train(run_dir="whole", resume=True):
        assert str(other.comparison) == str(whole.comparison) and other.findings == whole.findings
    assert "start" in whole.comparison.returns


def test_a_stored_baseline_serves_later_commands_and_one_can_be_added(capsys):
    line = "train ppo plants:Tank --steps 1000 --network.hidden 16 --rollout-steps 16 --workers 0 --run-dir run"
    assert main(line.split()) == 0
    assert main(["resume", "run", "--baseline", "plants:Integrator"]) == 0 and "loses_to_baseline" in names_found()
    assert main(["compare", "run", "--episodes", "2"]) == 0 and "plants:Integrator" in capsys.readouterr().out
    assert "baseline" in train("plants:Tank", 1_200, {}, run_dir="run", resume=True).comparison.returns
    assert main(["resume", "run", "--baseline", "plants:by_simulator", "--steps", "1500"]) == 0
    capsys.readouterr()
    assert main(["compare", "run", "--workers", "0"]) == 0 and main(["diagnose", "run"]) == 0
    out = capsys.readouterr().out
    assert "run loses to plants:by_simulator" in out and "- The policy loses to the baseline" in out
    assert main(["plot", "run", "--out", "curve.svg"]) == 0 and "<!-- baseline -->" in Path("curve.svg").read_text()


def test_a_stored_baseline_runs_no_foreign_code(capsys):
    train("plants:Tank", 200, run_dir="run", baseline=by_simulator)
    path = Path("run/config.toml")
    path.write_text(path.read_text().replace("plants:by_simulator", "os:getcwd"))
    for command in "compare", "report", "resume":
        assert main([command, "run"]) == 2 and "'os:getcwd' is a part of Python" in capsys.readouterr().err


def test_reinforce_keeps_its_own_baseline_beside_the_runs(capsys):
    line = "train reinforce plants:Tank --steps 300 --network.hidden 16 --workers 0 --run-dir run --no-baseline"
    assert main([*line.split(), "--baseline", "plants:idle"]) == 0
    assert main(["resume", "run", "--steps", "600", "--baseline", "plants:proportional"]) == 0
    stored = tomllib.loads(Path("run/config.toml").read_text())
    assert (stored["baseline"], stored["run_baseline"]) == (False, "plants:proportional")
    assert "loses to the baseline" in capsys.readouterr().err
    with pytest.raises(bx.BellmaxError, match="baseline was False and is now True"):
        bx.train(bx.REINFORCE(baseline=True), "plants:Tank", steps=900, run_dir="run", resume=True)


def test_without_an_environment_a_baseline_is_refused():
    with pytest.raises(bx.BellmaxError, match="The baseline is played in an environment"):
        bx.train(bx.BC(), dataset="anything", steps=10, baseline=idle)


@pytest.mark.thorough
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("agent", "env", "rule", "options"),
    [
        (bx.PPO(network=small("gru"), rollout_steps=16), Tank, by_simulator, {"workers": 2}),
        (bx.SAC(network=SMALL, updates_per_step=0.1), Pendulum, idle, {}),
        (bx.PPO(network=SMALL), "pgx/tic_tac_toe", lambda seen, mask: mask.argmax(), {}),
        (bx.DQN(network=SMALL), bx.Env("pettingzoo/classic/tictactoe-v3", opponent="pool"), "random", {}),
    ],
    ids=["memory and workers", "compiled", "compiled game", "pool"],
)
def test_the_verdict_is_what_compare_gives(agent, env, rule, options):
    run = bx.train(agent, env, steps=3_000, baseline=rule, **options)
    again = bx.compare({"policy": run.policy, "baseline": rule}, env, episodes=len(run.comparison.seeds))
    for name, returns in again.returns.items():
        np.testing.assert_allclose(run.comparison.returns[name], returns, rtol=1e-3)
    assert 0 < run.evaluation_steps <= run.steps / 2


@pytest.mark.thorough
def test_a_study_reports_the_baseline(capsys):
    space = {"learning_rate": [1e-6, 1e-7]}
    study = bx.tune(
        bx.PPO(**SLOW),
        Tank,
        steps=300,
        trials=2,
        repeats=3,
        space=space,
        processes=0,
        baseline=proportional,
        run_dir="study",
    )
    expected = [
        bx.evaluate(proportional, Tank, episodes=20, seed=1_000_001 + index).returns.mean() for index in range(3)
    ]
    np.testing.assert_allclose(study.baseline_scores, expected)
    assert "Even the best settings lose to the baseline" in capsys.readouterr().err
