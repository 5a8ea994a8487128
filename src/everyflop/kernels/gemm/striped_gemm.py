"""A linear layer on a striped 4-bit matrix: the choice of its GEMV or GEMM, their tiles, and their launches."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm, quantize_rows, rms_norm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.linear import dense_linear_reference
from everyflop.kernels.gemm.striping import STRIP_ROWS, UNIT_COLUMNS, Form, Striped, unstripe_reference
from everyflop.kernels.runtime.driver import CudaKernel, TensorMap
from everyflop.kernels.runtime.launch import arrival_counters, kernel_chip, launch

MAX_GEMV_TOKENS = 4
# A lane of the GEMV keeps two registers of inputs for each token and unit.
MAX_GEMV_SETS = 16
# Up to here memory sets the pace, so rounding the inputs would gain nothing.
MAX_UNROUNDED_TOKENS = 64
# Two blocks of this size share an SM, so each kernel fetches weights while the one before it runs.
HALF_SM_BYTES = 113 << 10


class GemvTile(NamedTuple):
    """A warp's ring holds up to `slots` pieces, each of `piece` units."""

    tokens: int
    warps: int
    piece: int
    slots: int
    blocks_per_sm: int = 2


class GemmTile(NamedTuple):
    """Each warp of a warpgroup has `strips`. K is shared among `splits` blocks."""

    tokens: int
    warpgroups: int
    strips: int
    splits: int
    stages: int
    blocks_per_sm: int
    batched: int = 4

    @property
    def rows(self) -> int:
        return 4 * self.warpgroups * self.strips * STRIP_ROWS

    def stage_bytes(self, form: Form, input_bytes: int) -> int:
        return self.tokens * UNIT_COLUMNS * input_bytes + self.rows // STRIP_ROWS * form.unit_bytes + 16


class _Output(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("row_scales", "bias", "values")),
        *((name, ctypes.c_int) for name in ("tokens", "rows")),
    )


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("matrix", "token_scales", "partials", "counters")),
        ("units", ctypes.c_int),
    )


def striped_linear(
    x: Tensor,
    weight: Striped,
    norm: Norm | None,
    epilogue: Epilogue,
    fp8_inputs: bool = False,
    repeatable: bool = False,
) -> None:
    """`epilogue(norm(x) @ weight.T)`. With `fp8_inputs`, a large step rounds `x` to FP8 with a scale for each token."""
    chip = kernel_chip(x, "gemm")
    if chip is None:
        return dense_linear_reference(x, unstripe_reference(weight).to(x.dtype), norm, epilogue)
    if not repeatable and (tile := choose_gemv_tile(len(x), weight.columns, weight.form)):
        return striped_gemv(chip, x, weight, norm, epilogue, tile)
    if fp8_inputs and not repeatable and len(x) > MAX_UNROUNDED_TOKENS and takes_fp8(weight.form):
        values, scales = quantize_rows(x, torch.float8_e4m3fn, norm, by_lane=True)
        return striped_gemm(chip, values, scales, weight, epilogue)
    whole = choose_gemm_tile(chip, len(x), *weight.shape, weight.form, 2)._replace(splits=1) if repeatable else None
    striped_gemm(chip, rms_norm(x, norm) if norm else x, None, weight, epilogue, whole)


def takes_fp8(form: Form) -> bool:
    return not form.fp4 and not form.has_zeros and form.group >= 32


@lru_cache(maxsize=4096)
def choose_gemv_tile(tokens: int, columns: int, form: Form) -> GemvTile | None:
    units, size = cdiv(columns, UNIT_COLUMNS), next_power_of_2(tokens)
    warps = min(8, units)
    if tokens > MAX_GEMV_TOKENS or size * cdiv(units, warps) > MAX_GEMV_SETS:
        return None
    return GemvTile(size, warps, 4, 3) if units <= 4 * warps else GemvTile(size, warps, 2, 4)


