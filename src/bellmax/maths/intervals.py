"""How sure a mean over seeds is."""

import numpy as np

RESAMPLES = 10_000


def interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile bootstrap interval of the mean over the first axis."""
    shares = np.random.default_rng(0).multinomial(len(scores), np.full(len(scores), 1 / len(scores)), RESAMPLES)
    low, high = np.percentile(shares @ scores / len(scores), [2.5, 97.5], axis=0)
    return low, high
