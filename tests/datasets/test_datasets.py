"""Recording datasets, learning from them, and bandits."""

import itertools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import jax
import minari
import numpy as np
import pytest
from environments import Counter, Cue, Masked
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import SMALL, assert_same, learner_and_actor, small

import bellmax as bx
from bellmax.data import experience
from bellmax.datasets.reader import Dataset
from bellmax.envs import RandomEnv


def record(env, lengths=(7, 9, 8), num_envs=3, path="data"):
    """Uniform legal actions, as in an off-policy agent's warm-up."""
    with bx.make_envs(env, num_envs=num_envs) as envs, bx.DatasetWriter(path, envs.spec) as writer:
        learner = bx.Learner(bx.SAC(network=SMALL), envs.spec, replay=bx.Replay(capacity=9))
        actor = bx.Actor(envs, observers=[writer])
        return experience.join([actor.run(learner.collect_policy, length=length) for length in lengths])


def transitions(rollouts):
    found = []
    for rollout in rollouts:
        steps = rollout.steps
        for row, column in np.argwhere(rollout.valid):
            parts = (steps[row, column].observation, steps[row, column].mask, steps[row + 1, column].observation)
            parts += (jax.tree.map(lambda array: array[row, column], rollout.action),)  # noqa: B023
            parts += (steps.reward[row + 1, column], steps.terminated[row + 1, column])
            found.append(tuple(np.concatenate([np.float32(leaf).ravel() for leaf in jax.tree.leaves(parts)])))
    return sorted(found)


def nested():
    observed = Dict([("z", Tuple([Discrete(3, start=2), MultiBinary(2)])), ("pixels", Box(0, 255, (32, 32), np.uint8))])
    action = Dict([("tool", MultiDiscrete([2, 3], start=[1, -1])), ("force", Box(0, 2, ())), ("a", Discrete(4))])
    return RandomEnv(observed, action, masked=True, max_episode_steps=9)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("env", [nested, bx.Env(Masked, args={"key": "legal"}, mask_key="legal")])
@pytest.mark.parametrize("piece", [5, 2048])
def test_a_dataset_gives_back_every_transition_once(env, piece, monkeypatch):
    monkeypatch.setattr("bellmax.datasets.reader.PIECE_ROWS", piece)
    recorded, dataset = record(env), Dataset("data", None)
    pieces = list(dataset.rollouts())
    assert dataset.spec == bx.make_envs(env).spec
    assert transitions(pieces) == transitions([recorded])
    assert sum(len(each.valid) for each in pieces) + 1 == dataset.stream_rows


