"""Launches the GEMV and the GEMM for GGUF matrices, dense or experts', and chooses their tiles."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from everyflop.core.ggml_types import BLOCK_TYPES, STRIP_ROWS, UNIT_COLUMNS
from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.gguf_layout import MAX_PARTS, Layout
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import arrival_counters, launch

MAX_TILE_TOKENS = 64
EXPANDING_WARPS = 8


class GgufTile(NamedTuple):
    """Each of `row_warps` has `strips` of 16 rows. K is shared among `depth_warps`, in each of `splits` blocks.

    A warp keeps `depth` turns of weights in flight, and `blocks` an SM bounds its registers. One token is the GEMV.
    """

    tokens: int
    strips: int
    row_warps: int
    depth_warps: int
    depth: int
    blocks: int
    splits: int = 1

    @property
    def rows(self) -> int:
        return STRIP_ROWS * self.strips * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.depth_warps

    def turns(self, layout: Layout) -> int:
        return cdiv(layout.columns, UNIT_COLUMNS * self.depth_warps * self.splits)

    def shared_bytes(self, layout: Layout, norm_bytes: int = 0) -> int:
        """The size of the kernel's `Shared`, which it checks."""
        sums, warps = 4 * self.depth_warps * self.tokens * (self.rows + 4) + 16, self.threads // 32
        stages, weights = min(self.depth + 1, self.turns(layout)), warps * self.strips * layout.slot_bytes
        if self.tokens > 1:
            return max(sums, stages * (weights + 2 * self.tokens * self.depth_warps * UNIT_COLUMNS))
        inputs = cdiv(layout.columns, UNIT_COLUMNS) * (UNIT_COLUMNS * (2 + norm_bytes) + 32)
        return stages * weights + inputs + sums + 4 * warps + 160

    def fitted(self, chip: Chip, layout: Layout) -> "GgufTile":
        """With less depth, if that lets two blocks share an SM, or one fit at all."""
        tiles = [self._replace(depth=depth) for depth in range(self.depth, 0, -1)]
        rooms = chip.shared_memory_bytes // min(self.blocks, 2) - 1024, chip.shared_memory_bytes
        return next((tile for room in rooms for tile in tiles if tile.shared_bytes(layout) <= room), tiles[-1])


class Routed(NamedTuple):
    """What a GEMM of experts has besides: `Groups`' tensors, an `addend`, and the clamped gate's numbers."""

    counts: Tensor
    pairs: Tensor
    places: Tensor | None
    addend: Tensor | None = None
    limit: float | None = None
    steepness: float = 1.0


class _Operands(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "matrix", "norm_weights", "bias", "addend", "out")),
        *((name, ctypes.c_void_p) for name in ("counts", "pairs", "places", "partials", "counters")),
        ("expert_bytes", ctypes.c_int64),
        ("tokens", ctypes.c_int),
        *((name, ctypes.c_float) for name in ("eps", "limit", "steepness")),
    )


