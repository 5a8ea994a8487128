"""Cases for the kernels of an encoder, at the widths of BERT and SigLIP."""

from typing import Any

import torch
from torch import Tensor

from everyflop.core.activations import GELU_ERF, GELU_TANH, QUICK_GELU
from everyflop.kernels.attention.contiguous import attention, attention_reference
from everyflop.kernels.attention.problem import UNLIMITED, AttentionProblem
from everyflop.kernels.attention.rotate_heads import Rotations, rotate_heads, rotate_heads_reference
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm, layer_norm_reference
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.elementwise.pointwise import pointwise_reference
from everyflop.kernels.gemm.activated import activated_linear
from everyflop.kernels.validation.case import ATTENTION_ROUNDINGS, ROUNDING, Case, Draw

ROUNDED = ROUNDING[torch.bfloat16]


def layer_norm_case(width: int, keep_sum: bool, centred: bool = True) -> Case:
    def inputs(draw: Draw) -> tuple[Any, ...]:
        norm = LayerNorm(draw.normal(width), draw.normal(width) if centred else None, 1e-6, centred)
        return draw.normal(5, width) + 3, norm, draw.normal(5, width)

    def run(x: Tensor, norm: LayerNorm, update: Tensor) -> tuple[Tensor, Tensor]:
        return layer_norm(x, norm, update, keep_sum), x

    def reference(x: Tensor, norm: LayerNorm, update: Tensor) -> tuple[Tensor, Tensor]:
        x = x.float()
        return layer_norm_reference(x, norm, update, keep_sum), x

    return Case(
        f"layer_norm x{width}" + " residual" * keep_sum + " rms" * (not centred), inputs, run, reference, ROUNDED
    )


def activated_case(name: str, activation: int, tokens: int) -> Case:
    def inputs(draw: Draw) -> tuple[Any, ...]:
        return draw.normal(tokens, 768), draw.normal(1080, 768) / 16, draw.normal(1080), activation

    def reference(x: Tensor, weight: Tensor, bias: Tensor, activation: int) -> Tensor:
        return pointwise_reference(x.float() @ weight.float().T + bias, activation)

    return Case(f"activated_linear {name} {tokens} tokens", inputs, activated_linear, reference, 3 * ROUNDED)


def attention_case(head_dim: int) -> Case:
    def inputs(draw: Draw) -> tuple[Any, ...]:
        starts, (q, k, v) = draw.integers([0, 1, 8, 137, 400]), draw.normal(1, 400, 3, 4, head_dim).unbind(2)
        return (AttentionProblem(q, k, v, starts, starts, UNLIMITED, UNLIMITED, head_dim**-0.5),)

    return Case(f"encoder_attention x{head_dim}", inputs, attention, attention_reference, ATTENTION_ROUNDINGS * ROUNDED)


def rotary_case(head_dim: int, sections: int, normed: bool) -> Case:
    def inputs(draw: Draw) -> tuple[Any, ...]:
        rotations = Rotations(draw.normal(5, head_dim, dtype=torch.float32), sections)
        return draw.normal(5, 3, 12, head_dim), rotations, Norm(draw.normal(3, head_dim), 1e-6) if normed else None

    def run(qkv: Tensor, rotations: Rotations, norms: Norm | None) -> Tensor:
        rotate_heads(qkv, rotations, norms)
        return qkv

    def reference(qkv: Tensor, rotations: Rotations, norms: Norm | None) -> Tensor:
        rotate_heads_reference(qkv := qkv.float(), rotations, norms)
        return qkv

    return Case(f"encoder_attention rotary x{head_dim}" + " normed" * normed, inputs, run, reference, 2 * ROUNDED)


def encoder_cases() -> list[Case]:
    return [
        layer_norm_case(768, keep_sum=False),
        layer_norm_case(1152, keep_sum=True),
        layer_norm_case(1024, keep_sum=True, centred=False),
        rotary_case(72, 1, normed=False),
        rotary_case(72, 2, normed=True),
        activated_case("gelu", GELU_ERF, 70),
        activated_case("gelu", GELU_ERF, 700),
        activated_case("gelu_tanh", GELU_TANH, 700),
        activated_case("quick_gelu", QUICK_GELU, 70),
        *map(attention_case, (32, 64, 72)),
    ]
