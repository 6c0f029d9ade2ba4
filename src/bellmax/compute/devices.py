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
        self._everywhere = NamedSharding(Mesh(np.array(present[: self.count]), AXIS), PartitionSpec())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Devices) and self.count == other.count

    def __hash__(self) -> int:
        return self.count

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`jax.jit`, inside which `spread` takes effect. Arguments and results are whole on every device."""
        if self.count == 1:
            return jax.jit(function, **options)

        @functools.wraps(function)
        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self._everywhere.mesh.abstract_mesh):
                return function(*arguments)

        return jax.jit(on_mesh, in_shardings=self._everywhere, out_shardings=self._everywhere, **options)

    @property
    def placement(self) -> NamedSharding | None:
        """Where an array lies that is whole on every device. None is the default device."""
        return None if self.count == 1 else self._everywhere

    def everywhere(self, tree: Tree) -> Tree:
        placed: Tree = jax.device_put(tree, self.placement)
        return placed

    def first(self, tree: Tree) -> Tree:
        """The first device's copy, for work that is not shared."""
        return tree if self.count == 1 else jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def spread(tree: Tree, axis: int) -> Tree:
    """Splits the batch axis of every array over the devices. XLA derives the rest, such as summing gradients."""
    if AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    layout = PartitionSpec(*(None,) * axis, AXIS)
    return jax.tree.map(lambda leaf: jax.lax.with_sharding_constraint(leaf, layout), tree)
