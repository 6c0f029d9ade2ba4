"""Convolutions in the form that is fastest on the platform, including those in a user's module."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jaxtyping import Array, Float

from bellmax.compute import platforms
from bellmax.data.experience import Tree


def convolve(x: Float[Array, "N H W C"], kernel: Float[Array, "height width C outputs"], stride: int) -> Array:
    strides = (stride, stride)
    if platforms.current().convolves_by_products:
        return _by_product(x, kernel, strides)
    return jax.lax.conv_general_dilated(x, kernel, strides, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _by_product(
    x: Float[Array, "N *size C"], kernel: Float[Array, "*window C outputs"], strides: tuple[int, ...]
) -> Array:
    """Gathers the patch at each position as a row, and multiplies the rows by the kernel."""
    count, *size, channels = x.shape
    *window, _, outputs = kernel.shape
    positions = [(length - side) // stride + 1 for length, side, stride in zip(size, window, strides, strict=True)]
    # The last axis joins the channels, so that long contiguous runs are copied.
    x = x.reshape(count, *size[:-1], size[-1] * channels)
    steps = (*strides[:-1], strides[-1] * channels)
    corners = jnp.stack([step * index for step, index in zip(steps, jnp.indices(positions), strict=True)], -1)
    # XLA gathers with the positions first. Any other order would cost a copy of all patches.
    axes = tuple(range(1, x.ndim))
    numbers = jax.lax.GatherDimensionNumbers(tuple(len(positions) + axis for axis in (0, *axes)), (), axes)
    patch = (count, *window[:-1], window[-1] * channels)
    patches = jax.lax.gather(x, corners, numbers, patch, mode="promise_in_bounds")
    kernel = kernel.reshape(-1, outputs)
    return jnp.moveaxis((patches.reshape(-1, len(kernel)) @ kernel).reshape(*positions, count, outputs), -2, 0)


def with_own_convolutions(function: Callable[[], Tree]) -> Tree:
    """Calls the function with `convolve` in place of JAX's convolution, wherever the two are equivalent."""
    if not platforms.current().convolves_by_products or platforms.config.jax_disable_jit:
        return function()
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    result: Tree = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rewritten(program))())
    return result


def _rewritten(part: Any) -> Any:
    if not isinstance(part, Jaxpr | ClosedJaxpr):
        return part
    equations = list(map(_equation, part.eqns))
    if all(new is old for new, old in zip(equations, part.eqns, strict=True)):
        return part
    if isinstance(part, Jaxpr):
        return part.replace(eqns=equations)
    return part.replace(jaxpr=part.jaxpr.replace(eqns=equations))


def _equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name == "conv_general_dilated" and _is_plain(equation):
        operands = [each.aval for each in equation.invars]
        (call,) = jax.make_jaxpr(jax.jit(functools.partial(_general, equation.params)))(*operands).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    inner = {name: _rewritten(value) for name, value in equation.params.items()}
    is_same = all(inner[name] is value for name, value in equation.params.items())
    return equation if is_same else equation.replace(params=inner)


def _is_plain(convolution: JaxprEqn) -> bool:
    """Whether a convolution is in single precision, and neither grouped, dilated nor transposed."""
    options = convolution.params
    counts = (options["feature_group_count"], options["batch_group_count"])
    arrays: Any = [each.aval for each in (*convolution.invars, *convolution.outvars)]
    is_dense = {*counts, *options["lhs_dilation"], *options["rhs_dilation"]} == {1}
    return is_dense and all(each.dtype == jnp.float32 and each.size and each.ndim > 2 for each in arrays)


def _general(options: dict[str, Any], x: Array, kernel: Array) -> Array:
    """Convolves by a matrix product, with the axes and padding that JAX's operation was given."""
    (batch, channel, *size), (outputs, inputs, *window), result = options["dimension_numbers"]
    edges = [(0, 0, 0), *((before, after, 0) for before, after in options["padding"]), (0, 0, 0)]
    x = jax.lax.pad(x.transpose(batch, *size, channel), jnp.float32(0), edges)
    y = _by_product(x, kernel.transpose(*window, inputs, outputs), options["window_strides"])
    return jnp.moveaxis(y, range(y.ndim), (result[0], *result[2:], result[1]))
