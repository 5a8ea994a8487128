"""Which of a GGUF model's matrices stay in their type, and what expanding the others costs."""

import re
from dataclasses import dataclass, field

from everyflop.core.ggml_types import BLOCK_TYPES
from everyflop.models.gguf.file import GgufFile
from everyflop.models.gguf.names import find_source
from everyflop.models.linears import LinearSpec, model_linears, model_routed_linears, vocabulary_matrices
from everyflop.models.quantized.formats import MX_GROUP, Format, Quantization
from everyflop.models.spec import ModelSpec

FLOAT_TYPES = ("F32", "F16", "BF16")
GIB = 1 << 30
_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class GgufTypes(Quantization):
    """`modules` has those that stay quantised. Experts are all like their layer's first.

    `others` has, for each type without a kernel, its weights and their bytes in the file.
    """

    modules: dict[str, Format] = field(default_factory=dict, compare=False)
    others: dict[str, tuple[int, int]] = field(default_factory=dict, compare=False)

    def targeted_format(self, module: str) -> Format | None:
        return self.modules.get(_EXPERT.sub(".experts.0.", module))

    def format_of(self, module: str) -> Format | None:
        return self.targeted_format(module)

    def is_kept_in(self, element_bytes: int) -> bool:
        return element_bytes == 2

    def expansion(self, element_bytes: int) -> str | None:
        if not self.is_kept_in(element_bytes) and (self.modules or self.others):
            return "In float32 a GGUF model is expanded to 4 bytes a weight. Its types stay packed only in 16 bits."
        if not self.others:
            return None
        weights, stored = map(sum, zip(*self.others.values(), strict=True))
        return (
            f"The file's {' and '.join(sorted(self.others))} matrices have no kernel here, and are expanded to "
            f"16 bits: {2 * weights / GIB:,.2f} GiB in place of {stored / GIB:,.2f}, and {2 * weights / stored:.1f} "
            f"times as slow to read. {', '.join(BLOCK_TYPES)} and MXFP4 stay packed."
        )


def gguf_matrices(spec: ModelSpec) -> list[tuple[int, LinearSpec]]:
    """Those that can stay quantised, each with the number of experts that it stands for."""
    # Latent attention sums over the rows of its expansion, which is therefore always widened.
    dense = [each for each in model_linears(spec) + vocabulary_matrices(spec) if not each.name.endswith("kv_b_proj")]
    return [(0, each) for each in dense] + [(experts.count, each) for experts, each in model_routed_linears(spec)]


def gguf_types(file: GgufFile, spec: ModelSpec) -> GgufTypes:
    modules: dict[str, Format] = {}
    others: dict[str, tuple[int, int]] = {}
    ends = {linear_spec.name for linear_spec in vocabulary_matrices(spec)}
    for experts, linear_spec in gguf_matrices(spec):
        found = {module: find_source(file, spec, f"{module}.weight") for module, _ in linear_spec.parts}
        stored = {module: source.stored for module, source in found.items() if source}
        formats = {module: _format(each.kind, each.rows, module in ends) for module, each in stored.items()}
        # One kernel multiplies an expert's gate and up.
        apart = experts and len({format_ and format_.kind for format_ in formats.values()}) > 1
        for module, each in stored.items():
            if (format_ := formats[module]) and not apart:
                modules[module] = format_
            elif each.kind not in FLOAT_TYPES:
                (weights, size), copies = others.get(each.kind, (0, 0)), max(experts, 1)
                others[each.kind] = weights + copies * each.rows * each.shape[-1], size + copies * each.nbytes
    rules = tuple(("*", format_) for format_ in dict.fromkeys(modules.values()))
    return GgufTypes("gguf", rules, (), modules, others)


def _format(kind: str, rows: int, is_looked_up: bool) -> Format | None:
    if kind in BLOCK_TYPES:
        return Format("blocks", "gguf", block_type=kind)
    fits = kind == "MXFP4" and rows % 4 == 0 and not is_looked_up
    return Format("fp4", "gguf", MX_GROUP, microscaled=True) if fits else None
