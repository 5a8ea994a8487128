"""A model's bytes and operations. It reads sizes only, so it also covers models that other engines serve."""

from dataclasses import dataclass, replace
from pathlib import Path

from everyflop.bench.planning.precision import Precision, choose_precision, kv_element_bytes
from everyflop.hardware.datasheets import Datasheet
from everyflop.hardware.roofline import Ceilings, Work
from everyflop.models.config import FAMILIES, read_fields, spec_from_config
from everyflop.models.cost import ModelCost
from everyflop.models.fields import Fields
from everyflop.models.hub import resolve_model
from everyflop.models.spec import ModelSpec

# Decoders with grouped-query attention and a gated MLP, which cost what a Mistral of their sizes costs.
_GEMMAS = ("gemma", "gemma2", "gemma3_text", "gemma4_text")
_SIZED_FAMILIES = (
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "qwen2_vl",
    "qwen2_5_vl",
    "gpt_oss",
    "granite",
    "olmo2",
    *_GEMMAS,
)
_SIZE_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "tie_word_embeddings",
    "layer_types",
)
_GEMMA_DEFAULTS = {"vocab_size": 262_208, "tie_word_embeddings": True, "max_position_embeddings": 131_072}


@dataclass(frozen=True)
class Footprint:
    """`specs` has one entry for each shape of attention. Their MLPs are as wide as what one token passes through."""

    specs: tuple[ModelSpec, ...]
    precision: Precision
    kv_element_bytes: int
    experts: int = 0
    experts_per_token: int = 0
    expert_parameters: int = 0  # Of one expert, over all layers.

    @property
    def spec(self) -> ModelSpec:
        return self.specs[0]

    @property
    def layers(self) -> int:
        return sum(len(spec.layers) for spec in self.specs)

    @property
    def parameters(self) -> int:
        idle = (self.experts - self.experts_per_token) * self.expert_parameters
        return sum(spec.parameters for spec in self.specs) + idle

    @property
    def active_parameters(self) -> int:
        return sum(spec.layer_parameters for spec in self.specs) + self.spec.head_parameters

    @property
    def _active_quantised(self) -> int:
        if self.precision.spares_attention:
            return 3 * self.layers * self.spec.hidden_size * self.spec.intermediate_size
        return self.active_parameters - self.spec.head_parameters

    def _bytes_with(self, experts: float) -> float:
        quantised = self._active_quantised + (experts - self.experts_per_token) * self.expert_parameters
        return quantised * self.precision.bits / 8 + 2 * (self.active_parameters - self._active_quantised)

    @property
    def weight_bytes(self) -> float:
        return self._bytes_with(self.experts) + (0 if self.spec.tied_head else 2 * self.spec.head_parameters)

    def step_bytes(self, tokens: float) -> float:
        """The weights that a step of `tokens` reads, if they choose their experts evenly."""
        missed = (1 - self.experts_per_token / self.experts) ** tokens if self.experts else 0
        return self._bytes_with(self.experts * (1 - missed))

    def kv_bytes(self, context: int) -> int:
        """For one sequence. A layer with a window keeps only the window."""
        return self.kv_element_bytes * sum(
            2 * spec.kv_heads * spec.head_dim * min(context, layer.window or context)
            for spec in self.specs
            for layer in spec.layers
        )

    def ceilings(self, gpu: Datasheet, tp: int = 1) -> Ceilings:
        """Of all the GPUs together. The rate for narrow products stands in the FP8 slot, whatever their format."""
        return Ceilings(tp * gpu.memory_gb_s * 1e9, tp * gpu.bf16_tflops * 1e12, tp * self.precision.tflops(gpu) * 1e12)

    def work_without_weights(self, requests: int, input_len: int, output_len: int) -> Work:
        """All the operations of equal requests, and their reads of the KV cache."""
        costs = (ModelCost(spec, 0, self.kv_element_bytes) for spec in self.specs)
        parts = [cost.workload(requests, input_len, output_len, requests) for cost in costs]
        narrow = 2.0 * requests * (input_len + output_len - 1) * self._active_quantised
        return Work(sum(part.bytes_moved for part in parts), sum(part.flops for part in parts) - narrow, narrow)

    def work(self, requests: int, input_len: int, output_len: int, steps: float, tokens_a_step: float) -> Work:
        rest = self.work_without_weights(requests, input_len, output_len)
        return replace(rest, bytes_moved=rest.bytes_moved + steps * self.step_bytes(tokens_a_step))


