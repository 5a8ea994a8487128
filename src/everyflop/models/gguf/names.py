"""Where a GGUF file holds each tensor that the loader asks for by its Hugging Face name."""

import re
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from everyflop.core.errors import ModelError
from everyflop.models.gguf.file import GgufFile
from everyflop.models.layer_specs import AttentionSpec, DeltaSpec, LayerSpec
from everyflop.models.spec import ModelSpec

if TYPE_CHECKING:
    from everyflop.models.gguf.header import Stored

_OUTER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embed_positions": "position_embd",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_FEED_BLOCKS = ("mlp", "feed_forward", "mixer")
_INDEXER_NAMES = {"wq_b": "attn_q_b", "wk": "attn_k", "k_norm": "k_norm", "weights_proj": "proj"}
_LAYER_NAMES = {
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{which}": f"post_ffw_norm{which}" for which in ("_1", "_2")},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.{part}_a_layernorm": f"attn_{part}_a_norm" for part in ("q", "kv")},
    **{f"self_attn.{part}_b_proj": f"attn_{part}_b" for part in "kv"},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    **{f"self_attn.indexer.{ours}": f"indexer.{theirs}" for ours, theirs in _INDEXER_NAMES.items()},
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate_up_proj": "ffn_up",
    **{f"{block}.{ours}": f"ffn_{theirs}" for ours, theirs in _PROJECTIONS.items() for block in _FEED_BLOCKS},
    **{
        f"{block}.{shared}.{ours}": f"ffn_{theirs}_shexp"
        for (ours, theirs), block, shared in product(
            _PROJECTIONS.items(), _FEED_BLOCKS, ("shared_expert", "shared_experts")
        )
    },
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"{block}.{name}": "ffn_gate_inp" for block in _FEED_BLOCKS for name in ("gate", "router")},
    **dict.fromkeys(("block_sparse_moe.gate", "router.proj"), "ffn_gate_inp"),
    **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
    "mixer.o_proj": "attn_output",
    "mixer.in_proj": "ssm_in",
    "mixer.conv1d": "ssm_conv1d",
    "mixer.norm": "ssm_norm",
    "mixer.out_proj": "ssm_out",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
