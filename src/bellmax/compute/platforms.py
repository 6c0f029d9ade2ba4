"""All that Bellmax does differently on a CPU and on an accelerator."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from bellmax.errors import BellmaxError


class Platform(NamedTuple):
    convolves_by_products: bool
    """On a CPU, XLA's own convolution learns half as fast, and inside a loop ten times slower."""
    packed_size: int
    """A learner's arrays up to this size are packed into one. On an accelerator, packing each would cost a kernel."""
    host_acts_up_to: int
    """A policy with at most this many weights acts on the host for Python environments, to save two transfers a
    step."""
    serves_many_processes: bool
    """Whether one process for each core can compute on it. Each would reserve a part of an accelerator's memory."""


CPU = Platform(convolves_by_products=True, packed_size=8192, host_acts_up_to=0, serves_many_processes=True)
ACCELERATOR = Platform(
    convolves_by_products=False, packed_size=1, host_acts_up_to=1_000_000, serves_many_processes=False
)

config: Any = jax.config
"""JAX's configuration, whose options are attributes that no type checker knows."""
_is_exporting = contextvars.ContextVar("is_exporting", default=False)


def set_up() -> None:
    """JAX reads these settings when it first computes, before its platform is known."""
    # On a CPU, handing a small program to another thread costs several times more than running it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Replay(host=True) needs the CPU beside an accelerator. The first platform of the list stays the default.
    if config.jax_platforms and "cpu" not in config.jax_platforms.split(","):
        jax.config.update("jax_platforms", f"{config.jax_platforms},cpu")


def of(device: Any) -> Platform:
    return CPU if device.platform == "cpu" else ACCELERATOR


def default_device() -> Any:
    chosen = config.jax_default_device
    wants_cuda = chosen is None and os.environ.get("JAX_PLATFORMS") == "cuda" and config.jax_platforms != "cpu"
    if wants_cuda and jax.default_backend() == "cpu":
        # JAX passes over a missing GPU once `set_up` has added the CPU to the list.
        raise BellmaxError("JAX_PLATFORMS asks for cuda, and JAX finds no NVIDIA GPU. Unset it to use the CPU.")
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def current() -> Platform:
    """Returns the platform for which programs are being traced."""
    return ACCELERATOR if _is_exporting.get() else of(default_device())


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Traces standard operations, since other runtimes have their own kernels for them."""
    token = _is_exporting.set(True)
    try:
        yield
    finally:
        _is_exporting.reset(token)


def host() -> Any:
    """Returns the CPU, or None if JAX_PLATFORMS left it out and JAX had computed something before `set_up`."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None
