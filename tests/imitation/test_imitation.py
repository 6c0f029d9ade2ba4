"""A run that starts from a rule begins at its level, and delivers a policy that stands alone."""

import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
from courier import courier
from environments import Cue, Masked
from helpers import SMALL, assert_same, saved, small
from judged import names_found
from limited import PRICES, CompiledPump, Geared, Pump, Switch, TwoSwitches, geared, limited, steady, when_dear
from plants import Integrator, Tank, proportional, vector

import bellmax as bx
from bellmax.cli import main

QUICK = {"network": SMALL, "rollout_steps": 32, "epochs": 4}
FROZEN = {"learning_rate": 0.0}


def train(agent, env, rule, steps=2_000, **options):
    return bx.train(agent, env, steps=steps, start_from=rule, progress=False, **options)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("agent", "env", "rule"),
    [
        (bx.PPO, Geared, geared),
        (bx.SAC, Geared, geared),
        (bx.TD3, Pump, lambda observation: 0.2 + observation / 2),
        (bx.REINFORCE, CompiledPump, lambda observation: 0.2 + observation / 2),
        (bx.DQN, Switch, when_dear),
        (bx.C51, Switch, when_dear),
        (bx.PPO, TwoSwitches, when_dear),
    ],
)
def test_without_learning_the_policy_is_the_rule(agent, env, rule):
    run = train(agent(**FROZEN), env, rule)
    assert 2_000 <= run.steps < 2_100
    for price in PRICES[10::20]:
        own, wanted = (np.hstack(jax.tree.leaves(each)) for each in (run.policy.act(price)[0], rule(price)))
        np.testing.assert_allclose(own, wanted, atol=0.03)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("agent", [bx.PPO(**QUICK), bx.SAC(network=SMALL), bx.TD3(network=SMALL)])
def test_no_action_is_a_random_one(agent):
    """A uniformly random speed would be above 1.6 in one step of five."""
    speeds = []

    class Watched(Pump):
        def step(self, action):
            speeds.append(action[0])
            observation, _, *rest = super().step(action)
            return observation, -abs(action[0] - 0.4), *rest

    run = train(agent, Watched, steady)
    assert len(speeds) == run.steps + run.evaluation_steps <= 1.5 * run.steps
    assert np.mean(np.array(speeds) > 1.6) == 0


def test_it_improves_on_the_rule_which_is_the_baseline():
    run = train(bx.PPO(**QUICK), Tank, Integrator(gain=0.3), 20_000, run_dir="run")
    assert run.comparison.difference("policy", "baseline").low > 0 and not run.findings
    assert list(run.comparison.returns) == ["policy", "baseline"]
    assert_same(run.policy, bx.load_policy("run"))


class TwoPumps(TwoSwitches):
    part = Pump


@pytest.mark.parametrize(
    ("settings", "env", "rule", "expected"),
    [
        ({}, Pump, steady, 0.99),
        ({"gae_lambda": 0.9}, Pump, steady, 0.9),
        ({}, Switch, when_dear, "none"),
        ({}, TwoPumps, steady, 0.5),  # Self-play keeps its own default.
    ],
)
def test_advantages_look_far_ahead_for_continuous_actions(settings, env, rule, expected):
    train(bx.PPO(**QUICK, **settings), env, rule, 600, run_dir="run", verdict=False)
    assert tomllib.loads(Path("run/config.toml").read_text())["gae_lambda"] == expected


def test_training_that_goes_wrong_leaves_the_imitation():
    run = train(bx.PPO(**QUICK, learning_rate=3.0), Tank, proportional, 6_000, run_dir="run")
    scores = bx.compare({"rule": proportional, "policy": run.policy, "last": "run/last.policy"}, Tank)
    assert scores.mean("policy").value > 1.03 * scores.mean("rule").value > scores.mean("last").value
    assert names_found() in (["no_gain_over_the_rule"], ["loses_to_baseline"])


class Remembering:
    def reset(self):
        self.sign = None

    def __call__(self, observation):
        self.sign = int(np.ravel(observation)[0] > 0) if self.sign is None else self.sign
        return self.sign


@pytest.mark.thorough
def test_a_rule_with_state_needs_a_memory_and_the_run_says_so():
    run = train(bx.PPO(**QUICK), Cue, Remembering(), 3_000)
    assert "Even the imitation of the rule fell short. It remembers earlier steps" in run.findings[0]
    run = train(bx.PPO(**FROZEN, network=small("gru")), Cue, Remembering(), 3_000)
    assert bx.evaluate(run.policy, Cue, episodes=30).returns.min() == 1


@pytest.mark.thorough
def test_values_that_are_still_wrong_do_not_undo_the_rule(optimized):
    def balance(observation):
        return int(observation @ [0.01, 0.05, 1, 0.5] > 0)

    run = train(bx.DQN(), "CartPole-v1", balance, 15_000)
    assert min(row["return"] for row in run.history if "return" in row and row["steps"] < 7_000) > 200


@pytest.mark.thorough
def test_it_combines_with_masks_sets_hindsight_and_vectors():
    def nearest(observation):
        parcel = int(np.argmax(observation["waiting"]))
        return {"parcel": parcel, "way": (parcel + 1) % 3}

    assert (
        train(bx.DQN(network=SMALL), Masked, lambda observation: 1).comparison.outcome("policy", "baseline") == "wins"
    )
    assert train(bx.DQN(network=SMALL), courier(), nearest, replay=bx.Replay(hindsight=True)).steps >= 2_000
    assert train(bx.PPO(**QUICK), vector(), Integrator(0.3), 6_000).comparison.outcome("policy", "baseline") == "wins"


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("agent", [bx.PPO(**QUICK), bx.SAC(network=SMALL, updates_per_step=0.1)])
def test_a_resumed_run_is_the_same_and_needs_the_rule_no_more(agent):
    def crash(run):
        if is_due and run.steps >= 1_200:
            raise ZeroDivisionError

    is_due, options = True, {"triggers": [bx.Every(400, crash)]}
    with pytest.raises(ZeroDivisionError):
        train(agent, limited(), steady, run_dir="resumed", **options)
    is_due = False
    resumed = train(agent, limited(), None, run_dir="resumed", resume=True, **options)
    whole = train(agent, limited(), steady, run_dir="whole", **options)
    assert_same(saved(resumed), saved(whole))
    assert_same(resumed.policy, whole.policy)
    assert resumed.verdict.replace("resumed", "whole") == whole.verdict


def test_the_command_line_names_the_rule(capsys):
    flags = ["--steps", "2000", "--network.hidden", "16", "--rollout-steps", "32", "--epochs", "4", "--workers", "0"]
    main(["train", "ppo", "limited:Pump", "--start-from", "limited:steady", *flags, "--run-dir", "run"])
    assert "The baseline scores" in capsys.readouterr().err
    assert_same(bx.load_policy("run"), train(bx.PPO(**QUICK), Pump, steady).policy)


@pytest.mark.parametrize(
    ("agent", "options", "words"),
    [
        (bx.LinUCB(), {}, "LinUCB cannot start from a rule"),
        (bx.PPO(), {"imitation_steps": 2_000}, "must leave a tenth of the run"),
        (bx.IQL(), {"dataset": "data/none-v0"}, "give the rule as the baseline"),
    ],
)
def test_refusals(agent, options, words):
    with pytest.raises(bx.BellmaxError, match=words):
        train(agent, Switch, when_dear, **options)
