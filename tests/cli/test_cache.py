"""The cache of compiled programs on disk."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from environments import Counter
from helpers import learner_and_actor

import bellmax as bx
from bellmax.cli import main


def errors_of_an_evaluation():
    if not Path("p.policy").exists():
        learner_and_actor(bx.LinUCB(), Counter)[0].policy.save("p.policy")
    variables = os.environ | {"XDG_CACHE_HOME": str(Path("cache").absolute())}
    del variables["JAX_COMPILATION_CACHE_DIR"]
    words = ["eval", "p.policy", "--env", "environments:Counter", "--workers", "0"]
    command = [sys.executable, "-m", "bellmax", *words]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stderr


@pytest.mark.thorough
def test_a_damaged_entry_costs_only_a_warning():
    assert errors_of_an_evaluation() == ""
    for entry in Path("cache/bellmax").iterdir():
        os.truncate(entry, 20)
    assert "compilation cache entry" in errors_of_an_evaluation()


def test_a_cache_that_cannot_be_made_is_done_without():
    Path("cache").touch()
    assert errors_of_an_evaluation() == ""


def test_the_entries_longest_unused_go_when_the_cache_is_too_large(monkeypatch):
    folder = Path("bellmax").absolute()
    folder.mkdir()
    for name, used in {"a-cache": 3, "b-cache": 1, "c-cache": 2, "notes": 0}.items():
        (folder / name).touch()
        os.truncate(folder / name, 200 * 2**20)
        os.utime(folder / name, (used, 0))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    main(["eval", "nowhere"])
    assert sorted(path.name for path in folder.iterdir()) == ["a-cache", "c-cache", "notes"]


@pytest.mark.parametrize("before", ["pass", "import jax; jax.jit(abs)(1)"])
def test_python_gets_the_cache_only_when_it_asks(before):
    variables = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    program = f"""{before}
import os, bellmax as bx
def compile(width):
    bx.Learner(bx.LinUCB(rollout_steps=width), bx.make_envs("CartPole-v1").spec)
    return os.path.exists("cache/bellmax") and len(os.listdir("cache/bellmax"))
assert {before == "pass"} or not compile(1)
bx.use_compilation_cache()
assert compile(2)
"""
    subprocess.run([sys.executable, "-c", program], env=variables | {"XDG_CACHE_HOME": "cache"}, check=True)
