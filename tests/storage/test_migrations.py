"""Stored numbers keep their meaning after every default, preset and rule has changed."""

import asyncio
import dataclasses
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import interrupted
import numpy as np
import pytest
import stored
from courier import courier
from environments import Masked
from helpers import assert_same, learner_and_actor, read_rows, runner, saved
from numpy.testing import assert_allclose

import bellmax as bx
from bellmax.agents.catalog import AGENTS
from bellmax.cli import main
from bellmax.data.naming import stored_as
from bellmax.datasets.reader import Dataset
from bellmax.distributed.table import ServerTable
from bellmax.learning.statistics import Horizon
from bellmax.maths.moments import Normalizer
from bellmax.networks.rules import Encoding
from bellmax.runs import presets
from bellmax.settings import schema
from bellmax.storage import migrations
from bellmax.storage.checkpoints import CHECKPOINT
from bellmax.storage.folder import read_table
from bellmax.storage.names import fill, named_arrays

FIRST = stored.FORMATS / "1"
RULES = {
    "networks.rules._encoding": lambda leaf, frames, **_: Encoding(encoder="numbers", scaling="log", width=2),
    "networks.rules.WIDEST_RANGE": 1e30,
    "networks.preprocessor._normalizer": lambda *_: Normalizer(epsilon=0.5, limit=1),
    "learning.statistics.HORIZON": Horizon(share=0.01, shortest=2),
    "learning.statistics.REWARD_NORMALIZER": Normalizer(epsilon=0.5),
    "replay.ring.DEFAULT_CAPACITY": 777,
    "games.task.SELF_PLAY": {bx.PPO: {"entropy_weight": 3.0}, bx.DQN: {"target_period": 2}},
}
DEFAULTS = {
    "gamma": 0.7,
    "learning_rate": 0.05,
    "n_step": 2,
    "epochs": 1,
    "dueling": False,
    "ridge": 3.0,
    "layer_norm": True,
    "exponent": 0.1,
    "memory_size": 5,
    "set_rounds": 3,
    "hindsight_goals": 1,
    "expectile": 0.5,
}


def change_default(monkeypatch, cls, name, value):
    monkeypatch.setattr(cls.__dataclass_fields__[name], "default", value)


@pytest.fixture
def later_release(monkeypatch, tmp_path):
    """Call it to change the defaults, presets and rules."""

    def release():
        for path, rule in RULES.items():
            monkeypatch.setattr(f"bellmax.{path}", rule)
        for cls in (*AGENTS.values(), interrupted.MunchausenDQN, bx.Network, bx.Replay):
            usual = {name: schema.default(cls, name) for name in schema.hints(cls)}
            flipped = {name: not usual[name] for name in usual if name.startswith("normalize_")}
            for name, value in (DEFAULTS | flipped).items():
                if name in usual:
                    change_default(monkeypatch, cls, name, value)
        for cls in AGENTS.values():
            if cls.default_network.hidden:
                monkeypatch.setattr(cls, "default_network", bx.Network(hidden=(7,), activation="elu"))
            monkeypatch.setattr(cls, "default_num_envs", 3)
        monkeypatch.setattr(presets, "FOLDER", tmp_path)
        (tmp_path / "ppo-2017.toml").write_text('agent = "ppo"\nnum_envs = 2\nsteps = 9\nclip = 0.4\nseed = 4')
        (tmp_path / "dqn-CartPole-v1.toml").write_text('agent = "dqn"\nnum_envs = 2\nreplay.prioritized = true')

    return release


def in_every_version(pattern):
    return pytest.mark.parametrize("path", sorted(stored.FORMATS.glob(f"*/{pattern}")), ids=stored.label)


