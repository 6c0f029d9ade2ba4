"""Tables of past decisions: reading them, learning from them, and estimating on them."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL, assert_same

import bellmax as bx
from bellmax.cli import main
from bellmax.envs import RandomEnv
from bellmax.tables.log import LogData, decisions_of

OFFERS = np.array(["Coupon", "free, fast shipping", "NA"])
COLUMNS = {"action": "offer", "reward": "spent", "propensity": "chance"}


def means(rows):
    age, is_north = rows["age"].fillna(10), rows["region"] == "north"
    return np.stack([age / 40, 2.0 * is_north, 0.9 + 0 * age], -1)


def decisions(count, seed=0, rarest=0.1):
    """Coupons went mostly to the old, who also spend more on them."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"age": rng.uniform(18, 70, count).round(2), "region": rng.choice(["north", "007", "NA"], count)}
    )
    rows.loc[rng.random(count) < 0.1, "age"] = None
    chances = np.where((rows["age"] > 45).to_numpy()[:, None], [0.8 - rarest, rarest, 0.2], [0.2, rarest, 0.8 - rarest])
    arm = (rng.random((count, 1)) > chances.cumsum(1)).sum(1)
    taken = np.arange(count), arm
    spent = (means(rows)[taken] + rng.normal(0, 0.3, count)).round(4)
    return rows.assign(offer=OFFERS[arm], spent=spent, chance=chances[taken].round(4))


def log_of(table, **changes):
    return bx.Log(table, **COLUMNS | changes)


def learned(table, agent=None, **options):
    return bx.train(agent or bx.LinUCB(), dataset=log_of(table), progress=False, **options).policy


@pytest.fixture(scope="module")
def policy():
    return learned(decisions(3_000))


def true_value(policy):
    rows = decisions(100_000, seed=99)
    return (means(rows) * (policy.act_batch(rows)[0][:, None] == OFFERS)).sum(1).mean()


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


def with_empty_rows(text):
    return text.replace("\n", "\n\n,,,,\n", 3) + ",,,,\n\n"


SAVED = {
    "clean": lambda rows: rows.to_csv(index=False),
    "semicolons": lambda rows: rows.to_csv(index=False, sep=";"),
    "decimal commas": lambda rows: rows.to_csv(index=False, sep=";", decimal=","),
    "tabs": lambda rows: rows.to_csv(index=False, sep="\t", lineterminator="\r\n"),
    "byte order mark": lambda rows: "\ufeff" + rows.to_csv(index=False),
    "title": lambda rows: '"Offers, by\nweek";;\n\nspent\n' + rows.to_csv(index=False, sep=";"),
    "empty rows": lambda rows: with_empty_rows(rows.to_csv(index=False)),
    "empty columns": lambda rows: rows.to_csv(index=False).replace("\n", ",,\n"),
    "letter case": lambda rows: rows.rename(columns={"offer": " OFFER"}).replace("north", "North ").to_csv(index=False),
    "words for gaps": lambda rows: rows.to_csv(index=False, na_rep="#N/A"),
    "old line ends": lambda rows: "Offers\r\r" + rows.to_csv(index=False, lineterminator="\r"),
    "named separator": lambda rows: "sep=;\n" + rows.to_csv(index=False, sep=";"),
    "quotes and spaces": lambda rows: rows.to_csv(index=False, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "percent": lambda rows: rows.assign(chance=rows["chance"].map("{:.0%}".format)).to_csv(index=False),
}


def content(log):
    read = decisions_of(log)
    return log.spec, LogData(read, log.spec).digest, read.propensities.tolist()


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_like_its_data_frame(save):
    rows = decisions(80)
    Path("log.csv").write_text(save(rows), newline="")
    assert content(log_of("log.csv")) == content(log_of(rows))


@pytest.mark.parametrize(
    "cells",
    [
        ["-$1,234.50", "$1,000,000", "$7.25"],
        ["-1.234,50 €", "1.000.000 €", "7,25 €"],
        ["-1\N{NO-BREAK SPACE}234,5", "1 000 000", "7,25"],
        ["-1'234.5", "1e6", "725%"],
    ],
)
def test_numbers_may_be_formatted_for_show(cells):
    Path("log.csv").write_text("x;offer;spent\n" + "".join(f"{cell};a;{cell}\n" for cell in cells), encoding="utf-8")
    read = decisions_of(log_of("log.csv", propensity=None))
    assert read.rewards.tolist() == read.context["x"].tolist() == [-1234.5, 1e6, 7.25]


def test_truth_values_are_numbers_in_a_file_too():
    rows = decisions(80).assign(member=lambda rows: rows["age"] > 40, spent=lambda rows: rows["spent"] > 1)
    Path("log.csv").write_text(rows.to_csv(index=False).replace("True", "TRUE"))
    assert content(log_of("log.csv")) == content(log_of(rows))
    assert (
        log_of(rows).spec.table.observation_from({"age": 1, "region": "", "member": "TRUE"}, is_batch=False)["member"]
        == 1
    )


def test_a_gap_is_not_the_label_none():
    table = log_of(decisions(80).assign(region=["none", "ten"] * 40)).spec.table
    assert [
        table.observation_from({"age": 1, "region": each}, is_batch=False)["region"] for each in (None, "None")
    ] == [0, 1]


def test_parquet_arrow_and_rows_read_alike():
    import pyarrow

    rows = decisions(80)
    rows.to_parquet("log.parquet")
    for table in ("log.parquet", pyarrow.table(rows), rows.to_dict("records"), rows.convert_dtypes()):
        assert content(log_of(table)) == content(log_of(rows))


@pytest.mark.parametrize(
    ("texts", "labels"),
    [
        (["10", "2"], (2, 10)),
        (["9.5", "10"], (9.5, 10.0)),
        (["07", "7"], ("07", "7")),
        (["1.1", "1.10"], ("1.1", "1.10")),
    ],
)
def test_an_action_is_a_number_only_if_nothing_is_lost(texts, labels):
    Path("log.csv").write_text("offer,spent\n" + "".join(f"{text},1\n" for text in texts))
    assert repr(log_of("log.csv", propensity=None).spec.table.actions) == repr(labels)


HEAD = "A title\nage,offer,spent,chance\n" + "".join(f"{age},a,1,0.5\n" for age in range(40)) + "\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEAD + "1,b,1,0", "row 44: 'chance' must be a probability above 0 and at most 1, but is '0'"),
        (HEAD + "1,b,1,20", "row 44: 'chance' must be a probability"),
        (HEAD + "1,b,,0.5\n1,b,inf,1", "row 44: 'spent' must be a finite number, but is empty. So it is in 1 more"),
        (HEAD + "1,b,3 kg,0.5", "row 44: 'spent' must be a finite number, but is '3 kg'"),
        (HEAD + "Total,,40,", "row 44: 'offer' must be a label, but is empty"),
        (HEAD + "12 years,b,1,0.5", "row 44: 'age' must be a number like the rest of its column"),
        (HEAD + '1,b,"1,250",0.5', "row 44: 'spent' must be a plain number, but is '1,250'. That may be thousands"),
        ("offer;spent;chance\na;1.250;0,5", "row 2: 'spent' must be a plain number"),
        (HEAD + "1,b,1,0,5", "Expected 4 fields in line 44, saw 5"),
        (HEAD + "1,\xe9,1,0.5", "is not text in UTF-8"),
        (HEAD.replace("spent", "spend"), "has no column 'spent'. Did you mean 'spend'?"),
        (HEAD.replace("age", "Offer"), "two columns named 'offer'"),
        ("offer,spent,chance\n", "has no rows"),
        ("", "has no header with 'offer' or 'spent'"),
    ],
    ids=range(14),
)
def test_a_fault_is_named_with_its_row(text, words):
    Path("log.csv").write_text(text, encoding="latin-1")
    with pytest.raises(bx.BellmaxError, match=re.escape(words)):
        log_of("log.csv")


