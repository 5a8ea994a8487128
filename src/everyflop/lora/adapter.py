"""Reads PEFT's LoRA adapters, and writes them into the bank that each linear layer keeps on the device."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.layers.linear import Linear
from everyflop.layers.moe import Experts
from everyflop.layers.parts import find_parts
from everyflop.lora.experts import Factors, place_expert_factors, transposed_factors, unstack_factors
from everyflop.models.config import read_fields
from everyflop.models.decoder import Decoder
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import ExpertSpec
from everyflop.models.linears import LinearSpec, layer_input_projection, model_linears, routed_linears, router_linears
from everyflop.models.loading.quantized.matrix import join_rows, sort_pieces
from everyflop.models.names import plain_name, spellings
from everyflop.models.spec import ModelSpec
from everyflop.models.vision.spec import VisionSpec

MAX_ADAPTER_BYTES = 8 << 30
# Each of these changes what the adapter computes.
UNSUPPORTED = (
    *("use_dora", "lora_bias", "layer_replication", "trainable_token_indices"),
    *("alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"),
)
# These initialisations also change the base weights, unless PEFT converted the adapter when saving it.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Adapter:
    """`factors` maps a module to its down matrix [rank, k] and its up matrix [n, rank], scale included."""

    key: str
    factors: Factors


def read_adapter(
    folder: Path, spec: ModelSpec, max_rank: int, dtype: torch.dtype, vision: VisionSpec | None = None
) -> Adapter:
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

    # PEFT sets this for GPT-2, whose matrices are stored transposed. Its factors are as any other's.
    if spec.family != "gpt2":
        config.forbid("fan_in_fan_out")
    reader = _Reader(config, tensors, dtype)
    factors = reader.factors(spec, max_rank, vision.linears if vision else [])
    # Training on all linear layers also covers those that do not run here, such as an audio tower's.
    if others := [
        name for name in tensors if not name.startswith(spec.unused_tensors) or (vision and vision.uses(name))
    ]:
        config.forbid("modules_to_save")
        raise ModelError(f"The adapter in {folder} holds {min(others)}, which is not a LoRA matrix of this model.")
    if not factors:
        raise ModelError(f"The adapter in {folder} {'changes nothing in the text model' if tensors else 'is empty'}.")
    digest = hashlib.sha256(data)
    digest.update("".join(map(repr, reader.scales)).encode())
    return Adapter(digest.hexdigest(), factors)


class _Reader:
    """Takes what it knows out of `tensors`."""

    def __init__(self, config: Fields, tensors: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._config, self._tensors, self._dtype = config, tensors, dtype
        self._parameters = config.get("target_parameters", [])
        if not isinstance(self._parameters, list) or not all(isinstance(name, str) for name in self._parameters):
            config.refuse("target_parameters", "it must be a list of names")
        self.scales: list[float] = []

    def factors(self, spec: ModelSpec, max_rank: int, tower: list[LinearSpec]) -> Factors:
        found: Factors = {}
        linear_specs = [*_dense_linears(spec).values(), *tower]
        for index, layer in enumerate(spec.layers):
            if experts := layer.experts:
                place = experts, spec.hidden_size, f"model.layers.{index}"
                found |= self._stacked(*place, max_rank)
                linear_specs += [
                    linear_spec for expert in range(experts.count) for linear_spec in routed_linears(*place, expert)
                ]
        for linear_spec in linear_specs:
            for module, rows in linear_spec.parts:
                # Since its fifth version, transformers calls Mixtral's block what it calls the others'.
                names = module, module.replace("block_sparse_moe", "mlp")
                name = next((name for name in names if f"{name}.lora_A.weight" in self._tensors), module)
                key = f"{name}.weight" if self._targets(f"{name}.weight") else name
                if module not in found and (pair := self._take(name, key, (rows, linear_spec.columns), max_rank)):
                    found[module] = pair
        return found

    def _stacked(self, spec: ExpertSpec, hidden: int, layer: str, max_rank: int) -> Factors:
        """PEFT wraps the experts' module once for each stack that it targets, and its names tell only the depth."""
        linear_specs = routed_linears(spec, hidden, layer)
        found: Factors = {}
        name = parent = linear_specs[0].name.rsplit(".", 2)[0].replace("block_sparse_moe", "mlp")
        if any(self._targets(f"{parent}.{stack}_proj_bias") for stack in ("gate_up", "down")):
            self._config.refuse("target_parameters", "adapters on the experts' biases are not supported")
        for index, stack in ((1, "down_proj"), (0, "gate_up_proj" if spec.gate else "up_proj")):
            if self._targets(key := f"{parent}.{stack}"):
                shape, parts = (linear_specs[index].rows, linear_specs[index].columns), len(linear_specs[index].parts)
                # Llama 4's stacks are transposed, and PEFT does not know it.
                flipped = spec.naming == "llama4"
                if pair := self._take(name, key, shape[::-1] if flipped else shape, parts * max_rank, spec.count):
                    pair = transposed_factors(*pair, spec.count) if flipped else pair
                    found.update(unstack_factors(*pair, spec, hidden, layer, index))
                name += ".base_layer"
        return found

    def _targets(self, parameter: str) -> bool:
        return any(f".{name}".endswith(f".{end}") for end in self._parameters for name in spellings(parameter))

    def _take(
        self, name: str, key: str, shape: tuple[int, int], max_rank: int, experts: int = 1
    ) -> tuple[Tensor, Tensor] | None:
        """`key` is what the config's patterns call it."""
        down, up = (self._tensors.pop(f"{name}.lora_{side}.weight", None) for side in "AB")
        if down is None and up is None:
            return None
        if down is None or up is None:
            raise ModelError(f"The adapter has only one of {key}'s two matrices.")
        # That of a convolution, which here is a matrix over patches.
        down, up = (factor.flatten(1) if factor.ndim > 3 else factor for factor in (down, up))
        rank = _rank(key, down, up, shape, max_rank, experts)
        self.scales.append(_alpha(self._config, key) / (math.sqrt(rank) if self._config.flag("use_rslora") else rank))
        pair = down.to(self._dtype), (up.float() * self.scales[-1]).to(self._dtype)
        if not all(factor.isfinite().all() for factor in pair):
            raise ModelError(f"The adapter's {key} holds values that are NaN or infinite in {self._dtype}.")
        return pair


