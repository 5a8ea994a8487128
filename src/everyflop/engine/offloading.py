"""Decides at start-up which weights stay in host memory."""

import logging
import math
from typing import Any

import psutil
import torch

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.hardware.device import memory_bytes
from everyflop.hardware.pinned import measure_link
from everyflop.models.placement import GIB, Placement, Sizes, default_batch, place_weights

log = logging.getLogger(__name__)


def choose_placement(config: EngineConfig, sizes: Sizes, device: torch.device) -> Placement | None:
    """Ranks on one machine share its memory."""
    usable, batch = _card(config, device)
    host_bytes = _host_bytes() / (config.tensor_parallel_size * config.pipeline_parallel_size)
    placement = place_weights(sizes, usable, batch, host_bytes, config.cpu_offload_gb * GIB)
    if placement and config.changes_weights:
        raise ModelError(
            f"{placement.host_bytes / GIB:,.1f} GiB of the weights would be in host memory, and sleep mode and weight "
            "updates need them all on the card."
        )
    return placement


def announce(placement: Placement, device: torch.device, bytes_per_second: float) -> None:
    log.warning(placement.describe(bytes_per_second, measure_link(device)))


def _host_bytes() -> int:
    return psutil.virtual_memory().available


def _card(config: EngineConfig, device: torch.device) -> tuple[float, tuple[int, int]]:
    """Its usable bytes and its batch. Where its memory is the host's, moving weights would make no room."""
    free, total = memory_bytes(device)
    sequences, tokens = default_batch(total)
    card: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    has_own_memory = card is not None and not card.is_integrated
    usable = min(free, total * config.gpu_memory_utilization) if has_own_memory else math.inf
    return usable, (config.max_num_seqs or sequences, config.max_num_batched_tokens or tokens)
