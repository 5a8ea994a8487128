"""Loads a compiled kernel and launches it on torch's current stream, where a CUDA graph can capture it."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from everyflop.core.errors import EveryflopError
from everyflop.hardware.chip import Chip
from everyflop.kernels.runtime.compiler import Binary, Defines, compile_cuda

TMA_ROW_BYTES = 128
TENSOR_MAP_BYTES = 128
_SUM_TYPES = {torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}


class TensorMap(NamedTuple):
    """What TMA needs to move boxes of `box_rows` rows of 128 bytes. Dimensions run innermost first.

    The first is contiguous; `strides` has the other three's, in bytes. `sum_type` is for a map that TMA adds to.
    """

    address: int
    item_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box_rows: int
    sum_type: torch.dtype | None = None


@dataclass(frozen=True)
class CudaKernel:
    """One function of one source, for one chip. It is launched as a Triton kernel is: `launch(kernel, grid, *args)`."""

    source: str
    name: str
    capability: int
    threads: int
    shared_bytes: int
    defines: Defines
    # For `prefer_shared_share`. None leaves it to the driver.
    shared_percent: int | None = None

    @classmethod
    def of(
        cls, source: str, name: str, chip: Chip, threads: int, shared_bytes: int = 0, **defines: int
    ) -> "CudaKernel":
        """`shared_bytes` is dynamic shared memory. The source asserts that it is enough."""
        return cls(
            source, name, chip.capability, threads, shared_bytes, (*defines.items(), ("SHARED_BYTES", shared_bytes))
        )

    def binary(self) -> Binary:
        return compile_cuda(self.source, self.capability, self.defines)

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self.run, grid=grid)

    def run(self, *args: Any, grid: tuple[int], warmup: bool = False, launch_pdl: bool = False) -> None:
        """With `launch_pdl` the kernel may start before its predecessor ends, and must call `await_inputs`."""
        self.binary()  # First, because it says what to install if the bindings are missing.
        device = torch.cuda.current_device()
        use_context(device)
        function = _load(self, device)
        if warmup:
            return
        values = [_encode(arg) if isinstance(arg, TensorMap) else as_c_value(arg) for arg in args]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = triton.runtime.driver.active.get_current_stream(device)
        if launch_pdl:
            settings = _dependent_launch(grid[0], self.threads, self.shared_bytes, stream)
            return call_driver("cuLaunchKernelEx", settings, function, ctypes.addressof(pointers), 0)
        shape = (*grid, 1, 1, self.threads, 1, 1)
        call_driver("cuLaunchKernel", function, *shape, self.shared_bytes, stream, ctypes.addressof(pointers), 0)


def as_c_value(arg: Any) -> Any:
    """A tensor becomes its address, None a null pointer and an int a 32-bit int. Anything else is a ctypes value."""
    if arg is None or isinstance(arg, Tensor):
        return ctypes.c_void_p(None if arg is None else arg.data_ptr())
    return ctypes.c_int(arg) if isinstance(arg, int) else arg


@cache
def prefer_shared_share(function: int, percent: int) -> None:
    """Ask for this share of the most shared memory that an SM can have. A function that needs more still gets it."""
    call_driver(
        "cuFuncSetAttribute",
        function,
        cuda_driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
        percent,
    )


@cache
def cuda_driver() -> Any:
    from cuda.bindings import driver

    return driver


def call_driver(name: str, *args: Any) -> Any:
    status, *results = getattr(cuda_driver(), name)(*args)
    if status:
        raise EveryflopError(f"The CUDA driver refused {name}: {status.name}.")
    return results if len(results) > 1 else next(iter(results), None)


@cache
def _primary_context(device: int) -> Any:
    return call_driver("cuDevicePrimaryCtxRetain", call_driver("cuDeviceGet", device))


def use_context(device: int) -> None:
    """A thread has no current context until torch first works on it."""
    call_driver("cuCtxSetCurrent", _primary_context(device))


@cache
def _load(kernel: CudaKernel, device: int) -> Any:
    function = call_driver(
        "cuModuleGetFunction", call_driver("cuModuleLoadData", kernel.binary().cubin), kernel.name.encode()
    )
    limit = cuda_driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call_driver("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
    if kernel.shared_percent is not None:
        prefer_shared_share(int(function), kernel.shared_percent)
    return function


@lru_cache(maxsize=4096)
def _dependent_launch(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    driver = cuda_driver()
    attribute, settings = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    settings.gridDimX, settings.gridDimY, settings.gridDimZ = blocks, 1, 1
    settings.blockDimX, settings.blockDimY, settings.blockDimZ = threads, 1, 1
    settings.sharedMemBytes, settings.hStream = shared_bytes, stream
    settings.attrs, settings.numAttrs = [attribute], 1
    return settings


@lru_cache(maxsize=4096)
def _encode(tensor: TensorMap) -> Any:
    driver = cuda_driver()
    kind = _SUM_TYPES[tensor.sum_type] if tensor.sum_type else f"UINT{8 * tensor.item_bytes}"
    encoded = call_driver(
        "cuTensorMapEncodeTiled",
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        4,
        tensor.address,
        [driver.cuuint64_t(size) for size in tensor.sizes],
        [driver.cuuint64_t(stride) for stride in tensor.strides],
        [driver.cuuint32_t(size) for size in (TMA_ROW_BYTES // tensor.item_bytes, tensor.box_rows, 1, 1)],
        [driver.cuuint32_t(1) for _ in range(4)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.create_string_buffer(ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES), TENSOR_MAP_BYTES)
