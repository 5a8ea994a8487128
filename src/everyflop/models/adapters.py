"""Reads PEFT's LoRA adapters, and writes them into the slots that each product keeps on the device."""

import hashlib
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.kernels.lora import AdapterBank
from everyflop.layers.linear import Linear
from everyflop.layers.parts import find_parts
from everyflop.models.config import read_fields
from everyflop.models.decoder import Decoder
from everyflop.models.fields import Fields
from everyflop.models.names import plain_name, spellings
from everyflop.models.products import model_products
from everyflop.models.quantized.matrix import join_rows
from everyflop.models.spec import ModelSpec

MAX_ADAPTER_BYTES = 8 << 30
# The tensor cores take no narrower product.
SMALLEST_BANK_RANK = 16
# Each of these changes what the adapter computes.
UNSUPPORTED = (
    *("use_dora", "modules_to_save", "lora_bias", "fan_in_fan_out", "layer_replication", "trainable_token_indices"),
    *("target_parameters", "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"),
)
# These initialisations also change the base weights, unless PEFT converted the adapter when saving it.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Adapter:
    """`factors` maps a module to its down matrix [rank, k] and its up matrix [n, rank], scale included."""

    key: str
    factors: dict[str, tuple[Tensor, Tensor]]


def read_adapter(folder: Path, spec: ModelSpec, max_rank: int, dtype: torch.dtype) -> Adapter:
    weights = folder / "adapter_model.safetensors"
    if not (folder / "adapter_config.json").is_file() or not weights.is_file():
        raise ModelError(f"{folder} is not a PEFT adapter: it needs adapter_config.json and {weights.name}.")
    if weights.stat().st_size > MAX_ADAPTER_BYTES:
        raise ModelError(f"{weights} is larger than the limit of {MAX_ADAPTER_BYTES >> 30} GiB.")
    config = _read_config(folder)
    try:
        data = weights.read_bytes()
        tensors = {plain_name(name.removeprefix("base_model.model.")): tensor for name, tensor in load(data).items()}
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{weights} is cut off or damaged ({error}).") from error

    factors, digest = {}, hashlib.sha256(data)
    for product in model_products(spec):
        for module, rows in product.parts:
            down, up = (tensors.pop(f"{module}.lora_{side}.weight", None) for side in "AB")
            if down is None and up is None:
                continue
            if down is None or up is None:
                raise ModelError(f"The adapter has only one of {module}'s two matrices.")
            rank = _rank(module, down, up, (rows, product.columns), max_rank)
            scale = _alpha(config, module) / (math.sqrt(rank) if config.flag("use_rslora") else rank)
            factors[module] = down.to(dtype), (up.float() * scale).to(dtype)
            if not all(factor.isfinite().all() for factor in factors[module]):
                raise ModelError(f"The adapter's {module} holds values that are NaN or infinite in {dtype}.")
            digest.update(repr(scale).encode())
    if tensors or not factors:
        found = f"holds {min(tensors)}, which is not a LoRA matrix of this model's layers" if tensors else "is empty"
        raise ModelError(f"The adapter in {folder} {found}.")
    return Adapter(digest.hexdigest(), factors)


def _read_config(folder: Path) -> Fields:
    config = read_fields(folder / "adapter_config.json")
    config.choice("peft_type", ("LORA",))
    config.choice("bias", ("none",), "none")
    config.forbid(*UNSUPPORTED)
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        config.refuse("init_lora_weights", "it changes the base weights, so convert the adapter to plain LoRA first")
    return config


def _rank(module: str, down: Tensor, up: Tensor, shape: tuple[int, int], max_rank: int) -> int:
    rank = len(down) if down.ndim else 0
    if rank == 0 or down.shape != (rank, shape[1]) or up.shape != (shape[0], rank):
        raise ModelError(
            f"The adapter is for another model: its {module} is {list(up.shape)} x {list(down.shape)}, "
            f"and this model's is {list(shape)}."
        )
    if rank > max_rank:
        raise ModelError(f"The adapter's {module} has rank {rank}, and the limit is {max_rank}. Raise --max-lora-rank.")
    return rank


def _alpha(config: Fields, module: str) -> float:
    """As in PEFT, a pattern is a regular expression for the end of a module's name, and the first match wins."""
    patterns = config.nested("alpha_pattern")
    for pattern in patterns.values:
        try:
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in spellings(module)):
                return patterns.number(pattern)
        except re.error as error:
            patterns.refuse(pattern, f"its name is not a regular expression ({error})")
    return config.number("lora_alpha", 8)


def with_adapter_banks(decoder: Decoder, slots: int, max_rank: int) -> Decoder:
    like, rank = decoder.embedding, max(max_rank, SMALLEST_BANK_RANK)
    products = {product.name: product for product in model_products(decoder.spec)}

    def with_bank(linear: Linear) -> Linear:
        if (product := products.get(linear.name)) is None:
            return linear
        owners = (like.new_full((rows,), part, dtype=torch.int32) for part, (_, rows) in enumerate(product.parts))
        down = like.new_zeros(slots, len(product.parts), rank, product.columns)
        up = like.new_zeros(slots, linear.weight.rows, rank)
        return replace(linear, adapters=AdapterBank(down, up, join_rows(owners, product.gated)))

    return decoder.map_linears(with_bank)


def place_adapter(decoder: Decoder, adapter: Adapter, slot: int) -> None:
    products = {product.name: product for product in model_products(decoder.spec)}
    for linear in find_parts(decoder, Linear):
        if (bank := linear.adapters) is None:
            continue
        product = products[linear.name]
        bank.down[slot].zero_()
        ups = [bank.up.new_zeros(rows, bank.up.shape[2]) for _, rows in product.parts]
        for part, (module, _) in enumerate(product.parts):
            if module in adapter.factors:
                down, up = adapter.factors[module]
                bank.down[slot, part, : len(down)].copy_(down, non_blocking=True)
                ups[part][:, : len(down)] = up.to(bank.up.device, non_blocking=True)
        bank.up[slot] = join_rows(ups, product.gated)
