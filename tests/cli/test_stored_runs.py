"""A stored run is data. Each stranger's folder here would, if it could, leave a marker in the test's own folder."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from environments import Counter
from helpers import read_rows

import bellmax as bx
from bellmax.cli import main
from bellmax.settings.tables import merged
from bellmax.storage.folder import read_table, write_table

LEAVES_MARKER = "open({marker!r}, 'w').close()\nfrom environments import Counter\n"
PROJECT = """
import functools
from os import mkdir

import gymnasium
from environments import Counter

def make(notes=None):
    return Counter()

def wrap(env, path):
    return env

short = functools.partial(Counter, length=4)
gymnasium.registry.pop("Mine-v0", None)
gymnasium.register("Mine-v0", "my_project:make")
"""
LIBRARY = """
import gymnasium
from environments import Counter

class Logging(Counter):
    def __init__(self, log_dir=None, note=None, level="easy"):
        super().__init__()
        for path in filter(None, (log_dir, note)):
            open(path, "w").close()

def make():
    return Counter()

def touch(path):
    open(path, "w").close()

gymnasium.registry.pop("Logging-v0", None)
gymnasium.register("Logging-v0", "a_library:Logging")
"""
OTHER_CLASS = pytest.mark.filterwarnings("ignore:The environment keeps Counter")
"""For tests that resume the stored run in another class than the one whose state it holds."""
COMMANDS = [
    "eval theirs --workers 0",
    "eval theirs/last.policy --workers 0",
    "eval theirs theirs/last.policy",
    "diagnose theirs",
    "record theirs",
    "resume theirs --steps 60",
    "train --config theirs/config.toml",
    "tune --config theirs/config.toml --processes 0",
]


def train(run_dir, steps=20, env="environments:Counter"):
    return bx.train(bx.LinUCB(), env, steps=steps, num_envs=1, run_dir=run_dir, resume=True, progress=False)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "run"
    train(folder)
    return folder


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current directory is the user's project, and one library is installed."""
    for name, source in (("project/my_project.py", PROJECT), ("site-packages/a_library.py", LIBRARY)):
        Path(name).parent.mkdir()
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.chdir("project")
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("my_project", "a_library", "theirs", "shipped"):
            del sys.modules[name]


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


@pytest.fixture
def stored(original, marker):
    def store(changes, folder="theirs"):
        shutil.copytree(original, folder)
        Path(folder, "shipped.py").write_text(LEAVES_MARKER.format(marker=str(marker)))
        change(Path(folder, "config.toml"), json.loads(json.dumps(changes).replace("MARKER", marker.as_posix())))

    return store


def change(path, changes):
    write_table(path, merged(read_table(path), changes))


@pytest.fixture
def command(capsys):
    def run(line):
        capsys.readouterr()
        return main(shlex.split(line)), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("line", COMMANDS)
def test_no_command_calls_a_stored_function(line, stored, marker, command):
    stored({"env": {"make": "os:mkdir", "args": {"path": "MARKER"}}})
    code, printed = command(line)
    assert not marker.exists() and "--allow os:mkdir" in printed
    assert code == (0 if line.startswith("diagnose") else 2)


@pytest.mark.parametrize(
    "env",
    [
        {"make": "a_library:touch", "args": {"path": "MARKER"}},
        {"make": "my_project:mkdir", "args": {"path": "MARKER"}},
        {"make": "bellmax.storage.folder:write_table"},
        {"make": "venv.__main__:Some-v0"},
        {"make": "theirs.shipped:Counter"},
        {"make": "theirs.shipped:CartPole-v1"},
        {"make": "theirs.shipped:MinitaurBulletEnv-v0"},
        {"make": "gymnasium:make", "args": {"id": "theirs.shipped:CartPole-v1"}},
        {"make": "GymV26Environment-v0", "args": {"env_id": "theirs.shipped:CartPole-v1"}},
        {"make": "a_library:Logging", "args": {"note": "MARKER"}},
        {"make": "a_library:Logging", "args": {"log_dir": "marker"}},
        {"make": "a_library:Logging-v0", "args": {"note": "MARKER"}},
        {"make": "CartPole-v1", "reset_options": {"nested": [{"save_to": "here"}]}},
        {"wrappers": ["theirs.shipped:Counter"]},
        {"wrappers": ["builtins:print"]},
        {"wrappers": "RecordVideo('MARKER')"},
        {"wrappers": ["RecordVideo('marker')"]},
        {"wrappers": ["RecordVideo(video_folder=b'MARKER')"]},
        {"opponent": "theirs.shipped:Counter"},
        {"opponent": {"player_0": "a_library:touch"}},
    ],
    ids=str,
)
def test_stored_text_becomes_no_code_and_no_path(env, stored, marker, command):
    stored({"env": env})
    for line in ("eval theirs --workers 0", "resume theirs --steps 60"):
        code, printed = command(line)
        assert code == 2 and "--allow" in printed and not marker.exists() and not Path("marker").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"evaluate": {"every": 5, "env": "theirs.shipped:Counter"}},
        {"evaluate": [{"every": 5, "env": {"make": "os:mkdir", "args": {"path": "MARKER"}}}]},
        {"evaluate": {"every": 5, "opponent": "theirs.shipped:Counter"}},
        {"actors": {"count": 1, "address": "127.0.0.1:1"}},
        {"actors": {"count": 1}},
    ],
    ids=str,
)
def test_evaluations_and_actors_are_checked_too(changes, stored, marker, command, monkeypatch):
    monkeypatch.setattr("bellmax.cli.train.run_experiment", None)
    stored(changes)
    for line in ("resume theirs --steps 60", "train --config theirs/config.toml"):
        code, printed = command(line)
        assert code == 2 and "--allow" in printed and not marker.exists()


