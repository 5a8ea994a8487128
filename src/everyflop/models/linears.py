"""The linear layers of a model, with the names and sizes of the checkpoint's modules in each. No torch."""

from typing import NamedTuple

from everyflop.core.gates import UNGATED
from everyflop.models.layer_specs import (
    AttentionSpec,
    DeltaSpec,
    ExpertSpec,
    LatentSpec,
    MambaSpec,
    MixerSpec,
    MlpNames,
    MlpSpec,
)
from everyflop.models.spec import ModelSpec

# For each naming of experts: what the routed ones lie under, the router, and the shared one.
_EXPERT_MODULES = {
    "qwen": ("mlp.experts", "mlp.gate", "mlp.shared_expert"),
    "deepseek": ("mlp.experts", "mlp.gate", "mlp.shared_experts"),
    "mixtral": ("block_sparse_moe.experts", "block_sparse_moe.gate", ""),
    "gpt_oss": ("mlp.experts", "mlp.router", ""),
    "gemma": ("experts", "router.proj", ""),
    "llama4": ("feed_forward.experts", "feed_forward.router", "feed_forward.shared_expert"),
    "nemotron": ("mixer.experts", "mixer.gate", "mixer.shared_experts"),
}


class LinearSpec(NamedTuple):
    """`parts` holds each module that shares this input, with its count of rows. A `gated` one is gate, then up."""

    parts: tuple[tuple[str, int], ...]
    columns: int
    biased: bool = False
    gated: int = UNGATED
    # For each part that is stored a head at a time, the sizes of a head's pieces. Here like pieces lie together.
    pieces: tuple[tuple[int, ...], ...] = ()

    @property
    def name(self) -> str:
        return self.parts[0][0]

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)


def _linear(parent: str, parts: dict[str, int], columns: int, biased: bool = False, gated: int = UNGATED) -> LinearSpec:
    return LinearSpec(tuple((f"{parent}.{name}", rows) for name, rows in parts.items()), columns, biased, gated)


