"""One pass over the kernels that a model uses, in a process of its own, since a bad kernel can fault or hang it.

It takes a `Trial` as its argument, and writes a `Report` before each case and after it.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from pkgutil import resolve_name

import msgspec
import torch

from everyflop.hardware.chip import Chip
from everyflop.kernels.runtime.launch import ALL_KERNELS, avoid, kernel_chip
from everyflop.kernels.validation.case import Case
from everyflop.kernels.validation.check import cases_in_engine, compile_ahead, launches_of, still_works, validate_case

# Each of these is a faster way to do what another kernel does too.
OPTIONAL_KERNELS = frozenset(
    {"attention/nvfp4_decode", "gemm/block_scaled", "gemm/stream_gemm", "moe/expert_gemv", "recurrent/delta_chunks"}
    | {"gemm/resident_gemv", "moe/hopper_grouped", "moe/small_experts"}
)
# The references of these run among other kernels. Attention and sampling shape the whole step, so theirs do not.
SEPARABLE_FOLDERS = frozenset({"gemm", "moe", "recurrent"})
SEPARABLE_KERNELS = frozenset(f"elementwise/{name}" for name in ("norm", "layer_norm", "activation", "pointwise"))

# A case whose name has one of these words counts only for a model that uses the thing.
_NEEDS = {
    **{word: word for word in ("fp8", "int8", "int4", "nvfp4", "mxfp4", "mxfp8", "weight-only")},
    **dict.fromkeys(("expert_routing", "expert_gemm", "expert_gemv", "expert_cache"), "experts"),
    **dict.fromkeys(("convolve", "delta_rule", "scan", "gate_and_norm"), "recurrent"),
    **dict.fromkeys(("latent_attention", "latent_append", "head_gemm", "head_adapters"), "latent"),
    **dict.fromkeys(("layer_norm", "activated_linear", "encoder_attention"), "encoder"),
    "add_adapters": "adapters",
    **dict.fromkeys(("nvfp4_cache_append", "nvfp4_cache_attention"), "nvfp4 cache"),
    **dict.fromkeys(("gguf_linear", "gguf_experts"), "gguf"),
}


class Trial(msgspec.Struct, frozen=True):
    """`cases` names a function like `cases_used`."""

    device: str
    uses: list[str]
    avoided: list[str] = []
    compile_ahead: bool = True
    cases: str = "everyflop.kernels.validation.trial:cases_used"


class Report(msgspec.Struct):
    """`remedy` is what to avoid if the case fails."""

    case: str
    total: int
    remedy: list[str]
    finished: bool = False
    failure: str | None = None


def cases_used(chip: Chip, uses: Collection[str]) -> list[Case]:
    def is_used(case: Case) -> bool:
        return all(_NEEDS[word] in uses for word in case.name.split() if word in _NEEDS)

    return list(filter(is_used, cases_in_engine(chip)))


def remedy_for(modules: set[str]) -> set[str]:
    """The least to do without, if a case that launches these is wrong. A further pass checks what then runs."""
    if optional := modules & OPTIONAL_KERNELS:
        return optional
    folders = {module.partition("/")[0] for module in modules}
    if all(module in SEPARABLE_KERNELS or module.partition("/")[0] in SEPARABLE_FOLDERS for module in modules):
        return folders
    return {ALL_KERNELS}


def run_trial(trial: Trial) -> Iterator[Report]:
    device = torch.device(trial.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    chip = kernel_chip(torch.empty(0, device=device))
    assert chip is not None
    choose: Callable[[Chip, list[str]], list[Case]] = resolve_name(trial.cases)
    cases = choose(chip, trial.uses)
    avoid(trial.avoided)
    remedies = {case: remedy for case in cases if (remedy := _remedy_if_run(chip, case, trial.avoided))}
    if trial.compile_ahead:
        compile_ahead(list(remedies), device)
    for case, remedy in remedies.items():
        yield Report(case.name, len(remedies), sorted(remedy))
        failure = validate_case(case, device).failure
        yield Report(case.name, len(remedies), sorted(remedy), True, failure)
        if failure and not still_works(device):
            return


def _remedy_if_run(chip: Chip, case: Case, avoided: list[str]) -> set[str]:
    """Nothing for a case that launches no kernel any more, or that calls an avoided one directly."""
    modules = {launch.module for launch in launches_of(chip, case)}
    is_avoided = any(module in avoided or module.partition("/")[0] in avoided for module in modules)
    return set() if is_avoided else remedy_for(modules)


def main() -> None:
    # Compilers print too, so the reports get the standard output to themselves.
    with os.fdopen(os.dup(1), "wb", buffering=0) as reports:
        os.dup2(2, 1)
        for report in run_trial(msgspec.json.decode(sys.argv[1], type=Trial)):
            reports.write(msgspec.json.encode(report) + b"\n")
    # Tearing down a context that has faulted can hang.
    os._exit(0)


if __name__ == "__main__":
    main()
