"""Games of several players. The modules that a worker runs load no JAX."""
