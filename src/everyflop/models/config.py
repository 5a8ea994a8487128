"""config.json to a ModelSpec. A field that changes the output is honoured, or refused by name."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from everyflop.core.errors import ModelError
from everyflop.models.fields import Fields
from everyflop.models.quantized.config import SIDE_FILES, read_quantization
from everyflop.models.quantized.formats import Quantization
from everyflop.models.rope_config import read_rope
from everyflop.models.spec import LayerSpec, ModelSpec
from everyflop.support.files import read_json

MAX_CONFIG_BYTES = 16 << 20
MAX_LAYERS = 1024
MAX_HEAD_DIM = 256
MAX_QUERY_HEADS_PER_KV_HEAD = 64


def read_fields(path: Path) -> Fields:
    values = read_json(path, MAX_CONFIG_BYTES)
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return Fields(values, f"{path.name}: ")


def read_spec(folder: Path) -> ModelSpec:
    config = read_fields(folder / "config.json")
    generation = folder / "generation_config.json"
    sources = [config, read_fields(generation)] if generation.exists() else [config]
    end_tokens = {token for source in sources for token in _end_tokens(source)}
    spec = spec_from_config(config)
    spec = replace(spec, quantization=spec.quantization or _quantization_beside_config(folder))
    return replace(spec, eos_token_ids=tuple(sorted(token for token in end_tokens if 0 <= token < spec.vocab_size)))


def spec_from_config(config: Fields) -> ModelSpec:
    architectures = config.get("architectures", [])
    known = [name for name, _ in FAMILIES.values()]
    if not isinstance(architectures, list) or not all(name in known for name in architectures):
        config.refuse("architectures", f"supported: {', '.join(known)}")
    _, read_family = FAMILIES[config.choice("model_type", tuple(FAMILIES))]
    return replace(read_family(config), quantization=_quantization_in_config(config))


def _quantization_in_config(config: Fields) -> Quantization | None:
    for source in (config, config.nested("text_config")):
        for name in ("quantization_config", "compression_config"):
            if source.get(name):
                return read_quantization(source.nested(name))
    return None


def _quantization_beside_config(folder: Path) -> Quantization | None:
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            return read_quantization(read_fields(folder / name), method)
    return None


def _end_tokens(config: Fields) -> list[int]:
    value = config.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        config.refuse("eos_token_id", "it must be a token id or a list of them")
    return tokens


def _decoder(config: Fields, default_eps: float = 1e-6, default_head_dim: int | None = None) -> ModelSpec:
    """The fields that every family shares."""
    config.choice("hidden_act", ("silu", "swish"), "silu")
    config.choice("is_causal", (True,), True)
    for name in ("rope_interleaved", "use_mrope", "dual_chunk_attention_config", "per_layer_config"):
        if config.get(name):
            config.refuse(name, "that is not supported")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads or heads // kv_heads > MAX_QUERY_HEADS_PER_KV_HEAD:
        config.refuse(
            "num_key_value_heads",
            f"it must divide the {heads} heads into groups of at most {MAX_QUERY_HEADS_PER_KV_HEAD}",
        )
    head_dim = config.count("head_dim", default_head_dim or hidden // heads)
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        config.refuse("head_dim", f"heads must have an even size of at most {MAX_HEAD_DIM}, not {head_dim}")
    if config.count("num_hidden_layers") > MAX_LAYERS:
        config.refuse("num_hidden_layers", f"the limit is {MAX_LAYERS:,}")
    rope, max_context = read_rope(config, head_dim)
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=(LayerSpec(),) * config.count("num_hidden_layers"),
        rope=rope,
        norm_eps=config.number("rms_norm_eps", default_eps),
        max_context=max_context,
        tied_head=config.flag("tie_word_embeddings"),
        checkpoint_dtype=config.get("dtype", config.get("torch_dtype")),
    )


def _window(config: Fields, default: int | None) -> int | None:
    """Here null means no window, and only an absent field takes the default."""
    return None if config.values.get("sliding_window", default) is None else config.count("sliding_window", default)


def _with_windows(spec: ModelSpec, window: int | None, windowed: list[bool] | None = None) -> ModelSpec:
    pairs = zip(spec.layers, windowed or [True] * len(spec.layers), strict=True)
    return replace(spec, layers=tuple(replace(layer, window=window if has else None) for layer, has in pairs))


def _with_layer_types(spec: ModelSpec, config: Fields, window: int | None, default: list[bool]) -> ModelSpec:
    if config.get("layer_types") is None:
        return _with_windows(spec, window, default)
    kinds = config.items("layer_types", len(spec.layers))
    if not all(kind == "full_attention" or (kind == "sliding_attention" and window) for kind in kinds):
        config.refuse("layer_types", "each must be full_attention, or sliding_attention with a sliding window in use")
    return _with_windows(spec, window, [kind == "sliding_attention" for kind in kinds])


def _llama(config: Fields) -> ModelSpec:
    biased = config.flag("attention_bias")
    return replace(_decoder(config), qkv_bias=biased, output_bias=biased, mlp_bias=config.flag("mlp_bias"))


def _mistral(config: Fields) -> ModelSpec:
    spec = _decoder(config)
    return _with_layer_types(spec, config, _window(config, 4096), [True] * len(spec.layers))


def _qwen_windows(spec: ModelSpec, config: Fields) -> ModelSpec:
    window = _window(config, 4096) if config.flag("use_sliding_window") else None
    first = config.count("max_window_layers", 28, least=0)
    return _with_layer_types(spec, config, window, [index >= first for index in range(len(spec.layers))])


def _qwen2(config: Fields) -> ModelSpec:
    return _qwen_windows(replace(_decoder(config), qkv_bias=True), config)


def _qwen3(config: Fields) -> ModelSpec:
    biased = config.flag("attention_bias")
    spec = replace(_decoder(config, default_head_dim=128), qk_norm=True, qkv_bias=biased, output_bias=biased)
    return _qwen_windows(spec, config)


def _phi3(config: Fields) -> ModelSpec:
    return _with_windows(replace(_decoder(config, default_eps=1e-5), fused_checkpoint=True), _window(config, None))


def _smollm3(config: Fields) -> ModelSpec:
    config = Fields({"tie_word_embeddings": True, "rope_theta": 2e6, **config.values})
    spec = _llama(config)
    interval = config.count("no_rope_layer_interval", 4)
    rotary = [(index + 1) % interval != 0 for index in range(len(spec.layers))]
    if config.get("no_rope_layers") is not None:
        rotary = [bool(flag) for flag in config.items("no_rope_layers", len(spec.layers))]
    spec = replace(spec, layers=tuple(LayerSpec(rotary=flag) for flag in rotary))
    windowed = [config.flag("use_sliding_window") and not flag for flag in rotary]
    return _with_layer_types(spec, config, _window(config, None), windowed)


FAMILIES: dict[str, tuple[str, Callable[[Fields], ModelSpec]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "mistral": ("MistralForCausalLM", _mistral),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "phi3": ("Phi3ForCausalLM", _phi3),
    "smollm3": ("SmolLM3ForCausalLM", _smollm3),
}
