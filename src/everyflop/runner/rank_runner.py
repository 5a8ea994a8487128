"""Runners in step. The leader's passes each call on, so every rank runs the same batch, whatever its clock says."""

import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyflop.core.image_steps import EncoderWork
from everyflop.core.ranks import LEADER
from everyflop.core.step import SamplingBatch, StepPlan, StepResult
from everyflop.distributed.world import World
from everyflop.lora.adapter import Adapter
from everyflop.lora.sharding import cut_adapter
from everyflop.models.sharding.share import Share
from everyflop.runner.buckets import Bucket
from everyflop.runner.drafting import Drafting
from everyflop.runner.paged_model import PagedModel
from everyflop.runner.results import PendingResult
from everyflop.runner.runner import ModelRunner
from everyflop.sampling.sampler import Sampler

# By module, the bytes of its two matrices, row by row.
PlainFactors = dict[str, tuple[np.ndarray, np.ndarray]]


class RankRunner(ModelRunner):
    """What every rank does. A follower's has no other caller than the leader's messages."""

    _resolves_tokens = False

    def __init__(
        self, model: PagedModel, sampler: Sampler | None, drafting: Drafting | None, share: Share, world: World
    ) -> None:
        super().__init__(model, sampler, drafting)
        self.world, self._share = world, share
        self._adapters: dict[str, Adapter] = {}

    def _before_forward(self, bucket: Bucket, plan: StepPlan) -> None:
        bucket.resolve(self.state)
        # Without this wait for the leader's last draw, a pipeline's stages work on successive steps at once.
        if plan.token_ids.min() < 0:
            resolved = bucket.resolved.contiguous()
            self.world.links.everyone.broadcast(resolved, LEADER)
            bucket.resolved.copy_(resolved)

    def place_share(self, key: str, lora_index: int, factors: PlainFactors | None, loaded: list[str]) -> None:
        """`factors` come only with an adapter's first placement. The share is kept while it is among the `loaded`."""
        if factors is not None:
            whole = {module: (self._tensor(down), self._tensor(up)) for module, (down, up) in factors.items()}
            self._adapters[key] = cut_adapter(Adapter(key, whole), self._share)
        self._adapters = {key: self._adapters[key] for key in loaded}
        super().place_adapter(self._adapters[key], lora_index)

    def follow(self) -> None:
        self.world.callable |= {"launch": self.launch, "sample": self.sample, "place_share": self.place_share}
        self.world.callable["encode"] = self.encode
        self.world.follow()

    def _tensor(self, octets: np.ndarray) -> Tensor:
        return torch.from_numpy(octets).view(self.model.hidden.dtype)


class LeadingRunner(RankRunner):
    """Call `lead` once every rank has warmed up. The followers end when this is collected."""

    def lead(self) -> None:
        self._sent: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()
        # NCCL cannot free a group while a graph refers to it.
        self.world.on_close += [self.graphs.clear]
        weakref.finalize(self, self.world.close)

    def launch(self, plan: StepPlan, batch: SamplingBatch) -> PendingResult:
        with self._together("launch", plan, replace(batch, state_writes=None)):
            return super().launch(plan, batch)

    def encode(self, work: list[EncoderWork]) -> None:
        with self._together("encode", work):
            super().encode(work)

    def sample(self) -> None:
        with self._together("sample"):
            super().sample()

    def wait(self, pending: PendingResult) -> StepResult:
        """Collectives that were aborted end as if they had worked, so a result counts only if no rank has failed."""
        result = super().wait(pending)
        self.world.check()
        return result

    def place_adapter(self, adapter: Adapter, lora_index: int) -> None:
        factors = None
        if adapter.key not in self._sent:
            factors = {module: (_octets(down), _octets(up)) for module, (down, up) in adapter.factors.items()}
        arguments = adapter.key, lora_index, factors, [*self._sent, adapter.key]
        with self._together("place_share", *arguments):
            self.place_share(*arguments)
            self._sent[adapter.key] = adapter

    @contextmanager
    def _together(self, name: str, *arguments: Any) -> Iterator[None]:
        with first_interrupt_deferred(), self.world.failing_together():
            self.world.tell(name, *arguments)
            yield


def _octets(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().view(torch.uint8).numpy()


@contextmanager
def first_interrupt_deferred() -> Iterator[None]:
    """Ctrl-C between two collectives would end the replica. So it waits for the call's end, unless it is repeated."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    deferred = []

    def defer(*arguments: Any) -> None:
        deferred.append(arguments)
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if deferred:
        usual(*deferred[0])
