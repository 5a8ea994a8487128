"""Compiles CUDA C++ with NVRTC, through a cache on disk. Needs neither a GPU nor a CUDA toolkit."""

import hashlib
import os
import re
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from everyflop.core.errors import EveryflopError
from everyflop.support.files import atomic_writer

SOURCES = Path(__file__).parents[1]
CACHE_VERSION = 1

Defines = tuple[tuple[str, int], ...]


class Binary(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: bytes


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "everyflop"
    return Path(os.environ.get("EVERYFLOP_CACHE") or default)


def cache_folder() -> Path:
    return cache_root() / f"cuda-v{CACHE_VERSION}"


@cache
def compile_cuda(source: str, capability: int, defines: Defines) -> Binary:
    """`source` is a path under kernels/. The key covers it, its includes, the options and NVRTC's version."""
    path, headers = SOURCES / source, SOURCES / "runtime/include"
    # wgmma and the FP4 instructions exist only in the targets that are tied to one chip.
    target = f"sm_{capability}{'a' * (capability in (90, 120, 121))}"
    options = [f"--gpu-architecture={target}", "--std=c++17", "--ptxas-options=-v"]
    # NVRTC 13.0 and earlier take a generic lambda for a host function, even inside a kernel.
    options += ["--device-as-default-execution-space"]
    options += [f"-D{name}={value}" for name, value in defines]
    included = [SOURCES / name for name in re.findall(r'#include "(.+\.cu)"', path.read_text(encoding="utf-8"))]
    texts = [file.read_bytes() for file in (path, *included, *sorted(headers.glob("*.cuh")))]
    key = hashlib.sha256(repr((texts, options, _nvrtc().nvrtcVersion()[1:])).encode()).hexdigest()
    entry = cache_folder() / f"{path.stem}-{key[:32]}.zip"

    # An archive has checksums, so a damaged entry is compiled again and never loaded.
    with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(entry) as archive:
        return Binary(*map(archive.read, Binary._fields))
    binary = _compile(path, [*options, f"--include-path={headers}", f"--include-path={SOURCES}"])
    with suppress(OSError), atomic_writer(entry) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in binary._asdict().items():
            archive.writestr(name, content)
    return binary


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # The bindings raise their own types when the library is missing.
        raise EveryflopError(
            "The CUDA C++ kernels need cuda-bindings and NVRTC. In the checkout, run: pip install '.[kernels]'"
        ) from error
    return nvrtc


def _compile(path: Path, options: list[str]) -> Binary:
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(path.read_bytes(), path.name.encode(), 0, [], [])

    def output(kind: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        content = b" " * size if size > 1 else bytes(2)  # Filled in place, so never one of Python's shared objects.
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
        return content

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])
        log = output("ProgramLog").rstrip(b"\0")
        if status:
            raise EveryflopError(f"{path.name} does not compile with {options[0]}:\n{log.decode(errors='replace')}")
        return Binary(output("CUBIN"), output("PTX").rstrip(b"\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
