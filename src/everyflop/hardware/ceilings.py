"""Measures what the device can really do. Each ceiling is the best of several tries, since it is a limit."""

import time
from collections.abc import Callable
from functools import partial

import torch

from everyflop.hardware.chip import chip_of
from everyflop.hardware.device import memory_bytes
from everyflop.hardware.roofline import Ceilings


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    on_gpu = device.type == "cuda"
    size = 4096 if on_gpu else 768 if dtype == torch.float32 else 256
    generator = torch.Generator(device).manual_seed(0)
    a, b = torch.randn(2, size, size, device=device, dtype=dtype, generator=generator)
    flops = 2 * size**3 / best_seconds(partial(torch.mm, a, b.T), device)
    fp8_flops = None
    if on_gpu and chip_of(device).has_fp8:
        one = torch.ones((), device=device)
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        gemm = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        fp8_flops = 2 * size**3 / best_seconds(gemm, device)
    return Ceilings(_read_bandwidth(device, generator), flops, fp8_flops)


def _read_bandwidth(device: torch.device, generator: torch.Generator) -> float:
    """Decoding only reads, and reading alone is faster than copying: take the best of several ways to stream."""
    on_gpu = device.type == "cuda"
    budget = min(4 << 30 if on_gpu else 384 << 20, memory_bytes(device)[0] // 2)
    data = torch.empty(budget // (2 * 4096 * 4) * 2, 4096, device=device)
    data.copy_(torch.rand(1, 4096, device=device, generator=generator))
    source, target = data.chunk(2)
    streams = (partial(target.copy_, source), data.sum, partial(data.sum, 1), partial(torch.mv, data, data[0]))
    return data.nbytes / min(best_seconds(stream, device) for stream in streams)


def best_seconds(call: Callable[[], object], device: torch.device, tries: int = 3) -> float:
    call()
    return min(_gpu_seconds(call) if device.type == "cuda" else _cpu_seconds(call) for _ in range(tries))


def _cpu_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _gpu_seconds(call: Callable[[], object], repeats: int = 4) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # Keeps the device busy while the timed calls are queued.
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats
