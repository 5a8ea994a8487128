"""From a configuration to a warm runner: fetch, load, size, compile."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.core.request import EngineInfo
from everyflop.engine.offloading import announce, choose_placement
from everyflop.engine.vision_startup import choose_vision, embedding_runner, load_images, tower_workspace
from everyflop.hardware.ceilings import measure_ceilings
from everyflop.hardware.chip import chip_of
from everyflop.hardware.device import choose_device, device_name
from everyflop.hardware.roofline import Ceilings
from everyflop.kernels.sampling.request_state import RequestState
from everyflop.kernels.validation.first_start import choose_safe_kernels
from everyflop.models.cache_types import cache_element_bytes, check_nvfp4_cache
from everyflop.models.config import read_spec
from everyflop.models.cost import ModelCost
from everyflop.models.decoder import Decoder, decoder_cost
from everyflop.models.kernel_use import kernel_uses
from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.loading.hub import model_folder
from everyflop.models.loading.in_place import Reloader
from everyflop.models.loading.loader import Loader, load_checked
from everyflop.models.loading.modules import LayerOptions
from everyflop.models.loading.offload import Offloader
from everyflop.models.loading.opening import open_checkpoint
from everyflop.models.loading.tokenizer_files import has_tokenizer, read_tokenizer
from everyflop.models.placement import Sizes
from everyflop.models.quantization import choose_quantization, movable_bytes, weight_bytes
from everyflop.models.spec import ModelSpec
from everyflop.runner.drafting import Drafting
from everyflop.runner.overlap import open_halves
from everyflop.runner.paged_model import PagedModel
from everyflop.runner.runner import ModelRunner
from everyflop.runner.sizing import (
    Capacity,
    check_weights_fit,
    choose_dtype,
    choose_max_length,
    plan_capacity,
    state_layout,
)
from everyflop.runner.sleep import sleep_memory
from everyflop.runner.warmup import warm_up
from everyflop.sampling.sampler import Sampler
from everyflop.speculation.drafter import Drafter
from everyflop.speculation.opening import DrafterChoice, choose_drafter, would_use_own_head

_measured: dict[tuple[torch.device, torch.dtype], Ceilings] = {}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    runner: ModelRunner
    info: EngineInfo
    cost: ModelCost
    ceilings: Ceilings
    # Of the runner's models.
    folders: list[Path]
    reloader: Reloader | None = None


def start(config: EngineConfig) -> Started:
    return Startup(config, choose_device(config.device)).run()


class Startup:
    """The steps for a model that one process holds whole. Where ranks share it, each overrides some."""

    # Whether this process draws tokens and drafts.
    samples = True

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        # The config comes first, so that a model which cannot run is refused before its weights are downloaded.
        self.spec = spec = read_spec(folder := model_folder(config, weights=False), config)
        self.vision = choose_vision(config, folder, spec)
        # Those that this process holds.
        self.layers = range(len(spec.layers))
        self.dtype = choose_dtype(config, spec, device)
        self.max_length = choose_max_length(config, spec)
        self.dummy = config.load_format == "dummy"
        self.quantization = quantization = choose_quantization(config.quantization, spec, self.dummy)
        self.graphs = device.type == "cuda" and not config.enforce_eager
        if device.type == "cuda":
            uses = kernel_uses(config, spec, quantization, chip_of(device).has_fp8) | (
                {"encoder"} if self.vision else set()
            )
            self.graphs &= choose_safe_kernels(device, uses).allows_graphs

    def run(self) -> Started:
        config, device, spec = self.config, self.device, self.spec
        if config.kv_cache_dtype == "nvfp4":
            check_nvfp4_cache(spec)
        if self.samples and self.quantization and (line := self.quantization.expansion(self.dtype.itemsize)):
            log.warning(line)
        placement = choose_placement(config, self._sizes(), device)
        check_weights_fit(self.weight_bytes() - (placement.moved_bytes if placement else 0), config, device)
        choice = choose_drafter(config, spec, model_folder(config, weights=False)) if self.samples else None
        folder = model_folder(config)
        try:
            ceilings = self.ceilings()
            held_before = _held_bytes(device)
            checkpoint = open_checkpoint(folder, spec, device, config.load_format, config.config_format)
            loader, offloader = self.loader(checkpoint), Offloader(placement, device) if placement else None
            if offloader:
                loader.place = offloader.place
            decoder = load_checked(loader)
            held_with_decoder = _held_bytes(device)
            drafter = self._drafter(choice, folder, checkpoint, decoder) if choice else None
            if device.type == "cuda" and not placement and would_use_own_head(config, spec, checkpoint):
                choice, drafter = self._own_head(folder, checkpoint, decoder)
            images = load_images(config, self.vision, spec, checkpoint, self.dtype, self.layers.start)
            given = None if images else embedding_runner(config, spec, self.dtype, device, self.layers.start)
            workspace = tower_workspace(images, self.max_length) if images else None
            if offloader:
                decoder = offloader.finish(decoder, _held_bytes(device) - held_with_decoder)
            capacity = self.capacity(_held_bytes(device) - held_before, choice)
            del workspace
            tower = images.tower if images else None
            memory = sleep_memory(decoder, drafter, tower) if config.enable_sleep_mode else None
            model = PagedModel(decoder, capacity, config.deterministic, self.layers, memory)
            drafting = Drafting(drafter, choice.settings, model) if choice and drafter else None
            runner = self.runner(model, self._sampler(capacity), drafting)
            runner.images = images or given
            if self.graphs and not drafting and config.tensor_parallel_size == config.pipeline_parallel_size == 1:
                runner.halves = open_halves(model, runner.page_tables[0], ceilings)
            if device.type == "cuda":
                warm_up(runner, self.graphs)
        except torch.OutOfMemoryError as error:
            raise ModelError(
                f"{device_name(device)} ran out of memory while starting. "
                "Lower --gpu-memory-utilization or --max-num-seqs."
            ) from error

        if placement and ceilings.bytes_per_second:
            announce(placement, device, ceilings.bytes_per_second)
        info = EngineInfo(
            model_folder=str(folder),
            device_name=device_name(device),
            dtype=str(self.dtype).removeprefix("torch."),
            vocab_size=spec.vocab_size,
            max_model_len=capacity.max_length,
            max_num_seqs=capacity.sequences,
            page_size=capacity.page_size,
            num_pages=capacity.pages,
            eos_token_ids=_end_tokens(spec, folder, config.tokenizer_mode),
            cuda_graphs=self.graphs,
            tokenizer_mode=config.tokenizer_mode,
            logprobs_mode=config.logprobs_mode,
            takes_images=images is not None,
            embedding_width=spec.hidden_size * config.enable_prompt_embeds,
        )
        cost = decoder_cost(decoder, self.quantization, capacity.kv_element_bytes)
        folders = [folder, choice.folder(config, folder)] if choice and choice.paged else [folder]
        reloader = Reloader(loader, decoder, self.layers, tower) if config.changes_weights else None
        return Started(runner, info, cost, ceilings, folders, reloader)

    def weight_bytes(self) -> float:
        total = weight_bytes(self.spec, self.quantization, self.dtype.itemsize)
        # An FP8 head is a copy of a tied embedding. Any other is in place of the stored one, which is loaded first.
        return total + self.spec.head_parameters * (self.config.lm_head_dtype == "fp8" and self.spec.tied_head)

    def held_spec(self) -> ModelSpec:
        return self.spec

    def ceilings(self) -> Ceilings:
        if (self.device, self.dtype) not in _measured:
            _measured[self.device, self.dtype] = measure_ceilings(self.device, self.dtype)
        return _measured[self.device, self.dtype]

    def loader(self, checkpoint: Checkpoint) -> Loader:
        options = LayerOptions.of(self.config)
        return Loader(self.spec, checkpoint, self.dtype, self.max_length, self.quantization, options)

    def whole_ends(self, decoder: Decoder, checkpoint: Checkpoint) -> Decoder:
        """The model with all of its embedding and head, which a drafter shares."""
        return decoder.with_whole_embedding()

    def capacity(self, loaded_bytes: int, drafter: DrafterChoice | None) -> Capacity:
        needs = drafter.needs if drafter else None
        return plan_capacity(self.config, self.spec, self.device, self.dtype, loaded_bytes, needs)

    def runner(self, model: PagedModel, sampler: Sampler | None, drafting: Drafting | None) -> ModelRunner:
        return ModelRunner(model, sampler, drafting)

    def _sizes(self) -> Sizes:
        spec, element_bytes = self.held_spec(), self.dtype.itemsize
        movable = movable_bytes(spec, self.quantization, element_bytes)
        kv_element_bytes = cache_element_bytes(self.config.kv_cache_dtype, element_bytes)
        return Sizes.of(spec, self.weight_bytes(), movable, self.config.max_model_len, kv_element_bytes)

    def _sampler(self, capacity: Capacity) -> Sampler | None:
        if not self.samples:
            return None
        layout = state_layout(self.config, self.spec, capacity.max_length)
        state = RequestState.zeros(capacity.sequences, layout, self.device)
        return Sampler(
            state, self.spec.vocab_size, capacity.logit_rows, self.config.watermark_key, self.config.logprobs_mode
        )

    def _drafter(self, choice: DrafterChoice, folder: Path, checkpoint: Checkpoint, decoder: Decoder) -> Drafter:
        own_folder = choice.folder(self.config, folder)
        return choice.load(
            self.config, own_folder, lambda: self.whole_ends(decoder, checkpoint), decoder, self.max_length
        )

    def _own_head(
        self, folder: Path, checkpoint: Checkpoint, decoder: Decoder
    ) -> tuple[DrafterChoice | None, Drafter | None]:
        """Nobody asked for it, so the model runs without one that will not load."""
        plain, self.config = self.config, replace(self.config, speculative_config={"method": "mtp"})
        if not self.samples:
            return None, None
        try:
            choice = choose_drafter(self.config, self.spec, folder)
            return choice, self._drafter(choice, folder, checkpoint, decoder) if choice else None
        except (ModelError, torch.OutOfMemoryError) as error:
            log.warning(f"The model runs without its prediction head: {str(error).splitlines()[0]}")
            self.config = plain
            return None, None


def _held_bytes(device: torch.device) -> int:
    """By this process alone: the card's free memory also moves with what others do."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def _end_tokens(spec: ModelSpec, folder: Path, tokenizer_mode: str) -> tuple[int, ...]:
    """Many chat models name their end-of-turn token only in the tokenizer's files. A GGUF file's spec has them."""
    own = read_tokenizer(folder, tokenizer_mode).end_token_ids if folder.is_dir() and has_tokenizer(folder) else ()
    return tuple(sorted({*spec.eos_token_ids, *(token for token in own if token < spec.vocab_size)}))