def read_footprint(model: str, quantization: str | None = None, kv_cache_dtype: str | None = None) -> Footprint:
    """`model` is a config file, a folder or a Hub id."""
    path = Path(model).expanduser()
    if not path.is_file():
        path = resolve_model(model, weights=False) / "config.json"
    outer = read_fields(path)
    config = Fields({"tie_word_embeddings": outer.get("tie_word_embeddings")} | outer.nested("text_config").values)
    config = config if outer.get("text_config") else outer
    settings = _quantisation_settings(path, outer, config)
    precision, kv_bytes = choose_precision(quantization, settings), kv_element_bytes(kv_cache_dtype, settings)
    family = config.choice("model_type", tuple(dict.fromkeys((*FAMILIES, *_SIZED_FAMILIES))))
    if family not in _SIZED_FAMILIES:
        plain = Fields(config.values | {"quantization_config": None, "architectures": None}, config.prefix)
        return Footprint((spec_from_config(plain),), precision, kv_bytes)
    return _with_experts(config, Footprint(_sized_specs(config), precision, kv_bytes))


def _quantisation_settings(path: Path, outer: Fields, config: Fields) -> Fields:
    for source in (outer, config):
        if source.get("quantization_config"):
            return source.nested("quantization_config")
    side_file = path.with_name("hf_quant_config.json" if path.stem == "config" else f"{path.stem}.hf_quant_config.json")
    return read_fields(side_file).nested("quantization") if side_file.exists() else Fields({})


def _sized_specs(config: Fields) -> tuple[ModelSpec, ...]:
    family = config.get("model_type")
    for name in ("mlp_only_layers", "enable_moe_block", "num_kv_shared_layers", "hidden_size_per_layer_input"):
        if config.get(name):
            config.refuse(name, "its size cannot be worked out")
    config.choice("decoder_sparse_step", (1,), 1)
    sizes = {name: value for name in _SIZE_FIELDS if (value := config.get(name)) is not None}
    if family in _GEMMAS:
        sizes = _GEMMA_DEFAULTS | sizes
    if family in ("gemma2", "gemma3_text") and "layer_types" not in sizes:
        period = config.count("sliding_window_pattern", 2 if family == "gemma2" else 6)
        numbers = range(1, min(config.count("num_hidden_layers"), 10_000) + 1)
        sizes["layer_types"] = ["sliding_attention" if number % period else "full_attention" for number in numbers]
    window = config.get("sliding_window") if config.flag("use_sliding_window", True) else None
    spec = spec_from_config(Fields(sizes | {"model_type": "mistral", "sliding_window": window}, config.prefix))
    if not config.get("global_head_dim"):
        return (spec,)
    global_layers = replace(
        spec,
        vocab_size=0,
        layers=tuple(layer for layer in spec.layers if not layer.window),
        head_dim=config.count("global_head_dim"),
        kv_heads=config.count("num_global_key_value_heads", spec.kv_heads),
    )
    return replace(spec, layers=tuple(layer for layer in spec.layers if layer.window)), global_layers


def _with_experts(config: Fields, dense: Footprint) -> Footprint:
    name = next((name for name in ("num_experts", "num_local_experts") if config.get(name)), None)
    if name is None:
        return dense
    experts, active = config.count(name), config.count("num_experts_per_tok")
    if active > experts:
        config.refuse("num_experts_per_tok", f"there are only {experts} experts")
    width = config.count("moe_intermediate_size", dense.spec.intermediate_size)
    shared = config.count("shared_expert_intermediate_size", 0, least=0)
    return replace(
        dense,
        specs=tuple(replace(spec, intermediate_size=active * width + shared) for spec in dense.specs),
        experts=experts,
        experts_per_token=active,
        expert_parameters=3 * dense.layers * dense.spec.hidden_size * width,
    )
