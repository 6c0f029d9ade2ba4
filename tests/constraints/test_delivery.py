"""The policy that a run delivers is the best that met the limits, and is the same through every interface."""

import json
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import SMALL, assert_same, read_rows, runner, saved
from limited import PRICES, Pump, limited, wear_and_pay

import bellmax as bx
from bellmax.cli import main
from bellmax.evaluation.selection import Selection, SelectionBudget
from bellmax.policies.engine import PolicyEngine

QUICK = {"network": SMALL, "rollout_steps": 32, "epochs": 4, "learning_rate": 3e-3}


def train(steps=4_000, agent=None, **options):
    return bx.train(agent or bx.PPO(**QUICK), limited(), steps=steps, progress=False, **options)


def at_speed(speed):
    """A policy that always takes this speed."""
    with bx.make_envs(Pump) as envs:
        function = bx.Learner(bx.PPO(network=SMALL), envs.spec).policy._engine.function
    head = jax.tree.map(lambda leaf: np.full_like(leaf, (speed - 1) * (leaf.shape == (1,))), function.model.head)
    return PolicyEngine.of(eqx.tree_at(lambda each: each.model.head, function, head))


class Noisy(Pump):
    def step(self, action):
        *rest, info = super().step(action)
        return *rest, {"wear": info["wear"] + self.np_random.normal()}


def chosen_among(speeds, env=Pump, seed=0):
    with bx.make_envs(limited(env), num_envs=8) as envs:
        selection = Selection(
            envs, seed, None, SelectionBudget(0.12, 0.3), total=1_000 * len(speeds), keeps_first=False
        )
        selection.add_lengths(np.array([10]))
        for number, speed in enumerate(speeds, 1):
            selection.check(at_speed(speed), 1_000 * number, lambda piece: None)
        policy, delivery = selection.deliver(at_speed(1), 1_000 * len(speeds), lambda: False)
    return round(float(bx.Policy(policy).act([1.0])[0][0]), 3), delivery


@pytest.mark.parametrize(
    ("speeds", "best"), [([0.1, 0.49, 0.2, 0.9, 0.3, 0.6], 0.49), ([0.1, 0.9, 0.45], 0.45), ([0.4, *[0.8] * 12], 0.4)]
)
def test_the_best_within_the_limit_is_chosen(speeds, best):
    speed, delivery = chosen_among(speeds)
    assert (speed, delivery.unmet, delivery.step) == (best, (), 1_000 * (speeds.index(best) + 1))


def test_the_nearest_is_chosen_if_none_is_within_the_limit():
    speed, delivery = chosen_among([0.9, 0.6, 0.8, 0.7, 1.0])
    assert (speed, delivery.unmet) == (0.6, ("wear",))


def test_the_choice_leaves_room_for_noise():
    """The second policy's wear is a standard error beyond the limit, so its mean lies within in one trial of six."""
    assert [chosen_among([0.0, 0.0, 0.0, 0.54], Noisy, seed)[0] for seed in range(20)].count(0.54) <= 1


