"""Collecting experience with a policy."""
