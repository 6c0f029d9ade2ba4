"""Each benchmark script still runs, at a tiny size, and writes its rows. Nothing here looks at a time.

test_runs.py runs kill_and_resume.py, and on_ray.py runs scaling.py.
"""

import dataclasses
import functools
import importlib
import re
import runpy
import shutil
import sys
import time
from pathlib import Path

import pytest
import tables

import bellmax as bx

pytestmark = pytest.mark.thorough
ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    """Caps every size that a script passes to Bellmax."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks/contenders")
    monkeypatch.setenv("BENCH_STARTED", str(time.time()))
    train, every, make_envs, replay = bx.train, bx.Every, bx.make_envs, bx.Replay

    def short_train(agent, env=None, **options):
        small = {"rollout_steps": 4, "warmup_steps": 8, "batch_size": 16}
        agent = dataclasses.replace(agent, **{name: small[name] for name in small.keys() & vars(agent).keys()})
        return train(agent, env, **options | {"steps": 100, "workers": 0, "num_envs": 2})

    def few_workers(env, workers=0, **options):
        return make_envs(env, workers=1 if workers else 0, **options)

    monkeypatch.setattr(bx, "train", short_train)
    monkeypatch.setattr(bx, "make_envs", few_workers)
    monkeypatch.setattr(bx, "Every", lambda _, function: every(8, function))
    monkeypatch.setattr(bx, "Replay", lambda **options: replay(**options | {"capacity": 4000}))
    monkeypatch.setattr(importlib.import_module("common").rate, "__defaults__", (1, 0.001))
    monkeypatch.setattr("ours.REPLAY_CAPACITY", 4000)
    workloads = importlib.import_module("common").TRAINING
    for name, work in list(workloads.items()):
        monkeypatch.setitem(workloads, name, dataclasses.replace(work, warmup_steps=min(work.warmup_steps, 8)))


@pytest.fixture
def script(monkeypatch):
    """Runs a script from a copy of the folder, so that it writes into a copy of the manual. Returns its new rows."""
    shutil.copytree(ROOT / "docs", "docs")
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    rows = []

    def write_row(page, table, name, cells, write=tables.write_row):
        header = page.read_text().partition(f"<!-- {table} -->\n\n")[2].partition("\n")[0]
        assert header.count("|") == len(cells) + 2, f"{name} does not fit the table {table}"
        write(page, table, name, cells)
        rows.append(name)

    def run(line, *replacements):
        name, *arguments = line.split()
        path = Path("benchmarks", name).absolute()
        path.write_text(functools.reduce(lambda text, pair: re.sub(*pair, text), replacements, path.read_text()))
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(path), run_name="__main__")
        return rows

    monkeypatch.setattr(tables, "write_row", write_row)
    return run


@pytest.mark.long
@pytest.mark.parametrize(
    "part",
    [
        "growth",
        "sets",
        "own_convolutions",
        "replay_bytes",
        "long_run",
        "many_runs",
        "masked_choices",
        "worker",
        "saving",
    ],
)
def test_growth(part, script):
    smaller = [
        ("65536", "8"),
        (r"10 \* usual", "usual"),
        ("10_000, 1_000_000", "4000, 4000"),
        ("RUNS = 50", "RUNS = 2"),
    ]
    assert script(f"growth.py {part}", *smaller)


@pytest.mark.long
def test_growth_in_keys(script):
    assert (
        len(script("growth.py keys", (r"start\(10\), start\(1_000\)", "[start(20)] * 2"), (r"10 \* usual", "usual")))
        == 2
    )


@pytest.mark.long
def test_starting(script, monkeypatch):
    """Without the peer, and with the tests' own cache."""
    monkeypatch.syspath_prepend("benchmarks")
    monkeypatch.delitem(sys.modules, "run", raising=False)
    alone = [(r'run\("peers", THEIRS.format\(threads=threads\)\)', 'run(None, "")'), ('"JAX_"', '"none"')]
    assert len(script("starting.py", ("RUNS = 5", "RUNS = 1"), (r"\{folder!r\}", ""), *alone)) == 5


