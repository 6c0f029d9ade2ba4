"""Spaces, specs and experience, and the rules for each. No JAX, so that workers start quickly."""
