"""Shares the machine's GPUs, or its cores, among the replicas."""

import ctypes
import os

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.engine.polling import usable_cores


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. The driver is asked directly: torch would take seconds to import."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in listed.split(",")] if listed else map(str, range(count.value))
    return list(names)[: count.value]


def replica_environments(engine: EngineConfig, replicas: int) -> list[dict[str, str]]:
    """The variables that confine each replica to its share."""
    ranks = engine.tensor_parallel_size * engine.pipeline_parallel_size
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // (replicas * ranks)))
    gpus = [] if engine.device == "cpu" else visible_gpus()
    if (gpus or engine.device == "cuda") and len(gpus) < replicas * ranks:
        raise InputError(
            f"{replicas} replicas need {replicas * ranks} GPUs, {ranks} each, and CUDA shows {len(gpus)}. "
            "Lower --data-parallel-size, --disaggregate or the tensor or pipeline size, or check CUDA_VISIBLE_DEVICES."
        )
    return [
        {"OMP_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": ",".join(gpus[index * ranks : (index + 1) * ranks])}
        for index in range(replicas)
    ]
