"""JAX_PLATFORMS that leaves out the CPU. A second CPU platform stands in for the GPU."""

import os
import subprocess
import sys

import pytest

import bellmax as bx
from bellmax.compute import platforms

PROGRAM = """
import jax
from jax._src import xla_bridge
xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
import bellmax as bx
with bx.make_envs("CartPole-v1") as envs:
    bx.ReplayBuffer(envs.spec, replay=bx.Replay(capacity=10, host=True))
print(*xla_bridge.backends(), xla_bridge.get_backend() is xla_bridge.backends()["other"])
"""


def run(program, chosen):
    variables = os.environ | {"JAX_PLATFORMS": chosen}
    return subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", program], env=variables, capture_output=True, text=True
    )


def test_replay_finds_the_host_and_the_accelerator_stays_the_default():
    result = run(PROGRAM, "other")
    assert result.stdout == "other cpu True\n", result.stderr


def test_a_missing_gpu_is_still_an_error(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    with pytest.raises(bx.BellmaxError, match="finds no NVIDIA GPU"):
        platforms.default_device()


def test_replay_stays_on_the_device_if_jax_started_without_the_host(monkeypatch):
    monkeypatch.setattr(platforms, "host", lambda: None)
    with bx.make_envs("CartPole-v1") as envs, pytest.warns(bx.BellmaxWarning, match="stays on the accelerator"):
        bx.ReplayBuffer(envs.spec, replay=bx.Replay(capacity=10, host=True))
