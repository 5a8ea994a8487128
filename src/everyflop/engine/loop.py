"""The step loop. It sees token ids only, and reaches the device only through a `Runner`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from everyflop.core.image_steps import EncoderWork
from everyflop.core.limits import Limits
from everyflop.core.request import EngineInfo, Finish, Request, StepOutput
from everyflop.core.speculation import SpeculationConfig
from everyflop.core.step import Ints, SamplingBatch, StepPlan, StepResult
from everyflop.kv_cache.connectors.connector import KVConnector
from everyflop.lora.library import AdapterLibrary
from everyflop.sampling.batches import SamplingBatches
from everyflop.sampling.filters import TokenMasks
from everyflop.sampling.settings import SettingsWriter
from everyflop.scheduler.commit import NOT_FINITE, Committer
from everyflop.scheduler.scheduler import Scheduler
from everyflop.speculation.policy import DraftPolicy
from everyflop.support.ranges import named_range


class Runner(Protocol):
    def launch(self, plan: StepPlan, batch: SamplingBatch) -> Any: ...

    def encode(self, work: list[EncoderWork]) -> None: ...

    def mask_buffer(self, count: int) -> np.ndarray: ...

    def read_drafts(self) -> Ints: ...

    def sample(self) -> None: ...

    def wait(self, pending: Any) -> StepResult: ...


class _Launched(NamedTuple):
    plan: StepPlan
    batch: SamplingBatch
    pending: Any


class StepLoop:
    """With `overlap`, a step is launched before the one before it is read. `on_launch` hears of each plan."""

    def __init__(
        self,
        runner: Runner,
        limits: Limits,
        info: EngineInfo,
        settings: SettingsWriter,
        adapters: AdapterLibrary,
        *,
        overlap: bool,
        speculation: SpeculationConfig | None = None,
        connector: KVConnector | None = None,
        on_launch: Callable[[StepPlan], None] = lambda plan: None,
    ) -> None:
        self.scheduler = scheduler = Scheduler(limits, connector)
        self._runner, self._adapters, self._overlap, self._on_launch = runner, adapters, overlap, on_launch
        self._sampling = SamplingBatches(scheduler.table, settings, TokenMasks(info))
        self._committer = Committer(scheduler, info.vocab_size, info.eos_token_ids)
        self.draft_policy = DraftPolicy(speculation, limits) if speculation else None
        self._refused = scheduler.cache.refused
        self._in_flight: _Launched | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.sequences) or self._in_flight is not None

    def step(self) -> StepOutput:
        """Launch a step, and return the tokens of the one before. Without overlap, return its own."""
        launched = self._launch()
        finished, self._in_flight = self._in_flight, launched
        output = self._update(finished) if finished else StepOutput()
        if launched and launched.batch.masked_rows is not None:
            # A mask is the one thing that needs the last token on the host. The forward pass runs meanwhile.
            self._send_masks(launched.plan, launched.batch.masked_rows)
        if launched and not self._overlap:
            self._in_flight = None
            output = self._update(launched)
        if self._refused:
            self._fail_refused(output)
        return output

    def drain(self) -> StepOutput:
        """Read the step in flight, and launch none."""
        finished, self._in_flight = self._in_flight, None
        return self._update(finished) if finished else StepOutput()

    def add(self, request: Request) -> None:
        self._adapters.check(request.adapter)
        self.scheduler.add(request)
        self._adapters.hold(request.adapter)
        self._committer.watch(request, 1)
        try:
            self._sampling.start(request)
        except BaseException:
            self.abort(request.id)
            raise

    def abort(self, request_id: int) -> None:
        if (sequence := self.scheduler.sequences.get(request_id)) is not None:
            self.scheduler.remove(request_id)
            self._sampling.release(request_id)
            self._committer.watch(sequence.request, -1)
            self._adapters.release(sequence.request.adapter)

    def audit(self) -> None:
        """Raise unless every page, index and piece of request state is accounted for."""
        self.scheduler.audit()
        if self._sampling.request_ids - self.scheduler.sequences.keys():
            raise RuntimeError("Sampling state outlived its request.")

    def _launch(self) -> _Launched | None:
        scheduler, policy = self.scheduler, self.draft_policy
        with named_range("schedule"):
            plan = scheduler.schedule(policy)
            if scheduler.encoder_work:
                self._adapters.place(scheduler.adapters.take_placements())
                self._runner.encode(scheduler.encoder_work)
            if plan is None:
                return None
            for sequence in scheduler.seated:
                self._sampling.seat(sequence)
            batch = self._sampling.batch_for(plan, scheduler.seated)
        with named_range("launch"):
            self._adapters.place(scheduler.adapters.take_placements())
            pending = self._runner.launch(plan, batch)
        if policy:
            policy.launched(plan, scheduler.seated)
        self._on_launch(plan)
        return _Launched(plan, batch, pending)

    def _fail_refused(self, output: StepOutput) -> None:
        for request_id, cause in list(self._refused.items()):
            output.finished[request_id] = Finish("error", error=cause)
            self.abort(request_id)

    def _send_masks(self, plan: StepPlan, rows: Ints) -> None:
        with named_range("masks"):
            self._sampling.fill_masks(plan, rows, self._runner.mask_buffer(len(rows)), self._runner.read_drafts)
            self._runner.sample()

    def _update(self, launched: _Launched) -> StepOutput:
        plan, output = launched.plan, StepOutput()
        with named_range("wait"):
            result = self._runner.wait(launched.pending)
        with named_range("update"):
            rows = self._committer.commit(plan, result.token_ids, output)
            self._sampling.update(plan, launched.batch, result, rows, output)
            if self.draft_policy:
                self.draft_policy.update(plan, result)
            for request_id in output.finished:
                self.abort(request_id)
            if output.finished and any(finish.error == NOT_FINITE for finish in output.finished.values()):
                # Within a step, a NaN also reaches the earlier tokens, whose pages another prompt could share.
                self.scheduler.cache.forget_prefixes()
        return output
