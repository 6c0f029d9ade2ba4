"""How workers start and end, whatever is installed beside Bellmax and whatever the environment does."""

import selectors
import shutil
import socket
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from environments import Counter
from helpers import random_steps

import bellmax as bx
from bellmax.envs.python import process
from bellmax.envs.python.process import Channel


def test_a_long_message_is_not_copied_again_for_each_of_its_parts():
    """Where the parts are joined anew each time, the old and the new whole exist at once."""
    part = bytes(2**12)
    reader = Channel(socket.socket())
    with reader.connection:
        reader.connection = mock.NonCallableMock(recv=lambda size: part)
        tracemalloc.start()
        try:
            assert len(reader._read(2**22)) == 2**22
            assert tracemalloc.get_traced_memory()[1] < 1.5 * 2**22
        finally:
            tracemalloc.stop()


def test_a_factory_may_close_over_a_large_array():
    prices = np.arange(2**23)

    def make():
        env = Counter()
        env.last_price = prices[-1]
        return env

    with bx.make_envs(make, workers=1) as envs:
        assert envs.call("last_price") == [2**23 - 1]


def test_workers_start_beside_an_old_backport_of_a_standard_module():
    shutil.copytree(Path(bx.__file__).parent, "site-packages/bellmax")
    for name in ("typing", "dataclasses", "pathlib"):
        Path(f"site-packages/{name}.py").write_text("raise ImportError('an old backport')")
    script = """
import os, sys, sysconfig
sys.path.insert(sys.path.index(sysconfig.get_path("purelib")), os.path.abspath("site-packages"))
import bellmax as bx, gymnasium
class Asked(gymnasium.Wrapper):
    def home(self):
        return sys.modules["bellmax"].__file__
with bx.make_envs(bx.Env("CartPole-v1", wrappers=(Asked,)), workers=1) as envs:
    print(*envs.call("home"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == str(Path("site-packages/bellmax/__init__.py").absolute()), result.stderr


def test_an_environment_that_uses_jax_in_a_worker_leaves_the_accelerator_alone(monkeypatch):
    class UsesJax(Counter):
        def platform(self):
            import jax

            return jax.numpy.ones(1).device.platform

    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    with bx.make_envs(UsesJax, workers=1) as envs:
        assert envs.call("platform") == ["cpu"] and random_steps(envs, 4).truncated[4]


def test_a_simulators_own_process_ends_when_the_parent_is_killed():
    script = """
import subprocess, sys, time, bellmax as bx
from environments import Counter
def make():
    env = Counter()
    env.pid = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid
    return env
envs = bx.make_envs(make, workers=1)
print(*envs.call("pid"), flush=True)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        simulator = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 20
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if simulator.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(simulator.pid)
            time.sleep(0.02)


@pytest.mark.parametrize("timeout", [None, 300])
def test_a_wait_for_a_hung_worker_keeps_returning_to_python(timeout):
    """On Windows, Python sees Ctrl-C only between two waits."""
    waits = []

    def select(seconds):
        waits.append(seconds)
        if sum(waits) > 10:
            raise KeyboardInterrupt
        return []

    with socket.socket() as connection:
        waiting = Channel(connection)
        waiting.selector.close()
        waiting.selector = mock.NonCallableMock(selectors.BaseSelector, select=select)
        with pytest.raises(KeyboardInterrupt):
            waiting.receive(timeout)
    assert max(waits) < 0.5


def test_on_windows_a_worker_gets_no_ctrl_c_and_is_ended_with_its_own_processes(monkeypatch):
    worker, simulator = mock.MagicMock(**{"poll.return_value": None}), mock.Mock()
    ours, theirs = socket.socketpair()
    with theirs, monkeypatch.context() as patch:
        patch.setattr(process, "sys", mock.Mock(platform="win32", prefix="", base_prefix="", executable="python"))
        patch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
        patch.setattr(subprocess, "Popen", popen := mock.Mock(return_value=worker))
        patch.setattr(socket, "socketpair", lambda: (ours, mock.MagicMock()))
        patch.setattr(psutil, "Process", mock.Mock(**{"return_value.children.return_value": [simulator]}))
        process.Process("module", "A worker").end(patience=0)
    assert popen.call_args.kwargs["creationflags"] == 512 and worker.kill.called and simulator.kill.called
