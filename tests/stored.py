"""Makes the small files that stand for today's file formats. Run it once for each new version of a format:

    PYTHONPATH=benchmarks python benchmarks/loopback.py python tests/stored.py tests/data/formats/NAME

The folders of earlier versions are never changed.
"""

import asyncio
import contextlib
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import interrupted
import loopback
import numpy as np
from courier import courier
from helpers import read_rows

import bellmax as bx
from bellmax.agents.base import NO_BUDGET
from bellmax.cli import main
from bellmax.data.sets import leaves_by_path
from bellmax.distributed.table import ServerSettings, ServerTable
from bellmax.drivers.base import Driver
from bellmax.learning.setup import final_agent

FORMATS = Path(__file__).parent / "data/formats"
NETWORK = bx.Network(hidden=(3,), memory="lstm", memory_size=2, frames=2)
SHORT = {"network": NETWORK, "batch_size": 4, "sequence_length": 2, "rollout_steps": 8}
OFF = {**SHORT, "warmup_steps": 8, "burn_in": 1}
RUNS = {
    "ppo": (bx.PPO(**SHORT, epochs=1), "environments:Masked"),
    "reinforce": (
        bx.REINFORCE(network=bx.Network(hidden=(3,), memory="gru", memory_size=2), episodes=1),
        "CartPole-v1",
    ),
    "c51": (bx.C51(**OFF, atoms=3), "bellmax.envs:CartPole"),
    "dqn": (bx.DQN(**OFF), "CartPole-v1"),
    "sac": (bx.SAC(**OFF), "Pendulum-v1"),
    "ddpg": (bx.DDPG(**OFF), "Pendulum-v1"),
    "linucb": (bx.LinUCB(), "environments:Masked"),
}


def within_ten_ranges(policy, observation):
    """Version 2 wrongly read a number beyond that as the mean, so its recorded answers are those to the mean."""
    ranges = policy._engine.ranges._ranges
    by_name = {member.leaf.name: member for each in ranges for member in each.members()}

    def replaced(leaf, value):
        seen = by_name[leaf.name]
        if leaf.dtype.kind != "f" or not (seen.lowest_trusted < seen.low).any() or not np.isfinite(seen.low).all():
            return value
        return np.where(
            np.abs(value - np.clip(value, seen.low, seen.high)) < 10 * (seen.high - seen.low), value, seen.mean
        )

    space = policy.spec.observation
    return space.unflatten(map(replaced, space.leaves, space.flatten(observation)))


def answers(policy):
    """The actions for a fixed sequence of observations."""
    rng, state, actions = np.random.default_rng(0), None, []
    for _ in range(8):
        space = policy.spec.observation
        observation = space.unflatten([rng.normal(size=leaf.shape) * 3 for leaf in space.leaves])
        mask = [1, 1, 0, 1] if policy.spec.masked else None
        action, state = policy.act(within_ten_ranges(policy, observation), state, mask=mask)
        actions.append(action.tolist())
    return actions


def probe(policy):
    """Like `answers`, for any spaces: every element of the actions for seeded members of the observation space."""
    rng, state, actions = np.random.default_rng(0), None, []
    spec = policy.spec

    def member(leaf):
        if leaf.dtype.kind == "f":
            return rng.normal(size=leaf.shape) * 30 ** rng.random()  # Some reach the normalizer's limit.
        return rng.integers(*leaf.bounds, endpoint=True, dtype=leaf.dtype)

    def cell(column):
        return rng.normal(40, 20) if column.labels is None else rng.choice(column.labels)

    if spec.table:
        rows = [{column.name: cell(column) for column in spec.table.columns} for _ in range(8)]
        return [[spec.table.actions.index(policy.act(row)[0]), *policy.values(row).values()] for row in rows]

    for _ in range(8):
        arrays = {path: member(leaf) for path, leaf in leaves_by_path(spec.observation).items()}
        for things in spec.sets:
            arrays[things.present][:2] = 1
            if things.links:
                arrays[things.links] %= spec.rows[things.path]
        observation = spec.observation.unflatten(arrays.values())
        mask = np.arange(spec.layout.choices) != 1 + bool(spec.sets) if spec.masked else None
        action, state = policy.act(within_ten_ranges(policy, observation), state, mask=mask, seed=0)
        actions.append([float(value) for part in spec.action.flatten(action) for value in np.ravel(part)])
    return actions


