"""A run beside other runs, beside programs that read it, and beside what it wrote before."""

import json
import shutil
from pathlib import Path

import pytest
from environments import Counter
from helpers import assert_same, read_rows
from test_runs import events_in

import bellmax as bx
from bellmax.cli import main
from bellmax.policies.storage import score_in
from bellmax.storage import files


def train(run_dir="exp", steps=40, **options):
    options = {"num_envs": 1, "log_every": 10, "resume": True, "progress": False, **options}
    return bx.train(bx.LinUCB(), Counter, steps=steps, run_dir=run_dir, **options)


@pytest.mark.parametrize("name", ["seed-0/last.policy", "seed-0/checkpoints/1.checkpoint", "curves.png"])
def test_a_run_leaves_alone_what_others_are_writing(name):
    with files.replacing(Path("exp", name)) as partial:
        partial.write_text("whole")
        train()
    assert Path("exp", name).read_text() == "whole"


def test_a_run_clears_what_it_left_half_written():
    train()
    for name in (".last.policy.7", ".config.toml.7", "checkpoints/.1.checkpoint.7", "exports/.1.onnx.7"):
        Path(f"exp/{name}.partial").mkdir(parents=True)
    train()
    assert not list(Path().rglob("*.partial"))


def test_the_policies_of_others_are_not_a_runs_progress():
    train("exp/seed-0").policy.save("exp/start.policy")
    assert train(start_from="exp/start.policy").steps >= 40


def test_commands_take_a_folders_own_run_before_its_seeds():
    train("exp/seed-0")
    train()
    with pytest.warns(bx.BellmaxWarning, match="both a run and seeds"):
        assert main(["resume", "exp", "--steps", "200"]) == 0
    assert read_rows("exp")[-1]["steps"] >= 200 > read_rows("exp/seed-0")[-1]["steps"]


def test_a_configuration_beside_seeds_is_no_run(capsys):
    train("exp/seed-0")
    shutil.copy("exp/seed-0/config.toml", "exp")
    assert main(["eval", "exp", "--json", "--workers", "0"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["seeds"]) == ["seed-0"] and result["interval"] is None


def steps_in_tensorboard():
    """It reads the files in the order of their names, and at a start forgets that step and all later ones."""
    steps = []
    for path in sorted(Path("exp/tensorboard").iterdir()):
        for event in events_in(path):
            if event.session_log.status == event.session_log.START:
                steps = [step for step in steps if step < event.step]
            elif event.HasField("summary"):
                steps.append(event.step)
    return steps


def test_tensorboard_and_tail_follow_a_resumed_run():
    train(steps=200, checkpoint_every=50)
    max(Path("exp/checkpoints").iterdir()).unlink()
    (first,) = Path("exp/tensorboard").iterdir()
    first = first.rename(first.with_name("events.out.tfevents.bellmax"))  # as in the first release
    before = first.stat().st_ino, first.read_bytes()
    with Path("exp/metrics.jsonl").open() as followed:
        train(steps=400, log_every=70)
        assert followed.read() == Path("exp/metrics.jsonl").read_text()
    assert (first.stat().st_ino, first.read_bytes()) == before
    assert steps_in_tensorboard() == [row["steps"] for row in read_rows("exp")]


def test_deleted_events_come_back_on_resuming():
    train()
    shutil.rmtree("exp/tensorboard")
    train(steps=200)
    assert steps_in_tensorboard() == [row["steps"] for row in read_rows("exp")]


def lasting(length):
    return lambda: Counter(length=length)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"max_episode_steps": 2}),
        ({"env": lasting(4)}, {"env": lasting(2)}),
        ({}, {"env": bx.Env("environments:Counter", args={"length": 2})}),
    ],
)
@pytest.mark.parametrize("pause", [False, True])
def test_another_evaluation_scores_the_best_policy_anew(before, after, pause):
    train(triggers=[bx.Evaluate(10, **before)])
    old = Path("exp/best.policy").read_bytes()
    if pause:
        train(steps=100)
    with pytest.warns(bx.BellmaxWarning, match="scored 4, and scores 2"):
        train(steps=200, triggers=[bx.Evaluate(1000, **after)])
    assert Path("exp/earlier-best-1.policy").read_bytes() == old
    assert score_in("exp/best.policy") == 2
    assert_same(bx.load_policy("exp/best.policy"), bx.load_policy("exp/earlier-best-1.policy"))


@pytest.mark.parametrize("options", [{}, {"env": lasting(4)}])
def test_the_same_evaluation_at_another_interval_changes_nothing(options):
    train(triggers=[bx.Evaluate(10, **options)])
    old = Path("exp/best.policy").read_bytes()
    train(steps=200, triggers=[bx.Evaluate(20, **options)])
    assert [path.read_bytes() for path in Path("exp").glob("*best*.policy")] == [old]