@lru_cache(maxsize=4096)
def choose_gemm_tile(chip: Chip, tokens: int, rows: int, columns: int, form: Form, input_bytes: int) -> GemmTile:
    units, size = cdiv(columns, UNIT_COLUMNS), max(next_power_of_2(tokens), 8)
    if size <= 64 and input_bytes == 2:
        tile = GemmTile(size, 2, 1, splits=1, stages=0, blocks_per_sm=2)
        # Each SM should get as many blocks as the next: two if they are long enough to pay for adding them.
        one, two = (min(blocks * chip.sm_count // cdiv(rows, tile.rows), 8) for blocks in (1, 2))
        tile = tile._replace(splits=max(two if units >= two * (6 if size <= 16 else 12) else min(one, units // 4), 1))
    else:
        shapes = (64, 1, 1), (64, 1, 2), (128, 1, 1), (128, 1, 2), (128, 1, 4), (128, 2, 1)
        tiles = [GemmTile(size, 2, strips, splits, 0, 1) for size, strips, splits in shapes if splits <= units]
        tile = min(tiles, key=lambda tile: _microseconds(chip, tile, tokens, rows, units))
    room = HALF_SM_BYTES if tile.blocks_per_sm == 2 else chip.shared_memory_bytes
    return tile._replace(stages=min(room // tile.stage_bytes(form, input_bytes), 12))


def _microseconds(chip: Chip, tile: GemmTile, tokens: int, rows: int, units: int) -> float:
    """Fitted to an H200."""
    waves = cdiv(cdiv(tokens, tile.tokens) * cdiv(rows, tile.rows) * tile.splits, chip.sm_count)
    area = tile.tokens * tile.rows / 128**2
    adding = 2 + area * tile.splits if tile.splits > 1 else 0
    return waves * (cdiv(units, tile.splits) * (0.1 + 0.6 * area) + area + adding)


def striped_gemv(chip: Chip, x: Tensor, weight: Striped, norm: Norm | None, epilogue: Epilogue, tile: GemvTile) -> None:
    if norm and norm.weight.dtype not in (x.dtype, torch.float32):
        x, norm = rms_norm(x, norm), None
    strips, units, unit_bytes = weight.units.shape
    # At the end, a thread takes two rows.
    blocks = max(min(strips, chip.sm_count), cdiv(strips, 4 * tile.warps // tile.tokens or 1))
    own_strips, own_units = cdiv(strips, blocks), cdiv(units, tile.warps)
    piece = min(tile.piece, own_units)
    slots = min(tile.slots, own_strips * cdiv(own_units, piece))
    warp_bytes = slots * (piece * unit_bytes + 8) + tile.tokens * (4 * STRIP_ROWS * own_strips + 4)
    kernel = CudaKernel.of(
        *("gemm/striped_gemv.cu", "striped_gemv", chip, 32 * tile.warps, tile.warps * warp_bytes + 16),
        K=weight.columns,
        TOKENS=tile.tokens,
        WARPS=tile.warps,
        PIECE=piece,
        SLOTS=slots,
        STRIPS=own_strips,
        BLOCKS_PER_SM=tile.blocks_per_sm,
        NORM=norm.weight.element_size() if norm else 0,
        **_defines(weight.form, epilogue),
    )
    norm_weight, eps = norm or (None, 0.0)
    arguments = x, weight.units, norm_weight, ctypes.c_float(eps), _output(weight, epilogue)
    launch(kernel, (blocks,), *arguments, launch_pdl=True)


def striped_gemm(
    chip: Chip, x: Tensor, x_scale: Tensor | None, weight: Striped, epilogue: Epilogue, tile: GemmTile | None = None
) -> None:
    """With `x_scale`, `x` is FP8, in the order that `quantize_rows` gives it `by_lane`."""
    (rows, columns), size = weight.shape, x.element_size()
    tile = tile or choose_gemm_tile(chip, len(x), rows, columns, weight.form, size)
    tasks = cdiv(len(x), tile.tokens) * cdiv(rows, tile.rows) * tile.splits
    partials = x.new_empty(tasks * tile.tokens * tile.rows, dtype=torch.float32) if tile.splits > 1 else None
    counters = arrival_counters(x.device) if tile.splits > 1 else None
    problem = _Problem(*map(_address, (weight.units, x_scale, partials, counters)), weight.units.shape[1])
    registers = {2: 232, 3: 160, 4: 112}[tile.warpgroups] if tile.blocks_per_sm == 1 else 0
    threads = 128 * tile.warpgroups + (128 if registers else 32)
    kernel = CudaKernel.of(
        *("gemm/striped_gemm.cu", "striped_gemm", chip, threads),
        cdiv(tile.stages * tile.stage_bytes(weight.form, size), 1024) * 1024,
        TOKENS=tile.tokens,
        WARPGROUPS=tile.warpgroups,
        STRIPS=tile.strips,
        SPLITS=tile.splits,
        STAGES=tile.stages,
        BLOCKS_PER_SM=tile.blocks_per_sm,
        BATCHED=tile.batched,
        CONSUMER_REGISTERS=registers,
        CLUSTER=1,
        **_defines(weight.form, epilogue),
        **({"FP8": 1} if size == 1 else {}),
    )
    inputs = TensorMap(x.data_ptr(), size, (columns, len(x), 1, 1), (x.stride(0) * size,) * 3, tile.tokens)
    blocks = min(tasks, chip.sm_count * tile.blocks_per_sm)
    launch(kernel, (blocks,), inputs, problem, _output(weight, epilogue), launch_pdl=True)


def _defines(form: Form, epilogue: Epilogue) -> dict[str, int]:
    defines = {"FP4": int(form.fp4), "GROUP": form.group, "ZEROS": int(form.has_zeros), "GATE": int(epilogue.gated)}
    defines |= {"ACCUMULATE": int(epilogue.accumulate), "WIDE_OUTPUT": int(epilogue.out.dtype == torch.float32)}
    return defines | ({"FLOAT16": 1} if form.dtype == torch.float16 else {})


def _output(weight: Striped, epilogue: Epilogue) -> _Output:
    assert epilogue.out.is_contiguous() and (epilogue.bias is None or epilogue.bias.dtype == weight.form.dtype)
    addresses = map(_address, (weight.row_scale, epilogue.bias, epilogue.out))
    return _Output(*addresses, len(epilogue.out), weight.shape[0])


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
