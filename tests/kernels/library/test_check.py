"""Compiling without a GPU: the cache, the choice of tiles, and `everyflop kernels`."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from everyflop.cli.kernels import app
from everyflop.core.errors import EveryflopError, InputError
from everyflop.hardware.chip import CHIPS
from everyflop.kernels.gemm.matmul import STAGE_BYTES, choose_tile
from everyflop.kernels.ladder.steps import LADDER
from everyflop.kernels.runtime import compiler
from everyflop.kernels.validation.case import Case
from everyflop.kernels.validation.check import cases_for, compile_case, validate_cases
from everyflop.kernels.validation.resources import resources_of
from tests.kernels.library.compiled import resources_on

SMALLEST_LIMIT = 101_376


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the sources to edit, and an empty cache."""
    monkeypatch.setenv("EVERYFLOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "my sources"))
    return compiler.SOURCES


def compile_naive():
    """As a new process would, with nothing in memory."""
    kernel = LADDER[0].kernel(CHIPS["sm_80"])
    return compiler.compile_cuda.__wrapped__(kernel.source, kernel.capability, kernel.defines)


def run_check(tmp_path, *arguments):
    result = CliRunner().invoke(
        app, ["check", *arguments, "--json", str(tmp_path / "report.json")], catch_exceptions=False
    )
    assert "compile for sm_" in result.stdout
    return [
        kernel for case in json.loads((tmp_path / "report.json").read_text())["cases"] for kernel in case["kernels"]
    ]


def test_cache_is_reused_until_a_header_changes(sources, monkeypatch):
    first = compile_naive()
    assert first.cubin.startswith(b"\x7fELF")
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_compile", None)
        assert compile_naive() == first
    with (sources / "runtime/include" / "ptx.cuh").open("a") as header:
        header.write("#error the header changed\n")
    with pytest.raises(EveryflopError, match="the header changed"):
        compile_naive()


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:200] + b"damaged!" + data[208:]])
def test_damaged_cache_entry_is_compiled_again(sources, damage):
    first = compile_naive()
    (entry,) = compiler.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_naive().cubin == first.cubin


def test_cache_that_cannot_be_written_is_done_without(sources, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert compile_naive().cubin.startswith(b"\x7fELF")


def test_a_matmul_tile_fits_the_smallest_chip_at_every_batch_size():
    for m in range(1, 4097):
        tile = choose_tile(CHIPS["sm_120"], m, 4096, 2)
        assert tile.stages >= 2 and (tile.m + tile.n) * STAGE_BYTES * tile.stages <= SMALLEST_LIMIT


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_static_shared_memory_is_counted(arch):
    assert resources_of(LADDER[2].kernel(CHIPS[arch]), CHIPS[arch].capability).shared_bytes == 2 * 32 * 33 * 4


def test_kernel_over_the_limit_fails_the_check():
    chip = replace(CHIPS["sm_80"], shared_memory_bytes=8000)
    (case,) = cases_for(chip, ("shared_tiles",))
    assert (
        compile_case(chip, case).failure == "shared_tiles needs 8,448 bytes of shared memory, and 8,000 is the limit."
    )


def test_validation_reports_wrong_and_broken_kernels_and_goes_on():
    runs = {"wrong": torch.neg, "unwritten": torch.empty_like, "broken": lambda x: x @ x, "right": torch.clone}
    cases = [Case(name, lambda draw: (draw.normal(2, 3),), run, torch.clone, 0.01) for name, run in runs.items()]
    failures = [result.failure for result in validate_cases(cases, torch.device("cpu"))]
    assert failures[:2] == ["The result is wrong."] * 2 and "RuntimeError" in failures[2] and failures[3] is None


@pytest.mark.parametrize(("arguments", "words"), [(["--arch", "sm_75"], "--arch takes"), (["gemm"], "is named 'gemm'")])
def test_unknown_chip_or_kernel_is_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)


@pytest.mark.slow
@pytest.mark.parametrize("arch", CHIPS)
def test_every_kernel_compiles_and_fits_on_every_chip(arch):
    limit, kernels = CHIPS[arch].shared_memory_bytes, resources_on(arch).values()
    assert not [(case, kernel) for case, kernel in kernels if kernel.shared_bytes > limit]
    assert {"gemv", "paged_attention", "tiled_gemm", "large_tiles"} <= {kernel.kernel for _, kernel in kernels}


@pytest.mark.slow
def test_hopper_kernels_use_wgmma_and_do_not_spill(tmp_path):
    names = [step.name for step in LADDER if step.hopper] + ["block_scaled_matmul", "attention 4/2"]
    for kernel in run_check(tmp_path, "--arch", "sm_90", "--jobs", "2", *names, "linear fp8 2000"):
        if kernel["kernel"] != "prepare_rows":
            assert kernel["matrix_instructions"][0].startswith("wgmma") and kernel["spill_bytes"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_121"])
def test_portable_kernels_compile_for_the_other_chips(arch, tmp_path):
    names = [step.name for step in LADDER if not step.hopper] + ["top_k", "attention 4/2x256"]
    kernels = {kernel["kernel"]: kernel for kernel in run_check(tmp_path, "--arch", arch, "--jobs", "1", *names)}
    assert kernels["large_tiles"]["matrix_instructions"] == ["mma bf16"]
    assert kernels["wmma"]["matrix_instructions"] == ["wmma bf16"]
    assert kernels["naive"]["matrix_instructions"] == []
