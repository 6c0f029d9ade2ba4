"""A correction never leaves its bound, in training, in service or in an export."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from environments import Masked
from helpers import SMALL, assert_same, runner, saved, scrambled
from hypothesis import given
from hypothesis import strategies as st
from limited import CompiledPump, Geared, Pump, Switch, TwoSwitches, geared, steady, when_dear
from plants import Integrator, Tank, acting, by_hand, by_simulator, proportional

import bellmax as bx
from bellmax.cli import main
from bellmax.data import spaces
from bellmax.imitation.corrected_env import Correction
from bellmax.policies.policy import policy_of

QUICK = bx.PPO(network=SMALL, rollout_steps=32, epochs=4, learning_rate=3e-3)


def train(env=Tank, rule=proportional, steps=1_000, agent=QUICK, bound=0.3, **options):
    return bx.train(agent, env, steps=steps, start_from=rule, max_correction=bound, progress=False, **options)


@given(st.floats(-1e6, 1e6, width=32), st.floats(2.0**-10, 64, width=32), st.floats(-128, 128, width=32))
def test_rounding_never_carries_an_action_past_the_bound(base, bound, change):
    correction = Correction.of(spaces.from_gymnasium(gym.spaces.Box(-np.inf, np.inf, (1,)), "action"), bound)
    action = float(correction.applied(np.float32([[base]]), np.float32([[change]]), np)[0, 0])
    assert abs(action - base) <= bound
    assert action == pytest.approx(base + np.clip(change, -bound, bound), abs=1e-6 * (abs(base) + bound))


def test_whole_numbers_stay_whole():
    correction = Correction.of(spaces.from_gymnasium(gym.spaces.Box(0, 100, (3,), np.int32), "action"), (2.7, 2, 0))
    applied = correction.applied(np.int32([[5, 1, 7]]), np.float32([[2.7, -2, 1]]), np)
    assert applied.dtype == np.int32 and applied.tolist() == [[7, 0, 7]]


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(("agent", "steps"), [(QUICK, 10_000), (bx.SAC(network=SMALL), 3_000)])
def test_it_improves_on_the_rule_and_no_step_leaves_the_bound(agent, steps):
    gaps = []

    class Watched(Tank):
        def reset(self, **options):
            self.rule, (self.seen, info) = Integrator(0.3), super().reset(**options)
            return self.seen, info

        def step(self, action):
            gaps.append(abs(action[0] - self.rule(self.seen)[0]))
            self.seen, *rest = super().step(action)
            return self.seen, *rest

    run = train(Watched, Integrator(0.3), steps, agent)
    assert run.comparison.difference("policy", "baseline").low > 0 and not run.findings
    served = by_hand(acting(run.policy), Watched(), run.comparison.seeds)
    np.testing.assert_allclose(served, run.comparison.returns["policy"], rtol=1e-4)
    assert run.evaluation_steps <= run.steps / 2
    assert len(gaps) > steps and 0.29 < max(gaps) <= 0.3


def test_its_file_needs_the_rule():
    policy = train(rule=Integrator(), run_dir="run").policy
    with pytest.raises(bx.BellmaxError, match=r"load_policy\(path, rule=\.\.\.\)"):
        bx.load_policy("run")
    loaded = bx.load_policy("run", rule=Integrator())
    np.testing.assert_array_equal(bx.evaluate(loaded, Tank).returns, bx.evaluate(policy, Tank).returns)


def test_a_batch_keeps_the_state_of_each_rule_apart():
    policy = policy_of(scrambled(train(rule=Integrator()).policy)._engine)
    observations, state, alone = np.random.default_rng(0).uniform(4, 6, (5, 2, 2)), None, [None, None]
    for number, batch in enumerate(observations):
        first = [False, number == 3]
        actions, state = policy.act_batch(batch, state, first=first)
        for row in (0, 1):
            action, alone[row] = policy.act(batch[row], None if first[row] else alone[row])
            np.testing.assert_allclose(actions[row], action, atol=1e-6)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("suffix", ["stablehlo", "onnx", "tflite"])
def test_its_export_takes_the_action_of_the_rule(suffix):
    policy = policy_of(scrambled(train(Geared, geared).policy, scale=2)._engine)
    policy.export(f"policy.{suffix}")
    prices = np.float32([[0.1], [0.9], [1.9]])
    inputs = {"observation": prices, "rule_action.on": np.int32([0, 0, 1]), "rule_action.speed": prices / 2}
    outputs, actions = runner(f"policy.{suffix}")[0](inputs), policy.act_batch(prices)[0]
    np.testing.assert_allclose(outputs["action.speed"], actions["speed"], atol=1e-5)
    assert list(outputs["action.on"]) == list(actions["on"]) == [0, 0, 1]
    assert 0.01 < np.abs(actions["speed"] - prices / 2).max() <= 0.3


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_regains_the_state_of_the_rule(workers):
    def crash(run):
        if is_due and run.steps >= 500:
            raise ZeroDivisionError

    is_due, options = True, {"triggers": [bx.Every(250, crash), bx.Evaluate(500)], "workers": workers}
    with pytest.raises(ZeroDivisionError):
        train(rule=Integrator(), run_dir="resumed", **options)
    is_due = False
    with pytest.raises(bx.BellmaxError, match="Give it that start_from again"):
        train(rule=None, run_dir="resumed", resume=True, **options)
    resumed = train(rule=Integrator(), run_dir="resumed", resume=True, **options)
    assert_same(saved(resumed), saved(train(rule=Integrator(), run_dir="whole", **options)))


def test_the_commands_find_the_rule_in_the_run(capsys):
    flags = ["--steps", "1000", "--network.hidden", "16", "--rollout-steps", "32", "--epochs", "4", "--workers", "0"]
    rule = ["--start-from", "plants:proportional", "--max-correction", "0.3"]
    main(["train", "ppo", "plants:Tank", *rule, *flags, "--run-dir", "run"])
    main(["resume", "run", "--steps", "1500"])
    capsys.readouterr()
    main(["eval", "run", "--json"])
    wanted = bx.evaluate(bx.load_policy("run", rule=proportional), Tank).returns
    assert json.loads(capsys.readouterr().out)["returns"] == wanted.tolist()
    main(["export", "run"])
    assert "rule_action: float32[batch, 1]" in capsys.readouterr().out
    main(["report", "run", "--episodes", "3"])
    assert "mostly up to the rule" in Path("report.html").read_text()
    with pytest.raises(bx.BellmaxError, match="start_from was 'plants:proportional'"):
        train(rule="plants:idle", run_dir="run", resume=True, steps=2_000, agent=bx.PPO())


class MaskedPump(Masked):
    action_space = Geared.action_space


@pytest.mark.parametrize(
    ("env", "rule", "bound", "words"),
    [
        (Switch, when_dear, 1, "needs an action with a Box"),
        (Pump, steady, [1, 1], "one for each of the 1 numbers"),
        (Pump, None, 1, "need a rule as start_from"),
        (Tank, by_simulator, 1, "has no info= to give it"),
        (CompiledPump, steady, 1, "needs a Python environment with one player"),
        (TwoSwitches, when_dear, 1, "needs a Python environment with one player"),
        (MaskedPump, lambda observation: {"on": 1, "speed": [1]}, 1, "cannot be combined with an action mask"),
    ],
)
def test_refusals(env, rule, bound, words):
    with pytest.raises(bx.BellmaxError, match=words):
        train(env, rule, bound=bound)
