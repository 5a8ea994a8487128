"""Loads that are chosen from the results so far."""

from collections.abc import Callable
from math import sqrt

from msgspec.structs import replace

from everyflop.bench.results import Load, Run

Measure = Callable[[Load], Run]

MAX_SWEEP_CONCURRENCY = 4096
SATURATED_BELOW = 1.05
RATE_PRECISION = 1.05
MAX_DOUBLINGS = 12
MAX_HALVINGS = 4
SEARCH_DURATION_S = 20.0


def sweep_concurrency(measure: Measure, load: Load) -> None:
    """Double the concurrency from 1, up to the load's own, or else until throughput has twice failed to grow."""
    limit = load.max_concurrency or min(load.num_prompts or MAX_SWEEP_CONCURRENCY, MAX_SWEEP_CONCURRENCY)
    best, flat_steps = 0.0, 0
    for concurrency in sorted({min(2**power, limit) for power in range(limit.bit_length() + 1)}):
        throughput = measure(replace(load, max_concurrency=concurrency)).metrics["output_throughput"] or 0
        flat_steps = flat_steps + 1 if throughput < best * SATURATED_BELOW else 0
        best = max(best, throughput)
        if not throughput or (flat_steps == 2 and not load.max_concurrency):
            return


def find_max_rate(measure: Measure, load: Load, attainment: float) -> tuple[float | None, float | None]:
    """The highest rate tried at which `attainment` of the requests met the limits, and the lowest that missed.

    Each trial lasts a fixed time unless the load fixes the count: a queue needs time to show that it is growing.
    """
    rate = load.request_rate or 1.0
    lowest, highest = rate / 2**MAX_HALVINGS, rate * 2**MAX_DOUBLINGS
    met = missed = None
    while lowest <= rate <= highest:
        run = measure(replace(load, request_rate=rate, duration=load.duration or SEARCH_DURATION_S))
        if (run.metrics["share_within_limits"] or 0) >= attainment:
            met = rate
        else:
            missed = rate
        if met and missed and missed / met <= RATE_PRECISION:
            break
        rate = sqrt(met * missed) if met and missed else rate * 2 if met else rate / 2
    return met, missed
