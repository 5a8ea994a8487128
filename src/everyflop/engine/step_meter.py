"""Counts steps, and the least time that they could have taken on this device."""

from everyflop.core.step import StepPlan
from everyflop.hardware.roofline import Ceilings
from everyflop.models.cost import ModelCost


class StepMeter:
    def __init__(self, cost: ModelCost, ceilings: Ceilings) -> None:
        self._cost, self._ceilings = cost, ceilings
        self.steps = 0
        self.roofline_seconds = 0.0

    def count(self, plan: StepPlan) -> None:
        self.steps += 1
        shared_keys = int((shared.sizes - 1) @ (shared.ends - shared.begins)) if (shared := plan.shared) else 0
        work = self._cost.step(plan.first_positions, plan.counts, len(plan.row_tokens), shared_keys)
        self.roofline_seconds += work.seconds(self._ceilings)