@pytest.mark.mostly_thorough
@in_every_version("interrupted/*")
def test_the_call_that_began_a_run_ends_it_as_it_would_have_ended(path, later_release, monkeypatch):
    later_release()
    # The stored ends are those of games in which pgx drew the seat that opens.
    monkeypatch.setattr("bellmax.games.compiled._with_mover_seated", lambda players, *_: players)
    # A run that started from an untrained policy also kept its empty normalizer, and so learned from zeros.
    monkeypatch.setattr("bellmax.networks.preprocessor.Preprocessor.where_empty", lambda self, other: self)
    stored.check_interrupted(path, interrupted.CALLS[path.name])


@pytest.mark.parametrize("name", ["stock", "preset", "adamw"])
def test_so_does_the_resume_command(name, later_release):
    later_release()
    stored.check_interrupted(FIRST / "interrupted" / name, lambda run: main(["resume", str(run)]))


@in_every_version("alone/*.policy")
def test_a_policy_acts_as_it_did_also_after_it_is_saved_again(path, later_release):
    later_release()
    bx.load_policy(path).save("again.policy")
    expected = json.loads(path.with_name("answers.json").read_text())[path.stem]
    assert_allclose(stored.probe(bx.load_policy("again.policy")), expected, atol=1e-5)


@pytest.mark.thorough
@in_every_version("study")
def test_a_study_keeps_its_trials_and_is_extended(path, later_release):
    later_release()
    shutil.copytree(path, "study")
    assert main(["train", "--config", "study/best.toml", "--run-dir", "best"]) == 0
    assert main(["resume", "study", "--trials", "4", "--processes", "0"]) == 0
    before, after = (json.loads((folder / "study.json").read_text())["trials"] for folder in (path, Path("study")))
    assert [each["evaluations"] for each in after[:-1]] == [each["evaluations"] for each in before]


@in_every_version("extras/exporting")
def test_a_run_with_exports_and_an_earlier_best_policy_is_extended_and_keeps_them(path):
    shutil.copytree(path, "run")
    assert main(["resume", "run", "--steps", "31"]) == 0
    for name in ("earlier-best-1.policy", "exports/16.policy", "exports/16.onnx"):
        assert Path("run", name).read_bytes() == (path / name).read_bytes()
    observations = np.float32([[0.5, -0.5, 1]])
    expected = runner(str(path / "exports/16.onnx"))[0]({"observation": observations})["action"]
    assert_allclose(bx.load_policy("run/exports/16.policy").act_batch(observations)[0], expected, atol=1e-6)


@in_every_version("extras/vector")
def test_a_run_in_a_vector_environment_is_extended(path):
    shutil.copytree(path, "run")
    with pytest.warns(bx.BellmaxWarning, match="It starts new episodes"):
        bx.train(bx.PPO(), "interrupted:vector", steps=32, run_dir="run", resume=True)
    assert read_rows("run")[0] == read_rows(path)[0] and read_rows("run")[-1]["steps"] >= 32


@in_every_version("extras/seeds")
def test_a_folder_of_seeds_is_extended(path):
    shutil.copytree(path, "seeds")
    assert main(["resume", "seeds", "--steps", "20"]) == 0
    assert [read_rows(f"seeds/seed-{seed}")[-1]["steps"] for seed in (0, 1)] == [20, 20]


@in_every_version("extras/sets-and-discounts")
def test_a_dataset_keeps_its_sets_and_discounts(path):
    dataset = Dataset(path, None)
    dataset.spec.require_same(bx.make_envs(courier()).spec, "the stored one", "The environment")
    rollout = next(iter(dataset.rollouts()))
    assert rollout.valid.sum() == 12
    assert_allclose(rollout.steps.discount[1:][rollout.valid], 0.9 ** rollout.action["way"][rollout.valid], rtol=1e-6)


@in_every_version("extras/service.checkpoint")
def test_a_bandit_in_service_answers_as_it_did(path):
    log = bx.Log(path.parents[1] / "experience/log.csv", action="offer", reward="spent", propensity="chance")
    learner = bx.Learner(bx.LinearThompson(), log.spec)
    bx.restore_checkpoint(path, learner=learner)
    expected = json.loads(path.with_name("answers.json").read_text())["service"]
    assert_allclose(stored.probe(learner.policy), expected, rtol=1e-4, atol=1e-4)


