"""The keys of an observation that describes each arm."""

__all__ = ["GLOBAL_FEATURE_KEY", "NUM_ACTIONS_FEATURE_KEY", "PER_ARM_FEATURE_KEY"]

GLOBAL_FEATURE_KEY = "global"
"""The context that all arms share."""
PER_ARM_FEATURE_KEY = "per_arm"
"""A row of features for each arm."""
NUM_ACTIONS_FEATURE_KEY = "num_actions"
"""How many of those rows are in use, counted from the first."""
