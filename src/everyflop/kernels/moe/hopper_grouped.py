"""Launches the grouped GEMM on Hopper, whose tiles are as wide as their expert's tokens."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from everyflop.core.gates import UNGATED
from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import quantize_rows
from everyflop.kernels.gemm.unpacking import WEIGHT_ONLY_FP8
from everyflop.kernels.moe.expert_weights import ExpertWeights
from everyflop.kernels.moe.gating import Gating
from everyflop.kernels.moe.routing import Groups
from everyflop.kernels.runtime.driver import TMA_ROW_BYTES, CudaKernel, TensorMap
from everyflop.kernels.runtime.launch import avoids, launch

TILE_ROWS = 256
MAX_EXPERTS, MAX_STAGES = 1024, 12
GRAIN = 16
# Up to so many pairs an expert, the portable kernel's smaller tiles spread better over the chip.
SPARSE_SHARE = 6
MXFP8_GROUP = 32


class HopperTile(NamedTuple):
    """A tile holds up to `tokens`. The blocks of a `cluster` share them, which needs sorted inputs."""

    tokens: int
    cluster: int = 1


class Order(NamedTuple):
    """Whether the rows of the inputs and of the results lie group after group. Otherwise they go by pair."""

    inputs: bool = False
    results: bool = False


BY_PAIR = Order()


class _Form(NamedTuple):
    """`depth` is the columns of a step, and `row_bytes` and `token_bytes` are what a step holds of each."""

    depth: int
    row_bytes: int
    token_bytes: int
    defines: dict[str, int]


class _Matrices(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("words", "scales", "zeros", "row_scales", "bias"))


class _Groups(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in ("counts", "pairs", "places")), ("capacity", ctypes.c_int))


class _Results(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("out", "addend")),
        *((name, ctypes.c_float) for name in ("limit", "steepness")),
    )


def _form(dtype: torch.dtype, matrices: ExpertWeights) -> _Form | None:
    """None for weights that the kernel cannot multiply by inputs of this type."""
    values, scale, zeros = matrices[:3]
    group, by_row = matrices.group, matrices.group == matrices.shape[2]
    if scale is None:
        return _Form(64, TMA_ROW_BYTES, TMA_ROW_BYTES, {"BITS": 16}) if values.dtype == dtype else None
    if values.dtype == torch.float8_e4m3fn and (by_row or group == 128):
        return _Form(128, TMA_ROW_BYTES + 4, TMA_ROW_BYTES + 4, {"BITS": 8, "FP8": 1})
    # Unpacking needs BF16's range.
    if dtype != torch.bfloat16:
        return None
    if values.dtype in (torch.float8_e4m3fn, WEIGHT_ONLY_FP8) and (by_row or group == MXFP8_GROUP):
        return _Form(128, TMA_ROW_BYTES + 4 * cdiv(128, group), 2 * TMA_ROW_BYTES, {"BITS": 8})
    if not matrices.packed or scale.element_size() != (1 if matrices.fp4 else 2):
        return None
    if (group % 64 and group not in (16, 32)) or (zeros is not None and zeros.dtype != torch.uint8):
        return None
    defines = {"BITS": 4, "FP4": matrices.fp4, "ZEROS": zeros is not None}
    defines |= {"EXPONENT_SCALES": scale.dtype == torch.uint8, "FLOAT16_SCALES": scale.dtype == torch.float16}
    return _Form(64, 33 + cdiv(64, group) * (scale.element_size() + (zeros is not None)), TMA_ROW_BYTES, defines)


def suits(chip: Chip, dtype: torch.dtype, matrices: ExpertWeights, groups: Groups) -> bool:
    """For inputs of type `dtype`."""
    (_, n, k), (experts, tokens) = matrices.shape, groups.pairs.shape
    if not chip.has_wgmma or dtype.itemsize != 2 or matrices.layout or avoids("moe/hopper_grouped"):
        return False
    # The two kernels round their activations differently, so `repeatable` keeps to one.
    is_sparse = tokens * groups.top_k <= SPARSE_SHARE * groups.spread
    if is_sparse and matrices.values.element_size() > 1 and not matrices.repeatable:
        return False
    form, is_biased_alike = _form(dtype, matrices), matrices.bias is None or matrices.bias.dtype == dtype
    fits = n % 32 == 0 and n >= TILE_ROWS and experts <= MAX_EXPERTS
    return form is not None and is_biased_alike and fits and k % form.depth == 0


def choose_tile(matrices: ExpertWeights, order: Order) -> HopperTile:
    if matrices.scale is None:
        return HopperTile(176)
    # Groups of FP8 scales need registers for a second set of sums, and unpacking FP8 needs inputs twice as deep.
    is_narrow = not matrices.packed and (matrices.group < matrices.shape[2] or not matrices.rounds_inputs)
    return HopperTile(128 if is_narrow else 160, 2 if order.inputs and matrices.packed else 1)


def hopper_grouped_gemm(
    chip: Chip,
    x: Tensor,
    matrices: ExpertWeights,
    groups: Groups,
    out: Tensor,
    gating: Gating | None,
    addend: Tensor | None,
    order: Order = BY_PAIR,
) -> None:
    (_, n, k), (experts, tokens), form = matrices.shape, groups.pairs.shape, _form(x.dtype, matrices)
    assert form is not None
    tile = choose_tile(matrices, order)
    values, scale, zeros, row_scale, bias = matrices[:5]
    x_scale, limit = None, gating.limit if gating else None
    if "FP8" in form.defines:
        x, x_scale = quantize_rows(x, values.dtype, None, matrices.group if matrices.group < k else None)
    elif form.defines["BITS"] == 8 and matrices.group == k:
        row_scale = scale
    defines = form.defines | {
        "N": n,
        "K": k,
        "GROUP": matrices.group,
        "EXPERTS": experts,
        "PAIRS_PER_INPUT": len(out) // len(x),
    }
    defines |= {"GATE": gating.kind if gating else UNGATED, "CLAMPED": limit is not None}
    defines |= {"ROW_SCALES": row_scale is not None, "BIAS": bias is not None, "ADDEND": addend is not None}
    defines |= {"SORTED_IN": order.inputs, "SORTED_OUT": order.results}
    defines |= {"FLOAT16": 1} if out.dtype == torch.float16 else {}
    stage_bytes = cdiv(TILE_ROWS * form.row_bytes + tile.tokens * form.token_bytes, 1024) * 1024
    most_tiles = min(len(out), experts + len(out) // tile.tokens) * cdiv(n, TILE_ROWS * tile.cluster)
    launch(
        _kernel(chip, tile, stage_bytes, experts, tuple(defines.items())),
        (min(chip.sm_count // tile.cluster, most_tiles) * tile.cluster,),
        _tensor_map(values, TILE_ROWS // 2, gating is not None),
        _Matrices(*_addresses(values, scale, zeros, row_scale, bias)),
        _Groups(*_addresses(groups.counts, groups.pairs, groups.places), tokens),
        *(_tensor_map(x[None], GRAIN), x, x_scale),
        _Results(*_addresses(out, addend), limit or 0.0, gating.steepness if gating else 1.0),
        launch_pdl=True,
    )


@cache
def _kernel(
    chip: Chip, tile: HopperTile, stage_bytes: int, experts: int, defines: tuple[tuple[str, int], ...]
) -> CudaKernel:
    # The outboxes, the barriers and the schedule.
    other_bytes = cdiv(4096 + 256 + 16 * experts, 1024) * 1024
    stages = min(MAX_STAGES, (chip.shared_memory_bytes - other_bytes) // stage_bytes)
    return CudaKernel.of(
        "moe/hopper_grouped.cu",
        "hopper_grouped",
        chip,
        threads=384,
        shared_bytes=stages * stage_bytes + other_bytes,
        **{name: int(value) for name, value in defines},
        TOKENS=tile.tokens,
        STAGES=stages,
        CLUSTER=tile.cluster,
    )


def _addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _tensor_map(values: Tensor, box_rows: int, gated: bool = False) -> TensorMap:
    """A gate and its up make one row. 4-bit weights need no map, and get one only to fill its place."""
    (places, n), k, size = values.shape[:2], values.stride(1), values.element_size()
    rows, columns = (n // 2, 2 * k) if gated else (n, k)
    strides = columns * size, n * k * size, n * k * size
    return TensorMap(values.data_ptr(), size, (columns, rows, places, 1), strides, box_rows)