@in_every_version("alone/*.checkpoint")
def test_a_loop_by_hand_goes_on_as_it_would_have(path, later_release):
    later_release()
    parts = interrupted.parts()
    bx.restore_checkpoint(path, **parts)
    expected = json.loads(path.with_name("answers.json").read_text())[path.stem]
    assert_allclose(interrupted.one_round(**parts), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.thorough
def test_todays_run_resumes_to_the_same_bits_and_says_what_it_keeps(later_release, capsys):
    def train(folder, steps, **options):
        agent = bx.SAC(batch_size=4, warmup_steps=8, network=bx.Network(hidden=(3,)))
        return bx.train(agent, interrupted.mixed, steps=steps, run_dir=folder, resume=True, **options).policy

    options = {"seed": 5, "replay": bx.Replay(capacity=99)}
    train("cut", 80, triggers=[bx.Every(20, lambda run: run.stop())], **options)
    whole = train("whole", 80, **options)
    later_release()
    assert_same(train("cut", 80), whole)
    assert "The run keeps its own seed = 5, replay.capacity = 99" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ({"gamma": 0.7}, {}, "gamma was 0.99 and is now 0.7"),
        ({"network": {"hidden": [7]}}, {}, r"network.hidden was \[64, 64\] and is now \[7\]"),
        ({"learning_rate": bx.Schedule(start=1e-3, steps=5)}, {}, "learning_rate.steps was 'none' and is now 5"),
        ({}, {"num_envs": 3}, "num_envs was 8 and is now 3"),
    ],
)
def test_what_the_user_gave_is_refused_by_name_even_where_it_is_the_new_default(agent, options, message, later_release):
    later_release()
    shutil.copytree(FIRST / "interrupted/stock", "run")
    with pytest.raises(bx.BellmaxError, match=f"configuration: {message}. Change it back"):
        bx.train(bx.PPO(**agent), "Pendulum-v1", steps=2000, run_dir="run", resume=True, **options)


def test_a_checkpoint_refuses_what_was_given_and_leaves_the_learner_whole():
    learner, actor = learner_and_actor(bx.DDPG(gamma=0.5), "Pendulum-v1")
    before = learner.policy
    with pytest.raises(bx.BellmaxError, match=r"saved one: gamma was 0\.99 and is now 0\.5\.$"):
        bx.restore_checkpoint(FIRST / "alone/by-hand.checkpoint", learner=learner)
    with pytest.raises(bx.BellmaxError, match="It is a saved learner, and no actor"):
        bx.restore_checkpoint(FIRST / "alone/by-hand.checkpoint", learner=actor)
    assert_same(learner.policy, before)


@pytest.mark.parametrize(("name", "kind"), [("frames", bx.PPO), ("sgd", bx.PPO), ("rmsprop", bx.TD3)])
def test_start_from_takes_the_policys_network_and_normalizers(name, kind, later_release):
    later_release()
    policy = bx.load_policy(FIRST / "interrupted" / name)
    assert stored.probe(bx.Learner(kind(), policy.spec, start_from=policy).policy) == stored.probe(policy)


def test_a_run_from_a_policy_states_what_it_took(later_release):
    later_release()
    bx.train(bx.DQN(), "CartPole-v1", steps=1, start_from=FIRST / "dqn", run_dir="run", progress=False)
    table = read_table(Path("run/config.toml"))
    assert (table["network"]["memory"], table["dueling"], table["gamma"]) == ("lstm", True, 0.7)
    assert stored.probe(bx.load_policy("run")) == stored.probe(bx.load_policy(FIRST / "dqn"))
    with pytest.raises(bx.BellmaxError, match="normalize_observations was False and is now True"):
        bx.train(bx.DQN(normalize_observations=True), "CartPole-v1", steps=1, start_from=FIRST / "dqn")