@lru_cache(maxsize=4096)
def choose_tile(chip: Chip, tokens: int, layout: Layout, matrices: int = 1) -> GgufTile:
    """`matrices` is the number of experts that get `tokens` each. Their K is never split among blocks."""
    units, strips = cdiv(layout.columns, UNIT_COLUMNS), matrices * layout.row_tiles(STRIP_ROWS)
    if tokens == 1:
        # Where there are rows to spare, several strips share the work of staging the input.
        depth_warps = min(8 if strips < 8 * chip.sm_count else 2, next_power_of_2(cdiv(units, 2)))
        row_warps = max((8 if units >= 8 else 4) // depth_warps, 1)
        tile = GgufTile(1, 1, row_warps, depth_warps, 4, 4).fitted(chip, layout)
        if tile.shared_bytes(layout) <= chip.shared_memory_bytes:
            return tile
    size = min(max(next_power_of_2(tokens), 8), MAX_TILE_TOKENS)
    strips *= cdiv(tokens, size)
    is_tall = strips >= 6 * chip.sm_count
    if units < 4 or (is_tall and size > 16):
        return GgufTile(size, 2, 4, 1, 2, 2).fitted(chip, layout)
    if size <= 16:
        # A turn has little arithmetic to hide its latency, so the fewer turns the better.
        wide = GgufTile(size, 1, 2, 8, 2, 1)
        if not is_tall and units >= 64 and wide.shared_bytes(layout) <= chip.shared_memory_bytes:
            return wide
        return GgufTile(size, 1, *((4, 2) if is_tall else (2, 4)), 3, 2).fitted(chip, layout)
    splits = 1
    while matrices == 1 and strips * splits <= 4 * chip.sm_count and units >= 8 * splits:
        splits *= 2
    return GgufTile(size, 2, 2, 2, 2, 2, splits).fitted(chip, layout)


def gguf_gemm(
    chip: Chip,
    x: Tensor,
    packed: Tensor,
    layout: Layout,
    norm: Norm | None,
    epilogue: Epilogue,
    tile: GgufTile,
    routed: Routed | None = None,
) -> None:
    """Only the GEMV takes a `norm`. With `routed`, `packed` is [experts, bytes] and the bias [experts, n]."""
    out, experts = epilogue.out, len(routed.counts) if routed else 0
    # Each expert that has pairs adds at most one tile that is not full.
    token_tiles = (len(out) + max(min(experts, len(out)), 1) * (tile.tokens - 1)) // tile.tokens
    blocks = token_tiles * layout.row_tiles(tile.rows) * tile.splits
    partials = counters = None
    if tile.splits > 1:
        partials = x.new_empty(blocks, max(tile.tokens * tile.rows, 2 * tile.threads), dtype=torch.float32)
        counters = arrival_counters(x.device)
    counts, pairs, places, addend, limit, steepness = routed or (None, None, None, None, None, 1.0)
    norm_weight, eps = norm or (None, 0.0)
    norm_bytes = 0 if norm_weight is None else norm_weight.element_size()
    name = "gguf_gemv" if tile.tokens == 1 else "gguf_gemm"
    kernel = CudaKernel.of(
        f"gemm/{name}.cu",
        name,
        chip,
        tile.threads,
        tile.shared_bytes(layout, norm_bytes),
        **matrix_defines(layout, x.dtype),
        TOKENS=tile.tokens,
        STRIPS=tile.strips,
        ROW_WARPS=tile.row_warps,
        DEPTH_WARPS=tile.depth_warps,
        DEPTH=min(tile.depth, tile.turns(layout)),
        BLOCKS_PER_SM=tile.blocks,
        SPLITS=tile.splits,
        NORM=norm_bytes,
        GATE=int(epilogue.gated),
        CLAMPED=int(limit is not None),
        ACCUMULATE=int(epilogue.accumulate),
        WIDE_OUT=int(out.dtype == torch.float32),
        ADDEND=int(addend is not None),
        EXPERTS=experts,
        PAIRS_PER_INPUT=len(out) // len(x),
    )
    tensors = x, packed, norm_weight, epilogue.bias, addend, out, counts, pairs, places, partials, counters
    operands = _Operands(
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(packed.stride(0), len(x) if pairs is None else pairs.stride(0), eps, limit or 0.0, steepness),
    )
    launch(kernel, (blocks,), operands, **({"launch_pdl": True} if chip.has_dependent_launch else {}))


def expand(
    chip: Chip, packed: Tensor, layout: Layout, out: Tensor, tokens: Tensor | None = None, scale: float = 1.0
) -> None:
    """Write the matrix to `out`, which has 16 bits. With int32 `tokens`, write their rows of its one part, scaled."""
    threads, shared_bytes = 32 * EXPANDING_WARPS, EXPANDING_WARPS * STRIP_ROWS // 2 * 33 * 16
    defines = matrix_defines(layout, out.dtype) | {"WARPS": EXPANDING_WARPS, "LOOKUP": int(tokens is not None)}
    kernel = CudaKernel.of("gemm/gguf_expand.cu", "gguf_expand", chip, threads, shared_bytes, **defines)
    strips = layout.row_tiles(STRIP_ROWS) if tokens is None else len(tokens)
    blocks = strips * cdiv(layout.columns, EXPANDING_WARPS * UNIT_COLUMNS)
    # A plain launch. As a step's first, it is the barrier after which kernels may read the step's metadata.
    launch(kernel, (blocks,), packed, out, tokens, ctypes.c_float(scale))


def matrix_defines(layout: Layout, dtype: torch.dtype) -> dict[str, int]:
    defines = {"K": layout.columns, "PARTS": len(layout.parts), "SLOT_BYTES": layout.slot_bytes}
    if dtype == torch.float16:
        defines["FLOAT16"] = 1
    for index in range(MAX_PARTS):
        kind, rows = layout.parts[index] if index < len(layout.parts) else (layout.parts[0][0], 0)
        defines |= {f"TYPE_{index}": BLOCK_TYPES[kind].number, f"ROWS_{index}": rows}
    return defines
