"""What users type and print stays as it is, and goes where they sent it."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from environments import Counter
from helpers import learner_and_actor

import bellmax as bx
from bellmax.cli import main
from bellmax.storage.folder import read_table

QUICK = ["linucb", "environments:Counter", "--steps", "20", "--workers", "0"]
NOISY = """
import atexit, ctypes, os, sys
from environments import Counter

print("on import")
atexit.register(print, "on exit")

class Noisy(Counter):
    def reset(self, **options):
        print("from Python")
        sys.__stdout__.write("from the first stream\\n")
        os.write(1, b"from the descriptor\\n")
        ctypes.CDLL(None).puts(b"from C")
        return super().reset(**options)
"""


@pytest.fixture
def env_of(monkeypatch):
    def env(*flags):
        plans = []
        monkeypatch.setattr("bellmax.cli.train.run", lambda plan, resume: plans.append(plan))
        assert main(["train", *QUICK, *flags]) == 0
        return plans[0].env

    return env


@pytest.mark.parametrize(
    "keys",
    [
        ("cost[0]", "total cost"),
        ("speed (m/s)",),
        ("[left] arm", "[right]"),
        ("q[0,1]", "f(x, y)"),
        ("1", "true", "1e3", "None", "2024-01-01", "7#a"),
        ("agent's cost", "rival's cost"),
    ],
)
def test_keys_are_kept_as_typed(keys, env_of):
    assert env_of("--env.info", *keys).info == keys


@pytest.mark.parametrize(
    "words", ["a,b", "a, b", "[a, b]", "'[a, b]'", "(a,b)", """'["a", "b"]'""", """"['a','b']" """]
)
def test_keys_may_be_a_list(words, env_of):
    assert env_of("--env.info", *shlex.split(words)).info == ("a", "b")


def test_quotes_keep_a_comma_in_a_key(env_of):
    assert env_of("--env.info", '"a, b"', "c").info == ("a, b", "c")


@pytest.mark.parametrize("text", ["7#a", "1 # one", "1\nb = 2", "1,", "1,2", "", "S" + ".F" * 200])
def test_an_argument_that_only_begins_like_a_value_is_text(text, env_of):
    assert env_of("--env.args", f"map={text}").args == {"map": text}


def command_in(text, start):
    (line,) = (line for line in text.splitlines() if start in line)
    return shlex.split(line[line.index(start) :].partition("`")[0])[1:]


@pytest.mark.parametrize("name", ["it's :100: [bold] $HOME; x", "-x"])
def test_hints_can_be_pasted_into_a_shell(name, capsys):
    assert main(["train", *QUICK, f"--run-dir={name}"]) == 0
    out, err = capsys.readouterr()
    assert f"writing to {name}" in err
    assert main(command_in(out, "bellmax eval")) == 0
    assert main(["train", *QUICK, f"--run-dir={name}"]) == 2
    assert main(command_in(capsys.readouterr().err, "bellmax resume")) == 0

    assert main(["train", *QUICK, f"--run-dir={name}s", "--seeds", "0"]) == 0
    assert main(command_in(capsys.readouterr().out, "bellmax plot")) == 0

    stop = bx.Every(1, lambda run: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        bx.train(bx.LinUCB(), Counter, steps=1000, run_dir=f"{name}2", triggers=[stop])
    _, path = command_in(capsys.readouterr().err, "bellmax resume")
    assert Path(path) == Path(f"{name}2")


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("workers", ["0", "1"])
def test_json_has_standard_output_to_itself(workers):
    Path("noisy.py").write_text(NOISY)
    learner_and_actor(bx.LinUCB(), Counter)[0].policy.save("p.policy")
    words = ["eval", "p.policy", "--env", "noisy:Noisy", "--json", "--workers", workers]
    done = subprocess.run([sys.executable, "-m", "bellmax", *words], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["episodes"] == 10
    for place in ("on import", "on exit", "from Python", "from the first stream", "from the descriptor", "from C"):
        assert place in done.stderr


def test_a_plot_shows_every_text_as_typed():
    labels = ["lr_$LR_$SEED", "$5 vs $10", "_old", r"a\$b"]
    metrics = ["info/$a_$", "info/$b$"]
    for index in range(4):
        Path(str(index)).mkdir()
        row = {"steps": 1, "episodes": 1, metrics[index % 2]: index}
        Path(str(index), "metrics.jsonl").write_text(json.dumps(row) + "\n")
    words = ["plot", *"0123", "--labels", *labels, "--metrics", *metrics, "--title", "$x^$", "--out", "c.svg"]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(words) == 0
    assert set(ElementTree.parse("c.svg").getroot().itertext()) >= {*labels, *metrics, "$x^$"}


def test_dashes_stand_for_underscores_in_every_setting_and_in_none_of_the_users_names():
    Path("run.toml").write_text(
        """env = {opponent = {blue-1 = "random"}, sets = {road-map = {edge-limit = 3}}, args = {a-b = {c-d = 1}}}
        evaluate = [{stop-at = 1}]"""
    )
    assert read_table(Path("run.toml")) == {
        "env": {"opponent": {"blue-1": "random"}, "sets": {"road-map": {"edge_limit": 3}}, "args": {"a-b": {"c-d": 1}}},
        "evaluate": [{"stop_at": 1}],
    }