def _dense_linears(spec: ModelSpec) -> dict[str, LinearSpec]:
    """Those that a `Linear` computes and an adapter may change, by name."""
    linear_specs = model_linears(spec)
    linear_specs += [layer_input_projection(spec)] if spec.layer_input_size else []
    for index, layer in enumerate(spec.layers):
        linear_specs += (
            router_linears(layer.experts, spec.hidden_size, f"model.layers.{index}") if layer.experts else ()
        )
    return {linear_spec.name: linear_spec for linear_spec in linear_specs}


def _read_config(folder: Path) -> Fields:
    config = read_fields(folder / "adapter_config.json")
    config.choice("peft_type", ("LORA",))
    config.choice("bias", ("none",), "none")
    config.forbid(*UNSUPPORTED)
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        config.refuse("init_lora_weights", "it changes the base weights, so convert the adapter to plain LoRA first")
    return config


def _rank(module: str, down: Tensor, up: Tensor, shape: tuple[int, int], max_rank: int, experts: int) -> int:
    rank = len(down) // experts if down.ndim else 0
    if rank == 0 or down.shape != (rank * experts, shape[1]) or up.shape != (shape[0], rank * experts):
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


def place_adapter(decoder: Decoder, adapter: Adapter, lora_index: int) -> None:
    for block in find_parts(decoder, Experts):
        place_expert_factors(block, decoder.spec, adapter.factors, lora_index)
    place_factors(decoder, _dense_linears(decoder.spec), adapter.factors, lora_index)


def place_factors(model: object, linear_specs: dict[str, LinearSpec], factors: Factors, lora_index: int) -> None:
    for linear in find_parts(model, Linear):
        if (bank := linear.adapters) is None:
            continue
        linear_spec = linear_specs[linear.name]
        bank.down[lora_index].zero_()
        ups = [bank.up.new_zeros(rows, bank.up.shape[2]) for _, rows in linear_spec.parts]
        for part, (module, _) in enumerate(linear_spec.parts):
            if module in factors:
                down, up = factors[module]
                bank.down[lora_index, part, : len(down)].copy_(down, non_blocking=True)
                up = sort_pieces(up, linear_spec.pieces[part]) if linear_spec.pieces else up
                ups[part][:, : len(down)] = up.to(bank.up.device, non_blocking=True)
        bank.up[lora_index] = join_rows(ups, linear_spec.gated)
