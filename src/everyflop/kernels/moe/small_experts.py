"""Launches the two kernels that take one token through small BF16 experts."""

import ctypes

import torch
import triton
from torch import Tensor

from everyflop.core.gates import UNGATED
from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm.resident_gemv import dots_bytes
from everyflop.kernels.moe.expert_weights import ExpertWeights
from everyflop.kernels.moe.gating import Gating
from everyflop.kernels.moe.routing import Routing
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import avoids, launch

# Past these, a block's rows outgrow its registers.
MAX_HIDDEN, MAX_WIDTH, MAX_TOP_K, MAX_EXPERTS = 4096, 1536, 16, 512


class _Route(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "expert_scales", "kv_slots", "places")),
        ("scale", ctypes.c_float),
    )


def suits(chip: Chip, x: Tensor, norm: Norm, experts: int, routing: Routing, *matrices: ExpertWeights) -> bool:
    rule, (_, hidden, width) = routing.rule, matrices[1].shape
    tensors = x, norm.weight, *(part for each in matrices for part in each[:5] if part is not None)
    is_plain = not rule.sigmoid and routing.correction is None and rule.top_groups == rule.groups
    is_small = hidden <= MAX_HIDDEN and width <= MAX_WIDTH and rule.top_k <= MAX_TOP_K and experts <= MAX_EXPERTS
    fits = is_plain and is_small and hidden % 8 == width % 8 == 0 and not avoids("moe/small_experts")
    return chip.has_dependent_launch and fits and all(tensor.dtype == torch.bfloat16 for tensor in tensors)


def choose_tiles(hidden: int, width: int) -> tuple[int, int, int]:
    """The rows and warps of the first kernel's block, and the rows of the second's. A thread holds up to 24 chunks."""
    return 2, 2 if hidden <= 2048 else 4, 8 if width <= 768 else 4


def small_experts(
    chip: Chip,
    x: Tensor,
    norm: Norm,
    logits: Tensor,
    routing: Routing,
    kv_slots: Tensor,
    gate_up: ExpertWeights,
    gating: Gating,
    down: ExpertWeights,
    shared: Tensor | None,
    shared_gate: Tensor | None,
    out: Tensor,
    accumulate: bool,
    places: Tensor | None,
) -> None:
    """As `expert_gemv`."""
    (_, hidden, width), (rule, owned, _, expert_scale), experts = down.shape, routing, logits.shape[1]
    tensors = logits, expert_scale, kv_slots, places
    route = _Route(*(None if tensor is None else tensor.data_ptr() for tensor in tensors), rule.scale)
    common = {"EXPERTS": experts, "INDEX_BITS": triton.next_power_of_2(experts) - 1, "TOP_K": rule.top_k}
    common |= {"FIRST": owned.start, "OWNED": len(owned), "RENORMALIZE": int(rule.renormalize)}
    common |= {"CLAMPED": int(gating.limit is not None)}

    def kernel(name: str, warps: int, defines: dict[str, int]) -> CudaKernel:
        shared_bytes = dots_bytes(defines["ROWS"], warps) + 8 * rule.top_k
        return CudaKernel.of("moe/small_experts.cu", name, chip, 32 * warps, shared_bytes, **common, **defines)

    activated, (rows, warps, down_rows) = x.new_empty(rule.top_k, width), choose_tiles(hidden, width)
    launch(
        kernel(
            "small_gate_up", warps, {"ROWS": rows, "WARPS": warps, "N": 2 * width, "K": hidden, "GATE": gating.kind}
        ),
        (rule.top_k * 2 * width // rows,),
        *(x, norm.weight, ctypes.c_float(norm.eps), route, gate_up.values, gate_up.bias),
        *(ctypes.c_float(gating.limit or 0.0), ctypes.c_float(gating.steepness), activated),
        launch_pdl=True,
    )
    flags = {"GATE": UNGATED, "BIAS": int(down.bias is not None), "ACCUMULATE": int(accumulate)}
    launch(
        kernel("small_down", rule.top_k, flags | {"ROWS": down_rows, "N": hidden, "K": width}),
        (hidden // down_rows,),
        *(activated, route, down.values, down.bias, shared, shared_gate, out),
        launch_pdl=True,
    )
