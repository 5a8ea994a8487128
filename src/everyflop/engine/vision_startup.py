"""Decides whether a model takes images, sizes what that needs, and loads its vision tower."""

import logging
from pathlib import Path
from typing import Any

import torch

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.core.image_steps import MAX_PASS_PATCHES, ImageLimits
from everyflop.hardware.device import memory_bytes
from everyflop.models.config import read_config
from everyflop.models.loading.checkpoint import Checkpoint, DummyCheckpoint
from everyflop.models.loading.modules import LayerOptions, ModuleLoader
from everyflop.models.loading.vision import load_tower
from everyflop.models.overrides import overridden
from everyflop.models.parameters import count_parameters
from everyflop.models.placement import LARGE_CARD_BYTES
from everyflop.models.spec import ModelSpec
from everyflop.models.vision.families import read_vision
from everyflop.models.vision.spec import VisionSpec
from everyflop.runner.images import EmbeddingRunner, ImageRunner

# The larger holds the largest image that Qwen's preprocessing makes.
CACHE_TOKENS, SMALL_CARD_CACHE_TOKENS = 16_384, 8192

log = logging.getLogger(__name__)


def choose_vision(config: EngineConfig, folder: Path, text: ModelSpec) -> VisionSpec | None:
    """A tower that cannot run here does not keep the language model from running."""
    if config.language_model_only or not text.multimodal:
        return None
    fields = read_config(folder, config.config_format)
    try:
        return read_vision(overridden(fields, config.config_overrides) if config.config_overrides else fields, text)
    except ModelError as error:
        log.warning(f"The model takes no images here: {error}")
        return None


def load_images(
    config: EngineConfig,
    spec: VisionSpec | None,
    text: ModelSpec,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    first_layer: int,
) -> ImageRunner | None:
    """Every rank that needs the embeddings holds the whole tower, and computes them itself."""
    if spec is None:
        return None
    if not isinstance(checkpoint, DummyCheckpoint) and f"{spec.patches.name}.weight" not in checkpoint:
        log.warning(f"The model takes no images: its checkpoint lacks {spec.patches.name}.weight.")
        return None
    tower, device = None, checkpoint.device
    if first_layer < max(1, len(spec.deepstack)):
        try:
            tower = load_tower(ModuleLoader(text, checkpoint, dtype, 0, options=LayerOptions.of(config)), spec)
        except ModelError as error:
            log.warning(f"The model takes no images: {error}")
            return None
    is_small = device.type == "cuda" and memory_bytes(device)[1] <= LARGE_CARD_BYTES
    cache_tokens = config.encoder_cache_tokens or (SMALL_CARD_CACHE_TOKENS if is_small else CACHE_TOKENS)
    like = torch.empty(0, text.hidden_size, dtype=dtype, device=device)
    return ImageRunner(spec, image_limits(spec, text, cache_tokens), tower, like, first_layer)


def embedding_runner(
    config: EngineConfig, text: ModelSpec, dtype: torch.dtype, device: torch.device, first_layer: int
) -> EmbeddingRunner | None:
    if not config.enable_prompt_embeds:
        return None
    no_tower: dict[str, Any] = dict.fromkeys(
        ("token_side", "patches_per_token", "longest_side", "layers", "patch_cost", "pair_cost"), 0
    )
    limits = ImageLimits(
        tile_side=None, cache_tokens=config.encoder_cache_tokens or SMALL_CARD_CACHE_TOKENS, **no_tower
    )
    return EmbeddingRunner(limits, torch.empty(0, text.hidden_size, dtype=dtype, device=device), first_layer)


def image_limits(spec: VisionSpec, text: ModelSpec, cache_tokens: int) -> ImageLimits:
    encoder, patch, positions = spec.encoder, spec.patches.side, spec.positions
    token_parameters = count_parameters(text).active_in_layers
    return ImageLimits(
        token_side=patch * spec.merge,
        patches_per_token=spec.merge**2,
        tile_side=spec.tile_side,
        longest_side=patch * (positions.side if positions and positions.by_axis else cache_tokens * spec.merge),
        layers=encoder.layer_count,
        patch_cost=sum(linear.rows * linear.columns for linear in encoder.linears(0)) / token_parameters,
        pair_cost=2 * encoder.hidden_size / token_parameters,
        cache_tokens=cache_tokens,
        grid_positions=spec.grid_pairs is not None,
        bidirectional=spec.bidirectional != "none",
    )


def tower_workspace(images: ImageRunner, max_length: int) -> torch.Tensor:
    """As large as the tower's activations can get. While it is held, the KV cache cannot be given that memory."""
    spec, limits = images.spec, images.limits
    tokens = min(limits.cache_tokens, max_length, spec.most_tokens or max_length)
    patches = tokens * limits.patches_per_token
    if limits.tile_side:
        patches = min(patches, max(MAX_PASS_PATCHES, (limits.tile_side // spec.patches.side) ** 2))
    values = 8 * spec.encoder.hidden_size + spec.encoder.mlp_width * (3 if spec.encoder.names.gate else 1)
    return images.cache.new_empty(patches * values if images.tower else 0)
