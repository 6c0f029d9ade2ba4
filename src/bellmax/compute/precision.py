"""Bellmax computes in 32 bits, also in a program that has turned on `jax_enable_x64` for its own code."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_32_bits(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a pure function that runs no environment code, so that states and files are the same in either mode."""

    @functools.wraps(function)
    def narrowed(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with jax.enable_x64(False):
            return function(*arguments, **options)

    return narrowed
