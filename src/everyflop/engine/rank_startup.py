"""Starts a model that several ranks share. All take the leader's settings, and agree on the least capacity."""

import logging
import os
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import torch

from everyflop import __version__
from everyflop.core.config import EngineConfig
from everyflop.core.errors import EveryflopError
from everyflop.core.ranks import LEADER, Place, RankError, launched_rank
from everyflop.distributed.collectives import LinkError
from everyflop.distributed.devices import Seat, take_seat
from everyflop.distributed.processes import LINK_LOST_STATUS
from everyflop.distributed.world import World
from everyflop.engine.connectors import open_connector
from everyflop.engine.rank_weights import RankWeights
from everyflop.engine.startup import Started, Startup
from everyflop.hardware.device import memory_bytes
from everyflop.hardware.roofline import Ceilings
from everyflop.models.decoder import Decoder
from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.loading.loader import Loader
from everyflop.models.loading.modules import LayerOptions
from everyflop.models.loading.sharded.loader import RankLoader
from everyflop.models.sharding.share import held_spec, share_of, share_weight_bytes
from everyflop.models.spec import ModelSpec
from everyflop.runner.drafting import Drafting
from everyflop.runner.layout import choose_groups
from everyflop.runner.paged_model import PagedModel
from everyflop.runner.rank_runner import LeadingRunner, RankRunner
from everyflop.runner.sizing import Capacity, plan_capacity
from everyflop.sampling.sampler import Sampler
from everyflop.speculation.opening import DrafterChoice
from everyflop.support.progress import hide_progress

FOLLOWER_MODULE = "everyflop.engine.follower"
_AGREED = ("sequences", "step_tokens", "max_length", "pages", "states", "drafting_tokens")

log = logging.getLogger(__name__)


def start_ranks(config: EngineConfig) -> Started:
    """Under torchrun only the leader returns. The other processes follow it, and end when it does."""
    place = Place(LEADER, config.tensor_parallel_size, config.pipeline_parallel_size)
    if (rank := launched_rank(place.size)) not in (None, LEADER):
        follow_launched(config, rank)
    # Whatever is wrong with the settings is found before another process is started.
    startup = _RankStartup(config, place, _seat(config, place, local=rank is None))
    if config.enable_expert_parallel and not any(layer.experts for layer in startup.spec.layers):
        log.warning("--enable-expert-parallel has no effect: the model has no experts.")
    startup.ceilings()
    world = World.start(place, FOLLOWER_MODULE) if rank is None else World.join_launched(place)
    try:
        with world.failing_together():
            _share_settings(world, config)
            started = startup.run_in(world)
    except BaseException:
        world.close()
        raise
    assert isinstance(started.runner, LeadingRunner)
    started.runner.lead()
    return started


def follow_launched(config: EngineConfig, rank: int) -> NoReturn:
    follow(World.join_launched(Place(rank, config.tensor_parallel_size, config.pipeline_parallel_size)))


def follow(world: World) -> NoReturn:
    """The leader tells the user of whatever fails, so a local follower prints only what is our own fault."""
    hide_progress()
    logging.getLogger("everyflop").setLevel(logging.ERROR)
    status = 0
    try:
        load_and_follow(world)
    except (EveryflopError, OSError) as error:
        status = LINK_LOST_STATUS if isinstance(error.__cause__, LinkError) else 1
        if not world.local:
            print(f"error: {world.failure}", file=sys.stderr)
    except Exception:
        status = 1
        traceback.print_exc()
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # Tearing down NCCL can wait for ranks that are gone, and the system frees it all anyway.
    os._exit(status)


def load_and_follow(world: World) -> None:
    with world.failing_together():
        config = _share_settings(world, None)
        started = _RankStartup(config, world.place, _seat(config, world.place, world.local)).run_in(world)
        open_connector(config, started)
        RankWeights(config, started)
        assert isinstance(started.runner, RankRunner)
        started.runner.follow()


def _seat(config: EngineConfig, place: Place, local: bool) -> Seat:
    if local:
        return take_seat(config.device, place.rank, place.size)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return take_seat(config.device, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))


def _share_settings(world: World, config: EngineConfig | None) -> EngineConfig:
    own = f"everyflop {__version__} at tensor parallel size {world.place.tensor_size}"
    offers = world.exchange((own, config and replace(config, watermark_key=None)))
    if own != offers[LEADER][0]:
        raise RankError(f"It runs {own}, and rank {LEADER} runs {offers[LEADER][0]}.")
    return offers[LEADER][1]


