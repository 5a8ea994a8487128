"""A model on its device, with a step loop over it."""

import weakref
from dataclasses import replace
from os import PathLike
from pathlib import Path

from everyflop.core.config import EngineConfig
from everyflop.core.errors import UnavailableError
from everyflop.core.limits import Limits
from everyflop.core.request import EngineStats, Request, StepOutput
from everyflop.engine.connectors import open_connector
from everyflop.engine.control import Control
from everyflop.engine.control_commands import AnyControl, ControlState
from everyflop.engine.loop import StepLoop
from everyflop.engine.profiler import Profiler
from everyflop.engine.rank_startup import start_ranks
from everyflop.engine.startup import start
from everyflop.engine.step_meter import StepMeter
from everyflop.kv_cache.connectors.connector import PeerConnector
from everyflop.kv_cache.page_tables import CacheListener
from everyflop.lora.library import AdapterLibrary
from everyflop.runner.rank_runner import RankRunner
from everyflop.runner.sizing import drafter_history
from everyflop.sampling.settings import SettingsWriter


class Engine:
    """Not safe to call from two threads at once."""

    def __init__(self, config: EngineConfig) -> None:
        started = (start if config.tensor_parallel_size == config.pipeline_parallel_size == 1 else start_ranks)(config)
        self.config = config
        self.runner, self.info, self.cost, self.ceilings = started.runner, started.info, started.cost, started.ceilings
        self.profiler = Profiler(config.profiler_config)
        self.connector = open_connector(config, started)
        if isinstance(self.connector, PeerConnector):
            self.info = replace(self.info, kv_transfer=self.connector.info)
        self._world = self.runner.world if isinstance(self.runner, RankRunner) else None
        vision = self.runner.images.spec if self.runner.images else None
        self._adapters = AdapterLibrary(
            config, self.cost.spec, self.runner.model.hidden.dtype, self.runner.place_adapter, vision
        )
        self._settings = SettingsWriter(self.info, self.runner.state.layout, drafter_history(config), config.seed)
        self._meter = StepMeter(self.cost, self.ceilings)
        self._listener: CacheListener | None = None
        self.control = Control(config, started)
        self._halted = False
        self._start_loop()

    @property
    def has_work(self) -> bool:
        return self.loop.has_work and not self._halted

    @property
    def failure(self) -> str | None:
        """Why no step can run any more, if one of several ranks has failed. Any thread may read it."""
        return self._world.failure if self._world else None

    def listen(self, listener: CacheListener) -> None:
        """Tell `listener` of each change to the prefix cache. Call it before the first request."""
        self._listener = self.loop.scheduler.cache.pages.listener = listener
        listener.cleared()

    def add(self, request: Request) -> None:
        self.info.check(request)
        self.loop.add(request)

    def abort(self, request_id: int) -> None:
        self.loop.abort(request_id)

    def load_adapter(self, path: str | PathLike[str]) -> str:
        """Read a PEFT adapter into host memory, and return its key for `Request.adapter`."""
        return self._adapters.load(Path(path))

    def unload_adapter(self, key: str) -> None:
        """Undo one `load_adapter`. Requests that use it still finish."""
        self._adapters.release(key)

    def step(self) -> StepOutput:
        """If it is interrupted, by Ctrl-C for one, every request is dropped and the engine is left empty and usable."""
        if self._halted:
            raise UnavailableError(self.control.state.refusal())
        try:
            return self.loop.step()
        except BaseException:
            # Pages count as written once they are planned, so after half a step none can be trusted.
            for sequence in self.loop.scheduler.sequences.values():
                self._adapters.release(sequence.request.adapter)
            if self.connector:
                # What lasts got there only from steps that were launched whole.
                self.connector.clear(lasting=False)
            self._close_cache.detach()
            self._start_loop()
            raise

    def take_back_pages(self) -> bool:
        """Free the pages of leases that have ended, as each step does. True if some leases remain."""
        if lender := self.loop.scheduler.cache.lender:
            lender.take_back()
        return bool(lender and lender.holds_pages)

    def stats(self) -> EngineStats:
        scheduler, pool, policy = self.loop.scheduler, self.loop.scheduler.cache.pool, self.loop.draft_policy
        return EngineStats(
            running=len(scheduler.sequences) - len(scheduler.waiting),
            waiting=len(scheduler.waiting),
            free_pages=pool.free_count,
            cached_pages=pool.cached_count,
            held_pages=pool.size - pool.available,
            steps=self._meter.steps,
            preemptions=scheduler.preemptions,
            prefix_query_tokens=scheduler.prefix_query_tokens,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            encoded_images=scheduler.images.encoded if scheduler.images else 0,
            roofline_seconds=self._meter.roofline_seconds,
            accepted_by_position=policy.accepted_by_position.tolist() if policy else [],
            **(policy.counts if policy else {}),
            **(self.connector.counts() if self.connector else {}),
        )

    def reset_prefix_cache(self) -> None:
        """Offloaded pages go too, those on the disk included, and so do images' embeddings."""
        if images := self.loop.scheduler.images:
            images.forget()
        self.loop.scheduler.cache.forget_prefixes()

    def run_control(self, command: AnyControl) -> ControlState:
        """Pause, sleep, or change the weights. With requests under way, first take their tokens from `loop.drain`."""
        self.loop.drain()
        try:
            self.control.run(command, self.loop.scheduler)
        finally:
            self._halted = self.control.state.halted
        return self.control.state

    def close(self) -> None:
        """Write the prefix cache to `kv_offload_dir`, and end the other ranks. Collection and a clean exit do too."""
        self._close_cache()
        self.connector = None
        if self._world:
            self._world.close()

    def audit(self) -> None:
        self.loop.audit()

    def _start_loop(self) -> None:
        config, capacity = self.config, self.runner.capacity
        # On a CPU nothing runs while the host plans, so overlap would only delay each token.
        overlap = self.runner.device.type == "cuda" if config.async_scheduling is None else config.async_scheduling
        speculation = self.runner.drafting.settings if self.runner.drafting else None
        limits = Limits(
            sequences=capacity.sequences,
            step_tokens=capacity.step_tokens,
            max_length=capacity.max_length,
            pages=capacity.pages,
            page_size=capacity.page_size,
            prefix_caching=config.keys_pages,
            private_prefixes=config.keys_pages and not config.enable_prefix_caching,
            rope_switch=self.cost.spec.rope_switch,
            adapters=capacity.adapters,
            groups=capacity.groups,
            states=capacity.states,
            # Drafts are on the device, so a step that has them waits for the one before in any case.
            take_turns=config.pipeline_parallel_size > 1 and overlap and speculation is None,
            drafting_tokens=capacity.drafting_tokens,
            looks_ahead=bool(self.runner.drafter and self.runner.drafter.by_sequence),
            by_priority=config.scheduling_policy == "priority",
            images=self.runner.images.limits if self.runner.images else None,
            overlap=self.runner.halves.costs if self.runner.halves else None,
        )
        self.loop = StepLoop(
            self.runner,
            limits,
            self.info,
            self._settings,
            self._adapters,
            overlap=overlap,
            speculation=speculation,
            connector=self.connector,
            on_launch=self._meter.count,
        )
        self.loop.scheduler.cache.pages.follow_weights(bytes.fromhex(self.control.state.fingerprint))
        self._close_cache = weakref.finalize(self, self.loop.scheduler.cache.close)
        if self._listener is not None:
            self.listen(self._listener)
