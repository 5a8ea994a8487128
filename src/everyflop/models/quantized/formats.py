"""How a checkpoint stores its matrices, as data. No torch."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from everyflop.core.errors import ModelError
from everyflop.core.ggml_types import BLOCK_TYPES
from everyflop.models.names import spellings

Kind = Literal["fp8", "int8", "int4", "fp4", "blocks"]
Layout = Literal["compressed-tensors", "modelopt", "fp8", "gptq", "gptq_v2", "awq", "mxfp4", "gguf"]

SCHEMES = ("fp8", "int8", "w4a16", "w4a8", "nvfp4", "mxfp4")
NVFP4_GROUP = 16
MX_GROUP = 32
# Other engines' 4-bit kernels take the first three.
W4A16_GROUPS = (128, 64, 32, 16, 8)


@dataclass(frozen=True)
class Format:
    """One scale covers `block_rows` by `group` values, where None is the whole side. `layout` names the tensors."""

    kind: Kind
    layout: Layout = "compressed-tensors"
    group: int | None = None
    block_rows: int | None = 1
    symmetric: bool = True
    # The scales are powers of two, stored as a byte of exponent.
    microscaled: bool = False
    # NVFP4 weights that were made for NVFP4 activations.
    nvfp4_inputs: bool = False
    # INT4 weights that were made for FP8 activations.
    fp8_inputs: bool = False
    # FP8 weights that were made for 16-bit activations.
    weight_only: bool = False
    # Of the kind "blocks": GGUF's name for the type.
    block_type: str = ""

    @property
    def bits(self) -> int:
        if self.block_type:
            return BLOCK_TYPES[self.block_type].bits
        return 8 if self.kind in ("fp8", "int8") else 4

    @property
    def is_nvfp4(self) -> bool:
        return self.kind == "fp4" and not self.microscaled

    @property
    def scheme(self) -> str:
        if self.microscaled:
            return f"mx{self.kind}"
        return {"int4": "w4a8" if self.fp8_inputs else "w4a16", "fp4": "nvfp4"}.get(
            self.kind, self.block_type or self.kind
        )

    def loaded_bytes(self, rows: int, columns: int) -> int:
        if self.block_type:
            return BLOCK_TYPES[self.block_type].loaded_bytes(rows, columns)
        scale_bytes = {"fp4": 1, "int4": 2 if self.symmetric else 3}.get(self.kind, 4)
        return rows * (columns * self.bits // 8 + -(-columns // (self.group or columns)) * scale_bytes)


@dataclass(frozen=True)
class Quantization:
    """A module takes the format of the first rule whose pattern matches its name, unless it is `skipped`."""

    method: str
    rules: tuple[tuple[str, Format], ...]
    skipped: tuple[str, ...] = ()

    @property
    def multiplies_in_8_bits(self) -> bool:
        return any(format_.kind in ("fp8", "int8") or format_.fp8_inputs for _, format_ in self.rules)

    @property
    def schemes(self) -> str:
        return "+".join(sorted({format_.scheme for _, format_ in self.rules}))

    def targeted_format(self, module: str) -> Format | None:
        return next((format_ for pattern, format_ in self.rules if matches(pattern, module)), None)

    def format_of(self, module: str) -> Format | None:
        """The head counts as skipped, since most writers leave it alone without saying so."""
        skipped = module == "lm_head" or any(matches(pattern, module) for pattern in self.skipped)
        return None if skipped else self.targeted_format(module)

    def is_kept_in(self, element_bytes: int) -> bool:
        """Whether the kernels take these formats, in a model whose type has this size."""
        return True

    def expansion(self, element_bytes: int) -> str | None:
        """A line on what will not stay quantised, and what that costs."""
        return None


def matches(pattern: str, module: str) -> bool:
    """`re:` starts a regular expression. Any other pattern is a glob for a run of the name's dotted parts."""
    names = spellings(module)
    if pattern.startswith("re:"):
        return any(re.match(pattern.removeprefix("re:"), name) for name in names)
    if "*" not in pattern:
        return any(f".{pattern}." in f".{name}." for name in names)
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)


def scheme_format(scheme: str, widths: set[int]) -> Format:
    """The format that one of `SCHEMES` means for a model whose matrices have these numbers of columns."""
    if scheme in ("fp8", "int8"):
        return Format("fp8" if scheme == "fp8" else "int8")
    kind: Kind = "int4" if scheme in ("w4a16", "w4a8") else "fp4"
    groups = {"w4a16": W4A16_GROUPS, "w4a8": W4A16_GROUPS[:3], "nvfp4": (NVFP4_GROUP,), "mxfp4": (MX_GROUP,)}[scheme]
    for group in groups:
        if all(width % group == 0 for width in widths):
            return Format(kind, group=group, microscaled=scheme == "mxfp4", fp8_inputs=scheme == "w4a8")
    odd = min(width for width in widths if width % groups[-1])
    raise ModelError(f"{scheme} needs groups of {groups[-1]} columns, and the model has a matrix with {odd:,}.")
