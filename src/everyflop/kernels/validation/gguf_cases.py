"""Cases for the GGUF kernels: every type in the GEMV, the GEMM and the expansion, and each tile and epilogue once."""

from typing import Any

import torch
from torch import Tensor

from everyflop.core.gates import GELU, SILU, UNGATED
from everyflop.core.ggml_types import STRIP_ROWS
from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm, rms_norm_reference
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.gguf_blocks import random_blocks
from everyflop.kernels.gemm.gguf_gemm import GgufTile, expand, gguf_gemm
from everyflop.kernels.gemm.gguf_layout import Layout, pack_rows, unpack_reference
from everyflop.kernels.gemm.gguf_linear import gguf_embed
from everyflop.kernels.gemm.gguf_wgmma import gguf_wgmma
from everyflop.kernels.gemm.linear import write_reference
from everyflop.kernels.gemm.striped_loop import GemmTile
from everyflop.kernels.moe.expert_weights import ExpertWeights
from everyflop.kernels.moe.gating import Gating
from everyflop.kernels.moe.grouped_gemm import grouped_gemm, grouped_gemm_reference
from everyflop.kernels.moe.routing import Groups, group_pairs_reference
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.validation.case import ROUNDING, Case, Draw

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# No tile divides these sizes, and the second has only a part of its last unit.
K_TYPES = Layout((("Q4_K", 72), ("Q5_K", 18), ("Q6_K", 40), ("IQ4_XS", 20)), 256 * 9)
PLAIN_TYPES = Layout((("Q4_0", 36), ("Q5_0", 70), ("Q8_0", 21)), 32 * 69)
GATED_ROWS = Layout((("Q4_K", 140),), 256 * 5)
EXPERTS, TOP_K = 40, 2


def draw_matrix(draw: Draw, layout: Layout) -> Tensor:
    if draw.device.type == "meta":
        return torch.empty(sum(layout.part_bytes), dtype=torch.uint8, device=draw.device)
    columns, source = layout.columns, (draw.device, draw.generator)
    return torch.cat([pack_rows(random_blocks(kind, rows, columns, *source), kind) for kind, rows in layout.parts])


