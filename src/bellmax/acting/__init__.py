"""Collecting experience with a policy, and scoring one."""