def test_what_is_merged_or_left_out_is_said():
    rows = decisions(100)
    with pytest.warns(bx.BellmaxWarning, match="'id' has 100 different labels"):
        assert log_of(rows.assign(id=[f"u{row}" for row in range(100)])).spec == log_of(rows).spec
    rows.loc[0, "offer"] = "COUPON"
    with pytest.warns(bx.BellmaxWarning, match="'Coupon' and 'COUPON' count as one"):
        assert log_of(rows).spec.table.actions == tuple(OFFERS)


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
    with pytest.raises(bx.BellmaxError, match=r"row 0: 'offer' must be a known action.*'Coupon'.*'Cupon'"):
        steady.learn(log_of(decisions(5).assign(offer="Cupon")))


def test_an_environments_spec_reads_arrays_and_masks():
    spec = bx.make_envs(lambda: RandomEnv(Box(0, 1, (2,)), Discrete(3, start=5), masked=True)).spec
    rng = np.random.default_rng(0)
    rows = [{"x": rng.random(2), "action_mask": [1, 1, 0], "offer": 5 + row % 2, "chance": 0.5} for row in range(400)]
    log = log_of([row | {"spent": row["x"][row["offer"] - 5]} for row in rows])
    learner = bx.Learner(bx.LinUCB(), spec)
    learner.learn(log)
    assert learner.policy.act([0.2, 0.7], mask=[1, 1, 0])[0] == 6
    assert bx.estimate(learner.policy, log).value == pytest.approx(2 / 3, abs=0.03)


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
    assert 89 <= sum(each.low < truth < each.high for each in found) <= 99  # as a binomial does, 99 times in 100
    assert np.mean([each.value for each in found]) == pytest.approx(truth, abs=0.01)
    assert all(each.logged < each.low for each in found)


@pytest.mark.thorough
def test_an_exploring_policy_counts_with_its_chances():
    rows = decisions(3_000)
    uniform = bx.Learner(bx.NeuralBandit(network=SMALL), log_of(rows).spec).collect_policy  # in its warm-up
    result = bx.estimate(uniform, log_of(rows))
    assert result.low < means(rows).mean() < result.high < result.low + 0.1


def test_doubts_of_an_estimate_are_said(policy):
    with pytest.warns(bx.BellmaxWarning, match=r"hardly covers.*about 3\d% of its decisions were never tried"):
        bx.estimate(policy, log_of(decisions(1_000, rarest=0)))
    with pytest.warns(bx.BellmaxWarning, match=r"hardly covers.*worth \d+ rows"):
        bx.estimate(policy, log_of(decisions(1_000, rarest=0.01)))
    with pytest.warns(bx.BellmaxWarning, match="has no propensity column"):
        result = bx.estimate(policy, log_of(decisions(1_000).drop(columns="chance"), propensity=None))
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
