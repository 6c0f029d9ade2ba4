"""Pytrees as named arrays."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bellmax.compute.keys import is_key
from bellmax.data.experience import Tree
from bellmax.errors import BellmaxError


def _name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return re.sub(r"^(intake\.)?preprocessor\.", r"\1senses.", re.sub(r"^statistics\.", "intake.", name))  # as stored


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """The leaves by their path. On a CPU these are views, not copies."""
    return {_name(path): np.asarray(_plain(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def fill(template: Tree, arrays: Mapping[str, np.ndarray]) -> Tree:
    """The inverse of `named_arrays`, given a tree of the right structure, shapes and dtypes."""
    expected = {_name(path): _plain(leaf) for path, leaf in jax.tree.leaves_with_path(template)}
    for name in {**expected, **arrays}:
        wanted, found = (_describe(source.get(name)) for source in (expected, arrays))
        if wanted != found:
            raise BellmaxError(f"The stored array {name!r} is {found}, but here it must be {wanted}.")

    def filled(path: Any, leaf: Any) -> Any:
        array: Any = arrays[_name(path)]
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if is_key(leaf) else array

    return jax.tree.map_with_path(filled, template)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _describe(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"
