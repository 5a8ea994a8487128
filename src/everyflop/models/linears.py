"""The linear layers of a model, with the names and sizes of the checkpoint's modules in each. No torch."""

from typing import NamedTuple

from everyflop.core.gates import UNGATED
from everyflop.models.layer_specs import AttentionSpec, DeltaSpec, ExpertSpec, LatentSpec, MixerSpec, MlpSpec
from everyflop.models.spec import ModelSpec


class LinearSpec(NamedTuple):
    """`parts` holds each module that shares this input, with its count of rows. A `gated` one is gate, then up."""

    parts: tuple[tuple[str, int], ...]
    columns: int
    biased: bool = False
    gated: int = UNGATED

    @property
    def name(self) -> str:
        return self.parts[0][0]

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)


def _linear(parent: str, parts: dict[str, int], columns: int, biased: bool = False, gated: int = UNGATED) -> LinearSpec:
    return LinearSpec(tuple((f"{parent}.{name}", rows) for name, rows in parts.items()), columns, biased, gated)


def attention_linears(spec: AttentionSpec, hidden: int, layer: str, fused: bool = False) -> tuple[LinearSpec, ...]:
    name, query_size, kv_size = f"{layer}.self_attn", spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    parts = {"q_proj": query_size * (2 if spec.gated else 1)}
    if spec.cache_source is None:
        parts |= dict.fromkeys(["k_proj"] if spec.keys_are_values else ["k_proj", "v_proj"], kv_size)
    qkv = _linear(name, {"qkv_proj": sum(parts.values())} if fused else parts, hidden, spec.qkv_bias)
    return qkv, _linear(name, {"o_proj": hidden}, query_size, spec.output_bias)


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


def delta_linears(spec: DeltaSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    name, value_size = f"{layer}.linear_attn", spec.value_heads * spec.value_dim
    parts = {"in_proj_qkv": spec.channels, "in_proj_z": value_size}
    parts |= {"in_proj_b": spec.value_heads, "in_proj_a": spec.value_heads}
    return _linear(name, parts, hidden), _linear(name, {"out_proj": hidden}, value_size)


def mlp_linears(spec: MlpSpec, hidden: int, name: str, fused: bool = False) -> tuple[LinearSpec, ...]:
    parts = {"gate_up_proj": 2 * spec.width} if fused else {"gate_proj": spec.width, "up_proj": spec.width}
    gate_up = _linear(name, parts, hidden, spec.biased, spec.gate)
    return gate_up, _linear(name, {"down_proj": hidden}, spec.width, spec.biased)


def shared_expert_linears(spec: ExpertSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    name = f"{layer}.mlp.shared_expert{'s' if spec.naming == 'deepseek' else ''}"
    return mlp_linears(MlpSpec(spec.shared_width, spec.gate), hidden, name) if spec.shared_width else ()


def router_linears(spec: ExpertSpec, hidden: int, layer: str) -> tuple[LinearSpec, ...]:
    """The router, then the shared expert's gate if it has one."""
    names = {"mixtral": "block_sparse_moe.gate", "gpt_oss": "mlp.router", "gemma": "router.proj"}
    router = _linear(layer, {names.get(spec.naming, "mlp.gate"): spec.count}, hidden, spec.biased)
    return (router, _linear(layer, {"mlp.shared_expert_gate": 1}, hidden)) if spec.shared_gated else (router,)


def routed_linears(spec: ExpertSpec, hidden: int, layer: str, expert: int = 0) -> tuple[LinearSpec, ...]:
    """One expert's, under the names that it has where each is a module of its own."""
    if spec.naming == "mixtral":
        name = f"{layer}.block_sparse_moe.experts.{expert}"
        gate_up = _linear(name, {"w1": spec.width, "w3": spec.width}, hidden, gated=spec.gate)
        return gate_up, _linear(name, {"w2": hidden}, spec.width)
    name = f"{layer}{'' if spec.naming == 'gemma' else '.mlp'}.experts.{expert}"
    return mlp_linears(MlpSpec(spec.width, spec.gate, spec.biased), hidden, name)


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
    return [LinearSpec(((module, spec.vocab_size),), width) for module, width in widths.items() if width]


def mixer_linears(spec: MixerSpec, hidden: int, layer: str, fused: bool = False) -> tuple[LinearSpec, ...]:
    if isinstance(spec, AttentionSpec):
        return attention_linears(spec, hidden, layer, fused)
    return latent_linears(spec, hidden, layer) if isinstance(spec, LatentSpec) else delta_linears(spec, hidden, layer)


def layer_linears(spec: ModelSpec, index: int) -> list[LinearSpec]:
    """Those that every token passes through, the router aside."""
    name, layer, hidden, fused = f"model.layers.{index}", spec.layers[index], spec.hidden_size, spec.fused_checkpoint
    return [
        *mixer_linears(layer.mixer, hidden, name, fused),
        *(mlp_linears(layer.mlp, hidden, f"{name}.mlp", fused) if layer.mlp else ()),
        *(shared_expert_linears(layer.experts, hidden, name) if layer.experts else ()),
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