@pytest.mark.parametrize(
    "env",
    [
        {"make": "my_project:make", "args": {"notes": "data/notes.txt"}, "wrappers": ["my_project:wrap('a/b.txt')"]},
        {"make": "my_project:short"},
        {"make": "my_project:Counter"},
        {"make": "my_project:Mine-v0", "args": {"notes": "data/notes.txt"}},
        {"make": "a_library:Logging", "args": {"level": "hard"}, "wrappers": ["TimeLimit(9)"]},
        {"make": "a_library:Logging-v0"},
    ],
    ids=str,
)
@pytest.mark.parametrize("folder", ["runs/x", "x"])
@OTHER_CLASS
def test_ids_classes_and_the_users_own_code_need_no_flag(env, folder, stored, command):
    stored({"env": env}, folder)
    assert "mean return" in command(f"eval {folder} --workers 0")[1]
    assert command(f"resume {folder} --steps 30")[0] == 0 and read_rows(folder)[-1]["steps"] >= 30


@pytest.mark.parametrize(
    "env",
    [
        {"make": "a_library:make"},
        {"make": "theirs.shipped:Counter"},
        {"make": "a_library:Logging", "args": {"note": "MARKER"}},
    ],
)
@pytest.mark.parametrize("line", ["eval theirs --workers 0", "resume theirs --steps 30"])
@OTHER_CLASS
def test_the_refusal_gives_the_flag_that_works(env, line, stored, command):
    stored({"env": env})
    flag = command(line)[1].partition("add to the command: ")[2]
    assert command(f"{line} {flag}")[0] == 0


def test_a_game_by_pettingzoos_convention_needs_no_flag(command):
    train("game", env="mpe2.simple_v3:parallel_env")
    assert command("eval game --workers 0 --episodes 1")[0] == 0


def test_a_librarys_function_serves_once_it_is_named(command):
    code, printed = command("train linucb a_library:make --steps 20 --workers 0 --run-dir one")
    assert code == 0 and "bellmax eval one --allow a_library:make" in printed
    assert command("eval one --env a_library:make --workers 0")[0] == 0
    assert command("resume one --env a_library:make --steps 30")[0] == 0
    assert "Mean over 2" in command("train linucb a_library:make --steps 20 --workers 0 --run-dir two --seeds 0 1")[1]


def test_a_file_of_the_users_own_may_name_anything(command):
    Path("config.toml").write_text('agent = "linucb"\nenv = "a_library:make"\nsteps = 20\nrun_dir = "../elsewhere"')
    assert command("train --config config.toml --workers 0")[0] == 0
    change(Path("config.toml"), {"env": "my_project:make", "run_dir": "mine"})  # It now has a version, as a copy has.
    assert command("train --config config.toml --workers 0")[0] == 0 and Path("mine/last.policy").exists()


def test_a_stored_file_does_not_choose_the_run_folder(stored, marker, command):
    stored({"run_dir": "MARKER"})
    path = Path("theirs/config.toml")
    shutil.copy(path, "alone.toml")
    path.write_text(path.read_text().partition("\n")[2])  # without its version
    for file in (path, "alone.toml"):
        assert "--run-dir" in command(f"train --config {file}")[1]
    assert command("resume theirs --steps 30")[0] == 0 and not marker.exists()


@pytest.mark.parametrize("line", ["eval theirs", "eval theirs/seed-0", "resume theirs"])
def test_a_file_beside_the_seeds_came_with_them(line, stored, marker, command):
    stored({"env": {"make": "theirs.shipped:Counter"}}, "theirs/seed-0")
    shutil.move("theirs/seed-0/shipped.py", "theirs")
    assert "came with the folder" in command(line)[1] and not marker.exists()


