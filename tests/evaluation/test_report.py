"""The report stands alone, shows what the policy really does, and says what it leaves out."""

import base64
import html
import re
from pathlib import Path
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np
import pytest
from environments import Cue
from gymnasium.spaces import Box, Dict, Discrete
from helpers import SMALL, learner_and_actor, scrambled, small
from offers import decisions, log_of
from plants import Integrator, Tank
from tasks import Quiz
from workshop import workshop

import bellmax as bx
from bellmax.cli import main
from bellmax.evaluation.report.inputs import Probe, inputs_of
from bellmax.evaluation.traces import traces_of
from bellmax.policies.policy import engine_of

QUICK = {"network": SMALL, "rollout_steps": 16, "learning_rate": 0.01, "epochs": 2}
ODD = "<script>$\\frac{$ & 温度 _x"


def read(path="report.html"):
    """The page's text, and the text in its pictures."""
    page = Path(path).read_text(encoding="utf-8")
    assert not re.search(r"<script|<link|url\(|href|src=\"(?!data:)", page)
    pictures = [ElementTree.fromstring(base64.b64decode(each)) for each in re.findall(r"base64,([^\"]+)", page)]
    return html.unescape(re.sub(r"<[^>]+>", " ", page)), " ".join(text for each in pictures for text in each.itertext())


def shares_in(text):
    part = text.partition("Which inputs matter")[2]
    return {name.strip(): float(share) for name, share in re.findall(r"^ (.+?) +([\d.]+)% $", part, re.MULTILINE)}


def test_a_report_has_every_part_and_the_numbers_of_compare(capsys):
    env = bx.Env("plants:Tank", info=("pumped",))
    run = bx.train(bx.PPO(**QUICK), env, steps=8_000, baseline="plants:idle", run_dir="run", progress=False)
    assert main(["report", "run", "--workers", "0", "--vary", "outflow=0,2"]) == 0
    text, drawn = read()
    result = bx.compare({"policy": run.policy, "idle": "plants:idle"}, env, episodes=len(run.comparison.seeds))
    assert "The policy beats the baseline." in capsys.readouterr().out and "baseline" in drawn
    assert f"beats the baseline by {result.difference('policy', 'idle')}" in text
    parts = [
        "Learning",
        "pumped per step",
        "outflow=2",
        "One episode",
        "action against observation[0]",
        "return so far",
    ]
    assert all(part in text for part in parts) and "left out" not in text
    shares = shares_in(text)
    assert shares["observation[0]"] > 5 * shares["observation[1]"]


@pytest.mark.parametrize("network", [SMALL, small("gru", frames=2)], ids=["plain", "memory"])
def test_a_response_is_what_the_policy_answers(network):
    policy = scrambled(learner_and_actor(bx.PPO(network=network), Tank)[0].policy, scale=0.2)
    with bx.make_envs(Tank) as envs:
        (trace,) = traces_of(engine_of(policy), envs, seed=0, number=0, limit=99, opponent=None)
    response = Probe(engine_of(policy), envs.spec, trace.steps).response(next(inputs_of(envs.spec)))
    expected, state = [], None
    for observation in trace.steps.observation:
        expected.append([policy.act([value, observation[1]], state)[0] for value in response.values])
        state = policy.act(observation, state)[1]
    found = envs.spec.layout.decode(response.actions, np)
    assert np.ptp(found) > 0.01
    np.testing.assert_allclose(np.sort(found, axis=1), np.sort(np.swapaxes(expected, 0, 1), axis=1), atol=1e-4)


class Labelled(Quiz):
    def __init__(self, mood="calm"):
        super().__init__()
        self.observation_space = Dict({ODD: Discrete(4), "picture": Box(0, 255, (12, 12, 3), np.uint8)})

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.answer = int(self.np_random.integers(4))
        self.shown = {ODD: self.answer, "picture": self.np_random.integers(255, size=(12, 12, 3), dtype=np.uint8)}
        return self.shown, {}


def test_users_text_stays_text_and_images_are_shown():
    run = bx.train(bx.PPO(**QUICK), Labelled, steps=300, progress=False)
    run.report("report.html", episodes=5, vary={"mood": [ODD]})
    text, drawn = read()
    assert f'action against observation["{ODD}"]' in text and "mood='<script>$" in drawn
    assert 'observation["picture"], as the policy saw it' in text and "It was not compared with a rule" in text


def test_what_only_the_program_had_is_left_out_and_said_so(capsys):
    run = bx.train(bx.PPO(**QUICK), lambda: Tank(), steps=1_000, baseline=Integrator(), run_dir="run", progress=False)
    stored = f"loses to the baseline by {run.comparison.difference('baseline', 'policy')}"
    assert main(["report", "run"]) == 0
    assert stored in read()[0] and "Nothing here shows how the policy acts" in read()[0]
    assert main(["report", "run", "--env", "plants:Tank", "--workers", "0", "--episodes", "4"]) == 0
    assert stored in read()[0] and "Its baseline was Python code" in read()[0] and "One episode" in read()[0]
    capsys.readouterr()
    for flags, words in (["--vary", "outflow=2"], "vary needs to play"), (["--out", "report.pdf"], "must end in .html"):
        assert main(["report", "run", *flags]) == 2 and words in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("env", "network", "expected"),
    [
        (workshop(speed=True), SMALL, ["entities in helpers", "picks an entity of a set", 'observation["jobs"][:, 0]']),
        ("pettingzoo/classic/tictactoe-v3", SMALL, ["eval_margin", "the turns of one seat", "it wins"]),
        ("pgx/connect_four", SMALL, ["as the policy saw it", "a single input"]),
        ("tabletop:roles", SMALL, ["One episode", "How the action responds"]),
        (Cue, small("lstm"), ["what the policy remembers"]),
        (lambda: gym.vector.SyncVectorEnv([Tank] * 2), SMALL, ["action against observation[0]"]),
        ("bellmax.envs:CartPole", SMALL, ["action against observation[2]"]),
    ],
    ids=["sets", "game", "board", "team", "memory", "vector", "compiled"],
)
def test_it_fits_each_kind_of_task(env, network, expected):
    run = bx.train(bx.PPO(**QUICK | {"network": network}), env, steps=2_000, progress=False)
    run.report("report.html", episodes=6)
    text, _ = read()
    assert [words for words in expected if words not in text] == []


@pytest.mark.thorough
def test_a_table_gets_its_estimate_and_its_columns():
    decisions(3_000).to_csv("offers.csv", index=False)
    run = bx.train(bx.LinUCB(), dataset=log_of("offers.csv", folds=2), run_dir="run", progress=False)
    assert main(["report", "run"]) == 0
    text, drawn = read()
    assert f"would have earned {bx.Interval(*run.estimate[:3])}" in text and "A table has no episodes" in text
    assert "north" in drawn and {"age", "region"} == set(list(shares_in(text))[:2])
