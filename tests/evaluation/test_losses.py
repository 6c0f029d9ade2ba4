"""A loss to something that needs no training is a finding, whose advice fits the cause."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from judged import QUICK, SLOW, names_found, train
from tasks import Quiz

import bellmax as bx
from bellmax.data.experience import Sample
from bellmax.evaluation.constants import TakenActions
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.findings import findings
from bellmax.evaluation.losses import no_better_than_untrained
from bellmax.evaluation.verdict import Verdict


def dial(best, cost=lambda action, best: (action - best) ** 2):
    return lambda: Quiz(action_space=Box(-1, 1, ()), pay=lambda action, _: -cost(action, best))


def test_standing_still_is_a_finding():
    """Acting costs a little, and the prize lies where exploration never gets."""
    run = train(dial(0), 6_000, run_dir="run")
    assert run.comparison.outcome("policy", "random") == "wins" and names_found() == ["no_better_than_untrained"]


@pytest.mark.parametrize(
    ("actions", "is_near"), [([0.05] * 20, True), ([0] * 19 + [0.2], True), ([0] * 19 + [1], False)]
)
def test_a_controller_that_mostly_rests_does_not_act_like_a_constant(actions, is_near):
    envs = bx.make_envs(dial(0), num_envs=len(actions))
    rollout = bx.Actor(envs).run("random", length=1)
    rollout.action[:] = actions
    taken = TakenActions(envs.spec)
    taken(rollout)
    assert taken.stay_near(Sample(np.zeros(0, int), np.zeros(1))) == is_near


@pytest.mark.parametrize(
    ("policy", "start", "is_found"),
    [
        ([-1, -60], [-400, -900], False),  # Two episodes cannot prove this gain, but do not deny it either.
        ([-5, -6] * 9, [-100, -101] * 9, False),  # Random play is so bad that this gain is a hundredth of the lead.
        ([-0.1, -0.2] * 9, [-0.5, -0.6] * 9, True),
        ([-90, -108], [-100, -100], True),
    ],
)
def test_small_actions_that_pay_are_not_called_standing_still(policy, start, is_found):
    returns = {"policy": policy, "start": start, "random": [-10_000] * len(start)}
    played = bx.Comparison(
        {name: bx.Evaluation(np.array(each, float), np.ones(len(each))) for name, each in returns.items()}
    )
    assert bool(no_better_than_untrained(Evidence([], {}, verdict=Verdict(played, acts_like=("start",))))) == is_found


@pytest.mark.parametrize("env", [dial(0.5), dial(3), lambda: Quiz(pay=lambda action, _: action == 2)])
def test_a_constant_that_is_right_and_was_learned_is_no_finding(env):
    run = train(env, 8_000)
    assert not run.findings and "constant" in run.comparison.returns


def test_a_loss_to_a_constant_is_a_finding():
    run = train(lambda: Quiz(action_space=Box(-1, 1, ()), pay=lambda action, answer: action + answer), 3_000, SLOW)
    assert "The policy loses to the constant action 1 by" in run.findings[0]
    np.testing.assert_allclose(run.comparison.difference("constant", "policy").value, 1, atol=0.05)


def test_a_simulator_that_a_constant_action_breaks_still_gets_its_verdict():
    run = train(
        dial(0.5, lambda action, best: np.nan if action == -1 else (action - best) ** 2),
        3_000,
        QUICK | {"squash": True},
    )
    assert run.comparison.outcome("policy", "random") == "wins" and "constant" in run.comparison.returns


@pytest.mark.parametrize(
    ("curve", "uses", "advice"),
    [
        (np.arange(100.0), (), "still rising"),
        (np.zeros(100), (), "no progress"),
        (np.minimum(np.arange(100.0), 20), ("env",), "It reads env="),
        (np.minimum(np.arange(100.0), 20), ("state",), "memory"),
        (np.minimum(np.arange(100.0), 20), (), "levelled off"),
        (np.minimum(np.arange(100.0), 20) + 500, (), "did better in training"),
    ],
)
def test_the_advice_fits_the_cause(curve, uses, advice):
    rows = [
        {"steps": n, "episodes": 10 * n, "updates": n, "return": each, "return_deviation": 1}
        for n, each in enumerate(curve, 1)
    ]
    returns = {"policy": curve[-1] % 500 + np.arange(9.0), "baseline": 200 + 2 * np.arange(9.0)}
    played = bx.Comparison({name: bx.Evaluation(each, np.ones(9)) for name, each in returns.items()})
    settings = {"network": {"memory": "none", "frames": 1}}
    assert advice in findings(Evidence(rows, settings, verdict=Verdict(played, baseline_uses=uses)))[0].advice
