"""Goes through every kernel's cases: compiles them for a chip that need not be here, or runs them on one that is."""

import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from everyflop.core.errors import InputError
from everyflop.hardware.chip import Chip
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import compiling_ahead, compiling_for, intercepting
from everyflop.kernels.validation.attention_cases import attention_engine_cases
from everyflop.kernels.validation.case import Case, Draw
from everyflop.kernels.validation.encoder_cases import encoder_cases
from everyflop.kernels.validation.engine_cases import engine_cases
from everyflop.kernels.validation.gguf_cases import gguf_cases
from everyflop.kernels.validation.hopper_gemm_cases import layer_gemm_cases
from everyflop.kernels.validation.library_cases import library_cases
from everyflop.kernels.validation.moe_cases import expert_cases
from everyflop.kernels.validation.nvfp4_cache_cases import nvfp4_cache_cases
from everyflop.kernels.validation.recurrent_cases import delta_cases, mamba_cases
from everyflop.kernels.validation.resources import Resources, resources_of
from everyflop.kernels.validation.sampling_cases import SAMPLING_CASES
from everyflop.kernels.validation.stream_gemm_cases import stream_cases
from everyflop.kernels.validation.streamed_attention_cases import streamed_attention_cases
from everyflop.kernels.validation.striped_cases import striped_cases
from everyflop.kernels.validation.weight_only_cases import weight_only_cases


class Compiled(NamedTuple):
    case: str
    kernels: list[Resources]
    failure: str | None


class Validated(NamedTuple):
    """`error` is None where the case gave no finite one."""

    case: str
    error: float | None
    tolerance: float
    failure: str | None


class Launch(NamedTuple):
    """`module` is the kernel's place under kernels/, such as gemm/gemv. `form` is what it is compiled from."""

    module: str
    form: str


def cases_in_engine(chip: Chip) -> list[Case]:
    cases = delta_cases() + engine_cases(chip) + stream_cases() + weight_only_cases() + list(SAMPLING_CASES)
    cases += gguf_cases(chip) + mamba_cases() + nvfp4_cache_cases(chip) + striped_cases(chip)
    cases += streamed_attention_cases(chip)
    return cases + attention_engine_cases(chip) + layer_gemm_cases(chip) + expert_cases(chip) + encoder_cases()


def cases_for(chip: Chip, names: tuple[str, ...] = ()) -> list[Case]:
    """The cases whose names begin with one of `names`, or all."""
    cases = library_cases(chip) + cases_in_engine(chip)
    for name in names:
        if not any(case.name.startswith(name) for case in cases):
            known = ", ".join(dict.fromkeys(case.name.split()[0] for case in cases))
            raise InputError(f"No kernel for sm_{chip.capability} is named {name!r}. There are: {known}.")
    return [case for case in cases if case.name.startswith(names or "")]


def launches_of(chip: Chip, case: Case) -> set[Launch]:
    """What the case would launch on `chip`. Nothing is compiled or run."""
    launches = set()

    def note(kernel: Any, arguments: tuple[Any, ...], meta: dict[str, Any]) -> None:
        if isinstance(kernel, CudaKernel):
            launches.add(Launch(kernel.source.removesuffix(".cu"), repr((kernel.name, kernel.defines))))
        else:
            module = kernel.fn.__module__.removeprefix("everyflop.kernels.").replace(".", "/")
            types = [getattr(argument, "dtype", argument) for argument in arguments]
            launches.add(Launch(module, repr((kernel.fn.__name__, types, meta))))

    with intercepting(chip, note):
        case.run(*case.inputs(Draw(torch.device("meta"))))
    return launches


def compile_case(chip: Chip, case: Case) -> Compiled:
    try:
        with compiling_for(chip) as compiled:
            case.run(*case.inputs(Draw(torch.device("meta"))))
        kernels = [resources_of(kernel, chip.capability) for kernel in compiled]
    except Exception as error:
        return Compiled(case.name, [], _describe(error))
    for kernel in kernels:
        if kernel.shared_bytes > chip.shared_memory_bytes:
            excess = f"{kernel.shared_bytes:,} bytes of shared memory, and {chip.shared_memory_bytes:,} is the limit"
            return Compiled(case.name, kernels, f"{kernel.kernel} needs {excess}.")
    return Compiled(case.name, kernels, None)


def compile_cases(chip: Chip, names: tuple[str, ...], jobs: int) -> Iterator[Compiled]:
    count = len(cases_for(chip, names))
    work = partial(_compile_numbered, chip, names)
    if min(jobs, count) == 1:
        yield from map(work, range(count))
        return
    with ProcessPoolExecutor(min(jobs, count), multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(work, range(count))


def compile_ahead(cases: list[Case], device: torch.device) -> None:
    """What fails here fails again when the case is validated, and is reported there."""
    with suppress(Exception), compiling_ahead():
        for case in cases:
            case.run(*case.inputs(Draw(device)))


def validate_case(case: Case, device: torch.device) -> Validated:
    try:
        error = case.error(device)
        failure = None if error <= case.tolerance else "The result is wrong."
    except Exception as raised:
        error, failure = math.inf, _describe(raised)
    return Validated(case.name, error if math.isfinite(error) else None, case.tolerance, failure)


def validate_cases(cases: list[Case], device: torch.device) -> Iterator[Validated]:
    compile_ahead(cases, device)
    faulted = None
    for case in cases:
        if faulted:
            yield Validated(case.name, None, case.tolerance, f"Not run: the device faulted in {faulted}.")
            continue
        result = validate_case(case, device)
        faulted = case.name if result.failure and not still_works(device) else None
        yield result


def _compile_numbered(chip: Chip, names: tuple[str, ...], index: int) -> Compiled:
    """Cases hold closures, which cannot be sent to another process."""
    return compile_case(chip, cases_for(chip, names)[index])


def still_works(device: torch.device) -> bool:
    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-2000:]}"
