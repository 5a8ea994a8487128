"""Compiles every case's kernels for every chip, but not again where another chip's build already answers.

`everyflop kernels check` compiles them all, which over seven chips is more than twice as many builds.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from everyflop.hardware.chip import CHIPS
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import compile_offline, intercepting, specialization_of
from everyflop.kernels.validation.case import Draw
from everyflop.kernels.validation.check import cases_for
from everyflop.kernels.validation.resources import resources_of

# Each of these has its twin's instructions and at least its shared memory, so only other launches can fail on it.
TWINS = {"sm_80": "sm_86", "sm_89": "sm_86", "sm_121": "sm_120"}
# The later chips have every instruction of these two. But Triton gives their GEMMs other instructions and buffers.
OLDER, OWN_GEMMS = ("sm_86", "sm_89"), ("sm_90", "sm_100")
# A later chip's build may take a little more shared memory, so a kernel with more than this share is compiled for it.
NEAR_THE_LIMIT = 0.75
DEPENDENT_LAUNCH = ("PDL", "launch_pdl", "SPARE_L1")


def launches(chip):
    """By the kernel and all else that decides its code, dependent launch aside: the case, and the launch."""
    found = {}

    def note(kernel, arguments, meta):
        if isinstance(kernel, CudaKernel):
            form = (kernel.source, kernel.name), kernel.defines
        else:
            plain = {name: False if name in DEPENDENT_LAUNCH else value for name, value in meta.items()}
            plain.pop("launch_pdl", None)
            form = (kernel.fn.__module__, kernel.fn.__name__), specialization_of(chip, kernel, arguments, plain)
        found.setdefault(form, (case.name, kernel, arguments, meta))

    for case in cases_for(chip):
        with intercepting(chip, note):
            case.run(*case.inputs(Draw(torch.device("meta"))))
    return found


@cache
def resources_on(arch):
    """For each form of `launches`, its case and what its build asks of an SM. Raises if one does not compile."""
    chip, own = CHIPS[arch], launches(CHIPS[arch])
    others = [TWINS[arch]] if arch in TWINS else [] if arch in OLDER else OLDER
    known = {form: entry for other in others for form, entry in resources_on(other).items() if form in own}

    def carries_over(form):
        resources, is_triton = known[form][1], not isinstance(own[form][1], CudaKernel)
        has_other_gemm = arch in OWN_GEMMS and is_triton and resources.matrix_instructions
        return not has_other_gemm and resources.shared_bytes <= NEAR_THE_LIMIT * chip.shared_memory_bytes

    if arch not in TWINS:
        known = {form: entry for form, entry in known.items() if carries_over(form)}
        # Every kernel is still built for this chip in one form at least, with its dependent launch.
        built = {kernel for kernel, _ in own.keys() - known.keys()}
        for form in {form[0]: form for form in known if form[0] not in built}.values():
            del known[form]

    def build(form):
        case, *launch = own[form]
        try:
            return case, resources_of(compile_offline(chip, *launch), chip.capability)
        except Exception as error:
            raise AssertionError(f"{form[0][1]} of the case `{case}` does not compile for {arch}.") from error

    new = [form for form in own if form not in known]
    with ThreadPoolExecutor(2) as pool:
        return known | dict(zip(new, pool.map(build, new), strict=True))
