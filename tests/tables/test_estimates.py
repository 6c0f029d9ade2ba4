"""Estimates of what a policy would have earned."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL
from log_tasks import INTERVALS, Task, normal
from offers import COLUMNS, OFFERS, decisions, learned, log_of, means, trial, true_value
from scipy import stats

import bellmax as bx
from bellmax.cli import main
from bellmax.maths.intervals import bounded_interval
from bellmax.tables.data import LogData
from bellmax.tables.log import decisions_of
from bellmax.tables.overlap import buckets_of, has_learned_from


@pytest.mark.filterwarnings("ignore:.*has no propensity column")
@pytest.mark.thorough
@pytest.mark.parametrize("propensity", ["chance", None])
@pytest.mark.long
def test_the_interval_holds_the_truth_about_95_times_in_100(policy, propensity):
    truth = true_value(policy)
    found = [
        bx.estimate(policy, log_of(decisions(1_000, seed), propensity=propensity, context=["age", "region"]))
        for seed in range(1, 101)
    ]
    assert sum(each.low < truth < each.high for each in found) >= 89  # as a binomial does, 99 times in 100
    assert np.mean([each.high - each.low for each in found]) < 4 / 3 * 3.92 * np.std([each.value for each in found])
    assert np.mean([each.value for each in found]) == pytest.approx(truth, abs=0.01)
    assert all(each.logged < each.low for each in found)


@pytest.mark.thorough
def test_an_exploring_policy_counts_with_its_chances():
    rows = decisions(3_000)
    uniform = bx.Learner(bx.NeuralBandit(network=SMALL), log_of(rows).spec).collect_policy  # in its warm-up
    result = bx.estimate(uniform, log_of(rows))
    assert result.low < means(rows).mean() < result.high < result.low + 0.1


def test_the_limits_of_an_estimate_are_said(policy):
    with pytest.warns(bx.BellmaxWarning, match=r"hardly covers.*about 3\d% of its decisions were never tried"):
        bx.estimate(policy, log_of(decisions(1_000, seed=1, rarest=0)))
    with pytest.warns(bx.BellmaxWarning, match=r"hardly covers.*worth \d+ rows"):
        bx.estimate(policy, log_of(decisions(1_000, seed=1, rarest=0.01)))
    with pytest.warns(bx.BellmaxWarning, match="has no propensity column"):
        result = bx.estimate(policy, log_of(decisions(1_000, seed=1).drop(columns="chance"), propensity=None))
    assert result.value == pytest.approx(true_value(policy), abs=0.08)


def test_the_command_line_does_both_jobs(capsys):
    for seed, name in enumerate(("past.csv", "recent.csv")):
        decisions(1_000, seed).to_csv(name, index=False)
    columns = [word for flag, name in COLUMNS.items() for word in (f"--{flag}", name)]
    assert main(["train", "linucb", "--dataset", "past.csv"]) == 2 and "--action" in capsys.readouterr().err
    assert main(["train", "linucb", "--dataset", "past.csv", *columns, "--run-dir", "run", "--steps", "500"]) == 0
    assert main(["resume", "run", "--steps", "1e6"]) == 0 and "bellmax estimate run" in capsys.readouterr().out
    resumed, whole = bx.load_policy("run"), learned("past.csv")
    for row in ({"age": 60, "region": "north"}, {"age": 25, "region": "south"}):
        assert resumed.values(row) == pytest.approx(whole.values(row), abs=1e-5)
    assert main(["eval", "run"]) == 2 and "bellmax estimate run" in capsys.readouterr().err
    assert main(["estimate", "run", "recent.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == bx.estimate(bx.load_policy("run"), log_of("recent.csv"))._asdict()


@pytest.mark.parametrize(("clicks", "rows"), [(0, 500), (1, 2_000), (7, 300), (400, 1_000), (50, 50)])
def test_for_clicks_the_interval_is_that_of_clopper_and_pearson(clicks, rows):
    exact = stats.binomtest(clicks, rows).proportion_ci()
    found = bounded_interval(1.0 * (np.arange(rows) < clicks), 0, 1)
    assert found == pytest.approx(exact, abs=0.02 * (exact.high - exact.low))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*(hardly covers|in every row)")
@pytest.mark.parametrize("name", [name for name in INTERVALS if re.search(r"0\.2%|basket, 2|0\.001|0\.5%", name)][::-1])
def test_the_interval_holds_for_rare_rewards_and_small_propensities(name):
    task, names = INTERVALS[name], {"action": "action", "reward": "reward", "propensity": "propensity"}
    policy = learned(log_of(Task(5_000, task.actions, normal).table(10**6), **names))
    _, low, high, *_ = np.transpose([bx.estimate(policy, log_of(task.table(seed), **names)) for seed in range(100)])
    truth = task.worth(policy)
    assert ((low <= truth) & (truth <= high)).sum() >= 89 and (low.min() >= 0 or task.reward is normal)


@pytest.mark.filterwarnings("ignore:.*hardly covers")
def test_where_the_log_cannot_tell_the_interval_is_wide(policy):
    result = bx.estimate(policy, log_of(decisions(5_000, seed=1, rarest=0)))
    assert result.low < true_value(policy) < result.high and result.value < true_value(policy) - 0.2
    rows = decisions(300, seed=1)
    usual, told = (bx.estimate(policy, log_of(rows, reward_range=each)) for each in (None, (-np.inf, 100)))
    assert told.low == usual.low and told.high > usual.high + 1
    with pytest.warns(bx.BellmaxWarning, match="has the reward 0 in every row"):
        assert 0.01 < bx.estimate(policy, log_of(rows.assign(spent=0))).high < 0.2
    with pytest.raises(bx.BellmaxError, match="'spent' must lie in reward_range"):
        log_of(rows, reward_range=(0, 1))


def purchases(count=6_000):
    rng = np.random.default_rng(5)
    rows = decisions(count, seed=1)
    visited = rng.random(count) < 0.2
    return rows.assign(spent=visited * (rng.random(count) < 0.3) * rng.lognormal(3, 1, count)), visited


def afterwards():
    rows, (rare, visited), rng = decisions(6_000, seed=1), purchases(), np.random.default_rng(6)
    return {
        "invoice": rows.assign(later=(1.19 * rows["spent"]).round(2)),
        "noisy invoice": rows.assign(later=rows["spent"] + rng.normal(0, 0.4, 6_000)),
        "payment": rare.assign(later=np.where(rare["spent"] > 0, rng.choice(["card", "cash"], 6_000), None)),
        "visit": rare.assign(later=visited),
        "cost": rows.assign(later=rows["offer"].map(dict(zip(OFFERS, [2.5, 4, 0], strict=True)))),
        "code": rows.assign(later=rows["offer"] + rng.integers(40, size=6_000).astype(str)),
        "opened": rows.assign(later=rng.random(6_000) < np.where(rows["offer"] == "Coupon", 0.6, 0.2)),
    }


@pytest.mark.parametrize("kind", ["invoice", "noisy invoice", "payment", "visit", "cost", "code", "opened"])
def test_a_column_from_after_the_decision_is_named_and_left_out(kind):
    rows = afterwards()[kind]
    with pytest.warns(bx.BellmaxWarning, match="'later' (gives away|depends on) the .*is left out"):
        assert [each.name for each in log_of(rows).spec.table.columns] == ["age", "region"]
    with pytest.warns(bx.BellmaxWarning, match="'later' .*take it out of context"):
        assert len(log_of(rows, context=["age", "later"]).spec.table.columns) == 2


def test_columns_from_before_the_decision_are_kept():
    rng = np.random.default_rng(3)
    basket, is_member = rng.lognormal(3, 1, 4_000), rng.random(4_000) < 0.05
    rows = trial({"basket": basket, "member": is_member}, basket[:, None] * [1, 1.02], noise=0.1)
    rows.loc[is_member, ["offer", "chance"]] = 0, 1.0
    last = (basket * 3)[:, None] * [1, 0.9] + [0, 0.3 * basket.mean()]
    alike = [trial({"last": basket * 3, "member": is_member}, last, noise=5, seed=seed) for seed in range(5)]
    for table in (rows, *alike, decisions(20_000, rarest=0), *(decisions(200, seed) for seed in range(20))):
        assert len(log_of(table).spec.table.columns) == 2


def test_an_estimate_uses_no_column_from_after_the_decision(policy):
    rows = afterwards()["invoice"]
    clean = bx.estimate(policy, log_of(rows.drop(columns="later")))
    assert bx.estimate(policy, log_of(rows)) == clean and clean.low < true_value(policy) < clean.high
    with pytest.warns(bx.BellmaxWarning, match="'later' gives away the reward. So the estimate's models leave it out"):
        assert bx.estimate(policy, log_of(rows, context=["later"])) == clean


def test_rows_that_were_learned_from_are_refused_in_any_file_and_order(policy):
    policy.save("offers.policy")
    rows, loaded = decisions(3_000), bx.load_policy("offers.policy")
    rows.sample(frac=1, random_state=0).iloc[:, ::-1].to_csv("again.csv", sep=";", decimal=",", index=False)
    for table in ("again.csv", rows.round(2), rows[:100], pd.concat([rows[-500:], decisions(3_000, seed=1)])):
        with pytest.raises(bx.BellmaxError, match="has rows that the policy has learned from"):
            bx.estimate(loaded, log_of(table))


def hashed(rng, context, click_rate):
    actions, clicks = rng.integers(3, size=len(context)), 1.0 * (rng.random(len(context)) < click_rate)
    return buckets_of([context, actions], clicks), clicks, 1 / 3


@pytest.mark.parametrize("click_rate", [0.005, 0.4])
@pytest.mark.parametrize("distinct", [1, 5, 300, 5_000, 10**9])
def test_only_overlap_beyond_chance_counts(distinct, click_rate):
    rng = np.random.default_rng(0)

    def customers(count):
        return (distinct * rng.random(count) ** 2).astype(int)

    for old, new in ((300, 300), (3_000, 3_000), (100_000, 1_000), (300, 30_000)):
        first = hashed(rng, regulars := customers(old), click_rate)
        counts = np.bincount(first[0], minlength=2**15)
        assert has_learned_from(counts, *first) or distinct == 1
        if distinct >= 300 and old == 3_000 and click_rate > 0.1:
            assert has_learned_from(counts, first[0][:1_000], first[1][:1_000], first[2])
        assert not any(has_learned_from(counts, *hashed(rng, customers(new), click_rate)) for _ in range(20))
        assert not any(has_learned_from(counts, *hashed(rng, regulars, click_rate)) for _ in range(5))


def noise(rows=600):
    return trial(np.random.default_rng(1).normal(size=(rows, 30)), np.zeros((rows, 4)), noise=1)


def test_a_run_ends_with_an_honest_estimate(capsys):
    rows = decisions(3_000)
    run = bx.train(bx.LinUCB(), dataset=log_of(rows, folds=None), run_dir="run")
    stored = json.loads(Path("run/estimate.json").read_text())
    assert stored["policy"] == run.estimate._asdict() and run.estimate.logged == rows["spent"].mean()
    assert run.estimate.low < true_value(run.policy) < run.estimate.high < run.estimate.low + 0.15
    single = stored["best_action_estimate"]
    assert stored["best_action"] == "Coupon" and single["low"] < means(rows)[:, 0].mean() < single["high"]
    assert "The policy beats it" in capsys.readouterr().err and not run.findings


@pytest.mark.thorough
def test_a_run_on_noise_says_that_it_gained_nothing(capsys):
    run = bx.train(bx.LinUCB(), dataset=log_of(noise(), folds=None), run_dir="run")
    assert run.estimate.low < 0 < run.estimate.high and "is not shown to earn more" in run.findings[0]
    assert main(["diagnose", "run"]) == 0 and run.findings[0] in capsys.readouterr().out
    assert json.loads(Path("run/findings.json").read_text())["findings"][0]["name"] == "no_gain_over_the_log"
    with pytest.raises(bx.BellmaxError, match="has rows that the policy has learned from"):
        bx.estimate(run.policy, log_of(noise().round(2)))
    again = bx.train(bx.LinUCB(), dataset=log_of(noise(), folds=None), start_from=run.policy)
    assert again.estimate is None and "had learned from these rows already" in capsys.readouterr().err


def test_an_interrupted_estimate_is_made_on_resuming(monkeypatch):
    options = {"dataset": log_of(decisions(3_000), folds=2), "run_dir": "run", "resume": True, "progress": False}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LogData, "only", lambda data, rows: signal.raise_signal(signal.SIGTERM) or data)
        bx.train(bx.LinUCB(), **options)
    assert bx.load_policy("run") and not Path("run/estimate.json").exists()
    assert bx.train(bx.LinUCB(), **options).estimate == bx.train(bx.LinUCB(), dataset=options["dataset"]).estimate


@pytest.mark.thorough
@pytest.mark.parametrize("visits", ["of customers who keep their offer", "that were exported twice"])
def test_rows_that_share_a_decision_count_as_one(visits):
    once = noise(300)
    rows = pd.concat([once] * 10, ignore_index=True)
    if "customers" in visits:
        rows["spent"] += np.random.default_rng(2).normal(0, 0.3, 3_000)
    single, repeated = (bx.train(bx.LinUCB(), dataset=log_of(each, folds=None)).estimate for each in (once, rows))
    assert repeated.low < 0 < repeated.high and repeated.high - repeated.low > 0.7 * (single.high - single.low)


def test_the_next_week_of_a_test_with_rare_clicks_is_fresh():
    rng = np.random.default_rng(0)
    weeks = [log_of(decisions(3_000).assign(spent=1.0 * (rng.random(3_000) < 0.03))) for _ in range(2)]
    result = bx.estimate(learned(weeks[0]), weeks[1])
    assert result.low < 0.03 < result.high


def test_only_copies_share_a_decision_where_every_column_repeats():
    rows = decisions(1_000).round({"age": -1})
    assert decisions_of(log_of(rows, propensity=None)).units.max() == 999
    assert decisions_of(log_of(pd.concat([rows, rows[:200]]))).units.max() in range(990, 1_000)
