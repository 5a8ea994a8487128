"""Student's t, for the few repeats that a benchmark can afford."""

from collections.abc import Sequence
from functools import cache
from math import atan, cos, pi, sin, sqrt
from statistics import fmean, stdev


def t_cdf(t: float, degrees: int) -> float:
    """The finite series for whole degrees of freedom (Abramowitz and Stegun, 26.7.3 and 26.7.4)."""
    angle = atan(t / sqrt(degrees))
    odd = degrees % 2
    term, series = cos(angle) ** odd, 0.0
    for power in range(odd, degrees - 1, 2):
        series += term
        term *= cos(angle) ** 2 * (power + 1) / (power + 2)
    central = 2 / pi * (angle + sin(angle) * series) if odd else sin(angle) * series
    return (1 + central) / 2


@cache
def t_quantile(probability: float, degrees: int) -> float:
    """The t below which `probability`, at least a half, of the distribution lies."""
    low, high = 0.0, 1e9
    while high - low > 1e-9 * max(high, 1):
        middle = (low + high) / 2
        low, high = (middle, high) if t_cdf(middle, degrees) < probability else (low, middle)
    return high


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% interval for the mean of two or more repeats."""
    margin = t_quantile(0.975, len(values) - 1) * stdev(values) / sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin
