"""Every Triton launch goes through `launch`, so the code that runs a kernel can also just compile it, for any chip."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITCallable, create_function_from_signature

from everyflop.hardware.chip import Chip, chip_of
from everyflop.kernels.runtime.driver import CudaKernel, prefer_shared_share

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
INTERPRETER = Chip("Triton interpreter", 89, 4, 101_376)
MAX_COUNTERS = 1 << 16
# Up to here, GEMMs load their weights straight into registers.
MAX_STREAMED_TOKENS = 16
# On Hopper this leaves 92 KiB of L1, and room for two blocks of the widest attention tile.
SPARING_SHARED_PERCENT = 71
ALL_KERNELS = "all"


@dataclass
class _Mode:
    chip: Chip | None = None
    avoided: frozenset[str] = frozenset()
    intercept: Callable[[Any, tuple[Any, ...], dict[str, Any]], None] | None = None


_mode = _Mode()


def _one_at_a_time(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    lock = threading.Lock()

    def locked(kernel: Any) -> Any:
        with lock:
            return parse(kernel)

    return locked


# Kernels compile in threads. Before Python 3.11.8, two in ast.parse can raise SystemError (python/cpython#106905).
JITCallable.parse = _one_at_a_time(JITCallable.parse)


def avoid(names: Iterable[str]) -> None:
    """From now on, do without these in this process. A name is a kernel's module, a folder of them, or ALL_KERNELS."""
    _mode.avoided = frozenset(names)


def avoids(name: str) -> bool:
    return name in _mode.avoided


def kernel_chip(tensor: Tensor, folder: str = ALL_KERNELS) -> Chip | None:
    """The chip whose kernels handle `tensor`, or None where the torch reference does.

    An operation names its `folder` if its reference can stand in for it among other folders' kernels.
    """
    if _mode.avoided and (folder in _mode.avoided or ALL_KERNELS in _mode.avoided):
        return None
    if _mode.chip is not None:
        return _mode.chip
    if tensor.is_cuda:
        return chip_of(tensor.device)
    return INTERPRETER if INTERPRETED else None


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **meta: Any) -> None:
    """A kernel that is given PDL=True may start before its predecessor ends, and must call `await_inputs`."""
    if meta.get("PDL"):
        meta["launch_pdl"] = True
    if _mode.intercept is not None:
        _mode.intercept(kernel, args, meta)
    elif all(grid):
        compiled = kernel[grid](*args, **meta)
        if meta.get("SPARE_L1"):
            prefer_shared_share(compiled.function, SPARING_SHARED_PERCENT)


def spares_l1(chip: Chip, tokens: int) -> bool:
    """The SPARE_L1 of a kernel with much shared memory, which makes it a function of its own that asks for less.

    An SM keeps its split between shared memory and L1 until it falls idle, and under dependent launch it never does.
    Loads on their way to registers need room in L1, so one greedy kernel would slow every streamed GEMM after it.
    """
    return chip.has_dependent_launch and tokens <= MAX_STREAMED_TOKENS and not INTERPRETED


@contextmanager
def intercepting(chip: Chip | None, intercept: Callable[..., None]) -> Iterator[None]:
    """Hand each launch to `intercept` in place of running it, with tiles chosen for `chip` if one is given."""
    previous = _mode.chip, _mode.intercept
    _mode.chip, _mode.intercept = chip, intercept
    try:
        yield
    finally:
        _mode.chip, _mode.intercept = previous


def _bind(chip: Chip, kernel: Any, args: tuple[Any, ...], meta: dict[str, Any]) -> tuple[Any, ...]:
    """Specialised as a real launch would be: alignment decides vector widths, pipelining and shared memory."""
    backend = make_backend(GPUTarget("cuda", chip.capability, 32))
    meta = {"debug": False, "instrumentation_mode": "", **meta}
    return backend, meta, *create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **meta)


def specialization_of(chip: Chip, kernel: Any, args: tuple[Any, ...], meta: dict[str, Any]) -> str:
    """Equal for two launches of a Triton kernel that compile to the same code."""
    return repr(_bind(chip, kernel, args, meta)[3:])


def compile_offline(chip: Chip, kernel: Any, args: tuple[Any, ...], meta: dict[str, Any]) -> Any:
    """One launch's kernel for `chip`. Needs no GPU. A CUDA C++ kernel compiles itself when asked for its binary."""
    if isinstance(kernel, CudaKernel):
        return kernel
    backend, *bound = _bind(chip, kernel, args, meta)
    options, signature, constants, attributes = kernel._pack_args(backend, *bound)
    source = getattr(kernel, "ASTSource", ASTSource)(kernel, signature, constants, attributes)
    return triton.compile(source, target=backend.target, options=options.__dict__)


@contextmanager
def on_sms(tensor: Tensor, sm_count: int) -> Iterator[None]:
    """Choose tiles and grids for a stream that has only some of the SMs of the tensor's device."""
    previous, chip = _mode.chip, kernel_chip(tensor)
    _mode.chip = chip and replace(chip, sm_count=sm_count)
    try:
        yield
    finally:
        _mode.chip = previous


@contextmanager
def compiling_for(chip: Chip) -> Iterator[list[Any]]:
    """Compile each launch for `chip` and run nothing. Yields the distinct compiled kernels."""
    compiled: list[Any] = []
    seen: set[object] = set()

    def add(kernel: Any, args: tuple[Any, ...], meta: dict[str, Any]) -> None:
        key = (
            kernel
            if isinstance(kernel, CudaKernel)
            else (kernel.cache_key, specialization_of(chip, kernel, args, meta))
        )
        if key not in seen:
            seen.add(key)
            compiled.append(compile_offline(chip, kernel, args, meta))

    with intercepting(chip, add):
        yield compiled


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Compile each launch for this GPU, on every core, and run nothing."""
    binaries: dict[CudaKernel, Future[Any]] = {}

    def begin(kernel: Any, args: tuple[Any, ...], meta: dict[str, Any]) -> None:
        if not isinstance(kernel, CudaKernel):
            kernel.run(*args, grid=(1,), warmup=True, **meta)
        elif kernel not in binaries:
            binaries[kernel] = pool.submit(kernel.binary)

    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool), intercepting(None, begin):
        yield
    for kernel, binary in binaries.items():
        binary.result()
        kernel.run(grid=(1,), warmup=True)


@cache
def arrival_counters(device: torch.device) -> Tensor:
    """Zeros for `arrives_last`, which leaves them zero. Kernels that share them must be on one stream."""
    return torch.zeros(MAX_COUNTERS, dtype=torch.int32, device=device)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Before this call a kernel may write nothing, and read only what no kernel of the step writes."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def arrives_last(counter: tl.tensor, parties: tl.tensor) -> tl.tensor:
    """True in the one block that can now see every party's stores. No block waits, so none can hang."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == parties - 1
    if last:
        tl.store(counter, 0)
    return last


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start moving each address's line into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )
