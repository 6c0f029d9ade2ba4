"""Convolutions by products give what XLA's own give, in our layers and in a user's."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bellmax.compute import platforms
from bellmax.compute.convolution import convolve
from bellmax.networks.custom import Custom

KEY = jax.random.key(0)


def outputs_and_gradients(function, *arguments):
    """With whether XLA's operation gave them."""
    both = jax.jit(lambda *given: (function(*given), jax.grad(lambda all: (function(*all) ** 2).sum())(given)))
    return jax.tree.leaves(both(*arguments)), "stablehlo.convolution" in both.lower(*arguments).as_text()


def compare(function, *arguments):
    """Returns whether XLA's operation is left on a CPU."""
    ours, is_left = outputs_and_gradients(function, *arguments)
    with platforms.exporting():
        theirs, is_xlas = outputs_and_gradients(function, *arguments)
    assert is_xlas
    for one, other in zip(ours, theirs, strict=True):
        assert_allclose(one, other, atol=1e-5 * np.abs(other).max())
    return is_left


@pytest.mark.parametrize(("side", "stride"), [(8, 4), (3, 1)])
def test_our_layers(side, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.standard_normal((2, 21, 18, 3), np.float32), rng.standard_normal((side, side, 3, 5), np.float32)
    assert not compare(lambda x, kernel: convolve(x, kernel, stride), x, kernel)


@pytest.mark.parametrize(
    ("make", "size", "is_left"),
    [
        (lambda: eqx.nn.Conv2d(4, 6, (3, 5), (2, 1), [(1, 0), (2, 3)], key=KEY), (9, 8), False),
        (lambda: eqx.nn.Conv1d(4, 6, 3, 2, "SAME", key=KEY), (10,), False),
        (lambda: eqx.nn.Conv3d(4, 6, 2, (1, 2, 3), key=KEY), (4, 5, 8), False),
        (lambda: eqx.filter_jit(eqx.nn.Conv2d(4, 6, 3, key=KEY)), (5, 6), False),
        (lambda: eqx.nn.Conv2d(4, 6, 3, groups=2, key=KEY), (5, 6), True),
        (lambda: eqx.nn.Conv2d(4, 6, 2, dilation=2, key=KEY), (5, 6), True),
        (lambda: eqx.nn.ConvTranspose2d(4, 6, 3, 2, key=KEY), (5, 6), True),
    ],
    ids=["padded", "one axis", "three axes", "inside jit", "grouped", "dilated", "transposed"],
)
def test_a_users_layers(make, size, is_left):
    module = Custom(eqx.nn.Sequential([make(), eqx.nn.Lambda(jnp.ravel)]))
    x = np.random.default_rng(0).standard_normal((3, 4, *size), np.float32)
    assert compare(lambda module, x: module(x), module, x) == is_left
