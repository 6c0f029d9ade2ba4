"""What an environment written for TF-Agents imports. With these modules it runs without TensorFlow."""

from bellmax.tf_agents import (
    array_spec,
    bandit_py_environment,
    bandit_spec_utils,
    py_environment,
    random_py_environment,
    time_step,
    utils,
    wrappers,
)

__all__ = [
    "array_spec",
    "bandit_py_environment",
    "bandit_spec_utils",
    "py_environment",
    "random_py_environment",
    "time_step",
    "utils",
    "wrappers",
]