def linear_case(
    layout: Layout,
    tokens: int,
    tile: GgufTile | GemmTile,
    gate: int = UNGATED,
    norm_dtype: torch.dtype | None = None,
    dtype: torch.dtype = BF16,
    out_dtype: torch.dtype | None = None,
) -> Case:
    """With a gate, also a bias. With none, the residual add."""
    n, k = layout.rows, layout.columns

    def inputs(draw: Draw) -> tuple[Any, ...]:
        norm = Norm(draw.scales(k).to(norm_dtype), 1e-5) if norm_dtype else None
        out = draw.normal(tokens, n // 2 if gate else n, dtype=out_dtype or dtype)
        epilogue = Epilogue(out, draw.normal(n, dtype=dtype) if gate else None, gate, not gate)
        x = draw.normal(tokens, k, dtype=dtype) * draw.scales(tokens, 1).to(dtype)
        return x, draw_matrix(draw, layout), norm, epilogue

    def run(x: Tensor, packed: Tensor, norm: Norm | None, epilogue: Epilogue) -> Tensor:
        chip = kernel_chip(x)
        assert chip is not None
        if isinstance(tile, GemmTile):
            gguf_wgmma(chip, x, packed, layout, epilogue, tile)
        else:
            gguf_gemm(chip, x, packed, layout, norm, epilogue, tile)
        return epilogue.out

    def reference(x: Tensor, packed: Tensor, norm: Norm | None, epilogue: Epilogue) -> Tensor:
        x = rms_norm_reference(x.float(), norm) if norm else x
        epilogue = epilogue._replace(out=epilogue.out.double())
        write_reference(x.double() @ unpack_reference(packed, layout).double().T, epilogue)
        return epilogue.out

    # The GEMV rounds no weight, so without a norm only float32 sums of codes that are offset by 128 are left.
    exact = tile.tokens == 1 and out_dtype == FP32 and not norm_dtype
    name = f"gguf_linear {_describe(layout, dtype)} {tokens} tokens {'gated' if gate else 'residual'}"
    name += " wgmma" * isinstance(tile, GemmTile)
    return Case(name + " exact" * exact, inputs, run, reference, ROUNDING[FP16] if exact else 6 * ROUNDING[dtype])


def expand_case(layout: Layout, dtype: torch.dtype) -> Case:
    def run(packed: Tensor) -> Tensor:
        chip, out = kernel_chip(packed), packed.new_empty(layout.rows, layout.columns, dtype=dtype)
        assert chip is not None
        expand(chip, packed, layout, out)
        return out

    def reference(packed: Tensor) -> Tensor:
        return unpack_reference(packed, layout)

    name = f"gguf_linear {_describe(layout, dtype)} expanded"
    return Case(name, lambda draw: (draw_matrix(draw, layout),), run, reference, ROUNDING[dtype])


def lookup_case(layout: Layout) -> Case:
    def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
        return draw_matrix(draw, layout), draw.integers([layout.rows - 1, 0, 41, 41, 16])

    def run(packed: Tensor, tokens: Tensor) -> Tensor:
        out = packed.new_empty(len(tokens), layout.columns, dtype=BF16)
        gguf_embed(tokens, packed, layout, out, 3.0)
        return out

    def reference(packed: Tensor, tokens: Tensor) -> Tensor:
        return unpack_reference(packed, layout)[tokens] * 3

    return Case(f"gguf_linear {_describe(layout, BF16)} looked up", inputs, run, reference, ROUNDING[BF16])


def experts_case(layout: Layout, tokens: int, gating: Gating | None, reached: int = EXPERTS) -> Case:
    """With a gate, an input for each token, an addend, and a pool of places. With none, an input for each pair."""
    pool = EXPERTS + 3 * bool(gating)

    def inputs(draw: Draw) -> tuple[Any, ...]:
        values = torch.stack([draw_matrix(draw, layout) for _ in range(pool)])
        matrices = ExpertWeights(values, bias=draw.normal(pool, layout.rows), layout=layout)
        # Some pairs have no expert here.
        chosen = [[EXPERTS - 1 - token * 7 % reached, token % 3 - (tokens > 1)] for token in range(tokens)]
        counts, pairs, *_ = group_pairs_reference(torch.tensor(chosen, dtype=torch.int32), EXPERTS, EXPERTS)
        places = draw.integers([(3 * expert + 2) % pool for expert in range(EXPERTS)]) if gating else None
        groups = Groups(counts.to(draw.device), pairs.to(draw.device), TOP_K, reached, places)
        x = draw.normal(tokens * (1 if gating else TOP_K), layout.columns)
        out = x.new_zeros(tokens * TOP_K, layout.rows // (2 if gating else 1))
        addend = draw.normal(len(out), layout.rows) * (draw.integers(chosen).view(-1, 1) >= 0)
        return x, matrices, groups, addend if gating else None, out

    def run(x: Tensor, matrices: ExpertWeights, groups: Groups, addend: Tensor | None, out: Tensor) -> Tensor:
        return grouped_gemm(x, matrices, groups, gating, addend, out)

    def reference(x: Tensor, matrices: ExpertWeights, groups: Groups, addend: Tensor | None, out: Tensor) -> Tensor:
        out = out.float()
        grouped_gemm_reference(x.float(), matrices, groups, out, gating, addend)
        return out

    name = f"gguf_experts {_describe(layout, BF16)} {tokens} tokens {'gated' if gating else 'plain'}"
    return Case(name, inputs, run, reference, 6 * ROUNDING[BF16])


def wgmma_cases() -> list[Case]:
    k_types, plain_types, gated_rows = map(_in_whole_strips, (K_TYPES, PLAIN_TYPES, GATED_ROWS))
    return [
        linear_case(k_types, 37, GemmTile(32, 1, 1, 4, 3, 2)),
        linear_case(plain_types, 5, GemmTile(8, 2, 1, 1, 4, 2), dtype=FP16, out_dtype=FP32),
        linear_case(gated_rows, 70, GemmTile(64, 2, 2, 2, 3, 1), GELU),
    ]


def gguf_cases(chip: Chip) -> list[Case]:
    gemv, tall_gemv = GgufTile(1, 1, 1, 4, 3, 3), GgufTile(1, 2, 2, 2, 2, 2)
    return [
        linear_case(K_TYPES, 1, gemv, out_dtype=FP32),
        linear_case(PLAIN_TYPES, 1, tall_gemv, norm_dtype=FP32),
        linear_case(PLAIN_TYPES, 1, gemv, dtype=FP16),
        linear_case(GATED_ROWS, 1, tall_gemv, SILU, BF16),
        linear_case(K_TYPES, 13, GgufTile(16, 1, 2, 4, 2, 2), dtype=FP16),
        linear_case(K_TYPES, 37, GgufTile(32, 2, 2, 2, 2, 2, splits=2)),
        linear_case(PLAIN_TYPES, 5, GgufTile(8, 2, 4, 1, 3, 2), out_dtype=FP32),
        linear_case(GATED_ROWS, 70, GgufTile(64, 2, 2, 2, 1, 2, splits=4), GELU),
        *(wgmma_cases() if chip.has_wgmma else []),
        expand_case(K_TYPES, BF16),
        expand_case(PLAIN_TYPES, FP16),
        lookup_case(Layout((("Q8_0", 70),), 32 * 37)),
        experts_case(Layout((("Q6_K", 40),), 512), 1, None),
        experts_case(Layout((("Q4_K", 136),), 256), 100, Gating(limit=1.5, steepness=1.702), reached=5),
        experts_case(Layout((("Q5_0", 20), ("Q8_0", 20)), 96), 9, Gating(), reached=30),
    ]


def _in_whole_strips(layout: Layout) -> Layout:
    return layout._replace(parts=tuple((kind, rows + -rows % STRIP_ROWS) for kind, rows in layout.parts))


def _describe(layout: Layout, dtype: torch.dtype) -> str:
    return f"{'+'.join(kind for kind, _ in layout.parts)} {str(dtype).removeprefix('torch.')}"
