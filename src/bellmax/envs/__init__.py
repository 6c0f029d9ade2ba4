"""Environments that come with Bellmax."""

from typing import TYPE_CHECKING

from bellmax.lazy import lazy_names

if TYPE_CHECKING:
    from bellmax.envs.compiled.classic import CartPole, Pendulum
    from bellmax.envs.random import RandomEnv

__all__ = ["CartPole", "Pendulum", "RandomEnv"]
__getattr__ = lazy_names(__name__, {"compiled.classic": "CartPole Pendulum", "random": "RandomEnv"})
