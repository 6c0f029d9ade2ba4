"""`bellmax check` finds before a run what a run would stumble on."""

import shlex
import sys
from functools import partial
from pathlib import Path

import pytest
from environments import Counter, Fixed, Game, Masked, Scripted, SilentVector
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from bellmax.cli import main


def check(make, capsys, monkeypatch, *flags):
    monkeypatch.setattr("environments.Checked", make, raising=False)
    return main(["check", "environments:Checked", "--steps", "60", *flags]), capsys.readouterr().out


def leave(*_):
    sys.exit(0)  # On a line of its own, since the report's traceback quotes it.


@pytest.mark.parametrize(
    ("make", "flags", "status", "words"),
    [
        (partial(Scripted, lambda *result: (*result[:3], result[4], result[3])), [], 1, "truncated must be True"),
        (partial(Scripted, leave), [], 1, "step 2: the environment called sys.exit(0)"),
        (partial(Scripted, lambda *result: (*result[:4], None)), ["--env.info", "count"], 1, "info must be a dict"),
        (partial(Fixed, Dict({"verb": Discrete(2), "target": Discrete(3)}), [1, 0, 0, 0, 1]), [], 0, "as a dict"),
        (partial(Fixed, MultiDiscrete([2, 3]), [[0, 1, 1], [1, 0, 0]]), [], 0, "table of legal combinations"),
        (SilentVector, [], 0, "seems to reset in the same step"),
        (Game, [], 0, "truncation_is_terminal"),
        (Counter, ["--env.info", "cuont"], 0, "Did you mean 'count'"),
        (Counter, ["--env.wrappers", "NormalizeReward"], 0, "normalize_rewards=True"),
    ],
)
def test_a_fault_is_found(make, flags, status, words, capsys, monkeypatch):
    code, out = check(make, capsys, monkeypatch, *flags)
    assert code == status and out.count(words) == 1


@pytest.mark.parametrize(
    ("convention", "source"),
    [("observation", 'observation["action_mask"]'), ("info", 'info["action_mask"]'), ("method", "action_masks()")],
)
def test_the_source_of_masks_is_named(convention, source, capsys, monkeypatch):
    code, out = check(partial(Masked, convention), capsys, monkeypatch)
    assert code == 0 and f"from {source}; on average 2 of 4" in out and "Warnings" not in out


@pytest.mark.parametrize(
    ("words", "advice"),
    [("reactor.py", "reactor:MyEnv"), ("CartPole-v1 --env.choices action={among=rows}", "needs quotes")],
)
def test_a_common_slip_gets_advice(words, advice, capsys):
    assert main(["check", *words.split()]) == 2 and advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "agent"),
    [
        (["plants:Tank", "--env.args", "outflow=2", "--steps", "50"], "ppo"),
        (["tasks:Quiz"], "neuralbandit"),
        (["slow:Arms"], "ppo"),
        (["slow:Dial", "--steps", "10"], "sac"),
        (["slow:Switch", "--steps", "10"], "dqn"),
        (["slow:Furnace", "--steps", "3"], "sac"),
        (["slow:Lever", "--steps", "3"], "dqn"),
    ],
)
def test_the_command_to_try_first_fits_the_simulator_and_runs(line, agent, capsys):
    Path("slow.py").write_text(SLOW)
    assert main(["check", *line]) == 0
    command = shlex.split(capsys.readouterr().out.partition("Try first")[2].splitlines()[0])
    assert command[:4] == ["bellmax", "train", agent, line[0]] and ("outflow=2" in command) == ("outflow=2" in line)
    assert (f"{agent}-slow-simulator" in command) == (line[0] in ("slow:Furnace", "slow:Lever"))
    assert main([*command[1:], "--steps", "8", "--workers", "0", "--network.hidden", "16"]) == 0


SLOW = """
import time
import environments, gymnasium, plants, tasks

def slowly(env, seconds=0.003):
    return gymnasium.wrappers.TransformReward(env, lambda reward: time.sleep(seconds) or reward)

def Dial():
    return slowly(plants.Tank())

def Switch():
    return slowly(environments.Counter())

def Furnace():
    return slowly(plants.Tank(), 0.05)

def Lever():
    return slowly(environments.Counter(), 0.05)

def Arms():
    return tasks.Quiz(action_space=gymnasium.spaces.Discrete(1000))
"""
