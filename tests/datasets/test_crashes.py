"""A dataset is whole whenever its writer stops."""

import shutil
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from environments import Counter
from helpers import learner_and_actor

import bellmax as bx
from bellmax.datasets import writer


@pytest.fixture
def record(monkeypatch):
    monkeypatch.setattr(writer, "EPISODES_AT_ONCE", 2)
    learner, actor = learner_and_actor(bx.LinUCB(), Counter, num_envs=1)

    def run():
        with bx.DatasetWriter("set", learner.policy.spec) as dataset:
            for _ in range(3):
                dataset(actor.run(learner.policy, length=10))

    return run


def episodes_in(folder):
    dataset = minari.MinariDataset(Path(folder, "data"))
    episodes = list(dataset)
    assert dataset.total_steps == sum(map(len, episodes))
    for episode in episodes:
        np.testing.assert_array_equal(episode.observations, episodes[0].observations)
    return len(episodes)


def test_a_dataset_is_whole_at_every_moment_of_its_recording(record, monkeypatch):
    moments = []

    def copy_after(usual):
        def call(*arguments, **options):
            result = usual(*arguments, **options)
            moments.append(shutil.copytree("set", f"moment-{len(moments)}"))
            return result

        return call

    monkeypatch.setattr(h5py.Group, "create_group", copy_after(h5py.Group.create_group))
    monkeypatch.setattr(Path, "replace", copy_after(Path.replace))
    record()
    counts = list(map(episodes_in, moments))
    assert counts == sorted(counts) and set(counts) == {0, 2, 4, 6}
    assert sorted(path.name for path in Path("set/data").iterdir()) == ["main_data.hdf5", "metadata.json"]
    stored = minari.MinariDataset("set/data").storage.get_episode_metadata(range(6))
    assert [each["id"] for each in stored] == list(range(6))


@pytest.mark.parametrize("call", [4, 5, 6])
def test_ctrl_c_during_a_write_loses_no_episode(call, record, monkeypatch):
    usual, calls = Path.replace, []

    def replace(*arguments):
        calls.append(usual(*arguments))
        if len(calls) == call:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        record()
    assert episodes_in("set") == 4
