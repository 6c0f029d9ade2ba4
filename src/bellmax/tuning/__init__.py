"""Searching for settings that beat the stock ones, on Optuna."""
