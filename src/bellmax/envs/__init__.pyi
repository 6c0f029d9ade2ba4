from .base import Envs
from .compiled.classic import CartPole, Pendulum
from .random import RandomEnv

__all__ = ["CartPole", "Envs", "Pendulum", "RandomEnv"]
