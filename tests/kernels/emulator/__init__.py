"""Runs the CUDA C++ kernels on the CPU, through their real launchers, compiled against C++ twins of the PTX."""

import ctypes
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from everyflop.hardware.chip import Chip
from everyflop.kernels.runtime.compiler import SOURCES
from everyflop.kernels.runtime.driver import CudaKernel, TensorMap, as_c_value
from everyflop.kernels.runtime.launch import intercepting

HERE = Path(__file__).parent
# Few SMs, so that small inputs give a persistent block several tiles.
SMALL_HOPPER = Chip("emulated Hopper", 90, 4, 232_448)


@cache
def build(kernel):
    entry = f"""
        #include "machine.h"
        #include "{kernel.source}"
        extern "C" const char* emulate(int grid, int count, void** args) {{
          return machine::launch({kernel.name}, grid, {kernel.threads}, count, args);
        }}
    """
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(SOURCES, folder, ignore=shutil.ignore_patterns("*.py", "__pycache__"), dirs_exist_ok=True)
        for twin in (HERE / "machine.h", *HERE.glob("ptx*.cuh")):
            shutil.copy(twin, Path(folder, "runtime/include"))
        flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-w", "-shared", "-fPIC", "-I."]
        flags += ["-Iruntime/include"]
        flags += [f"-D{name}={value}" for name, value in kernel.defines]
        subprocess.run(["g++", *flags, "-xc++", "-", "-o", "kernel.so"], input=entry.encode(), cwd=folder, check=True)
        function = ctypes.CDLL(f"{folder}/kernel.so").emulate
    function.restype = ctypes.c_char_p
    return function


def encode(tensor):
    """Makes the demands that cuTensorMapEncodeTiled makes."""
    assert tensor.address % 16 == 0 and 0 < tensor.box_rows <= 256
    assert all(0 < size <= 1 << 32 for size in tensor.sizes)
    assert all(stride % 16 == 0 and 0 < stride < 1 << 40 for stride in tensor.strides)
    return (ctypes.c_int64 * 10)(tensor.address, tensor.item_bytes, *tensor.sizes, *tensor.strides, tensor.box_rows)


def run(kernel, *args, grid, launch_pdl=False):
    values = [encode(arg) if isinstance(arg, TensorMap) else as_c_value(arg) for arg in args]
    failure = build(kernel)(*grid, len(values), (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)))
    assert failure is None, f"{kernel.name}: {failure.decode()}"


@contextmanager
def emulating(chip=SMALL_HOPPER):
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    with intercepting(chip, None), mock.patch.object(CudaKernel, "run", run):
        yield chip