def test_control(script):
    """The plants need a package that the tests do without, and processes would not see the caps."""
    threads = [
        ('ProcessPoolExecutor(2, get_context("spawn"))', "__import__('concurrent').futures.ThreadPoolExecutor(1)")
    ]
    changes = [(re.escape(old), new) for old, new in threads] + [
        ("EPISODES = 100", "EPISODES = 2"),
        (r"\(0, 1, 2\)", "(0,)"),
    ]
    assert script("control.py Hopper", *changes) == ["Hopper"]


def test_learning(script):
    assert script("learning.py ppo-no-velocities", ("seeds: int = 3", "seeds: int = 2")) == ["ppo-no-velocities"]


def test_things(script, monkeypatch):
    Path("docs/tour.png").unlink()
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.syspath_prepend("benchmarks")  # So that it imports the copy of learning.py, and writes beside that.
    monkeypatch.delitem(sys.modules, "learning", raising=False)
    assert script("things.py salesman", ("5_200", "5_002"), (", seeds=2", ", seeds=1")) == ["salesman"]
    assert Path("docs/tour.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_self_play(script, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.syspath_prepend("benchmarks")
    monkeypatch.delitem(sys.modules, "learning", raising=False)
    fewer = [(r", 1000?\)", ", 2)"), ("seeds=2", "seeds=1")]
    assert script("self_play.py ppo-connect-four", *fewer) == ["ppo-connect-four"]


def test_bandits(script, monkeypatch):
    monkeypatch.syspath_prepend("benchmarks")
    no_peer = (r"their_regrets\(name\)\n", '{"LinUCB": [0, 1]}\n')
    assert script("bandits.py wheel", no_peer, (r"AGENTS = .*", "AGENTS = (bx.LinUCB,) * 3")) == ["wheel"]


def test_accelerator(script):
    assert script("accelerator.py ppo-cartpole", ("EPISODES = 100", "EPISODES = 2")) == ["ppo-cartpole"]


def test_comparisons(script):
    assert len(script("comparisons.py", ("4_000", "2"))) == 5


def test_logs(script):
    assert script("logs.py size", (r"(?s)SIZES = \{.*?\n}", 'SIZES = {"small": (100, 1, (3,))}')) == ["small"]


@pytest.mark.long
def test_logs_with_a_known_truth(script):
    rows = script("logs.py intervals weighting cross-fitting", (r"logs: int = [\d_]+", "logs: int = 4"))
    assert len(rows) == 23


def test_vitals(script):
    only_ppo = (r'    "(DQN|SAC), .*\n', "")
    assert script("vitals.py", ("SECONDS = 20", "SECONDS = 0.01"), only_ppo) == ["PPO, CartPole"]


@pytest.mark.long
def test_offline(script):
    assert script("offline.py CartPole-v1 --seeds 0", ("20_000", "50"), ("episodes=50", "episodes=2")) == [
        "CartPole-v1"
    ]


@pytest.mark.long
def test_suites(script):
    assert script("suites.py gymnax/Acrobot-v1") == ["gymnax/Acrobot-v1"]


def test_pictures(script):
    pictures = [Path("docs/speed.png"), Path("docs/units.png")]
    for picture in pictures:
        picture.unlink()
    script("pictures.py")
    assert all(picture.read_bytes().startswith(b"\x89PNG") for picture in pictures)


@pytest.mark.parametrize(
    ("workload", "variant", "table"),
    [
        ("ppo-cartpole", "-", "split"),
        ("dqn-cartpole", "-", "split"),
        ("dqn-pixels", "-", "split"),
        ("ppo-compiled", "-", "starts"),
        ("envs-cartpole", "-", "rates"),
        ("replay", "scanned", "rates"),
        ("replay", "calls", "rates"),
        ("solve-cartpole", "-", "solving"),
    ],
)
def test_our_contender_gives_what_the_runner_needs(workload, variant, table):
    result = importlib.import_module("ours").measure(workload, variant, "0")
    results = dict.fromkeys(["Bellmax", "Bellmax warm", "Bellmax stock", "peer"], result)
    assert table in importlib.import_module("run").rows_of(workload, results)


def test_the_runner(script):
    """Gymnasium's vectors are the one peer that needs no environment of its own."""
    here = (r'\.get\(self\.script, "peers"\)', ".get(self.script)")
    rows = script("run.py envs-cartpole --runs 1", here, (r"\[OURS, SYNC, ASYNC\]", "[OURS, SYNC]"))
    assert rows == ["Machine", "Bellmax", "envs-cartpole"]
