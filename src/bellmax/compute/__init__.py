"""How Bellmax uses JAX. Importing any part of this package changes a few global settings of JAX."""

import jax

from bellmax.compute import platforms
from bellmax.data.experience import Rollout, TimeStep

platforms.set_up()
jax.tree_util.register_dataclass(TimeStep)
jax.tree_util.register_dataclass(Rollout)
