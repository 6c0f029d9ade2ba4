"""Policy files and the stored formats of every version."""

import os
import pickle
from pathlib import Path
from unittest import mock

import interrupted
import numpy as np
import pytest
import safetensors.numpy
import stored
from environments import Counter
from helpers import SMALL, learner_and_actor

import bellmax as bx
from bellmax.datasets.reader import Dataset
from bellmax.policies.storage import POLICY
from bellmax.storage import migrations
from bellmax.storage.archives import Format

FORMATS = stored.FORMATS
STORED = sorted(path.parent for path in FORMATS.glob("*/*/config.toml"))


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "policy"
    learner_and_actor(bx.PPO(network=SMALL), Counter)[0].policy.save(path)
    return POLICY.read(path)


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_stored_runs_still_act_and_resume(folder):
    stored.check_run(folder, folder.parent)


@pytest.mark.parametrize("folder", sorted(FORMATS.glob("*/experience")), ids=lambda path: path.parent.name)
def test_stored_datasets_and_tables_still_hold_their_episode(folder):
    dataset = Dataset(folder / "dataset", None)
    table, queue = stored.tables(folder, dataset.spec)
    rollouts = [*dataset.rollouts()]
    seen = np.concatenate([each.steps.observation["x"][:-1][each.valid] for each in rollouts])
    np.testing.assert_array_equal(seen, queue.queue[0].steps.observation["x"][:-1, 0])
    np.testing.assert_allclose(table.measured.preprocessor.moments[0].mean, seen.mean(0), rtol=1e-5)
    assert (
        len(seen) == table.inserted == 5 and np.isin(table.store.draw(4).rollout.steps.observation["x"][0], seen).all()
    )


def test_each_kind_of_run_is_stored():
    newest = max(FORMATS.iterdir(), key=lambda folder: int(folder.name))
    assert {folder.name for folder in STORED if folder.parent == newest} == {*stored.RUNS, "cql"}
    assert {folder.name for folder in newest.glob("interrupted/*")} == interrupted.CALLS.keys()


def test_arrays_of_any_layout_come_back():
    kind, grid = Format("dataset"), np.arange(6).reshape(2, 3)
    written = {"transposed": grid.T, "nest": [{"scalar": np.array(True)}, None, 2**100], "empty": np.zeros((0, 2))}
    kind.write("file", written)
    np.testing.assert_equal(kind.read("file"), written)
    Path("plain").touch()
    assert Path("file").stat().st_mode == Path("plain").stat().st_mode and len(list(Path().iterdir())) == 2


def write_bytes(data):
    return lambda path, content: path.write_bytes(data)


def cut(path, content):
    POLICY.write(path, content)
    path.write_bytes(path.read_bytes()[:-10])


def flipped(path, content):
    POLICY.write(path, content)
    path.write_bytes(path.read_bytes().replace(b"tanh", b"relu"))


def from_the_future(path, content):
    with mock.patch.dict(migrations.MIGRATIONS, policy=[None] * 98):
        POLICY.write(path, content)


def huge(path, content):
    path.touch()
    os.truncate(path, 2**33)


def changed(key, **changes):
    return lambda path, content: POLICY.write(path, {**content, key: {**content[key], **changes}})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path, content: None, "No such file"),
        (write_bytes(b""), "not a Bellmax policy"),
        (write_bytes(pickle.dumps(print)), "not a Bellmax policy"),
        (lambda path, content: safetensors.numpy.save_file({"x": np.zeros(1)}, path), "not a Bellmax policy"),
        (lambda path, content: Format("checkpoint").write(path, {}), "bellmax checkpoint"),
        (from_the_future, "version 99.*Upgrade"),
        (lambda path, content: POLICY.write(path, {}), "does not describe a policy"),
        (cut, "cut short"),
        (flipped, "checksum"),
        (huge, "at most 4,294,967,296"),
        (changed("network", hidden=[2**16] * 60), "must be float32"),
        (changed("network", hidden=[1] * 10**5), "at most 64 hidden layers"),
        (changed("network", torso="os:system"), "torso must be a function"),
        (changed("model", kind="os.system"), "does not describe a policy"),
        (
            changed(
                "spec", observation={"shape": [10**12], "dtype": "f4", "low": [0], "high": [1], "categorical": False}
            ),
            "limit",
        ),
    ],
)
def test_a_wrong_file_is_refused_by_name(make, message, content):
    make(Path("odd.policy"), content)
    with pytest.raises(bx.BellmaxError, match=message) as caught:
        bx.load_policy("odd.policy")
    assert "odd.policy" in str(caught.value)


def test_an_exploring_policy_is_saved_as_one():
    policy = learner_and_actor(bx.DQN(network=SMALL), Counter, replay=bx.Replay(capacity=10))[0].collect_policy
    policy.save("p")
    actions = [p.act_batch(np.zeros((50, 1)), seed=1)[0] for p in (policy, bx.load_policy("p"))]
    assert (actions[0] == actions[1]).all() and set(actions[0]) == {0, 1}
