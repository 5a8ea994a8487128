"""Divides a GPU's SMs between two streams, so that what runs on one never waits for an SM that the other holds."""

from functools import cache
from typing import Any, NamedTuple

import torch

from everyflop.core.errors import EveryflopError
from everyflop.kernels.runtime.driver import call_driver, cuda_driver, use_context

# The bindings' name for this flag differs by version.
IGNORE_SM_COSCHEDULING = 1
# Older drivers have green contexts, but graphs across them have not been tried there.
OLDEST_DRIVER = 13_000


class Lane(NamedTuple):
    stream: Any
    sm_count: int


class Lanes(NamedTuple):
    gemms: Lane
    attention: Lane


@cache
def divide_sms(device: torch.device, gemm_sms: int) -> Lanes:
    """Each lane is a green context, which a CUDA graph remembers."""
    driver, index = cuda_driver(), torch.cuda.current_device() if device.index is None else device.index
    if call_driver("cuDriverGetVersion") < OLDEST_DRIVER:
        raise EveryflopError("That needs a driver for CUDA 13.0 or later.")
    use_context(index)
    card = call_driver("cuDeviceGet", index)
    sms = call_driver("cuDeviceGetDevResource", card, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    # In pairs of SMs, so that both lanes spread over all the GPCs and have their bandwidth.
    (first,), _, rest = call_driver("cuDevSmResourceSplitByCount", 1, sms, IGNORE_SM_COSCHEDULING, gemm_sms)

    def lane(own: Any) -> Lane:
        description = call_driver("cuDevResourceGenerateDesc", [own], 1)
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = call_driver("cuGreenCtxCreate", description, card, flags)
        stream = call_driver("cuGreenCtxStreamCreate", context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        return Lane(torch.cuda.ExternalStream(int(stream), device), own.sm.smCount)

    return Lanes(lane(first), lane(rest))
