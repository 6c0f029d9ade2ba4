"""Which Ray a program takes, and how. Here `ray.init` is a mock, so nothing starts and nothing is contacted."""

import contextlib
import os
from unittest import mock

import pytest
import ray
from ray._private import ray_constants

import bellmax as bx
from bellmax.distributed import cluster

HERE = "127.0.0.1:1"


@pytest.fixture(autouse=True)
def init(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("RAY_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray, "init", mock.Mock())
    monkeypatch.setattr(ray, "shutdown", mock.Mock())
    monkeypatch.setattr(cluster, "_authenticates", lambda: True)
    monkeypatch.setattr(cluster, "_local_processes", list)
    monkeypatch.setattr(cluster.sweeper, "watching", contextlib.nullcontext)
    return ray.init


def address_taken(given=None, **options):
    with cluster.Connection().to(given, **options):
        return ray.init.call_args.kwargs["address"]


@pytest.mark.parametrize(
    ("variable", "given", "taken"),
    [
        (HERE, None, HERE),
        (HERE, "auto", HERE),
        (HERE, "127.0.0.1:2", "127.0.0.1:2"),
        ("auto", None, "auto"),
        ("local", None, "local"),
        ("", None, "local"),
    ],
)
def test_ray_address_names_the_cluster_unless_the_program_does(variable, given, taken, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    assert address_taken(given) == taken


def test_a_client_takes_ray_address_too(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", HERE)
    assert address_taken(may_start=False) == HERE


@pytest.mark.parametrize("variable", [f"ray://{HERE}", f"http://{HERE}"])
def test_a_ray_address_for_other_tools_is_passed_over(variable, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    with pytest.warns(bx.BellmaxWarning, match="RAY_ADDRESS"):
        assert address_taken() == "local"


def test_a_failure_to_join_says_where_the_address_came_from(init, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", HERE)
    init.side_effect = ConnectionError("Nobody answers")
    with pytest.raises(bx.BellmaxError, match=r"(?s)Nobody answers.*Unset RAY_ADDRESS"):
        address_taken()


@pytest.mark.parametrize("address", [None, HERE])
@pytest.mark.parametrize("asked", [False, True])
def test_workers_are_rebuilt_for_uv_only_if_the_user_asks(address, asked, init, monkeypatch):
    if asked:
        monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "1")
    monkeypatch.setattr("ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline", lambda: ["uv", "run", "x"])
    made = []
    init.side_effect = lambda **_: made.append(ray._private.worker._maybe_modify_runtime_env({}, False))
    address_taken(address)
    assert ("py_executable" in made[0]) == asked
    assert ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