def test_minari_reads_it_and_a_gap_or_the_end_truncates_an_episode(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    learner, actor = learner_and_actor(bx.PPO(network=SMALL), lambda: Counter(terminates=True), num_envs=1)
    rollouts = [actor.run(learner.collect_policy, length=length) for length in (3, 4, 1, 1)]
    with bx.DatasetWriter("counts-v0", learner.policy.spec) as writer:
        for index in (0, 1, 3):
            writer(rollouts[index])
    episodes = list(minari.load_dataset("counts-v0"))
    assert [each.observations.ravel().tolist() for each in episodes] == [[0, 1, 2, 3, 4], [0, 1, 2], [3, 4]]
    assert [(each.terminations[-1], each.truncations[-1]) for each in episodes] == [(1, 0), (0, 1), (1, 0)]
    with pytest.raises(bx.BellmaxError, match="already holds a dataset"):
        bx.DatasetWriter("counts-v0", learner.policy.spec)


def logged_by_minari(env, choose, episodes, name="logged-v0", **options):
    collector = minari.DataCollector(env, record_infos=False, **options)
    for seed in range(episodes):
        first, done = collector.reset(seed=seed)[0], False
        while not done:
            done = any(collector.step(choose(first))[2:4])
    with pytest.warns(UserWarning):
        return collector.create_dataset(name)


@pytest.mark.thorough
def test_cloning_with_memory_from_minaris_own_collector_resumes_exactly(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    logged_by_minari(Cue(), lambda first: int(first[0] > 0), 20)
    agent = bx.BC(network=small("gru"), sequence_length=4, batch_size=64, learning_rate=1e-2)
    options = {"dataset": "logged-v0", "steps": 300, "run_dir": "run", "checkpoint_every": 100, "progress": False}
    run = bx.train(agent, **options)
    assert run.steps == run.metrics["updates"] == 300
    assert bx.evaluate(run.policy, Cue, episodes=30).returns.mean() == 1
    max(Path("run/checkpoints").iterdir()).unlink()
    assert_same(bx.train(agent, **options, resume=True).policy, run.policy)


class Cliff(gym.Env):
    """Pays more the higher the action, up to an edge. Data that stays below it tempts a critic to step over."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, discrete):
        self.action_space, self.unit = (Discrete(9), 4) if discrete else (Box(0, 2, ()), 1)

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        height = float(action) / self.unit
        return np.float32([1]), 5 * height if height <= 1.25 else -5.0, True, False, {}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [bx.CQL, pytest.param(bx.IQL, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("discrete", [False, True])
def test_it_takes_the_best_of_the_data_and_stays_within_it(kind, discrete, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    heights = itertools.cycle([0, 1, 1, 2, 3, 4] if discrete else np.linspace(0, 1, 30, dtype=np.float32)[:, None])
    data = logged_by_minari(Cliff(discrete), lambda _: np.reshape(next(heights), ()), 30)
    agent = kind(network=bx.Network(hidden=(32, 32)), batch_size=32, learning_rate=3e-3)
    run = bx.train(agent, lambda: Cliff(discrete), dataset=data, steps=1000, triggers=[bx.Evaluate(1000, episodes=1)])
    assert run.metrics["eval_return"] > 3.75  # The data's mean is 2.5 at most, and its best 5.


def test_the_soft_maximum_sums_over_every_legal_combination():
    from bellmax.agents import ActionCritic

    spec = bx.make_envs(lambda: RandomEnv(Box(0, 1, (2,)), MultiDiscrete([2, 3]))).spec
    critic = ActionCritic(SMALL, spec, jax.random.key(0))
    features, amounts, legal = np.float32([30, -20]), np.zeros(0, np.float32), np.array([1, 1, 1, 0, 1], bool)
    values = [critic(features, amounts, np.array(pair)) for pair in itertools.product([0, 1], [0, 2])]
    np.testing.assert_allclose(critic.soft_maximum(features, amounts, legal), np.log(np.exp(values).sum(0)), rtol=1e-5)


def test_faults_in_a_dataset_or_its_use_are_named():
    with pytest.raises(bx.BellmaxError, match=r'cannot store observation\["arm/joints"\]'):
        record(lambda: RandomEnv(Dict({"arm/joints": Discrete(2)}), Discrete(2)))
    record(Masked)
    for options, message in [
        ({"agent": bx.PPO()}, "PPO learns only from its own actions"),
        ({"dataset": None, "env": Masked}, "BC learns from logged data"),
        ({"dataset": "date"}, "There is no dataset 'date'"),
        ({"env": Counter}, "The environment does not fit the dataset"),
        ({"replay": bx.Replay(capacity=20)}, "needs a replay of"),
        ({"triggers": [bx.Evaluate(10)]}, "Evaluate needs an environment"),
    ]:
        with pytest.raises(bx.BellmaxError, match=message):
            bx.train(**{"agent": bx.BC(network=SMALL), "dataset": "data", "steps": 1, **options})

    import h5py

    with h5py.File("data/data/main_data.hdf5", "r+") as file:
        file["episode_2/actions"][1] = 0
    with pytest.raises(bx.BellmaxError, match="data, episode 2: at step 1, the action is masked out"):
        bx.train(bx.BC(network=SMALL), dataset="data", steps=1)
    metadata = Path("data/data/metadata.json")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"bellmax": {"version": 99}}))
    with pytest.raises(bx.BellmaxError, match=r"version 99.*Upgrade"):
        bx.train(bx.BC(network=SMALL), dataset="data", steps=1)
    Path("data/data/main_data.hdf5").write_bytes(b"cut")
    with pytest.raises(bx.BellmaxError, match="not a whole Minari dataset"):
        bx.train(bx.BC(network=SMALL), dataset="data", steps=1)


@pytest.fixture
def minaris_folder(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").absolute()))
    return Path("minari")


def clone(dataset, env=None, **options):
    return bx.train(bx.BC(network=SMALL, batch_size=4), env, dataset=dataset, **{"steps": 1, **options}, progress=False)


@pytest.mark.parametrize(("name", "found_as"), [("mine", "mine-v0"), ("lab/mine-v3", "lab/mine-v3")])
def test_a_dataset_in_minaris_folder_gets_a_valid_id(name, found_as, minaris_folder):
    record(Counter, path=minaris_folder / name)
    assert list(minari.list_local_datasets()) == [found_as] and minari.load_dataset(found_as).total_steps
    assert Dataset(minaris_folder / name, None).rows == Dataset(name, None).rows
    with pytest.raises(bx.BellmaxError, match="'my data-v0' is no id"):
        record(Counter, path=minaris_folder / "my data")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_text_in_an_observation_is_left_out(data_format, minaris_folder):
    space = Dict(mission=gym.spaces.Text(9), x=Counter.observation_space)
    env = gym.wrappers.TransformObservation(Counter(), lambda x: {"mission": "go", "x": x}, space)
    logged_by_minari(env, lambda _: 1, 2, data_format=data_format)
    with pytest.warns(bx.BellmaxWarning, match=r'observation\["mission"\] is no array'):
        policy = clone("logged-v0", steps=200).policy
    assert policy.act(env.reset()[0])[0] == 1


def test_observations_in_other_units_are_refused_but_not_those_that_leave_their_own_bounds(minaris_folder):
    class Narrow(Counter):
        observation_space = Box(0, 1, (1,))

    logged_by_minari(Counter(), lambda _: 0, 1)
    with pytest.raises(bx.BellmaxError, match=r"episode 0: observation runs from 0 to 4, and .* from 0 to 1"):
        clone("logged-v0", Narrow)
    record(Narrow)
    assert clone("data", Narrow).steps


@pytest.mark.parametrize("lengths", [(7, 9, 8), (7, 9, 300)])
def test_a_run_does_not_resume_after_its_dataset_has_changed(lengths):
    record(Cue)
    clone("data", run_dir="run")
    Path("data").rename("old")
    record(lambda: gym.wrappers.TransformReward(Cue(), lambda reward: reward + 1), lengths)
    with pytest.raises(bx.BellmaxError, match="data has changed since"):
        clone("data", run_dir="run", resume=True, steps=100)
    shutil.rmtree("data")
    Path("old").rename("data")
    assert clone("data", run_dir="run", resume=True, steps=100).steps == 100
