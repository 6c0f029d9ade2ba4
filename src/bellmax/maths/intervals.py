"""Confidence intervals for a mean over seeds."""

import numpy as np


def interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns Student's 95% interval, mean ± t * s / sqrt(n), over the first axis. It needs two scores or more."""
    from scipy.special import stdtrit  # Importing it at the top would slow down every command.

    count = len(scores)
    mean = scores.mean(axis=0)
    margin = stdtrit(count - 1, 0.975) * scores.std(axis=0, ddof=1) / np.sqrt(count)
    return mean - margin, mean + margin
