"""How sure a mean over seeds is."""

import numpy as np


def interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Student's 95% interval of the mean over the first axis, mean ± t * s / sqrt(n). It takes two scores or more."""
    from scipy.special import stdtrit  # Here, since every command would wait for it.

    count = len(scores)
    mean = scores.mean(axis=0)
    margin = stdtrit(count - 1, 0.975) * scores.std(axis=0, ddof=1) / np.sqrt(count)
    return mean - margin, mean + margin
