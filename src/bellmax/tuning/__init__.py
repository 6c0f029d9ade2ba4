"""Searches with Optuna for settings that beat the defaults."""