def test_load_policy_takes_only_code_from_the_network(later_release):
    later_release()
    run = FIRST / "interrupted/own-modules"
    code = {name: getattr(interrupted.OWN, name) for name in ("encoders", "memory", "torso", "head")}
    expected = json.loads((run / "answers.json").read_text())["now"]
    assert_allclose(stored.probe(bx.load_policy(run, network=bx.Network(**code))), expected, rtol=1e-5, atol=1e-5)
    with pytest.raises(bx.BellmaxError, match="frames was 1 and is now 2"):
        bx.load_policy(run, network=bx.Network(**code, frames=2))


def test_a_table_takes_its_stored_windows_and_normalizers(later_release):
    shutil.copytree(FIRST / "experience", "experience")
    spec = bx.make_envs(Masked).spec
    before, _ = stored.tables(Path("experience"), spec)
    later_release()
    for _ in range(2):  # from the first release's file, and then from today's
        table = ServerTable(dataclasses.replace(before.settings, agent=bx.DQN(), replay=bx.Replay()))
        assert table.store.ring.description() == before.store.ring.description()
        assert table.measured.preprocessor.normalizers == before.measured.preprocessor.normalizers
        assert_same(table.measured, before.measured)
        asyncio.run(table.save())
    with pytest.raises(bx.BellmaxError, match="capacity was 20 and is now 30"):
        ServerTable(dataclasses.replace(before.settings, replay=bx.Replay(capacity=30)))


def test_opening_rewrites_nothing():
    def files():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file() and path.name != ".lock"}

    shutil.copytree(FIRST / "dqn", "run")
    before = files()
    for line in ("eval run --episodes 1 --workers 0", "resume run", "plot run --metrics value_loss"):
        assert main(line.split()) == 0
    assert files() == before


def test_a_newer_checkpoint_is_refused_and_not_taken_for_a_damaged_one(monkeypatch, capsys):
    shutil.copytree(FIRST / "dqn", "run")
    with monkeypatch.context() as patch:
        patch.setitem(migrations.MIGRATIONS, "checkpoint", [None] * 8)
        CHECKPOINT.write("run/checkpoints/99.checkpoint", {})
    assert main(["resume", "run", "--steps", "200"]) == 2 and "Upgrade Bellmax" in capsys.readouterr().err


def test_content_passes_through_each_later_step_in_order(monkeypatch):
    steps = [lambda content, letter=letter: {"path": content["path"] + letter} for letter in "abc"]
    monkeypatch.setitem(migrations.MIGRATIONS, "test", steps)
    found = [migrations.migrated({"path": ""}, "test", version, "file")["path"] for version in (1, 2, 3, 4)]
    assert found == ["abc", "bc", "c", ""]


def test_a_name_outlives_its_field_and_the_order_of_fields():
    @stored_as("weight", "bias")
    class Before(NamedTuple):
        weight: np.ndarray
        bias: np.ndarray

    @stored_as("bias", kernel="weight")
    class After(NamedTuple):
        bias: np.ndarray
        kernel: np.ndarray

    arrays = named_arrays({"layer": Before(weight=np.ones(2), bias=np.zeros(2))})
    assert fill({"layer": After(np.empty(2), np.empty(2))}, arrays)["layer"].kernel.all()


@pytest.mark.thorough
def test_each_moment_is_named_after_its_weight():
    """After one step of Adam from zero, the first moment is a tenth of the gradient, and has its sign."""
    agent = bx.REINFORCE(network=bx.Network(hidden=(3,)), learning_rate=0.1)
    learner, actor = learner_and_actor(agent, lambda: gym.make("CartPole-v1"))
    before = saved(learner, "state/")
    learner.learn(actor.run(learner.collect_policy, episodes=2))
    after = saved(learner, "state/")
    weights = [name for name in after if name.startswith("agent.model.")]
    assert len(weights) == 9
    for name in weights:
        moment = after[name.replace(".model.", ".optimizer.first_moment.")]
        assert_allclose(np.sign(before[name] - after[name]), np.sign(moment))
