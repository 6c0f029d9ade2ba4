"""Writing beside links, after a kill, and while another program has the file open."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from environments import Counter
from helpers import learner_and_actor, read_rows

import bellmax as bx
from bellmax.cli import main
from bellmax.storage import files

WRITER = """import sys
from bellmax.storage import files
with files.replacing(sys.argv[1]) as partial:
    partial.write_text("whole")
    print(flush=True)
    sys.stdin.read()"""


def train(run_dir="run", steps=40):
    options = {"num_envs": 1, "checkpoint_every": 10, "resume": True, "progress": False}
    return bx.train(bx.LinUCB(), Counter, steps=steps, run_dir=run_dir, triggers=[bx.Evaluate(20)], **options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize("name", ["metrics.jsonl", ".lock", "config.toml", "last.policy", "findings.json"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_linked_file_outside_the_run_stays_as_it_is(name, link):
    train()
    Path("outside").mkdir()
    Path("run/.lock").write_text("precious")
    link(Path("run", name).rename("outside/file").absolute(), Path("run", name))
    before = contents("outside")
    train(steps=80)
    assert contents("outside") == before
    assert read_rows("run")[0]["steps"] < 40 < read_rows("run")[-1]["steps"]


@pytest.mark.parametrize("name", ["metrics.jsonl", ".lock", "best.policy", ".last.policy.{pid}.partial"])
def test_a_link_creates_nothing_outside_the_run(name):
    name = name.format(pid=os.getpid())
    train()
    Path("outside").mkdir()
    Path("run", name).unlink(missing_ok=True)
    Path("run", name).symlink_to(Path("outside" if name.endswith("partial") else "outside/new").absolute())
    assert train(steps=80).steps >= 80 and not contents("outside")


@pytest.mark.parametrize("name", ["checkpoints", "tensorboard", "exports"])
def test_a_subfolder_that_leads_outside_is_refused(name):
    train()
    Path("run/exports").mkdir()
    Path("run", name).symlink_to(Path("run", name).rename("outside").absolute())
    Path("outside/.file.1.partial").mkdir()
    before = contents("outside")
    with pytest.raises(bx.BellmaxError, match=f"{name} is a link"):
        train(steps=80)
    assert contents("outside") == before


def test_a_seed_that_leads_outside_is_refused(capsys):
    train("outside")
    Path("seeds").mkdir()
    Path("seeds/seed-0").symlink_to(Path("outside").absolute())
    before = contents("outside")
    assert main(["resume", "seeds", "--steps", "80"]) == 2 and "is a link" in capsys.readouterr().err
    assert contents("outside") == before


def test_a_run_may_be_reached_through_a_link():
    train()
    Path("latest").symlink_to("run")
    assert main(["resume", "latest", "--steps", "80"]) == 0 and read_rows("run")[-1]["steps"] >= 80


def writing(name):
    process = subprocess.Popen([sys.executable, "-c", WRITER, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def test_the_next_save_removes_what_a_killed_one_left_and_spares_a_live_one():
    learner, _ = learner_and_actor(bx.LinUCB(), Counter)
    with writing("live") as live:
        for name in ("same.checkpoint", "earlier.checkpoint"):
            with writing(name) as killed:
                killed.kill()
            bx.save_checkpoint("same.checkpoint", learner=learner)
            assert [path.name[:5] for path in Path().glob(".*")] == [".live"]
    assert live.returncode == 0 and Path("live").read_text() == "whole"


def test_leftovers_of_this_process_id_go_at_once_and_those_of_another_machine_once_they_are_old():
    names = [f".a.{os.getpid()}.partial", ".b.7-00000000-00000000.partial", ".c.7-00000000-00000000.partial"]
    for name in (*names, ".of-another-program.partial"):
        Path(name).mkdir()
    os.utime(names[1], (0, 0))
    with files.replacing("file") as partial:
        partial.touch()
    assert sorted(path.name for path in Path().glob(".*")) == [names[2], ".of-another-program.partial"]


def deny(monkeypatch, method, times):
    """As Windows does while a scanner has the file open."""
    usual, denied = getattr(Path, method), []

    def call(path, *arguments, **options):
        if denied.count(path) < times and path.name != ".lock":
            denied.append(path)
            raise PermissionError(13, "The file is being used by another process")
        return usual(path, *arguments, **options)

    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(Path, method, call)
    return denied


@pytest.mark.parametrize(("method", "times", "kept"), [("replace", 2, 3), ("unlink", 2, 3), ("unlink", 999, 4)])
def test_a_run_outlasts_a_file_that_another_program_has_open(method, times, kept, monkeypatch):
    denied = deny(monkeypatch, method, times)
    assert train().steps >= 40 and denied
    assert len(list(Path("run/checkpoints").iterdir())) == kept


def test_a_file_that_stays_locked_is_named(monkeypatch):
    deny(monkeypatch, "replace", 999)
    with pytest.raises(bx.BellmaxError, match=r"Cannot write .*config\.toml"):
        train()


def test_training_does_not_read_pythons_own_executable(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", None)
    assert train().steps >= 40
