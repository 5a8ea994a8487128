"""Mistral's consolidated weights, as if they had been saved in the Hugging Face layout."""

import re
from pathlib import Path

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.models.config import read_config
from everyflop.models.layer_specs import AttentionSpec
from everyflop.models.loading.checkpoint import SafetensorsCheckpoint
from everyflop.models.loading.weight_files import WeightFiles
from everyflop.models.spec import ModelSpec

# Applied in this order.
_RENAMES = (
    (r"^vision_encoder\.", "vision_tower."),
    (r"^(vision_tower\..*\.attention)\.w([qkvo])\.", r"\1.\2_proj."),
    *(
        (rf"^(vision_tower\..*\.feed_forward)\.w{number}\.", rf"\1.{part}_proj.")
        for number, part in enumerate(("gate", "down", "up"), 1)
    ),
    (r"^vision_language_adapter\.w_in\.", "multi_modal_projector.linear_1."),
    (r"^vision_language_adapter\.w_out\.", "multi_modal_projector.linear_2."),
    (r"^patch_merger\.", "multi_modal_projector.patch_merger."),
    (r"^pre_mm_projector_norm\.", "multi_modal_projector.norm."),
    (r"^tok_embeddings\.", "model.embed_tokens."),
    (r"^output\.", "lm_head."),
    (r"^(layers|norm)\.", r"model.\1."),
    (r"^(model\..*)\.attention_norm\.", r"\1.input_layernorm."),
    (r"^(model\..*)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    (r"\.attention\.w([qkvo])\.", r".self_attn.\1_proj."),
    (r"\.attention\.(q|k|v|kv)_fake_quantizer\.qscale_act$", r".self_attn.\1_scale"),
    (r"\.feed_forward\.(gate|experts)\.", r".block_sparse_moe.\1."),
    (r"\.feed_forward\.w1\.", ".mlp.gate_proj."),
    (r"\.feed_forward\.w2\.", ".mlp.down_proj."),
    (r"\.feed_forward\.w3\.", ".mlp.up_proj."),
    (r"\.qscale_weight$", ".weight_scale"),
    (r"\.qscale_act$", ".input_scale"),
)
_ROTATED = re.compile(r"(?:model\.layers\.\d+\.self_attn|vision_tower\..*\.attention)\.([qk])_proj\.(.+)")


class MistralCheckpoint(SafetensorsCheckpoint):
    def __init__(self, folder: Path, device: torch.device, files: WeightFiles, spec: ModelSpec) -> None:
        attention = spec.layers[0].mixer
        if spec.family not in ("mistral", "ministral", "ministral3", "mixtral", "llama") or not isinstance(
            attention, AttentionSpec
        ):
            raise ModelError(f"{files.paths[0].name} is in Mistral's layout, which no {spec.family} model has.")
        self._heads, self._head_dim = {"q": attention.heads, "k": attention.kv_heads}, attention.head_dim
        super().__init__(folder, device, files)

    def plain_name(self, stored_name: str) -> str:
        for pattern, replacement in _RENAMES:
            stored_name = re.sub(pattern, replacement, stored_name)
        return stored_name

    def view(self, name: str) -> Tensor:
        """Mistral rotates neighbouring dimensions of a head, and the kernels rotate its two halves."""
        value, rotated = super().view(name), _ROTATED.fullmatch(name)
        if rotated is None or value.numel() == 1 or rotated[2] == "weight_shape":
            return value
        heads, head_dim = self._heads[rotated[1]], self._head_dim
        if name.startswith("vision_tower."):
            tower = read_config(self._folder).nested("vision_config")
            heads = tower.count("num_attention_heads", 16)
            head_dim = tower.count("hidden_size", 1024) // heads
        if rotated[2] not in ("weight", "weight_packed", "weight_scale") or len(value) != heads * head_dim:
            raise ModelError(
                f"{name} has shape {list(value.shape)}. In Mistral's layout it must be a weight or a scale "
                f"with {heads * head_dim:,} rows."
            )
        return value.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
