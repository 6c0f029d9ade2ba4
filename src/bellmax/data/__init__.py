"""Spaces, specs and experience, and their checks. Nothing here imports JAX, so that workers start quickly."""
