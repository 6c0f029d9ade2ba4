"""Confidence intervals for a mean."""

import numpy as np


def interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns Student's 95% interval, mean ± t * s / sqrt(n), over the first axis. It needs two scores or more."""
    from scipy.special import stdtrit  # Importing it at the top would slow down every command.

    count = len(scores)
    mean = scores.mean(axis=0)
    margin = stdtrit(count - 1, 0.975) * scores.std(axis=0, ddof=1) / np.sqrt(count)
    return mean - margin, mean + margin


def bounded_interval(scores: np.ndarray, lowest: float, highest: float) -> tuple[float, float]:
    """Returns Gaffke's 95% interval for a mean, which allows for one more score at each of the two extremes.

    Each end is a quantile of the scores' mean under uniformly random weights (Gaffke 2005; Learned-Miller and Thomas
    2019). For scores of 0 and 1 that is the interval of Clopper and Pearson, and for many normal ones it is Student's.
    The quantile is that of the gamma distribution with the same three moments.
    """
    from scipy.special import gammaincinv

    def upper_end(values: np.ndarray) -> float:
        count, unit = len(values), np.ptp(values)
        if not unit:
            return float(values[0])
        deviations = (values - values.mean()) / unit
        variance = (deviations**2).mean() / (count + 1)
        skew = 2 * (deviations**3).mean() / ((count + 1) * (count + 2)) / variance**1.5
        skew = np.copysign(max(abs(skew), 1e-3), skew)
        shape = 4 / skew**2
        quantile = (gammaincinv(shape, 0.975 if skew > 0 else 0.025) - shape) * skew / 2
        return float(values.mean() + unit * np.sqrt(variance) * quantile)

    return -upper_end(-np.append(scores, lowest)), upper_end(np.append(scores, highest))
