"""Reinforcement learning on JAX, for people who bring their own environment.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that workers and `bellmax --help`
never wait for JAX.
"""

import sys

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "jax" in sys.modules:  # Its settings must be made before its first computation, which may come next.
    import bellmax.compute  # noqa: F401
