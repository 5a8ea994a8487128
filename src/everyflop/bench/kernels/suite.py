"""The contests by name, and a run of them on the GPU that is here."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.metadata import version

import torch

from everyflop.bench.kernels import cookbook, library
from everyflop.bench.kernels.contest import Contest, run_contest
from everyflop.bench.kernels.peers import has_flashinfer
from everyflop.bench.kernels.results import KernelResults
from everyflop.bench.provenance import provenance
from everyflop.hardware.ceilings import measure_ceilings
from everyflop.hardware.chip import Chip, chip_of
from everyflop.hardware.datasheets import match_device
from everyflop.hardware.roofline import Ceilings

SUITES: dict[str, Callable[[Chip], Iterator[Contest]]] = {
    "matmul": library.matmul,
    "scaled-matmul": library.scaled_matmul,
    "attention": library.attention,
    "top-k": library.top_k,
    "ladder": library.ladder,
    "flash": cookbook.flash,
    "kv-cache": cookbook.kv_cache,
    "paging": cookbook.paging,
}


def run_suites(names: list[str], device: torch.device) -> Iterator[KernelResults]:
    """Yields the results so far after each contest."""
    chip = chip_of(device)
    source, ceilings = _ceilings(chip, device)
    results = KernelResults(provenance=provenance(chip.name), roofline={"source": source, **asdict(ceilings)})
    if has_flashinfer():
        results.provenance["versions"]["flashinfer"] = version("flashinfer-python")
    for name in names:
        for contest in SUITES[name](chip):
            results.contests.append(run_contest(contest, chip, device, ceilings))
            torch.cuda.empty_cache()
            yield results


def _ceilings(chip: Chip, device: torch.device) -> tuple[str, Ceilings]:
    """The datasheet where there is one. A measured ceiling is only cuBLAS's own speed, which a kernel can pass."""
    sheet = match_device(chip.name)
    if sheet is None:
        return "measured", measure_ceilings(device, torch.bfloat16)
    fp8 = sheet.fp8_tflops and sheet.fp8_tflops * 1e12
    return "datasheet", Ceilings(sheet.memory_gb_s * 1e9, sheet.bf16_tflops * 1e12, fp8)
