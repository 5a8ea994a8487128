"""Gives a drafter its KV cache, and shows it each step."""

from dataclasses import dataclass

from torch import Tensor

from everyflop.core.speculation import SpeculationConfig
from everyflop.core.step import StepPlan
from everyflop.kernels.sampling.request_state import RequestState
from everyflop.layers.batch import Batch, LayerView
from everyflop.runner.buckets import Bucket, RowBucket
from everyflop.runner.inputs import StepInputs
from everyflop.runner.paged_model import PagedModel
from everyflop.speculation.drafter import Drafter


class Drafting:
    """`model` has the drafter's own pages, if it has any."""

    def __init__(self, drafter: Drafter, settings: SpeculationConfig, target: PagedModel) -> None:
        self.drafter, self.settings = drafter, settings
        self.model: PagedModel | None = None
        self.caches = [target.caches[index] for index in drafter.borrowed]
        self.views: list[LayerView] = []
        target.tap(drafter.taps)
        if drafter.decoder and drafter.borrowed:
            pairs = zip(drafter.decoder.spec.layers, drafter.borrowed, strict=True)
            self.views = [target.view(layer.mixer, index) for layer, index in pairs]
        elif drafter.decoder:
            self.model = PagedModel(drafter.decoder, target.capacity, memory=target.memory)
            self.caches, self.views = self.model.caches, self.model.views


@dataclass(frozen=True)
class ShownStep:
    """A `StepTokens` over the runner's buffers."""

    target: PagedModel
    views: list[LayerView]
    state: RequestState
    inputs: StepInputs
    bucket: Bucket
    rows: RowBucket | None
    plan: StepPlan | None

    @property
    def hidden(self) -> Tensor:
        return self.target.hidden[: self.bucket.size]

    @property
    def features(self) -> Tensor:
        return self.target.features[: self.bucket.size]

    def prepare(self) -> None:
        self.bucket.resolve(self.state)
        self.bucket.place()

    def batches(self, keep_states: bool = True) -> list[Batch]:
        return self.bucket.batches(self.views, self.plan, keep_states=keep_states)

    def at_rows(self, hidden: Tensor) -> Tensor:
        assert self.rows is not None
        return self.inputs.at_rows(hidden, self.rows)

    def next_tokens(self) -> Tensor:
        return self.bucket.next_tokens(self.state)
