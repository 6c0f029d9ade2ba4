"""Joins a Ray cluster, or starts one that stays on this machine."""

import contextlib
import functools
import os
import secrets
import signal
import site
import sys
import sysconfig
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from bellmax.distributed import sweeper
from bellmax.errors import BellmaxError, import_extra, warn

LOOPBACK = "127.0.0.1"
ON_THIS_MACHINE: dict[str, Any] = {"include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}}
"""Ray asks cloud metadata services about accelerators whose number it is not told."""
QUIET: dict[str, Any] = {"logging_level": "error"}


def ray() -> Any:
    return import_extra("ray", "ray")


class Connection:
    """This process's one connection to Ray. It closes when its last user leaves, unless the program opened it."""

    def __init__(self) -> None:
        self.users = 0
        self.is_local = False
        self._ending = contextlib.ExitStack()

    @property
    def address(self) -> str:
        return str(ray().get_runtime_context().gcs_address)

    @contextlib.contextmanager
    def to(self, address: str | None, may_start: bool = True) -> Iterator[None]:
        if not ray().is_initialized():
            if address in (None, "auto"):
                address = _address_in_environment() or address
            if address is None and not may_start:
                raise BellmaxError("Pass the Ray cluster's address=, as its ReplayServer's `address` gives it.")
            self._open(address)
        elif address not in (None, "auto") and str(address).replace("localhost", LOOPBACK) != self.address:
            raise BellmaxError(f"This program has joined Ray at {self.address}, and cannot also join {address}.")
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                self.is_local = False
                self._ending.close()

    def _open(self, address: str | None) -> None:
        with contextlib.ExitStack() as stack, _own_sigterm(), _installed_packages_only(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "os.fork")  # JAX's warning; Ray's forks run another program at once.
            if address is None:
                with loopback_settings(stack.enter_context(tempfile.TemporaryDirectory())):
                    ray().init(address="local", _node_ip_address=LOOPBACK, **ON_THIS_MACHINE, **QUIET)
                stack.enter_context(sweeper.watching(_local_processes()))
            else:
                _join(address)
            stack.callback(ray().shutdown, wait_for_processes=True)
            self._ending = stack.pop_all()
            self.is_local = address is None


connection = Connection()


def _local_processes() -> list[psutil.Process]:
    node = import_extra("ray._private.worker", "ray")._global_node  # noqa: SLF001 (Ray has no public way)
    started = [info.process.pid for infos in node.all_processes.values() for info in infos]
    found = []
    for pid in started:
        with contextlib.suppress(psutil.Error):
            found += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return found


def _address_in_environment() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "")
    if "://" in address:
        warn(f"RAY_ADDRESS={address} is passed over, since Bellmax joins a cluster by HOST:PORT, on one of its nodes.")
        return None
    return None if address in ("", "local") else address


def _join(address: str) -> None:
    if "://" in address or address == "local":
        raise BellmaxError(f"address must be a running cluster's HOST:PORT, not {address!r}. Run this on its node.")
    near = address.startswith((f"{LOOPBACK}:", "localhost:"))
    code = user_modules()
    try:
        with _no_address_lookup() if near else contextlib.nullcontext():
            ray().init(address=address, runtime_env={"py_modules": code} if code else None, **QUIET)
    except (ConnectionError, ValueError, RuntimeError, ray().exceptions.RayError) as error:
        ray().shutdown()  # Half a connection would spoil the next attempt.
        raise BellmaxError(f"Cannot join the Ray cluster at {address}. {_reason(error, address)}") from None


def _reason(error: Exception, address: str) -> str:
    reason = "\n".join(str(each).strip() for each in (error, error.__cause__) if each)
    if "Version mismatch" in reason:
        reason = f"Install the same versions of Ray and Python here as on the cluster. {reason}"
    if address == os.environ.get("RAY_ADDRESS"):
        reason += "\nUnset RAY_ADDRESS to start a Ray on this machine instead."
    return reason


def user_modules() -> list[str]:
    """Returns the files and packages that this program has imported and that no installer put in place."""
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    found = []
    for name, module in list(sys.modules.items()):
        if name == "bellmax" or name.startswith("__") or not name.isidentifier() or type(module) is not ModuleType:
            continue
        for place in vars(module).get("__path__") or [vars(module).get("__file__") or "built in"]:
            path = Path(place).absolute()
            is_installed = any(map(path.is_relative_to, installed)) or path.parent.name == "site-packages"
            if not is_installed and (path.is_dir() or (path.suffix == ".py" and path.exists())):
                found.append(str(path))
    return found


@contextlib.contextmanager
def loopback_settings(private_home: str) -> Iterator[None]:
    """Ray processes that start inside this listen on loopback only, demand the user's token, and contact nothing."""
    # With this file in the home folder, Ray does not ask metadata services which cloud it is on.
    Path(private_home, "ray_bootstrap_config.yaml").write_text("{}")
    token = {} if "RAY_AUTH_TOKEN" in os.environ else {"RAY_AUTH_TOKEN_PATH": _token_file()}
    silent = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
    homes = {"HOME": private_home, "USERPROFILE": private_home, "PYTHONUSERBASE": site.getuserbase()}
    with _variables(**homes, **token, **silent, RAY_AUTH_MODE="token", RAY_ADDRESS=""), _no_address_lookup():
        if not _authenticates():
            raise BellmaxError("Ray's authentication is off, and Bellmax starts no Ray without. Unset RAY_AUTH_MODE.")
        yield


def _authenticates() -> bool:
    raylet = import_extra("ray._raylet", "ray")
    return bool(raylet.get_authentication_mode() == raylet.AuthenticationMode.TOKEN)


def _token_file() -> str:
    """Returns the token's file, creating it if needed. It is where Ray looks, so the user's other programs can join."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), open(path, "x", opener=functools.partial(os.open, mode=0o600)) as file:
        file.write(secrets.token_hex(32))
    return str(path)


@contextlib.contextmanager
def _no_address_lookup() -> Iterator[None]:
    """Stops Ray from replacing loopback with the address from which it reaches a public DNS server."""
    with _constant("ENABLE_RAY_CLUSTER", False), _variables(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        yield


def _installed_packages_only() -> contextlib.AbstractContextManager[None]:
    """Stops Ray, under `uv run`, from copying the working folder and fetching all packages again for its workers."""
    switch = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    return contextlib.nullcontext() if switch in os.environ else _constant(switch, False)


@contextlib.contextmanager
def _constant(name: str, value: bool) -> Iterator[None]:
    """Overrides one of Ray's constants for a while, since Ray reads its environment variables only on import."""
    constants = import_extra("ray._private.ray_constants", "ray")
    usual = getattr(constants, name)
    setattr(constants, name, value)
    try:
        yield
    finally:
        setattr(constants, name, usual)


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _own_sigterm() -> Iterator[None]:
    """Puts the program's SIGTERM handler back afterwards, since `ray.init` replaces it."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