def test_every_interface_gives_the_delivered_policy(capsys):
    seen = []

    def spoil(run):
        seen.append(run.policy)
        if run.steps >= 8_000:
            run.envs.set_attr("unit", 0.0)  # Training no longer sees the wear, so its last policy breaks the limit.

    run = train(20_000, run_dir="run", triggers=[bx.Every(500, spoil)])
    last = bx.load_policy("run/last.policy")
    assert_same(seen[-1], last)
    assert wear_and_pay(run.policy)[0] <= 0.25
    assert json.loads(Path("run/delivery.json").read_text())["step"] < run.steps
    assert_same(run.policy, bx.load_policy("run"))
    assert_same(run.policy, train(20_000, run_dir="run", resume=True).policy)

    main(["export", "run"])
    exported = runner("policy.stablehlo")[0]({"observation": PRICES})["action"]
    np.testing.assert_allclose(exported, run.policy.act_batch(PRICES)[0], atol=1e-5)
    capsys.readouterr()
    main(["eval", "run", "--json"])
    cost = json.loads(capsys.readouterr().out)["costs"]["wear"]
    assert (
        cost["value"] == pytest.approx(bx.evaluate(run.policy, limited()).cost("wear").value) and cost["limit"] == 0.25
    )
    main(["report", "run", "--episodes", "3"])
    page = Path("report.html").read_text()
    assert "The run delivers the policy of step" in page and "at most 0.25 per step" in page
    main(["plot", "run", "--out", "curves.svg"])
    assert all(
        word in Path("curves.svg").read_text() for word in ("limit", "cost/wear", "violation/wear", "price/wear")
    )


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("agent", [bx.PPO(**QUICK), bx.SAC(network=SMALL, warmup_steps=200, updates_per_step=0.1)])
def test_a_resumed_run_is_the_same_and_an_unfinished_one_delivers_nothing(agent):
    def crash(run):
        if is_due and run.steps >= 2_000:
            raise ZeroDivisionError

    is_due, options = True, {"agent": agent, "triggers": [bx.Every(500, crash)]}
    with pytest.raises(ZeroDivisionError):
        train(run_dir="resumed", **options)
    with pytest.raises(bx.BellmaxError, match="no policy has been shown to meet the limits"):
        bx.load_policy("resumed")
    is_due = False
    resumed, whole = train(run_dir="resumed", resume=True, **options), train(run_dir="whole", **options)
    assert_same(saved(resumed), saved(whole))
    assert_same(resumed.policy, whole.policy)
    assert resumed.verdict.replace("resumed", "whole") == whole.verdict
    assert resumed.evaluation_steps == whole.evaluation_steps


def test_the_best_policy_of_an_evaluation_is_within_the_limits():
    run = train(10_000, run_dir="run", triggers=[bx.Evaluate(500, stop_at=8)])
    rows = [row for row in read_rows("run") if "eval_return" in row]
    assert rows[0]["eval_return"] > 8 and rows[0]["eval_cost/wear"] > 0.25 and run.steps >= 10_000
    best = max(row["eval_return"] for row in rows if row["eval_cost/wear"] <= 0.25)
    assert bx.evaluate("run/best.policy", limited()).returns.mean() == pytest.approx(best)


def test_flags_and_files_give_the_limits():
    Path("limits.toml").write_text('[env]\nmake = "limited:Pump"\n[env.constraints.wear]\nper-episode = 2.5\n')
    common = ["--steps", "600", "--network.hidden", "16", "--rollout-steps", "32", "--workers", "0"]
    main(["train", "ppo", "--config", "limits.toml", *common, "--run-dir", "file"])
    main(["train", "ppo", "limited:Pump", "--env.constraints", "wear={per_episode=2.5}", *common, "--run-dir", "flag"])
    assert_same(bx.load_policy("file"), bx.load_policy("flag"))
    assert bx.load_policy("flag").spec.constraints == (("wear", bx.Constraint(per_episode=2.5)),)
    with pytest.raises(bx.BellmaxError, match=r"per_episode was 2\.5 and is now 'none'"):
        bx.train(bx.PPO(), limited(), steps=700, run_dir="flag", resume=True)


@pytest.mark.thorough
def test_a_study_does_not_choose_settings_that_break_the_limit():
    """The untrained policy earns 10 at four times the limit, and no policy within it earns 6.5."""
    agent, space = bx.PPO(**QUICK | {"learning_rate": 0.0}), {"learning_rate": [3e-3, 2e-3]}
    study = bx.tune(agent, limited(), steps=10_000, space=space, trials=3, repeats=2, processes=1, progress=False)
    assert study.values["learning_rate"] > 0 and study.scores.max() < 6.5 and np.isnan(study.stock_scores).all()
