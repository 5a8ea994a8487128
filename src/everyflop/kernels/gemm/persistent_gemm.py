"""The GEMM for many tokens on Hopper: one block an SM, operands by TMA, and the epilogue fused."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from everyflop.core.activations import IDENTITY
from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.pointwise import activate_tile
from everyflop.kernels.gemm.epilogue import Epilogue, scale_and_activate
from everyflop.kernels.runtime.launch import await_inputs, launch

DEPTH_BYTES = 128


class PersistentTile(NamedTuple):
    """`band` rows of tiles are walked together, so that their operands stay in L2."""

    tokens: int = 128
    rows: int = 256
    warps: int = 8
    stages: int = 4
    band: int = 8


def fits(chip: Chip, weight: Tensor, epilogue: Epilogue) -> bool:
    """TMA wants every row to start on 16 bytes."""
    aligned = weight.stride(0) * weight.element_size() % 16 == 0 and epilogue.out.shape[1] % 8 == 0
    return chip.has_wgmma and aligned and weight.element_size() <= 2 and epilogue.out.element_size() == 2


def tile_cost(chip: Chip, m: int, n: int, tile: PersistentTile) -> float:
    """The results that the busiest SM makes. A narrow tile pays for reading its operands more often."""
    tiles = -(-m // tile.tokens) * -(-n // tile.rows)
    return -(-tiles // chip.sm_count) * tile.tokens * tile.rows * (1.0 if tile.rows == 256 else 1.12)


def choose_tile(chip: Chip, m: int, n: int) -> PersistentTile:
    """The tile that wastes least on the last wave."""
    return min(PersistentTile(), PersistentTile(rows=128, stages=5), key=lambda tile: tile_cost(chip, m, n, tile))


@triton.jit
def _tile_origin(
    index: tl.tensor, token_tiles: tl.tensor, ROW_TILES: tl.constexpr, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    band_start = index // (BAND * ROW_TILES) * BAND
    height = tl.minimum(token_tiles - band_start, BAND)
    within = index % (BAND * ROW_TILES)
    return band_start + within % height, within // height


@triton.jit(do_not_specialize=["m"])
def _persistent_gemm_kernel(
    x: tl.tensor_descriptor,
    x_scale: tl.tensor,
    weight: tl.tensor_descriptor,
    weight_scale: tl.tensor,
    out: tl.tensor_descriptor,
    bias: tl.tensor,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    m: int,
    N: tl.constexpr,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROW_TILES: tl.constexpr = (N + ROWS - 1) // ROWS
    token_tiles, blocks = tl.cdiv(m, TOKENS), tl.num_programs(0)
    await_inputs(PDL)
    # The epilogue counts tiles on its own, so that the pipeliner can load the next tile while it runs.
    finished = tl.program_id(0) - blocks
    for index in tl.range(tl.program_id(0), token_tiles * ROW_TILES, blocks, flatten=True):
        token_tile, row_tile = _tile_origin(index, token_tiles, ROW_TILES, BAND)
        sums = tl.zeros((TOKENS, ROWS), tl.int32 if x.dtype == tl.int8 else tl.float32)
        for step in range((K + DEPTH - 1) // DEPTH):
            values = x.load([token_tile * TOKENS, step * DEPTH])
            weights = weight.load([row_tile * ROWS, step * DEPTH])
            sums = tl.dot(values, weights.T, sums, out_dtype=sums.dtype)

        finished += blocks
        token_tile, row_tile = _tile_origin(finished, token_tiles, ROW_TILES, BAND)
        tile = sums.to(tl.float32)
        if x_scale is not None:
            tile *= tl.load(x_scale + tl.minimum(token_tile * TOKENS + tl.arange(0, TOKENS), m - 1))[:, None]
        # Two halves, one after the other: half the registers for scales, and half the shared memory for the store.
        halves = tl.split(tl.permute(tl.reshape(tile, (TOKENS, 2, ROWS // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            column = row_tile * ROWS + half * (ROWS // 2)
            result = scale_and_activate(halves[half], column, weight_scale, bias, N, GATED)
            if ACTIVATION:
                result = activate_tile(result, ACTIVATION)
            result = result.to(out.dtype)
            origin = [token_tile * TOKENS, column // 2 if GATED else column]
            if ACCUMULATE:
                out.atomic_add(origin, result)
            else:
                out.store(origin, result)


def persistent_gemm(
    chip: Chip,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    epilogue: Epilogue,
    tile: PersistentTile | None = None,
    activation: int = IDENTITY,
) -> None:
    """`x` is [m, k] and `weight` [n, k]. 8-bit operands have one scale a row."""
    m, (n, k) = len(x), weight.shape
    tile = tile or choose_tile(chip, m, n)
    depth = DEPTH_BYTES // x.element_size()
    store_shape = [tile.tokens, tile.rows // (4 if epilogue.gated else 2)]
    launch(
        _persistent_gemm_kernel,
        (min(chip.sm_count, triton.cdiv(m, tile.tokens) * triton.cdiv(n, tile.rows)),),
        *(TensorDescriptor.from_tensor(x, [tile.tokens, depth]), x_scale),
        *(TensorDescriptor.from_tensor(weight, [tile.rows, depth]), weight_scale),
        *(TensorDescriptor.from_tensor(epilogue.out, store_shape), *epilogue[1:], m, n, k),
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        DEPTH=depth,
        BAND=tile.band,
        ACTIVATION=activation,
        PDL=chip.has_dependent_launch,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
