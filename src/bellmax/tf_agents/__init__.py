"""What an environment written for TF-Agents imports. With these three modules it runs without TensorFlow."""

from bellmax.tf_agents import array_spec, py_environment, time_step

__all__ = ["array_spec", "py_environment", "time_step"]
