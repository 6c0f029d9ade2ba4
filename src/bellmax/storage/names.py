"""Converts pytrees to and from named arrays, using the names that their classes declare with `stored_as`."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from bellmax.compute.keys import is_key
from bellmax.data.experience import Tree
from bellmax.data.naming import stored_name
from bellmax.errors import BellmaxError


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Returns a tree's leaves by name. On a CPU they are views, not copies."""
    return {name: np.asarray(_plain(leaf)) for name, leaf in _named_leaves(tree).items()}


def checksum_of(tree: Any) -> int:
    """Returns a checksum of a tree's arrays that is the same in every process."""
    arrays = named_arrays(tree)
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))


def fill(template: Tree, arrays: Mapping[str, np.ndarray]) -> Tree:
    """Rebuilds a tree from `named_arrays`, given a template with the right structure, shapes and dtypes."""
    leaves = _named_leaves(template)
    for name in {**leaves, **arrays}:
        if name not in leaves or name not in arrays or _signature(_plain(leaves[name])) != _signature(arrays[name]):
            wanted = _describe(_plain(leaves[name])) if name in leaves else "absent"
            found = _describe(arrays[name]) if name in arrays else "absent"
            raise BellmaxError(f"The stored array {name!r} is {found}, but here it must be {wanted}.")

    def filled(name: str, leaf: Any) -> Any:
        array: Any = arrays[name]
        if is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        return array.astype(leaf.dtype, copy=False)

    tree: Tree = jax.tree.unflatten(jax.tree.structure(template), [filled(*item) for item in leaves.items()])
    return tree


def _named_leaves(tree: Any) -> dict[str, Any]:
    leaves = {}
    for path, leaf in _walk(tree, ()):
        name = ".".join(path)
        if name in leaves:
            raise BellmaxError(f"Two arrays would be stored as {name!r}. Rename the key that has a dot in it.")
        leaves[name] = leaf
    return leaves


def _walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda part: part is not node):
        if not keys:
            yield path, child
        elif isinstance(keys[0], jax.tree_util.GetAttrKey):
            name = stored_name(type(node), keys[0].name)
            yield from _walk(child, (*path, name) if name else path)
        else:
            yield from _walk(child, (*path, jax.tree_util.keystr(keys, simple=True)))


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _signature(array: Any) -> tuple[Any, ...]:
    """Returns shape and dtype. 32 and 64 bits count alike, since writer and reader may differ in `jax_enable_x64`."""
    dtype = np.dtype(array.dtype)
    return array.shape, dtype.kind if dtype.itemsize in (4, 8) else dtype


def _describe(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"