# These are no module's weight or bias.
_LAYER_TENSORS = {
    "self_attn.sinks": "attn_sinks.weight",
    **{f"{block}.A_log": "ssm_a" for block in ("linear_attn", "mixer")},
    **{f"{block}.dt_bias": "ssm_dt.bias" for block in ("linear_attn", "mixer")},
    **{f"{block}.gate.e_score_correction_bias": "exp_probs_b.bias" for block in ("mlp", "mixer")},
    "mixer.D": "ssm_d",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
# Qwen3-Next's files may hold these in one matrix, a key head at a time.
BY_KEY_HEAD = {"ssm_ba": ("ssm_beta", "ssm_alpha"), "ssm_in": ("attn_qkv", "attn_gate")}
_EXPERT_NAMES = _PROJECTIONS | {"w1": "gate", "w3": "up", "w2": "down"}
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(?:\w+\.)?experts\.(\d+)\.(\w+)")


class Source(NamedTuple):
    """`stored` is all of the file's tensor `name`, or some of its rows."""

    name: str
    stored: "Stored"


def split_layer(name: str) -> tuple[int | None, str]:
    """The layer's index, if the name has one, and the rest of the name."""
    return (int(found[1]), found[2]) if (found := _LAYER.fullmatch(name)) else (None, name)


def own_name(name: str, spec: ModelSpec) -> str | None:
    """The file's name for a tensor that it holds neither joined to another nor tied."""
    index, rest = split_layer(name)
    module, _, suffix = rest.rpartition(".")
    if index is not None and rest in _LAYER_TENSORS:
        return f"blk.{index}.{_LAYER_TENSORS[rest]}"
    if suffix not in ("weight", "bias"):
        return None
    if index is None:
        return f"{_OUTER_NAMES[module]}.{suffix}" if module in _OUTER_NAMES else None
    if (expert := _EXPERT.fullmatch(module)) and expert[2] in _EXPERT_NAMES:
        return f"blk.{index}.ffn_{_EXPERT_NAMES[expert[2]]}_exps.{suffix}"
    names = spec.norm_names
    norms = dict(zip(names.after or (), ("post_attention_norm", "post_ffw_norm"), strict=False))
    own = (norms | {names.feed: "ffn_norm", names.mixer: "attn_norm"}).get(module) or _LAYER_NAMES.get(module)
    return own and f"blk.{index}.{own}.{suffix}"


def model_name(own: str) -> str:
    """A tensor of the file's, under the Hugging Face name of its layer or module."""
    module, _, rest = own.partition(".")
    outer = {theirs: ours for ours, theirs in _OUTER_NAMES.items()} | {"blk": "model.layers"}
    return f"{outer[module]}.{rest}" if module in outer else own


def find_source(file: GgufFile, spec: ModelSpec, name: str) -> Source | None:
    (index, rest), own = split_layer(name), own_name(name, spec)
    if own is None or (index or 0) >= len(spec.layers):
        return None
    if own not in file.tensors:
        own = next((other for other in _other_names(own, spec) if other in file.tensors), own)
    span = None
    if own not in file.tensors and index is not None:
        own, span = _joined(own, spec.layers[index])
    if (stored := file.tensors.get(own)) is None:
        return None
    # A bias is cut like the rows that it belongs to.
    if is_bias := own.endswith(".bias") and stored.kind == "F32":
        stored = stored._replace(shape=(*stored.shape, 1), row_bytes=4)
    if index is not None and (experts := spec.layers[index].experts) and (member := _EXPERT.match(rest)):
        if len(stored.shape) != 3 or stored.shape[0] != experts.count or int(member[1]) >= experts.count:
            raise ModelError(f"{own} has shape {list(stored.shape)}, and the file has {experts.count} experts.")
        stored = stored.row_range(int(member[1]) * stored.shape[1], stored.shape[1])
    if span is not None:
        if stored.rows != span[2]:
            raise ModelError(f"{own} has {stored.rows:,} rows, and the file's sizes imply {span[2]:,}.")
        stored = stored.row_range(*span[:2])
    return Source(own, stored._replace(shape=(stored.rows,), row_bytes=stored.nbytes) if is_bias else stored)


def _other_names(name: str, spec: ModelSpec) -> list[str]:
    if name == "output.weight":
        return ["token_embd.weight"]
    # Most families have one norm between their blocks, under either name.
    others = [] if spec.norm_names.after else [name.replace("ffn_norm", "post_attention_norm")]
    return others + [name.replace(part, whole) for whole, parts in BY_KEY_HEAD.items() for part in parts]


def _joined(name: str, layer: LayerSpec) -> tuple[str, tuple[int, int, int] | None]:
    """The tensor that the converter may have joined this one into. Its first row there, its rows, and the total."""
    own = name.split(".")[2]
    for whole, parts in _joins(layer).items():
        if own in parts:
            first = sum(list(parts.values())[: list(parts).index(own)])
            return name.replace(own, whole), (first, parts[own], sum(parts.values()))
    return name, None


def _joins(layer: LayerSpec) -> dict[str, dict[str, int]]:
    joins, mixer = {}, layer.mixer
    if layer.experts:
        width = layer.experts.width
        joins["ffn_gate_up_exps"] = {"ffn_gate_exps": width, "ffn_up_exps": width}
    if isinstance(mixer, AttentionSpec):
        queries, keys = mixer.heads * mixer.head_dim * (1 + mixer.gated), mixer.kv_heads * mixer.head_dim
        joins["attn_qkv"] = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    if isinstance(mixer, DeltaSpec):
        joins["attn_qkv_gate"] = {"attn_qkv": mixer.channels, "attn_gate": mixer.value_heads * mixer.value_dim}
        joins["ssm_beta_alpha"] = {"ssm_beta": mixer.value_heads, "ssm_alpha": mixer.value_heads}
    return joins
