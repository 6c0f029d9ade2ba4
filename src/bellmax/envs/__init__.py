"""The environments that come with Bellmax, and the batch that `make_envs` returns."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