class _RankStartup(Startup):
    """A drafter is not divided: the leader runs all of it."""

    _world: World

    def __init__(self, config: EngineConfig, place: Place, seat: Seat) -> None:
        super().__init__(
            replace(config, gpu_memory_utilization=config.gpu_memory_utilization / seat.sharers), seat.device
        )
        self._seat, self._share = seat, share_of(self.spec, place, config.enable_expert_parallel)
        self.samples = place.rank == LEADER
        self.layers = self._share.layers
        # gloo goes through the host, which a graph cannot do.
        self.graphs &= seat.nccl

    def run_in(self, world: World) -> Started:
        self._world, self._allocated_before = world, self._allocated()
        if len(set(world.exchange(repr(self.spec)))) > 1:
            raise RankError(f"The machines have different models at {self.config.model}.")
        if world.local and world.leads and self.device.type == "cpu":
            threads = torch.get_num_threads()
            torch.set_num_threads(max(1, threads // world.place.size))
            world.on_close.append(lambda: torch.set_num_threads(threads))
        free_before = memory_bytes(self.device)[0]
        world.connect(self._seat)
        if world.links.tensor:
            world.links.tensor.repeatable = self.config.deterministic
        self._link_bytes = free_before - memory_bytes(self.device)[0]
        started = self.run()

        cost, own = started.cost, started.ceilings
        dense, routed, devices = map(
            sum, zip(*world.exchange((cost.weight_bytes, cost.routed_bytes, 1 / self._seat.sharers)), strict=True)
        )
        fp8_rate = own.fp8_flops_per_second and own.fp8_flops_per_second * devices
        return replace(
            started,
            info=replace(started.info, device_name=f"{world.place.size} ranks on {started.info.device_name}"),
            cost=replace(cost, spec=self.spec, weight_bytes=dense, routed_bytes=routed),
            ceilings=Ceilings(own.bytes_per_second * devices, own.flops_per_second * devices, fp8_rate),
        )

    def weight_bytes(self) -> float:
        return share_weight_bytes(self._share, self.quantization, self.dtype.itemsize)

    def held_spec(self) -> ModelSpec:
        return held_spec(self._share)

    def ceilings(self) -> Ceilings:
        """Only the leader reports a roofline."""
        return super().ceilings() if self._share.place.rank == LEADER else Ceilings(0.0, 0.0)

    def loader(self, checkpoint: Checkpoint) -> Loader:
        settings = self.dtype, self.max_length, self.quantization, self._world.check, LayerOptions.of(self.config)
        return RankLoader(self._share, self._world.links, checkpoint, *settings)

    def whole_ends(self, decoder: Decoder, checkpoint: Checkpoint) -> Decoder:
        options = LayerOptions(fp8_head=self.config.lm_head_dtype == "fp8")
        loader = Loader(self.spec, checkpoint, self.dtype, self.max_length, self.quantization, options)
        embedding = loader.embedding()
        return Decoder(self.spec, embedding, (), decoder.final_norm, loader.head(embedding), decoder.embedding_scale)

    def capacity(self, loaded_bytes: int, drafter: DrafterChoice | None) -> Capacity:
        config, share, world = self.config, self._share, self._world
        draft, needs = (drafter.paged, drafter.needs) if drafter else (None, None)
        # What a shared card has lost may have gone to another rank.
        alone = self._seat.sharers == 1
        loaded_bytes = loaded_bytes + self._link_bytes if alone else self._allocated() - self._allocated_before
        groups = world.exchange(choose_groups([self.spec, draft] if draft else [self.spec], self.max_length))[LEADER]
        own = plan_capacity(config, share.spec, self.device, self.dtype, loaded_bytes, needs, share.layers, groups)
        offers = world.exchange({name: getattr(own, name) for name in _AGREED})
        return replace(own, **{name: min(offer[name] for offer in offers) for name in _AGREED})

    def runner(self, model: PagedModel, sampler: Sampler | None, drafting: Drafting | None) -> RankRunner:
        kind = LeadingRunner if self._world.leads else RankRunner
        return kind(model, sampler, drafting, self._share, self._world)

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0
