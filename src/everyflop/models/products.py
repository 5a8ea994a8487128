"""The matrix products of a model, with the names and sizes of the checkpoint's modules in each. No torch."""

from typing import NamedTuple

from everyflop.models.spec import ModelSpec


class Product(NamedTuple):
    """`parts` holds each module that shares this input, with its count of rows. A `gated` one is gate, then up."""

    parts: tuple[tuple[str, int], ...]
    columns: int
    biased: bool = False
    gated: bool = False


def attention_products(spec: ModelSpec, name: str) -> tuple[Product, Product]:
    query_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    parts = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
    if spec.fused_checkpoint:
        parts = {f"{name}.qkv_proj": spec.qkv_size}
    qkv = Product(tuple(parts.items()), spec.hidden_size, spec.qkv_bias)
    return qkv, Product(((f"{name}.o_proj", spec.hidden_size),), query_size, spec.output_bias)


def mlp_products(spec: ModelSpec, name: str) -> tuple[Product, Product]:
    width = spec.intermediate_size
    parts = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
    if spec.fused_checkpoint:
        parts = {f"{name}.gate_up_proj": 2 * width}
    gate_up = Product(tuple(parts.items()), spec.hidden_size, spec.mlp_bias, gated=True)
    return gate_up, Product(((f"{name}.down_proj", spec.hidden_size),), width, spec.mlp_bias)


def layer_products(spec: ModelSpec, index: int) -> list[Product]:
    name = f"model.layers.{index}"
    return [*attention_products(spec, f"{name}.self_attn"), *mlp_products(spec, f"{name}.mlp")]


def model_products(spec: ModelSpec) -> list[Product]:
    """All that can be quantised by a scheme: the head is not among them."""
    return [product for index in range(len(spec.layers)) for product in layer_products(spec, index)]
