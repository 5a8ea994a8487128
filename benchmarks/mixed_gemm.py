"""Times the W4A16 GEMM beside vLLM's Marlin and Machete, on the four matrices of Llama-3.1-8B. Needs a GPU and vLLM.

    python -m benchmarks.mixed_gemm results.json [ROWS...]

All multiply BF16 by the same symmetric codes, in groups of 128, with nothing fused. Beside them are W4A8, whose time
includes rounding its inputs, and cuBLAS on the matrix in BF16. Each is first compared with a float32 GEMM. They then
take turns to replay a CUDA graph that rotates through more weights than L2 holds.
"""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import vllm
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from benchmarks.library_in_engine import SHAPES
from benchmarks.timing import graph_timer, relative_error
from everyflop.bench.provenance import provenance
from everyflop.kernels.gemm import striped_gemm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.models.loading.quantized.matrix import Matrix
from everyflop.support.files import write_json

ROWS = (1, 8, 16, 32, 64, 128, 256, 2048)
GROUP, ROTATED_BYTES, TURNS = 128, 200 << 20, 7
# Rounding the inputs to FP8 alone gives 0.027.
TOLERANCE, FP8_TOLERANCE = 0.01, 0.04
INT4 = scalar_types.uint4b8


def gptq_words(codes):
    """[n, k / 8] words of eight codes each, the first in the low bits."""
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)


def everyflop(codes, scale, **form):
    weight = Matrix("int4", codes, scale, **form).weight()

    def multiply(x):
        out = x.new_empty(len(x), weight.rows)
        weight.multiply(x, None, Epilogue(out))
        return out

    return multiply


def everyflop_w4a8(codes, scale):
    """Rounds its inputs from 65 rows on, which is sooner than the engine does."""
    return patch.object(striped_gemm, "MAX_UNROUNDED_TOKENS", 64)(everyflop(codes, scale, fp8_inputs=True))


def cublas_bf16(codes, scale):
    return partial(torch.nn.functional.linear, weight=Matrix("int4", codes, scale).dequantized().bfloat16())


def marlin(codes, scale):
    (n, k), none = codes.shape, marlin_utils.marlin_make_empty_g_idx(codes.device)
    return partial(
        marlin_utils.apply_gptq_marlin_linear,
        weight=ops.gptq_marlin_repack(gptq_words(codes).T.contiguous(), none, k, n, 4),
        weight_scale=marlin_utils.marlin_permute_scales(scale.T.contiguous(), k, n, GROUP),
        weight_zp=none,
        g_idx=none,
        g_idx_sort_indices=none,
        workspace=marlin_utils.marlin_make_workspace_new(codes.device),
        wtype=INT4,
        output_size_per_partition=n,
        input_size_per_partition=k,
        is_k_full=True,
    )


def machete(codes, scale):
    words = ops.machete_prepack_B(gptq_words(codes).T, a_type=scale.dtype, b_type=INT4, group_scales_type=scale.dtype)
    return partial(ops.machete_mm, b_q=words, b_type=INT4, b_group_scales=scale.T.contiguous(), b_group_size=GROUP)


def contests(name, row_counts):
    n, k = SHAPES[name]
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
    scale = ((torch.rand(n, k // GROUP, device="cuda") + 0.5) * k**-0.5 / 4).bfloat16()
    exact = (codes.float() - 8) * scale.float().repeat_interleave(GROUP, 1)
    kernels = [everyflop, marlin, cublas_bf16] + [machete, everyflop_w4a8] * (
        torch.cuda.get_device_capability() == (9, 0)
    )
    copies = range(-(-ROTATED_BYTES // (n * k // 2)))
    weights = {kernel.__name__: [kernel(codes, scale.clone()) for _ in copies] for kernel in kernels}
    for rows in row_counts:
        x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
        expected = x.float() @ exact.T
        errors = {kernel: relative_error(each[0](x), expected) for kernel, each in weights.items()}
        right = [kernel for kernel in weights if errors[kernel] < (FP8_TOLERANCE if "a8" in kernel else TOLERANCE)]
        timers = [graph_timer([partial(multiply, x) for multiply in weights[kernel] * 2]) for kernel in right]
        turns = [[timer() for timer in timers] for _ in range(TURNS)]
        times = dict(zip(right, map(statistics.median, zip(*turns, strict=True)), strict=True))
        figures = [f"{kernel} {times[kernel]:7.1f} us" if kernel in times else f"{kernel} WRONG" for kernel in weights]
        print(f"{name:8}{rows:5} rows:", "; ".join(figures), flush=True)
        yield {"matrix": name, "n": n, "k": k, "rows": rows, "microseconds": times, "relative_error": errors}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("rows", type=int, nargs="*", default=ROWS)
    options = parser.parse_args()
    record = {"format": "everyflop.mixed_gemm", "format_version": 1, **provenance(torch.cuda.get_device_name())}
    record["versions"]["vllm"], record["contests"] = vllm.__version__, []
    for name in SHAPES:
        record["contests"] += contests(name, options.rows)
        write_json(options.output, record)
    sys.exit(any(contest["microseconds"].keys() != contest["relative_error"].keys() for contest in record["contests"]))
