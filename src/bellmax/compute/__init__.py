"""How Bellmax uses JAX. Importing any part of this makes its few global settings."""

import jax

from bellmax.data.experience import Rollout, TimeStep

# On a CPU, handing a small program to another thread costs several times more than running it, and
# acting waits for every result anyway. JAX reads this once, on its first computation.
jax.config.update("jax_cpu_enable_async_dispatch", False)

jax.tree_util.register_dataclass(TimeStep)
jax.tree_util.register_dataclass(Rollout)
