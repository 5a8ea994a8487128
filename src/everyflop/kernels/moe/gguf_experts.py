"""The grouped GEMM for experts in a GGUF type."""

from torch import Tensor

from everyflop.core.gates import UNGATED
from everyflop.hardware.chip import Chip
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.gguf_gemm import GgufTile, Routed, choose_tile, gguf_gemm
from everyflop.kernels.gemm.gguf_layout import Layout
from everyflop.kernels.moe.expert_weights import ExpertWeights
from everyflop.kernels.moe.gating import Gating, gate_reference
from everyflop.kernels.moe.routing import Groups

REPEATABLE_TILE = GgufTile(32, 2, 4, 1, 2, 2)


def choose_grouped_tile(chip: Chip, pairs: int, groups: Groups, layout: Layout) -> GgufTile:
    # While few pairs share an expert, each is a GEMV of its own.
    share = pairs / groups.spread
    tokens = 1 if pairs == groups.top_k or share <= 0.25 else max(int(1.5 * share), 2)
    return choose_tile(chip, tokens, layout, max(min(pairs, groups.spread), 2))


def gguf_grouped_gemm(
    chip: Chip,
    x: Tensor,
    matrices: ExpertWeights,
    groups: Groups,
    out: Tensor,
    gating: Gating | None,
    addend: Tensor | None,
) -> None:
    layout = matrices.layout
    assert layout is not None
    tile = REPEATABLE_TILE if matrices.repeatable else choose_grouped_tile(chip, len(out), groups, layout)
    routed = Routed(groups.counts, groups.pairs, groups.places)
    if len(layout.parts) == 1:
        routed = Routed(*routed[:3], addend, *(gating or Gating())[1:3])
        epilogue = Epilogue(out, matrices.bias, gating.kind if gating else UNGATED)
        return gguf_gemm(chip, x, matrices.values, layout, None, epilogue, tile, routed)
    # Gate and up differ in type, so no tile holds both.
    assert gating is not None
    halves = x.new_zeros(len(out), layout.rows)
    bias = None if matrices.bias is None else matrices.bias.unflatten(1, (-1, 2)).mT.flatten(1)
    gguf_gemm(chip, x, matrices.values, layout, None, Epilogue(halves, bias), tile, routed)
    paired = halves.unflatten(1, (2, -1)).mT.flatten(1).float()
    out.copy_(gate_reference(paired if addend is None else paired + addend, gating))
