"""Scoring a policy, and judging a run by its log."""
