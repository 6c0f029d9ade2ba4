"""What hooks see, several evaluations, and stopping early."""

import functools
from pathlib import Path

import numpy as np
import pytest
from environments import Counter
from helpers import SMALL, read_rows

import bellmax as bx
from bellmax.cli import main
from bellmax.policies import storage

PPO = bx.PPO(network=SMALL, rollout_steps=16, epochs=2)
train = functools.partial(bx.train, PPO, steps=600, num_envs=2, progress=False)


def scripted(*scores):
    """An environment whose episodes end with these values of info["score"], one for each evaluation."""
    remaining = iter(scores)

    class Scored(Counter):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"score": next(remaining)} if result[3] else {}

    return Scored


def test_a_hook_sees_this_round_and_the_triggers_before_it():
    seen = []
    triggers = [bx.Evaluate(100, episodes=2), bx.Every(100, lambda run: seen.append(run.metrics))]
    run = train("CartPole-v1", triggers=triggers, log_every=10**6)
    assert len(seen) == 6
    for metrics, row in zip(seen, run.history, strict=False):
        assert {name: metrics[name] for name in ("steps", "eval_return", "kl")}.items() <= row.items()


def test_info_is_reported_for_each_episode():
    policy = train(Counter, steps=1).policy
    result = bx.evaluate(policy, bx.Env(scripted(3, 1, 2), info=("score",)), episodes=3, num_envs=1)
    assert result.info["score"].tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("options", "evaluations", "best"),
    [({"stop_at": 7}, 3, 7), ({"patience": 2}, 5, 7), ({"minimize": True, "patience": 3}, 5, 1)],
)
def test_a_score_from_info_chooses_the_best_and_stops_the_run(options, evaluations, best, capsys):
    trigger = bx.Evaluate(50, episodes=1, env=scripted(5, 1, 7, 7, 6, 9, 9, 9), score="info/score", **options)
    train(Counter, triggers=[trigger], run_dir="run", progress=True)
    assert sum("eval_info/score" in row for row in read_rows("run")) == evaluations
    assert storage.score_in("run/best.policy") == best
    assert "Stopped early: eval_info/score has" in capsys.readouterr().err


def test_patience_counts_evaluations_from_before_a_resume():
    trigger = bx.Evaluate(50, episodes=1, patience=3)
    train(Counter, triggers=[trigger, bx.Every(100, lambda run: run.stop())], run_dir="run")
    assert (
        sum("eval_return" in row for row in train(Counter, triggers=[trigger], run_dir="run", resume=True).history) == 4
    )


def test_a_score_that_some_episodes_lack_is_refused():
    trigger = bx.Evaluate(50, episodes=2, env=scripted(1, np.nan), score="info/score")
    with pytest.raises(bx.BellmaxError, match="1 of 2 episodes ended without"):
        train(Counter, triggers=[trigger])


@pytest.mark.thorough
def test_named_evaluations_come_from_a_file_and_go_on_with_it():
    Path("plan.toml").write_text("""
        agent = "ppo"
        env = "environments:Counter"
        rollout_steps = 16
        epochs = 2
        workers = 0
        [[evaluate]]
        every = 100
        sampled = true
        [[evaluate]]
        every = 100
        name = "long"
        env = { make = "environments:Counter", args = { length = 9 } }
    """)
    assert main(["train", "--config", "plan.toml", "--steps", "200", "--run-dir", "run"]) == 0
    assert main(["resume", "run", "--steps", "400", "--evaluate.every", "50"]) == 0
    row = read_rows("run")[-1]
    assert (row["eval_return"], row["long_return"]) == (4, 9) and storage.score_in("run/best-long.policy") == 9
    assert "sampled" in repr(bx.load_policy("run/best.policy"))


def test_a_sampled_evaluation_of_a_greedy_agent_is_refused_before_the_first_step():
    with pytest.raises(bx.BellmaxError, match="no distribution to sample from"):
        bx.train(bx.LinUCB(), Counter, steps=10**9, triggers=[bx.Evaluate(10**8, sampled=True)])
