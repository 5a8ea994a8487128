"""vLLM 0.26's GPU worker for `against_vllm`, with nothing changed in a step.

Its own dummy weights are tiny and alike, which sends every token to the same experts and draws less power. `redraw`
gives them the sizes that everyflop's have.
"""

import ctypes
from contextlib import nullcontext

import torch
from cuda.bindings import driver
from torch.overrides import TorchFunctionMode
from vllm.device_allocator.cumem import CuMemAllocator, unmap_and_release
from vllm.v1.worker.gpu_worker import Worker

FP8_SPREAD, INT4_SPREAD = 100.0, 4.6
# As everyflop's `DUMMY_EMBEDDING_SCALE`: random attention would average a sequence's tokens, and so their experts.
ROUTED_EMBEDDING_SPREAD = 16.0


class SharedMemory(TorchFunctionMode):
    """Puts the large tensors of one shape that are made inside it on the same physical memory, at their own addresses.

    A model then compiles and captures its graphs in the memory of one layer. What it computes is junk, until sleep
    has dropped that memory and waking has given each address its own.
    """

    def __init__(self, makers, dtypes):
        super().__init__()
        self._makers, self._dtypes, self._first = makers, dtypes, {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        tensor = func(*args, **kwargs or {})
        if func in self._makers and tensor.is_cuda and tensor.dtype in self._dtypes:
            allocations = CuMemAllocator.get_instance().pointer_to_data
            own = allocations.get(tensor.data_ptr())
            # Only a tensor that fills its allocation has no neighbour in it.
            if own and own.handle[1] == tensor.nbytes:
                first = self._first.setdefault((tensor.shape, tensor.dtype), tensor)
                if first is not tensor:
                    map_onto(own.handle, first.data_ptr())
        return tensor


def map_onto(allocation, source_address):
    def call(function, *arguments):
        status, *results = function(*arguments)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function.__name__} failed with {status}.")
        return results

    device, size, address, handle_address = allocation
    torch.cuda.synchronize()
    unmap_and_release(allocation)
    (memory,) = call(driver.cuMemRetainAllocationHandle, source_address)
    # vLLM releases this handle when it sleeps.
    ctypes.c_uint64.from_address(handle_address).value = int(memory)
    access = driver.CUmemAccessDesc()
    access.location.type, access.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    call(driver.cuMemMap, address, size, 0, memory, 0)
    call(driver.cuMemSetAccess, address, size, [access], 1)


class RedrawnWorker(Worker):
    def load_model(self, **options):
        with self._sharing((torch.empty, torch.empty_strided), (torch.bfloat16, torch.float8_e4m3fn)):
            super().load_model(**options)

    def initialize_from_config(self, kv_cache_config):
        with self._sharing((torch.zeros,), (torch.int8,)):
            super().initialize_from_config(kv_cache_config)

    def _sharing(self, makers, dtypes):
        return SharedMemory(makers, dtypes) if self.model_config.enable_sleep_mode else nullcontext()

    def describe(self):
        """What vLLM chose."""
        owners = [
            getattr(module, name, None) for module in self.get_model().modules() for name in ("scheme", "quant_method")
        ]
        kernels = [getattr(owner, name, None) for owner in owners for name in ("kernel", "fp8_linear")]
        return {
            "hardware": torch.cuda.get_device_name(),
            "linear_kernels": sorted({type(kernel).__name__ for kernel in kernels if kernel is not None}),
            "kv_cache_tokens": self.cache_config.num_gpu_blocks * self.cache_config.block_size,
        }

    @torch.inference_mode()
    def redraw(self):
        torch.manual_seed(0)
        embedding_spread = ROUTED_EMBEDDING_SPREAD if self.model_config.is_moe else 1.0
        for path, module in self.get_model().named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                value = parameter.data
                spread = getattr(module, "input_size_per_partition", value.shape[-1] if value.ndim else 1) ** -0.5
                if value.dtype == torch.int32:
                    value.random_(-(2**31), 2**31 - 1)
                elif value.dtype == torch.float8_e4m3fn:
                    value.copy_(torch.empty_like(value, dtype=torch.bfloat16).normal_(0, FP8_SPREAD).clamp_(-448, 448))
                elif name == "weight_scale" and hasattr(module, "weight_packed"):
                    # The codes' mean is -1/2, which the signs cancel.
                    value.normal_().sign_().mul_(spread / INT4_SPREAD)
                elif name == "weight_scale":
                    value.fill_(spread / FP8_SPREAD)
                elif "norm" in path or name.endswith("scale"):
                    value.fill_(1)
                elif value.is_floating_point():
                    value.normal_(0, embedding_spread if "embed_tokens" in path else spread)
        torch.cuda.synchronize()
