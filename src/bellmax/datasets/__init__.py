"""Logged experience, as Minari datasets."""
