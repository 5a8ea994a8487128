"""Sizes the batch and the KV cache from the device's memory."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod

import torch

from everyflop.core.config import DTYPE_NAMES, EngineConfig
from everyflop.core.device_state import StateLayout
from everyflop.core.errors import ModelError
from everyflop.core.groups import LayerGroups
from everyflop.hardware.chip import chip_of
from everyflop.hardware.device import memory_bytes
from everyflop.kernels.attention.tiles import MAX_GRAPH_TOKENS
from everyflop.models.cache_types import NVFP4_BYTES, check_nvfp4_cache
from everyflop.models.draft_specs import DrafterNeeds
from everyflop.models.parameters import activation_values
from everyflop.models.placement import GIB, default_batch
from everyflop.models.spec import ModelSpec
from everyflop.runner.layout import choose_groups, lay_out
from everyflop.sampling.logprobs import SCORE_ROWS

# Loaded kernels, cuBLAS workspaces, graphs, attention's workspace, and what the allocator loses to rounding.
GPU_OVERHEAD_BYTES = GIB + GIB // 4
CPU_CACHE_BYTES, CPU_STATE_ENTRIES = 2 * GIB, 16
# Of the cache's memory, what recurrent state takes by itself, and at most to give the sequences that a user asks for.
STATE_SHARE, LARGEST_STATE_SHARE = 0.5, 0.8
SNAPSHOTS_A_SEQUENCE, EXTRA_SNAPSHOTS = 3, 8
# A GPU page holds a whole block of the decode kernel, which then needs one page number for it.
GPU_PAGE_SIZE, CPU_PAGE_SIZE = 32, 16
# KV slots and page-table indices are int32.
MAX_INDEX = 2**31 - 1
# Beyond one draft for every sequence.
SPARE_DRAFT_TOKENS = 128
# An NVFP4 cache is plain bytes.
NVFP4 = torch.uint8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    sequences: int
    step_tokens: int
    max_length: int
    pages: int
    page_size: int
    kv_dtype: torch.dtype
    adapters: int = 0
    groups: LayerGroups = field(default_factory=LayerGroups)
    # Entries of recurrent state.
    states: int = 0
    # With speculation, a step that has drafts may have this many tokens, each with a row of logits.
    drafting_tokens: int = 0

    @property
    def logit_rows(self) -> int:
        return max(self.sequences, self.drafting_tokens)

    @property
    def kv_element_bytes(self) -> float:
        return _element_bytes(self.kv_dtype)


def choose_dtype(config: EngineConfig, spec: ModelSpec, device: torch.device) -> torch.dtype:
    """Most CPUs have no fast 16-bit GEMMs, and float32 on a GPU halves the speed for little gain."""
    name = DTYPE_NAMES[config.dtype]
    if name == "auto":
        name = "float32" if device.type == "cpu" else "float16" if spec.checkpoint_dtype == "float16" else "bfloat16"
    if name == "float16" and spec.overflows_float16:
        log.warning(f"The activations of {spec.family} overflow float16, so the model runs in bfloat16.")
        name = "bfloat16"
    return getattr(torch, name)


def choose_max_length(config: EngineConfig, spec: ModelSpec) -> int:
    if (config.max_model_len or 0) > spec.max_context:
        raise ModelError(f"max_model_len is {config.max_model_len:,} and the model's context is {spec.max_context:,}.")
    return config.max_model_len or spec.max_context


def check_weights_fit(weight_bytes: float, config: EngineConfig, device: torch.device) -> None:
    free, total = memory_bytes(device)
    usable = min(free, total * config.gpu_memory_utilization) if device.type == "cuda" else free
    if weight_bytes > usable:
        raise ModelError(
            f"The weights need {weight_bytes / GIB:,.1f} GiB and {device.type} has {usable / GIB:,.1f} GiB to use. "
            "Choose a smaller model or a narrower type, free some memory, or use --cpu-offload-gb."
        )


def plan_capacity(
    config: EngineConfig,
    spec: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    loaded_bytes: int,
    drafter: DrafterNeeds | None = None,
    held: range | None = None,
    groups: LayerGroups | None = None,
) -> Capacity:
    """Call it with the weights loaded. `loaded_bytes` is what they took.

    Devices that share a model must be given the same `groups`, and each has only the `held` layers.
    """
    free, total = memory_bytes(device)
    on_gpu = device.type == "cuda"
    default_sequences, default_tokens = default_batch(total) if on_gpu else (64, 512)
    sequences = config.max_num_seqs or default_sequences
    step_tokens = config.max_num_batched_tokens or max(default_tokens, sequences)
    sequences = min(sequences, step_tokens)
    max_length = choose_max_length(config, spec)
    page_size = config.block_size or (GPU_PAGE_SIZE if on_gpu else CPU_PAGE_SIZE)
    draft, taps = drafter or DrafterNeeds()
    models = [(spec, held), (draft, None)] if draft else [(spec, held)]
    groups = groups or choose_groups([model for model, _ in models], max_length)
    pages_a_sequence = groups.count * -(-max_length // page_size)

    kv_dtype = _kv_dtype(config, device, dtype)
    if kv_dtype == NVFP4 and draft:
        check_nvfp4_cache(draft)
    page_elements = sum(lay_out(model, groups, own).elements_per_token for model, own in models) * page_size
    page_bytes = max(1, int(page_elements * _element_bytes(kv_dtype)))
    context_bytes = groups.most_pages(max_length, step_tokens, page_size) * page_bytes
    entry_bytes = sum(_state_bytes(model, dtype, own) for model, own in models)

    def spare_bytes(sequences: int) -> float:
        working = sum(_activation_bytes(model, dtype, step_tokens, config.enable_lora) for model, _ in models)
        working += step_tokens * taps * spec.hidden_size * dtype.itemsize
        # A drafter's logits may be widened to the model's vocabulary, in a second tensor.
        logit_rows = max(sequences, 2 * drafting_tokens(config, sequences, step_tokens)) + 4 * SCORE_ROWS
        request_words = pages_a_sequence + state_layout(config, spec, max_length).width + spec.vocab_size // 32
        working += 4 * (logit_rows * spec.vocab_size + sequences * request_words)
        if on_gpu:
            working += config.kv_transfer.buffer_bytes if config.kv_transfer else 0
            return min(free, total * config.gpu_memory_utilization - loaded_bytes) - working - GPU_OVERHEAD_BYTES
        return min((free - working) / 2, max(CPU_CACHE_BYTES, context_bytes) + CPU_STATE_ENTRIES * entry_bytes)

    states = 0
    if any(layer.mixer.recurrent for model, _ in models for layer in model.layers):
        sequences, states = _fit_states(config, sequences, max(1, entry_bytes), context_bytes, spare_bytes)
    if sequences * pages_a_sequence > MAX_INDEX:
        raise ModelError(f"{sequences:,} sequences of {max_length:,} tokens overflow the page table. Lower either.")
    spare = spare_bytes(sequences) - states * entry_bytes
    pages = min(int(spare // page_bytes), sequences * pages_a_sequence, MAX_INDEX // page_size)
    if config.num_gpu_blocks_override or config.kv_cache_memory_bytes:
        pages = min((config.kv_cache_memory_bytes or 0) // page_bytes, MAX_INDEX // page_size)
        pages = config.num_gpu_blocks_override or pages
        if pages * page_bytes > free:
            raise ModelError(
                f"{pages:,} pages need {pages * page_bytes / GIB:,.1f} GiB, and {free / GIB:,.1f} is free."
            )
    max_length = _fit_length(config, max_length, groups.longest_sequence(max_length, pages, step_tokens, page_size))
    adapters = config.max_loras * config.enable_lora
    return Capacity(
        sequences,
        step_tokens,
        max_length,
        pages,
        page_size,
        kv_dtype,
        adapters,
        groups,
        states,
        drafting_tokens(config, sequences, step_tokens),
    )


def drafting_tokens(config: EngineConfig, sequences: int, step_tokens: int) -> int:
    return 0 if config.speculation is None else min(step_tokens, 2 * sequences + SPARE_DRAFT_TOKENS)


def drafter_history(config: EngineConfig) -> int:
    return config.speculation.history_tokens if config.speculation else 0


def state_layout(config: EngineConfig, spec: ModelSpec, max_length: int) -> StateLayout:
    """The watermark looks back over the whole answer."""
    history = max_length if config.watermark_key else drafter_history(config)
    return StateLayout.of(history, max_length, spec.vocab_size)


def _kv_dtype(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    if config.kv_cache_dtype == "auto":
        return dtype
    if config.kv_cache_dtype == "nvfp4":
        return NVFP4
    if device.type == "cuda" and not chip_of(device).has_fp8:
        raise ModelError(f"An FP8 KV cache needs sm_89 or later, and {chip_of(device).name} is older.")
    return torch.float8_e4m3fn


def _element_bytes(kv_dtype: torch.dtype) -> float:
    return NVFP4_BYTES if kv_dtype == NVFP4 else kv_dtype.itemsize


def _state_bytes(spec: ModelSpec, dtype: torch.dtype, held: range | None) -> int:
    layers = spec.layers if held is None else [spec.layers[index] for index in held]
    shapes = [layer.mixer.recurrent for layer in layers if layer.mixer.recurrent]
    return sum(prod(tail) * dtype.itemsize + prod(matrix) * 4 for tail, matrix in shapes)


def _fit_states(
    config: EngineConfig, sequences: int, entry_bytes: int, context_bytes: int, spare_bytes: Callable[[int], float]
) -> tuple[int, int]:
    """The sequences that recurrent state allows, and its entries. It takes half the memory, or more if asked."""
    caching = config.keys_pages

    def most_entries(sequences: int, share: float) -> int:
        spare = spare_bytes(sequences)
        return int(min(share * spare, spare - context_bytes * bool(config.max_model_len)) // entry_bytes)

    def is_too_many(sequences: int) -> bool:
        if config.max_num_seqs:
            return sequences + caching > most_entries(sequences, LARGEST_STATE_SHARE)
        return sequences + caching * (sequences // 2 + 1) > most_entries(sequences, STATE_SHARE)

    # With no room even for one, the context is cut or refused.
    fitted = max(1, bisect_left(range(1, sequences + 1), True, key=is_too_many))
    if config.max_num_seqs and fitted < sequences:
        log.warning(
            f"{fitted:,} sequences can run at once, not {sequences:,}: "
            f"each keeps {entry_bytes / 2**20:,.0f} MiB of recurrent state."
        )
    wanted = fitted + caching * (SNAPSHOTS_A_SEQUENCE * fitted + EXTRA_SNAPSHOTS)
    return fitted, max(fitted + caching, min(wanted, most_entries(fitted, STATE_SHARE)))


def _activation_bytes(spec: ModelSpec, dtype: torch.dtype, step_tokens: int, adapters: bool) -> int:
    """Of the largest step, and of the graphs' own pool."""
    return (step_tokens + min(step_tokens, MAX_GRAPH_TOKENS)) * activation_values(spec, adapters) * dtype.itemsize


def _fit_length(config: EngineConfig, max_length: int, pool_tokens: int) -> int:
    """A request that can never fit must be refused, so the context is never larger than the pool."""
    if pool_tokens >= max_length:
        return max_length
    if pool_tokens < 2:
        raise ModelError("No memory is left for the KV cache. Raise --gpu-memory-utilization or lower --max-num-seqs.")
    if config.max_model_len:
        raise ModelError(
            f"max_model_len is {max_length:,} and the KV cache holds {pool_tokens:,} tokens. "
            "Lower --max-model-len or raise --gpu-memory-utilization."
        )
    log.warning(f"The context is {pool_tokens:,} tokens, not the model's {max_length:,}: the KV cache holds no more.")
    return pool_tokens
