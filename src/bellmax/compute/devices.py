"""Data parallelism: every device holds the whole state, and works on its part of each batch."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bellmax.data.experience import Tree
from bellmax.errors import BellmaxError
from bellmax.settings import Count, checked

AXIS = "batch"
DeviceCount = Count | Literal["all"]


class Devices:
    def __init__(self, count: int | Literal["all"]) -> None:
        count = checked(count, DeviceCount, "devices")
        present = jax.local_devices()
        self.count = len(present) if count == "all" else count
        if self.count > len(present):
            raise BellmaxError(f"devices is {count}, but JAX finds only {len(present)}: {present}.")
        if self.count > 1 and jax.__version_info__ < (0, 12):
            jax.config.update("jax_use_shardy_partitioner", False)  # It cannot compile Philox's multiplication.
        self._mesh = Mesh(np.array(present[: self.count]), AXIS)
        self.placement = None if self.count == 1 else NamedSharding(self._mesh, PartitionSpec())
        """The sharding of an array that is replicated on every device. None is the default device."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Devices) and self.count == other.count

    def __hash__(self) -> int:
        return self.count

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Like `jax.jit`, but `spread` takes effect inside. Arguments and results are replicated on every device."""
        if self.count == 1:
            return jax.jit(function, **options)

        @functools.wraps(function)
        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
                return function(*arguments)

        return jax.jit(on_mesh, in_shardings=self.placement, out_shardings=self.placement, **options)

    def everywhere(self, tree: Tree) -> Tree:
        placed: Tree = jax.device_put(tree, self.placement)
        return placed

    def first(self, tree: Tree) -> Tree:
        """Returns the first device's copy, for work that is not split over devices."""
        return tree if self.count == 1 else jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def spread(tree: Tree, axis: int) -> Tree:
    """Splits the batch axis of every array over the devices. XLA derives the rest, such as summing gradients."""
    if AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    layout = PartitionSpec(*(None,) * axis, AXIS)
    return jax.tree.map(lambda leaf: jax.lax.with_sharding_constraint(leaf, layout), tree)
