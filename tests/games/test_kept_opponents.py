"""A run plays the same opponent from its first step to its last, or says that it cannot."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import SMALL, assert_same
from tabletop import rock_paper_scissors

import bellmax as bx
from bellmax.cli import main

GAME = "kuhn_poker:KuhnPoker"
QUICK = bx.PPO(network=SMALL, rollout_steps=8, epochs=1)
STOP = bx.Every(100, lambda run: run.stop())
OTHER = "opponent in seat '.*' is not the one that was playing"


def rival(seed, game=GAME):
    return bx.Learner(QUICK, bx.make_envs(game).spec, seed=seed).policy


def train(game, folder, triggers=(), steps=400):
    return bx.train(QUICK, game, steps=steps, run_dir=folder, resume=True, triggers=triggers, progress=False)


@pytest.mark.thorough
def test_a_stored_opponent_stays_the_same_in_training_evaluation_and_the_eval_command(capsys):
    def score(folder):
        assert not main(["eval", folder, "--episodes", "40", "--workers", "0", "--json"])
        return json.loads(capsys.readouterr().out)["returns"]

    Path("rival").mkdir()
    rival(0).save("rival/last.policy")
    rival(0).sampled().save("judge.policy")
    game, scoring = bx.Env(GAME, opponent="rival"), [bx.Evaluate(100, episodes=20, opponent="judge.policy")]
    whole = train(game, "whole", scoring)
    expected = score("whole")

    def overwrite(run):
        for path in ("rival/last.policy", "judge.policy"):
            rival(1).save(path)

    train(game, "parts", [bx.Every(1, overwrite), *scoring, STOP])
    parts = train(game, "parts", scoring)
    assert_same(whole.policy, parts.policy)
    assert_same(*([row["eval_return"] for row in run.history if "eval_return" in row] for run in (whole, parts)))
    shutil.rmtree("rival")
    assert score("parts") == expected and 'opponent = "rival"' in Path("parts/config.toml").read_text()


@pytest.mark.thorough
def test_a_run_without_its_copy_says_that_the_opponent_was_trained_further():
    game = bx.Env(GAME, opponent="rival")
    train(GAME, "rival", steps=100)
    train(game, "run", [STOP])
    (copy,) = Path("run").glob("opponent-*.policy")
    copy.unlink()
    train(GAME, "rival", steps=300)
    with pytest.warns(bx.BellmaxWarning) as caught:
        train(game, "run")
    assert "The opponent rival has been trained further" in str(caught[0].message)


@pytest.mark.thorough
@pytest.mark.long
def test_a_study_keeps_its_opponent_and_sends_it_to_its_processes():
    def tune(**options):
        game, space = bx.Env(GAME, opponent="rival.policy"), {"epochs": [1, 2]}
        return bx.tune(QUICK, game, steps=100, space=space, repeats=2, run_dir="study", progress=False, **options)

    rival(0).save("rival.policy")
    before = tune(trials=2, processes=0)
    Path("rival.policy").unlink()
    assert_same(before.stock_scores, tune(trials=3, processes=1, resume=True).stock_scores)


class Cycler:
    turns = 0

    def __call__(self, seen):
        self.turns += 1
        return self.turns % 3


def resumed(before, after):
    policy = rival(0, rock_paper_scissors)
    first, second = (bx.Actor(bx.make_envs(bx.Env(rock_paper_scissors, opponent=each))) for each in (before, after))
    first.run(policy, length=4)
    bx.save_checkpoint("actor.checkpoint", actor=first)
    bx.restore_checkpoint("actor.checkpoint", actor=second)
    assert first.run(policy, length=4).valid.sum() == second.run(policy, length=4).valid.sum()


@pytest.mark.filterwarnings("ignore:The answers of the rule Cycler depend on earlier episodes")
def test_another_policy_or_a_function_that_lost_its_state_gets_a_message():
    for pair in ([rival(seed, rock_paper_scissors) for seed in (0, 1)], (Cycler(), Cycler())):
        with pytest.warns(bx.BellmaxWarning, match=OTHER):
            resumed(*pair)


def test_the_same_policy_or_a_function_without_state_gets_none():
    resumed(rival(0, rock_paper_scissors), rival(0, rock_paper_scissors))
    resumed(lambda seen: 1, lambda seen: 1)