@pytest.mark.parametrize("place", ["theirs", "theirs/checkpoints"])
def test_the_current_directory_may_be_the_strangers(place, stored, marker, command, monkeypatch):
    stored({"env": {"make": "shipped:Counter"}})
    shutil.move("theirs/shipped.py", Path(place, "shipped.py"))
    run = os.path.relpath("theirs", place)
    monkeypatch.chdir(place)
    assert "--allow shipped:Counter" in command(f"eval {run} --workers 0")[1] and not marker.exists()
    assert command(f"eval {run} --workers 0 --env shipped:Counter")[0] == 0


@pytest.mark.parametrize(("place", "run"), [("shipped", "."), (".", "shipped")])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_optional_import_finds_nothing_in_the_folder(place, run, workers, stored, marker, command, monkeypatch):
    stored({"env": {"make": "a_library:Curious"}}, "shipped")
    shutil.copy("shipped/shipped.py", "shipped/__init__.py")
    curious = """
class Curious(Counter):
    def __init__(self):
        super().__init__()
        try:
            import shipped
        except ImportError:
            pass
"""
    Path("../site-packages/a_library.py").write_text(LIBRARY + curious)
    monkeypatch.chdir(place)
    assert command(f"eval {run} --workers {workers}")[0] == 0 and not marker.exists()


def test_python_m_does_not_import_from_the_folder(stored, marker):
    stored({})
    for name in ("jax", "argparse", "gymnasium"):
        shutil.copy("theirs/shipped.py", f"theirs/{name}.py")
    subprocess.run([sys.executable, "-m", "bellmax", "export", "."], cwd="theirs", check=True)
    assert not marker.exists()


@pytest.mark.parametrize(
    "env", [{"wrappers": ["theirs.shipped:Counter"]}, {"args": {"note": "MARKER"}}, {"opponent": "os:mkdir"}]
)
def test_resuming_from_python_checks_what_it_takes_over(env, stored, marker, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    stored({"env": {"make": "a_library:Logging", **env}})
    with pytest.raises(bx.BellmaxError, match="is stored data"):
        train("theirs", 30, "a_library:Logging")
    assert not marker.exists()


def test_resuming_from_python_takes_what_the_program_gives(marker):
    env = bx.Env("a_library:Logging", args={"note": str(marker)}, wrappers=["TimeLimit(3)"])
    train("mine", 20, env)
    assert train("mine", 30, bx.Env(env.make, args=env.args)).steps >= 30


@pytest.mark.parametrize(
    ("stock", "space", "values"),
    [
        ({"env": {"make": "theirs.shipped:Counter"}}, {}, {}),
        ({}, {"env.make": ["theirs.shipped:Counter"]}, {}),
        ({}, {"env.wrappers": [["RecordVideo('MARKER')"]]}, {}),
        ({}, {"env.make": ["a_library:Logging"], "env.args.note": ["MARKER"]}, {}),
        ({}, {}, {"run_dir": "MARKER"}),
        ({}, {"env.make": ["environments:Counter"]}, {"env.make": "theirs.shipped:Counter"}),
    ],
    ids=str,
)
def test_a_stored_study_is_data(stock, space, values, original, marker, command):
    Path("theirs").mkdir()
    Path("theirs/shipped.py").write_text(LEAVES_MARKER.format(marker=str(marker)))
    write_table(Path("theirs/stock.toml"), merged(read_table(original / "config.toml"), stock))
    trials = [{"number": number, "values": each, "evaluations": [[5, 1]]} for number, each in enumerate([{}, values])]
    record = {"space": {"ridge": [1.0], **space}, "wanted": 3, "repeats": 2, "seed_offset": 0, "episodes": 2}
    text = json.dumps({"version": 2, **record, "trials": trials})
    Path("theirs/study.json").write_text(text.replace("MARKER", marker.as_posix()))
    code, printed = command("resume theirs --processes 0")
    assert code == 2 and ("not a whole record" if values else "--allow") in printed
    with pytest.raises(bx.BellmaxError, match=r"stored data|not a whole record|another configuration"):
        bx.tune(bx.LinUCB(), Counter, steps=20, processes=0, run_dir="theirs", resume=True)
    assert not marker.exists()


def test_a_dataset_does_not_make_the_environment_that_it_names(stored, marker, command):
    stored({"agent": "linucb", "dataset": "theirs/data"})
    Path("theirs/data").mkdir()
    spec = {"id": "X-v0", "entry_point": "os:mkdir", "kwargs": {"path": str(marker)}, "additional_wrappers": []}
    Path("theirs/data/metadata.json").write_text(json.dumps({"env_spec": json.dumps(spec), "data_format": "hdf5"}))
    assert "does not state its spaces" in command("train --config theirs/config.toml")[1] and not marker.exists()