def policy_in(run):
    return bx.load_policy(run, network=interrupted.OWN if run.name == "own-modules" else None)


def losses(run):
    return [value for row in read_rows(run) for name, value in sorted(row.items()) if name.endswith("_loss")]


def check_run(folder, version):
    """A stored run acts as it did, and goes on without losing a row."""
    shutil.copytree(version, ".", dirs_exist_ok=True)
    run, rows = folder.relative_to(version), read_rows(folder)
    expected = json.loads((folder / "answers.json").read_text())
    np.testing.assert_allclose(answers(bx.load_policy(run)), expected, atol=1e-5)
    assert main(["resume", str(run), "--steps", "60"]) == 0
    assert read_rows(run)[: len(rows)] == rows and read_rows(run)[-1]["steps"] >= 60


def check_interrupted(folder, go_on):
    """The tolerance allows for another processor."""
    version = folder.parents[1]
    run = Path(shutil.copytree(folder, "run/" + folder.name))
    shutil.copytree(version / "experience", "experience")
    expected = json.loads((run / "answers.json").read_text())
    np.testing.assert_allclose(probe(policy_in(run)), expected["now"], rtol=1e-5, atol=1e-5)
    with mock.patch.object(Driver, "budget", NO_BUDGET):  # The stored ends are those of a last round that was whole.
        go_on(run)
    np.testing.assert_allclose(losses(run), expected["losses"], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(probe(policy_in(run)), expected["at the end"], rtol=1e-3, atol=1e-4)


def label(path):
    return str(path.relative_to(FORMATS))


def tables(folder, spec):
    """A replay server's two kinds of table, which start from their files where those exist."""
    terms = {"name": "stored", "spec": spec, "length": 1, "min_size": 0, "samples_per_insert": 0, "slack": 0}
    kinds = {
        "table": {
            "agent": final_agent(bx.DQN(normalize_observations=True)),
            "replay": bx.Replay(capacity=20),
            "queue": None,
        },
        "queue": {"agent": None, "replay": None, "queue": 2},
    }
    return [
        ServerTable(ServerSettings(**terms, **kind, checkpoint=folder / f"{name}.checkpoint", checkpoint_seconds=60))
        for name, kind in kinds.items()
    ]


def store_experience(folder):
    with bx.make_envs("environments:Masked") as envs, bx.DatasetWriter(folder / "dataset", envs.spec) as writer:
        rollout = bx.Actor(envs, observers=[writer]).run(bx.Learner(bx.LinUCB(), envs.spec).collect_policy, length=5)
    for table in tables(folder, envs.spec):
        asyncio.run(table.add(rollout, 0))
        asyncio.run(table.save())
    with bx.make_envs("Pendulum-v1") as envs:
        bx.Learner(bx.SAC(network=interrupted.TINY), envs.spec).policy.save(folder / "first.policy")
    store_rival(folder)
    rng = np.random.default_rng(0)
    lines = ["age,region,offer,chance,spent"]
    for age, region, offer in zip(
        rng.integers(18, 70, 150), rng.integers(3, size=150), rng.random(150) < 0.5, strict=True
    ):
        lines.append(
            f"{age if age % 9 else ''},{'NES'[region]},{'gift' if offer else 'none'},0.5,{age * offer + region}"
        )
    (folder / "log.csv").write_text("\n".join(lines) + "\n")


def store_rival(folder):
    bx.train(bx.PPO(network=interrupted.TINY, **interrupted.ON), "parlour:TakingTurns", steps=24).policy.save(
        folder / "rival.policy"
    )


def store_extras(folder):
    """The kinds of file that only some runs and programs write."""
    agent = bx.PPO(network=interrupted.TINY, **interrupted.ON)
    options = {"num_envs": 1, "run_dir": folder / "exporting", "resume": True}
    exports = [bx.Export(16, format=each) for each in ("stablehlo", "onnx", "tflite")]
    bx.train(agent, "Pendulum-v1", steps=16, triggers=[bx.Evaluate(8, episodes=1), *exports], **options)
    bx.train(agent, "Pendulum-v1", steps=24, triggers=[bx.Evaluate(8, episodes=2)], **options)

    bx.train(agent, "interrupted:vector", steps=16, run_dir=folder / "vector")

    line = "train linucb environments:Counter --steps 12 --log-every 6 --workers 0 --seeds 0 1 --run-dir"
    assert main([*line.split(), str(folder / "seeds")]) == 0

    with bx.make_envs(courier()) as envs, bx.DatasetWriter(folder / "sets-and-discounts", envs.spec) as writer:
        bx.Actor(envs, observers=[writer]).run(bx.Learner(agent, envs.spec).collect_policy, episodes=2)

    log = bx.Log("experience/log.csv", action="offer", reward="spent", propensity="chance")
    learner = bx.Learner(bx.LinearThompson(), log.spec)
    learner.learn(log)
    bx.save_checkpoint(folder / "service.checkpoint", learner=learner)
    (folder / "answers.json").write_text(json.dumps({"service": probe(learner.policy)}))
    for lock in folder.rglob(".lock"):
        lock.unlink()


def store_study(folder):
    space = {"env.args.length": {"low": 1, "high": 9, "whole": True}, "window": [None, 5]}
    bx.tune(
        bx.LinUCB(), "environments:Counter", steps=20, space=space, trials=3, repeats=2, processes=0, run_dir=folder
    )
    for name in (".lock", "trials.png"):
        (folder / name).unlink(missing_ok=True)


def store_run(name, agent, env=None, **options):
    run = bx.train(agent, env, steps=24, num_envs=1, run_dir=name, log_every=12, **options)
    Path(name, "answers.json").write_text(json.dumps(answers(run.policy)))
    Path(name, ".lock").unlink(missing_ok=True)


class Killed(BaseException):
    pass


def store_interrupted(name, call):
    """The run as a kill after its first checkpoint leaves it, and how it ends when nothing interrupts."""
    run, whole, replace = Path("interrupted", name), Path("whole", name), Path.replace

    def replace_and_die(source, target):
        replace(source, target)
        if Path(target).name == "last.policy":
            raise Killed

    with mock.patch.object(Path, "replace", replace_and_die), contextlib.suppress(Killed):
        call(run)
    call(whole)
    expected = {"now": probe(policy_in(run)), "at the end": probe(policy_in(whole)), "losses": losses(whole)}
    (run / "answers.json").write_text(json.dumps(expected))
    (run / ".lock").unlink(missing_ok=True)
    shutil.rmtree("whole")


def store_alone(folder):
    parts = interrupted.parts()
    interrupted.one_round(**parts)
    bx.save_checkpoint(folder / "by-hand.checkpoint", **parts)
    policies = {name: interrupted.heavy_policy(name) for name in interrupted.HEAVY}
    policies["exploring"] = parts["learner"].collect_policy
    policies["sampled"] = bx.load_policy("interrupted/frames").sampled()
    for name, policy in policies.items():
        policy.save(folder / f"{name}.policy")
    expected = {name: probe(policy) for name, policy in policies.items()}
    (folder / "answers.json").write_text(json.dumps(expected | {"by-hand": interrupted.one_round(**parts)}))


if __name__ == "__main__":
    assert loopback.is_fenced(), "One of the runs starts Ray."
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    store_experience(Path("experience"))
    replay = bx.Replay(capacity=20, prioritized=True)
    for name, (agent, env) in RUNS.items():
        store_run(name, agent, env, replay=replay if hasattr(agent, "n_step") else None)
    store_run("cql", bx.CQL(network=bx.Network(hidden=(3,)), batch_size=4), dataset="experience/dataset")
    store_run("on-ray/dqn", *RUNS["dqn"], replay=replay, actors=bx.Actors(1, epsilons="ape-x"))
    store_run("on-ray/ppo", *RUNS["ppo"], actors=2)
    for name, call in interrupted.CALLS.items():
        store_interrupted(name, call)
    store_alone(Path("alone"))
    store_extras(Path("extras"))
    store_study(Path("study"))
