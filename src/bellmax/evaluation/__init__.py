"""Scores policies, and judges runs by their logs."""
