"""Whether a model on its card can gain from running steps in halves, and with which shares of the SMs."""

import logging
from dataclasses import replace

import torch

from everyflop.core.errors import EveryflopError
from everyflop.core.overlap import OVERLAPPED_TOKENS, OverlapCosts
from everyflop.hardware.roofline import Ceilings
from everyflop.kernels.attention import streamed
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.runtime.lanes import divide_sms
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.layers.attention import Attention
from everyflop.layers.layer import Layer
from everyflop.layers.mlp import GatedMlp
from everyflop.layers.weights import ScaledWeight, Weight
from everyflop.models.layer_specs import AttentionSpec
from everyflop.runner.halves import Halves
from everyflop.runner.paged_model import PagedModel

# Attention gets four SMs for each so many bytes a second that the card can read: 36 on an H100.
BANDWIDTH_OF_FOUR_SMS = 350e9
# The shares of the FP8 ceiling that a step's GEMMs reach, with the passes between them, and paged prefill.
GEMM_SHARE, PREFILL_SHARE = 0.72, 0.16
# The costs were fitted at 700 W. A card that reaches less than this has no power to spare for both at once.
LEAST_FP8_FLOPS_PER_SECOND = 1.3e15

log = logging.getLogger(__name__)


def open_halves(model: PagedModel, page_table: torch.Tensor, ceilings: Ceilings) -> Halves | None:
    chip, flops_per_second = kernel_chip(model.hidden), ceilings.fp8_flops_per_second or 0
    if chip is None or not chip.has_wgmma or flops_per_second < LEAST_FP8_FLOPS_PER_SECOND or not suits(model):
        return None
    costs = overlap_costs(model, ceilings.bytes_per_second, flops_per_second)
    if not costs.sizes:
        return None
    try:
        lanes = divide_sms(model.device, chip.sm_count - 4 * round(ceilings.bytes_per_second / BANDWIDTH_OF_FOUR_SMS))
    except (
        EveryflopError,
        RuntimeError,
    ) as error:  # The bindings raise the second for a function that the driver lacks.
        log.info(f"Attention will not run beside the GEMMs, since the SMs cannot be divided. {error}")
        return None
    return Halves(model, page_table, costs, lanes)


def suits(model: PagedModel) -> bool:
    decoder = model.decoder
    if model.repeatable or decoder.layer_inputs or decoder.positions is not None or len(set(model.views)) > 1:
        return False
    return all(map(is_plain, decoder.layers)) and all(
        isinstance(cache, KVCache)
        and isinstance(layer.mixer, AttentionSpec)
        and streamed.suits(cache, layer.mixer.heads, model.hidden.dtype)
        for layer, cache in zip(decoder.spec.layers, model.caches, strict=True)
    )


def is_plain(layer: Layer) -> bool:
    """Wider weights cost too much to read twice, as do experts. A window leaves too little to hide GEMMs behind."""
    mixer = layer.mixer
    attends = isinstance(mixer, Attention) and not (mixer.window or mixer.score_cap) and mixer.sinks is None
    dense = bool(layer.feeds) and all(isinstance(feed, GatedMlp) for feed in layer.feeds)
    return attends and dense and all(_is_fp8(linear.weight) for linear in layer.linears)


def _is_fp8(weight: Weight) -> bool:
    """In a form that has a persistent GEMM: with a scale a row, or one a block."""
    if not isinstance(weight, ScaledWeight) or weight.values.dtype != torch.float8_e4m3fn:
        return False
    return len(weight.scale) == 1 or any(weight.in_blocks)


def overlap_costs(model: PagedModel, bytes_per_second: float, flops_per_second: float) -> OverlapCosts:
    """With only the sizes that some step within the model's capacity would choose."""
    capacity, decoder = model.capacity, model.decoder
    weight_bytes = sum(linear.weight.nbytes for layer in decoder.layers for linear in layer.linears)
    pair_flops = sum(read.flops for layer in decoder.spec.layers for read in layer.mixer.reads)
    costs = OverlapCosts(
        sizes=tuple(size for size in OVERLAPPED_TOKENS if size <= capacity.step_tokens),
        key_s=model.layout.elements_per_token * capacity.kv_element_bytes / bytes_per_second,
        weights_s=weight_bytes / bytes_per_second,
        token_s=2 * weight_bytes / (GEMM_SHARE * flops_per_second),
        pair_s=pair_flops / (PREFILL_SHARE * flops_per_second),
    )
    most_keys = capacity.pages * capacity.page_size
    chosen = {costs.choose(size, most_keys * part / 16) for size in costs.sizes for part in range(1, 17)}
    return replace(costs, sizes=tuple(size for size in costs.sizes if size in chosen))
