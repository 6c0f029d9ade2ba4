"""A run can be saved, or is refused before its first step."""

import functools
import shutil
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import SMALL

import bellmax as bx
from bellmax.agents import QModel
from bellmax.datasets.reader import Dataset
from bellmax.envs import RandomEnv
from bellmax.policies import storage
from bellmax.runs.loop import Loop
from bellmax.storage import archives

DQN = bx.DQN(network=SMALL)


def showing(observation):
    return functools.partial(RandomEnv, observation, Discrete(2))


def train(agent=DQN, observation=None, steps=10, **options):
    env = showing(observation or Box(0, 1, (100,)))
    return bx.train(agent, env, steps=steps, num_envs=1, run_dir="run", progress=False, **options)


@pytest.fixture
def no_step(monkeypatch):
    monkeypatch.setattr(Loop, "go", lambda *_: pytest.fail("The run began."))
    yield
    assert not Path("run").exists()


def disk_of(monkeypatch, free, total=2**40):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free, total=total))


@pytest.mark.thorough
@pytest.mark.long
def test_a_bound_for_each_of_many_elements_is_saved():
    high = np.random.default_rng(0).uniform(1, 2, 250_000).astype(np.float32)
    high[0] = np.inf
    options = {"observation": Box(-high, high), "replay": bx.Replay(capacity=30), "resume": True}
    agent = bx.DQN(network=bx.Network(hidden=(2,)), batch_size=2)
    spec = train(agent, steps=4, **options).policy.spec
    assert train(agent, steps=40, **options).steps >= 40 and bx.load_policy("run").spec == spec
    with bx.make_envs(showing(options["observation"])) as envs, bx.DatasetWriter("data-v0", spec) as writer:
        bx.Actor(envs, observers=[writer]).run(bx.load_policy("run"), length=2)
    assert Dataset("data-v0", None).spec == spec


@pytest.mark.parametrize(
    "values", [[0.1, None, np.inf], [None], [2**63 - 1, -1], [2**64], [True, False], [1, 2.0], [np.nan, None], ["a"]]
)
def test_a_long_list_comes_back_as_it_was(values):
    kind = archives.Format("dataset")
    kind.write("file", {"long": values * 20})
    assert repr(kind.read("file")["long"]) == repr(values * 20)


def test_no_file_is_written_whose_header_could_not_be_read(monkeypatch):
    kind = archives.Format("dataset")
    content = {f'"{index}"': np.zeros((1,) * 9) for index in range(100)}
    kind.write("file", content)
    monkeypatch.setattr(archives, "MAX_HEADER_BYTES", int.from_bytes(Path("file").read_bytes()[:8], "little") - 1)
    with pytest.raises(bx.BellmaxError, match="its header would have"):
        kind.write("file", content)


class OwnModel(QModel):
    def __init__(self, network, spec, key, unlisted):
        super().__init__(network, spec, key)


class OwnAgent(bx.DQN):
    def build(self, spec, key):
        return OwnModel(self.network, spec, key, 1)


class OddState(bx.BC):
    offline = False

    def init(self, spec, key):
        return super().init(spec, key), {"a.b": np.float32(0), "a": {"b": np.float32(0)}}

    def model(self, state):
        return state[0].model


class CallsPython(eqx.Module):
    def __init__(self, spec, key):
        pass

    def __call__(self, x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")


NO_EXPORT = bx.DQN(network=bx.Network(hidden=(4,), encoders={"observation": CallsPython}))


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": OwnAgent(network=SMALL)}, "builds its model as OwnModel"),
        ({"agent": OddState(network=SMALL)}, "Two arrays would be stored as"),
        ({"agent": NO_EXPORT, "triggers": [bx.Export(10)]}, "JAX cannot export"),
        ({"agent": NO_EXPORT, "triggers": [bx.Export(10, format="onnx")]}, "cannot convert"),
        ({"observation": Dict({f"k{index}": Discrete(2) for index in range(4097)})}, "4,097 arrays.* 4,096"),
    ],
    ids=["model", "state", "stablehlo", "onnx", "arrays"],
)
def test_what_could_not_be_saved_is_refused_first(options, message, no_step):
    with pytest.raises(bx.BellmaxError, match=message):
        train(**options)


def test_a_policy_beyond_the_size_of_a_file_is_refused_first(monkeypatch, no_step):
    monkeypatch.setattr(storage, "POLICY", archives.Format("policy", max_bytes=1000))
    with pytest.raises(bx.BellmaxError, match=r"last.policy.*the limit is 1,000"):
        train()


@pytest.mark.parametrize(("free", "remedy"), [(2**20, "make room"), (2**25, "lower replay.capacity")])
def test_a_disk_that_is_too_small_is_refused_first(free, remedy, monkeypatch, no_step):
    disk_of(monkeypatch, free)
    with pytest.raises(bx.BellmaxError, match=remedy):
        train(steps=100_000)


@pytest.mark.thorough
@pytest.mark.long
def test_a_run_that_would_not_meet_the_fault_goes_ahead(monkeypatch):
    disk_of(monkeypatch, 2**25)
    train(NO_EXPORT, triggers=[bx.Export(1000)])
    with pytest.warns(bx.BellmaxWarning, match="unless a trigger stops it"):
        train(NO_EXPORT, steps=100_000, triggers=[bx.Every(20, lambda run: run.stop())], resume=True)
    disk_of(monkeypatch, 0, total=0)
    assert train(NO_EXPORT, steps=100, resume=True).steps >= 100
