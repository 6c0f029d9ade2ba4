"""Learning from tables of past decisions, in one run and in service."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL, assert_same, runner
from log_tasks import Seasons
from offers import COLUMNS, OFFERS, decisions, learned, log_of, means, trial, true_value

import bellmax as bx
from bellmax.envs import RandomEnv
from bellmax.tables.data import LogRows
from bellmax.tables.log import decisions_of


def test_a_policy_takes_a_row_and_answers_with_a_label(policy):
    policy.save("offers.policy")
    loaded = bx.load_policy("offers.policy")
    assert loaded.act({"age": 69, "region": "007"})[0] == "Coupon"
    assert loaded.act({"Age": "20", "REGION": " North", "id": 7})[0] == "free, fast shipping"
    assert loaded.act({"age": None, "region": "NA"})[0] == "NA"
    assert loaded.act({"age": 69, "region": "Atlantis"})[0] == loaded.act({"age": 69, "region": None})[0] == "Coupon"
    assert loaded.values({"age": 60, "region": "north"}) == pytest.approx(
        dict(zip(OFFERS, [1.5, 2, 0.9], strict=True)), abs=0.1
    )
    with pytest.raises(bx.BellmaxError, match=r"'region' is missing.*Did you mean 'regoin'"):
        loaded.act({"age": 1, "regoin": "north"})
    with pytest.raises(bx.BellmaxError, match=r"learned 'age' as numbers.*'old'"):
        loaded.act({"age": "old", "region": "north"})


def test_a_log_without_context_gives_the_best_action():
    log = log_of(decisions(300), context=[])
    assert bx.train(bx.LinUCB(), dataset=log, progress=False).policy.act({})[0] == "Coupon"


def test_a_run_resumes_on_its_own_log_alone():
    rows = decisions(300)
    learned(rows, run_dir="run", triggers=[bx.Every(100, lambda run: run.stop())])
    with pytest.raises(bx.BellmaxError, match="has changed since"):
        learned(rows.assign(spent=0), run_dir="run", resume=True)
    assert_same(learned(rows, run_dir="run", resume=True), learned(rows))


def test_a_policy_goes_on_with_a_later_log(policy):
    later = decisions(64, seed=1).query("region != '007'")
    assert learned(later, start_from=policy).act({"age": 20, "region": "north"})[0] == "free, fast shipping"


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [bx.NeuralBandit, bx.IQL])
def test_a_network_learns_from_a_log(kind, policy, optimized):
    assert true_value(learned(decisions(3_000), kind(), steps=1_000)) > true_value(policy) - 0.03


@pytest.mark.parametrize(
    ("agent", "options", "words"),
    [
        (bx.NeuralBandit(), {}, "train needs steps"),
        (bx.PPO(), {"steps": 1}, "PPO learns only from its own actions"),
        (bx.DQN(network=bx.Network(frames=2)), {"steps": 1}, "do not follow from each other"),
    ],
)
def test_what_cannot_learn_from_a_log_is_refused(agent, options, words):
    with pytest.raises(bx.BellmaxError, match=words):
        learned(decisions(50), agent, **options)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("agent", [bx.LinearThompson(), bx.NeuralBandit(network=SMALL, warmup_steps=50)], ids=type)
def test_a_bandit_in_service_survives_restarts(agent):
    spec = log_of(decisions(50)).spec

    def day(learner, number):
        rows, policy = decisions(60, seed=number), learner.collect_policy
        rows["offer"], _ = policy.act_batch(rows, seed=number)
        rows["chance"] = [policy.probabilities(row)[row["offer"]] for row in rows.to_dict("records")]
        rows["spent"] = means(rows)[rows["offer"].to_numpy()[:, None] == OFFERS]
        assert learner.learn(log_of(rows))["updates"]

    steady = bx.Learner(agent, spec)
    for number in range(3):
        restarted = bx.Learner(agent, spec)
        if number:
            bx.restore_checkpoint("bandit.checkpoint", learner=restarted)
        day(steady, number)
        day(restarted, number)
        bx.save_checkpoint("bandit.checkpoint", learner=restarted)
    assert_same(restarted.collect_policy, steady.collect_policy)
    assert steady.steps == 180 and steady.policy.act({"age": 20, "region": "north"})[0] == "free, fast shipping"
    with pytest.raises(bx.BellmaxError, match=r"row 0: 'offer' must be a known action.*'Cupon'.*'Coupon'"):
        steady.learn(log_of(decisions(5).assign(offer="Cupon")))


def test_an_environments_spec_reads_arrays_and_masks():
    spec = bx.make_envs(lambda: RandomEnv(Box(0, 1, (2,)), Discrete(3, start=5), masked=True)).spec
    rng = np.random.default_rng(0)
    rows = [{"x": rng.random(2), "action_mask": [1, 1, 0], "offer": 5 + row % 2, "chance": 0.5} for row in range(800)]
    rows = [row | {"spent": row["x"][row["offer"] - 5]} for row in rows]
    log = log_of(rows[:400])
    learner = bx.Learner(bx.LinUCB(), spec)
    learner.learn(log)
    assert learner.policy.act([0.2, 0.7], mask=[1, 1, 0])[0] == 6
    assert bx.estimate(learner.policy, log_of(rows[400:])).value == pytest.approx(2 / 3, abs=0.03)
    with pytest.raises(bx.BellmaxError, match="has rows that the policy has learned from"):
        bx.estimate(learner.policy, log)


def shops(count, rows, seed=0):
    rng = np.random.default_rng(seed)
    best, shop = rng.integers(3, size=count), np.sort(rng.integers(count, size=rows))
    return best, trial({"shop": 101 + shop}, np.eye(3)[best[shop]] + rng.normal(size=count)[shop, None], seed=seed + 1)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(("count", "agent"), [(450, bx.LinUCB()), (12, bx.LinUCB()), (12, bx.NeuralBandit())], ids=str)
def test_each_numbered_shop_gets_its_own_offer(count, agent):
    best, rows = shops(count, 60 * count + 1_000)
    policy = learned(rows, agent, steps=1_000 if isinstance(agent, bx.NeuralBandit) else None)
    assert policy.act_batch({"shop": 101 + np.arange(count)})[0].tolist() == best.tolist()


@pytest.mark.thorough
def test_small_whole_numbers_are_learned_as_well_as_if_they_were_known_to_be_a_quantity():
    rng = np.random.default_rng(1)
    context = {name: rng.integers(30, size=2_000) for name in "abcdef"}
    rewards = (np.stack(list(context.values()), 1) - 15) @ rng.normal(size=(6, 3)) / 40
    rows = trial(context, rewards, noise=1)
    logs = log_of(rows), log_of(rows, types=dict.fromkeys(context, "number"))
    assert [len(log.spec.table.columns[0].codes) for log in logs] == [30, 0]
    either, known = (rewards[np.arange(2_000), learned(log).act_batch(rows)[0]].mean() for log in logs)
    assert either > 0.98 * known


@pytest.mark.thorough
def test_many_labels_are_learned_as_well_as_by_a_ridge_regression():
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import OneHotEncoder

    rng = np.random.default_rng(1)
    labels = rng.integers(200, size=(20_000, 10))
    rewards = 0.3 * rng.normal(size=(10, 200, 5))[np.arange(10), labels].sum(1)
    rows = trial(np.char.add("label ", labels.astype(str)), rewards, noise=1)
    features = OneHotEncoder().fit_transform(labels)
    taken = [(rows["offer"] == offer).to_numpy() for offer in range(5)]
    exact = [Ridge(1 / 0.3**2).fit(features[each], rows["spent"][each]).predict(features) for each in taken]
    ours, theirs = (
        rewards[np.arange(20_000), each].mean() for each in (learned(rows).act_batch(rows)[0], np.argmax(exact, 0))
    )
    assert ours > 0.95 * theirs


@pytest.mark.thorough
@pytest.mark.parametrize("suffix", ["onnx", "tflite", "stablehlo"])
def test_an_export_derives_codes_and_months_as_the_policy_does(suffix):
    _, rows = shops(12, 1_000)
    policy = learned(rows.assign(day=["2024-01-01", "2024-02-01"] * 500))
    policy.export(f"offers.{suffix}")
    call, _ = runner(f"offers.{suffix}")
    for shop in range(100, 114):
        given = {"shop": np.float32([[shop]]), "day.weekday": np.int32([5]), "day.month": np.int32([3])}
        outputs = call({f"observation.{key}": value for key, value in given.items()})
        assert outputs["action"][0] == policy.act({"shop": shop, "day": "2024-03-01"})[0]


def test_an_outlier_changes_nothing_and_is_still_out_of_range(policy):
    rows = decisions(3_000)
    rows.loc[7, "age"] = 99_999
    misled = learned(rows)
    assert true_value(misled) == pytest.approx(true_value(policy), abs=0.002)
    assert misled.out_of_range({"age": 99_999, "region": "north"})


def seasons(rows=20_000):
    return Seasons(rows, (0.1, 0.9)).table(0).set_axis(["x", *COLUMNS.values()], axis=1)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    "agent", [bx.LinUCB(), bx.NeuralBandit(), bx.IQL(), bx.DQN()], ids=lambda each: type(each).__name__
)
def test_a_split_that_changed_gives_the_better_action(agent):
    steps = None if isinstance(agent, bx.LinUCB) else 2_000
    logs = log_of(seasons(), context=[]), log_of(seasons(), context=[], propensity=None)
    assert [learned(log, agent, steps=steps).act({})[0] for log in logs] == [1, 0]


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("from_a_log", [True, False])
def test_logs_with_one_split_each_are_balanced_against_each_other(from_a_log):
    months = [log_of(seasons()[part]) for part in np.s_[:10_000, 10_000:]]
    spec = months[0].spec if from_a_log else bx.make_envs(lambda: RandomEnv(Box(-9, 9, (1,)), Discrete(2))).spec
    learner = bx.Learner(bx.LinUCB(), spec)
    for month in months:
        learner.learn(month)
    values = learner.policy.values({"x": 0} if from_a_log else [0])
    assert [values[0], values[1]] == pytest.approx([0.125, 0.155], abs=0.015)


@pytest.mark.thorough
def test_cloning_keeps_the_habits_of_the_log():
    rows = Seasons(4_000, (0.9, 0.9, 0.1)).table(0).set_axis(["x", *COLUMNS.values()], axis=1)
    rows["spent"] = np.arange(4_000) / 4_000
    clone = learned(log_of(rows, context=[]), bx.BC(network=SMALL), steps=500)
    assert clone.probabilities({})[1] == pytest.approx(rows["offer"].mean(), abs=0.03)


def test_weights_are_seldom_applied_where_the_context_explains_the_propensities():
    def spread(seed):
        log = log_of(decisions(1_000, seed))
        return LogRows(decisions_of(log), log.spec).weights.std()

    assert np.mean([spread(seed) > 0.1 for seed in range(30)]) <= 0.3


def test_a_save_that_would_lose_another_learners_rows_is_refused():
    spec = log_of(decisions(50)).spec
    one, other = (bx.Learner(bx.LinUCB(), spec) for _ in range(2))
    one.learn(log_of(decisions(500, seed=1)))
    other.learn(log_of(decisions(100, seed=2)))
    bx.save_checkpoint("offers.checkpoint", learner=one)
    with pytest.raises(bx.BellmaxError, match="holds what another learner has learned"):
        bx.save_checkpoint("offers.checkpoint", learner=other)
    bx.restore_checkpoint("offers.checkpoint", learner=other)
    other.learn(log_of(decisions(100, seed=2)))
    bx.save_checkpoint("offers.checkpoint", learner=other)
    assert bx.Learner.from_checkpoint("offers.checkpoint", bx.LinUCB()).steps == 600
    assert [path.name for path in Path().iterdir()] == ["offers.checkpoint"]
    with pytest.warns(bx.BellmaxWarning, match="has learned from already"):
        other.learn(log_of(decisions(100, seed=2)))


def test_a_save_over_what_another_learner_saved_since_is_refused():
    envs = bx.make_envs(lambda: RandomEnv(Box(0, 1, (1,)), Discrete(2)))
    one, other = (bx.Learner(bx.LinUCB(), envs.spec) for _ in range(2))
    bx.save_checkpoint("shared.checkpoint", learner=one)
    bx.restore_checkpoint("shared.checkpoint", learner=other)
    other.learn(bx.Actor(envs).run(other.collect_policy, length=2))
    for _ in range(2):
        bx.save_checkpoint("shared.checkpoint", learner=other)
    with pytest.raises(bx.BellmaxError, match="holds what another learner has learned"):
        bx.save_checkpoint("shared.checkpoint", learner=one)


def test_a_checkpoint_opens_after_the_past_log_has_grown():
    past = decisions(50)
    learner = bx.Learner(bx.LinUCB(), log_of(past).spec)
    learner.learn(log_of(past))
    bx.save_checkpoint("offers.checkpoint", learner=learner)
    restarted = bx.Learner(bx.LinUCB(), log_of(pd.concat([past, past[:1].assign(region="moon")])).spec)
    bx.restore_checkpoint("offers.checkpoint", learner=restarted)
    for each in (learner, restarted):
        each.learn(log_of(decisions(50, seed=1)))
    assert_same(restarted.policy, learner.policy)