def attention_linears(spec: AttentionSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    name, query_size, kv_size = f"{layer}.{spec.names.block}", spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    parts = {"q_proj": query_size * (2 if spec.gated else 1)}
    if spec.cache_source is None:
        parts |= dict.fromkeys(["k_proj"] if spec.keys_are_values else ["k_proj", "v_proj"], kv_size)
    qkv = _linear(name, {spec.names.joined: sum(parts.values())} if spec.names.joined else parts, hidden, spec.qkv_bias)
    return qkv, _linear(name, {spec.names.output: hidden}, query_size, spec.output_bias)


def latent_linears(spec: LatentSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    """The way in, the queries' expansion if they are compressed, the cache's expansion, and the way out."""
    name, query_size = f"{layer}.self_attn", spec.heads * (spec.plain_dim + spec.rope.dims)
    queries = {"q_a_proj": spec.query_rank} if spec.query_rank else {"q_proj": query_size}
    return (
        _linear(name, queries | {"kv_a_proj_with_mqa": spec.latent_rank + spec.rope.dims}, hidden, spec.biased),
        *([_linear(name, {"q_b_proj": query_size}, spec.query_rank)] if spec.query_rank else []),
        _linear(name, {"kv_b_proj": spec.heads * (spec.plain_dim + spec.value_dim)}, spec.latent_rank),
        _linear(name, {"o_proj": hidden}, spec.heads * spec.value_dim, spec.biased),
    )


def indexer_linears(spec: LatentSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    """For the index queries, the index key, and the heads' weights."""
    if not (spec.indexer and spec.query_rank):
        return ()
    name, (heads, size, _) = f"{layer}.self_attn.indexer", spec.indexer
    queries = _linear(name, {"wq_b": heads * size}, spec.query_rank)
    return queries, _linear(name, {"wk": size}, hidden), _linear(name, {"weights_proj": heads}, hidden)


def delta_linears(spec: DeltaSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    name, value_size = f"{layer}.linear_attn", spec.value_heads * spec.value_dim
    parts = {"in_proj_qkv": spec.channels, "in_proj_z": value_size}
    parts |= {"in_proj_b": spec.value_heads, "in_proj_a": spec.value_heads}
    inputs, output = _linear(name, parts, hidden), _linear(name, {"out_proj": hidden}, value_size)
    if spec.stored_by_head:
        share, parts = spec.value_heads // spec.key_heads, {"in_proj_qkvz": spec.channels + value_size}
        pieces = (spec.key_dim,) * 2 + (share * spec.value_dim,) * 2, (share, share)
        inputs = _linear(name, parts | {"in_proj_ba": 2 * spec.value_heads}, hidden)._replace(pieces=pieces)
    return inputs, output


def mamba_linears(spec: MambaSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    name, size = f"{layer}.mixer", spec.heads * spec.head_dim
    inputs = _linear(name, {"in_proj": size + spec.channels + spec.heads}, hidden)
    return inputs, _linear(name, {"out_proj": hidden}, size)


def mlp_linears(spec: MlpSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    name, (_, inputs, output) = f"{layer}.{spec.names.block}".rstrip("."), spec.names
    parts = dict.fromkeys(inputs, spec.width * (2 if spec.gate else 1) // len(inputs))
    return _linear(name, parts, hidden, spec.biased, spec.gate), _linear(
        name, {output: hidden}, spec.width, spec.biased
    )


def _expert_mlp(spec: ExpertSpec, block: str, width: int) -> MlpSpec:
    names = MlpNames(block) if spec.gate else MlpNames(block, ("up_proj",))
    names = MlpNames(block, ("w1", "w3"), "w2") if spec.naming == "mixtral" else names
    return MlpSpec(width, spec.gate, spec.biased, spec.activation, names)


def shared_expert(spec: ExpertSpec) -> MlpSpec:
    return _expert_mlp(spec, _EXPERT_MODULES[spec.naming][2], spec.shared_width)


def shared_expert_linears(spec: ExpertSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    return mlp_linears(shared_expert(spec), hidden, layer) if spec.shared_width else ()


def expert_latent_linears(spec: ExpertSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    """Into the routed experts' narrower space, and back."""
    if not (size := spec.latent_size):
        return ()
    name = f"{layer}.mixer"
    return _linear(name, {"fc1_latent_proj": size}, hidden), _linear(name, {"fc2_latent_proj": hidden}, size)


def router_linears(spec: ExpertSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    """The router, then the shared expert's gate if it has one."""
    router = _linear(layer, {_EXPERT_MODULES[spec.naming][1]: spec.count}, hidden, spec.biased)
    return (router, _linear(layer, {"mlp.shared_expert_gate": 1}, hidden)) if spec.shared_gated else (router,)


def routed_linears(spec: ExpertSpec, hidden: int, layer: str, expert: int = 0) -> tuple[LinearSpec, ...]:
    """One expert's, under the names that it has where each is a module of its own."""
    mlp = _expert_mlp(spec, f"{_EXPERT_MODULES[spec.naming][0]}.{expert}", spec.width)
    return mlp_linears(mlp, spec.latent_size or hidden, layer)


def layer_input_linears(spec: ModelSpec, layer: str) -> tuple[LinearSpec, ...]:
    if not (size := spec.layer_input_size):
        return ()
    gate = _linear(layer, {"per_layer_input_gate": size}, spec.hidden_size)
    return gate, _linear(layer, {"per_layer_projection": spec.hidden_size}, size)


def layer_input_projection(spec: ModelSpec) -> LinearSpec:
    return _linear("model", {"per_layer_model_projection": len(spec.layers) * spec.layer_input_size}, spec.hidden_size)


def vocabulary_matrices(spec: ModelSpec) -> list[LinearSpec]:
    """The head, and each embedding that is not the head too."""
    widths = {"lm_head": spec.hidden_size, "model.embed_tokens": 0 if spec.tied_head else spec.hidden_size}
    widths["model.embed_tokens_per_layer"] = layer_input_projection(spec).rows
    tables = [LinearSpec(((module, spec.vocab_size),), width) for module, width in widths.items() if width]
    if rows := spec.position_rows:
        tables.append(LinearSpec((("model.embed_positions", rows.stop),), spec.hidden_size))
    return tables


def mixer_linears(spec: MixerSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    match spec:
        case AttentionSpec():
            return attention_linears(spec, hidden, layer)
        case LatentSpec():
            return latent_linears(spec, hidden, layer) + indexer_linears(spec, hidden, layer)
        case DeltaSpec():
            return delta_linears(spec, hidden, layer)
        case MambaSpec():
            return mamba_linears(spec, hidden, layer)
    return ()


def layer_linears(spec: ModelSpec, index: int) -> list[LinearSpec]:
    """Those that every token passes through, the router aside."""
    name, layer, hidden = f"model.layers.{index}", spec.layers[index], spec.hidden_size
    return [
        *mixer_linears(layer.mixer, hidden, name),
        *(mlp_linears(layer.mlp, hidden, name) if layer.mlp else ()),
        *(shared_expert_linears(layer.experts, hidden, name) if layer.experts else ()),
        *(expert_latent_linears(layer.experts, hidden, name) if layer.experts else ()),
        *layer_input_linears(spec, name),
    ]


def model_linears(spec: ModelSpec) -> list[LinearSpec]:
    """Those of all layers. The head and the routed experts are not among them."""
    return [linear_spec for index in range(len(spec.layers)) for linear_spec in layer_linears(spec, index)]


def model_routed_linears(spec: ModelSpec) -> list[tuple[ExpertSpec, LinearSpec]]:
    """The first expert's of each layer that has experts."""
    return [
        (layer.experts, linear_spec)
        for index, layer in enumerate(spec.layers)
        if layer.experts
        for linear_spec in routed_linears(layer.experts, spec.hidden_size, f"model.layers.{index}")
    ]
