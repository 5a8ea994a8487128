"""The tiles and the launch of the GEMMs that run striped_loop.cuh: on striped 4-bit matrices, and on GGUF's."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from everyflop.hardware.chip import Chip
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.striping import STRIP_ROWS, UNIT_COLUMNS
from everyflop.kernels.runtime.driver import CudaKernel, TensorMap
from everyflop.kernels.runtime.launch import arrival_counters, launch

# Two blocks of this size share an SM, so each kernel fetches weights while the one before it runs.
HALF_SM_BYTES = 113 << 10


class GemmTile(NamedTuple):
    """Each warp of a warpgroup has `strips`. K is shared among `splits` blocks."""

    tokens: int
    warpgroups: int
    strips: int
    splits: int
    stages: int
    blocks_per_sm: int

    @property
    def rows(self) -> int:
        return 4 * self.warpgroups * self.strips * STRIP_ROWS

    def stage_bytes(self, unit_bytes: int, input_bytes: int) -> int:
        return self.tokens * UNIT_COLUMNS * input_bytes + self.rows // STRIP_ROWS * unit_bytes + 16


class Strips(NamedTuple):
    """A matrix as the loop needs it. `unit_bytes` is a unit's room in shared memory, and `defines` are its format's."""

    data: Tensor
    row_tiles: int
    unit_bytes: int
    defines: dict[str, int]


class Output(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("row_scales", "bias", "values")),
        *((name, ctypes.c_int) for name in ("tokens", "rows")),
    )


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("matrix", "token_scales", "partials", "counters")),
        ("units", ctypes.c_int),
    )


@lru_cache(maxsize=4096)
def choose_gemm_tile(
    chip: Chip, tokens: int, rows: int, columns: int, unit_bytes: int, input_bytes: int, unpacking_us: float = 0.1
) -> GemmTile:
    """`unpacking_us` is what the format adds to a block's time for each unit."""
    units = cdiv(columns, UNIT_COLUMNS)
    if tokens <= 64 and input_bytes == 2:
        tile = _narrow_tile(chip, max(next_power_of_2(tokens), 8), rows, units)
        # A dependent launch may give one SM two blocks and another none. With one more stage, two do not fit.
        wants_own_sm = cdiv(rows, tile.rows) * tile.splits <= chip.sm_count
        return tile._replace(stages=HALF_SM_BYTES // tile.stage_bytes(unit_bytes, input_bytes) + wants_own_sm)
    shapes = (64, 1, 1), (64, 1, 2), (128, 1, 1), (128, 1, 2), (128, 1, 4), (128, 2, 1)
    tiles = [GemmTile(size, 2, strips, splits, 0, 1) for size, strips, splits in shapes if splits <= units]
    tile = min(tiles, key=lambda tile: _microseconds(chip, tile, tokens, rows, units, unpacking_us))
    return tile._replace(stages=min(chip.shared_memory_bytes // tile.stage_bytes(unit_bytes, input_bytes), 12))


def _narrow_tile(chip: Chip, size: int, rows: int, units: int) -> GemmTile:
    """Each SM should get as many blocks as the next: two if they are long enough to pay for adding them."""
    tile = GemmTile(size, 2, 1, splits=1, stages=0, blocks_per_sm=2)
    one, two = (min(blocks * chip.sm_count // cdiv(rows, tile.rows), 8) for blocks in (1, 2))
    least_units = max(6, size * 3 // 8)
    splits = max(two if units >= two * least_units else min(one, units // 4), 1)
    if size == 64 and splits >= 4 and units <= 8 * splits:
        # Adding the splits would take longer than making them.
        return tile._replace(warpgroups=1, splits=splits // 2)
    return tile._replace(splits=splits)


def _microseconds(chip: Chip, tile: GemmTile, tokens: int, rows: int, units: int, unpacking_us: float) -> float:
    """Fitted to an H200."""
    waves = cdiv(cdiv(tokens, tile.tokens) * cdiv(rows, tile.rows) * tile.splits, chip.sm_count)
    area = tile.tokens * tile.rows / 128**2
    adding = 2 + area * tile.splits if tile.splits > 1 else 0
    return waves * (cdiv(units, tile.splits) * (unpacking_us + 0.6 * area) + area + adding)


def launch_gemm(
    name: str,
    chip: Chip,
    x: Tensor,
    x_scale: Tensor | None,
    strips: Strips,
    epilogue: Epilogue,
    output: Output,
    tile: GemmTile,
) -> None:
    (tokens, columns), size = x.shape, x.element_size()
    tasks = cdiv(tokens, tile.tokens) * strips.row_tiles * tile.splits
    partials = x.new_empty(tasks * tile.tokens * tile.rows, dtype=torch.float32) if tile.splits > 1 else None
    counters = arrival_counters(x.device) if tile.splits > 1 else None
    problem = _Problem(*map(_address, (strips.data, x_scale, partials, counters)), cdiv(columns, UNIT_COLUMNS))
    registers = 232 if tile.blocks_per_sm == 1 else 0
    threads = 128 * tile.warpgroups + (128 if registers else 32)
    kernel = CudaKernel.of(
        f"gemm/{name}.cu",
        name,
        chip,
        threads,
        cdiv(tile.stages * tile.stage_bytes(strips.unit_bytes, size), 1024) * 1024,
        TOKENS=tile.tokens,
        WARPGROUPS=tile.warpgroups,
        STRIPS=tile.strips,
        SPLITS=tile.splits,
        STAGES=tile.stages,
        BLOCKS_PER_SM=tile.blocks_per_sm,
        CONSUMER_REGISTERS=registers,
        CLUSTER=1,
        **strips.defines,
        **epilogue_defines(epilogue),
        **({"FP8": 1} if size == 1 else {}),
    )
    inputs = TensorMap(x.data_ptr(), size, (columns, tokens, 1, 1), (x.stride(0) * size,) * 3, tile.tokens)
    launch(kernel, (min(tasks, chip.sm_count * tile.blocks_per_sm),), inputs, problem, output, launch_pdl=True)


def epilogue_defines(epilogue: Epilogue) -> dict[str, int]:
    """For row_pair.cuh."""
    is_wide = epilogue.out.dtype == torch.float32
    return {"GATE": int(epilogue.gated), "ACCUMULATE": int(epilogue.accumulate), "WIDE_OUTPUT": int(is_wide)}


def output_of(epilogue: Epilogue, rows: int, row_scale: Tensor | None = None) -> Output:
    assert epilogue.out.is_contiguous() and (epilogue.bias is None or epilogue.bias.element_size() == 2)
    return Output(*map(_address, (row_scale, epilogue.bias, epilogue.out)), len(epilogue.out), rows)


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
