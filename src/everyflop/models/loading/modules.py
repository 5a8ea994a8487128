"""Builds one module of a checkpoint at a time: a linear layer, a norm or a plain tensor."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.kernels.elementwise.layer_norm import AnyNorm, LayerNorm
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm.lora import AdapterBank
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.layers.linear import Linear
from everyflop.layers.weights import DenseWeight, StackedWeight, Weight
from everyflop.models.layer_specs import QueryGain, RopeSpec
from everyflop.models.linears import LinearSpec
from everyflop.models.loading.checkpoint import Checkpoint, DummyCheckpoint
from everyflop.models.loading.quantized.matrix import Matrix, fused_weight, join_rows, sort_pieces
from everyflop.models.loading.quantized.reading import is_quantized, read_matrix
from everyflop.models.loading.quantized.requantizing import StoredForm, round_to_form
from everyflop.models.loading.quantized.rounding import round_to_nearest
from everyflop.models.quantized.formats import Format, Quantization
from everyflop.models.rotary import gain_table, rotation_table
from everyflop.models.spec import ModelSpec

# The tensor cores take no narrower GEMM.
SMALLEST_BANK_RANK = 16


@dataclass(frozen=True)
class LayerOptions:
    """What the layers are built to do, besides what the model says."""

    # A token's result is bitwise the same in any batch.
    repeatable: bool = False
    # Each linear layer keeps room for this many adapters.
    max_loras: int = 0
    max_lora_rank: int = SMALLEST_BANK_RANK
    # Other weights may be loaded into them later.
    reloadable: bool = False
    # A 16-bit output head is rounded to FP8.
    fp8_head: bool = False

    @classmethod
    def of(cls, config: EngineConfig) -> "LayerOptions":
        return cls(
            config.deterministic,
            config.max_loras if config.enable_lora else 0,
            config.max_lora_rank,
            config.changes_weights,
            config.lm_head_dtype == "fp8",
        )

    @property
    def bank_rank(self) -> int:
        return max(self.max_lora_rank, SMALLEST_BANK_RANK)


PLAIN_LAYERS = LayerOptions()


class ModuleLoader:
    def __init__(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        max_length: int,
        quantization: Quantization | None = None,
        options: LayerOptions = PLAIN_LAYERS,
    ) -> None:
        self.spec, self.checkpoint, self.dtype, self.options = spec, checkpoint, dtype, options
        self.stored_as = None if isinstance(checkpoint, DummyCheckpoint) else spec.quantization
        self.rounded_to = None if self.stored_as else quantization
        self._max_length = max_length
        chip = kernel_chip(torch.empty(0, device=checkpoint.device))
        self._multiplies_fp8 = chip is None or chip.has_fp8
        self._rotations: dict[RopeSpec, Tensor] = {}
        self._gains: dict[QueryGain, Tensor] = {}
        # The modules that were stored oddly or will run slowly, by cause.
        self.remarks: dict[str, list[str]] = {}
        # Of the modules that first came quantised.
        self._stored_forms: dict[str, StoredForm] = {}

    def rotations(self, rope: RopeSpec) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = rotation_table(rope, self._max_length, self.checkpoint.device)
        return self._rotations[rope]

    def query_gains(self, gain: QueryGain) -> Tensor:
        if gain not in self._gains:
            self._gains[gain] = gain_table(gain, self._max_length, self.checkpoint.device)
        return self._gains[gain]

    def linear(self, linear_spec: LinearSpec, weight: Weight | None = None) -> Linear:
        """One that adapters may change. Its `weight` is read, unless it is given."""
        weight = weight or self.weight(linear_spec)
        return Linear(weight, self.bias(linear_spec), linear_spec.gated, self.bank(linear_spec), linear_spec.name)

    def unrounded(self, linear_spec: LinearSpec) -> Linear:
        """A router is small and its errors are costly, so it is quantised only if it was stored so."""
        if self.stored_as and is_quantized(self.checkpoint, linear_spec.name):
            return self.linear(linear_spec)
        values = self.tensor(f"{linear_spec.name}.weight", linear_spec.rows, linear_spec.columns)
        return self.linear(linear_spec, self.dense(values))

    def dense(self, values: Tensor) -> DenseWeight:
        return DenseWeight(values, self.options.repeatable)

    def fused(self, linear_spec: LinearSpec) -> Weight:
        parts = [self.matrix(*part, linear_spec.columns) for part in linear_spec.parts]
        for index, sizes in enumerate(linear_spec.pieces):
            parts[index] = parts[index].map_rows(partial(sort_pieces, sizes=sizes))
        return fused_weight(parts, linear_spec.gated, self.options.repeatable, self.dtype)

    def bank(self, linear_spec: LinearSpec) -> AdapterBank | None:
        if not self.options.max_loras:
            return None
        count, rank, parts = self.options.max_loras, self.options.bank_rank, linear_spec.parts
        down = self.bank_zeros(count, len(parts), rank, linear_spec.columns)
        owners = (down.new_full((rows,), part, dtype=torch.int32) for part, (_, rows) in enumerate(parts))
        return AdapterBank(down, self.bank_zeros(count, linear_spec.rows, rank), join_rows(owners, linear_spec.gated))

    def bank_zeros(self, *shape: int) -> Tensor:
        try:
            return torch.zeros(shape, dtype=self.dtype, device=self.checkpoint.device)
        except torch.OutOfMemoryError as error:
            adapters = f"{self.options.max_loras} adapters of rank {self.options.bank_rank}"
            raise ModelError(f"{adapters} do not fit beside the model. Lower --max-loras.") from error

    def weight(self, linear_spec: LinearSpec) -> Weight:
        weight = self.fused(linear_spec)
        if isinstance(weight, StackedWeight):
            self._remark(linear_spec.name, "not fused with the modules beside it, whose format or act-order differs")
        return weight

    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        if self.stored_as and (format_ := self.stored_as.targeted_format(module)):
            if is_quantized(self.checkpoint, module):
                matrix = self.quantized_matrix(module, rows, columns, format_)
                if matrix.remark:
                    self._remark(module, matrix.remark)
                if self.options.reloadable and matrix.scale is not None and module not in self._stored_forms:
                    self._stored_forms[module] = StoredForm.of(matrix)
                return self._for_chip(matrix, format_)
            if form := self._stored_forms.get(module):
                return self._for_chip(
                    round_to_form(self.tensor(f"{module}.weight", rows, columns), format_, form), format_
                )
            if self.stored_as.format_of(module):
                self._remark(module, "stored and run unquantised, though the config does not skip it")
        values = self.tensor(f"{module}.weight", rows, columns)
        if self.rounded_to and (format_ := self.rounded_to.format_of(module)):
            if format_.group and columns % format_.group:
                format_ = replace(format_, group=math.gcd(format_.group, columns))
            scale_dtype = self.dtype if format_.bits == 4 else torch.float32
            return self._for_chip(round_to_nearest(values, format_, scale_dtype), format_)
        return Matrix("dense", values)

    def quantized_matrix(self, module: str, rows: int, columns: int, format_: Format) -> Matrix:
        return read_matrix(self.checkpoint, module, rows, columns, format_)

    def bias(self, linear_spec: LinearSpec) -> Tensor | None:
        if linear_spec.biased:
            return join_rows((self.tensor(f"{name}.bias", rows) for name, rows in linear_spec.parts), linear_spec.gated)
        for name, rows in linear_spec.parts:
            # AutoGPTQ writes a bias of zeros for a layer that has none.
            if self.stored_as and f"{name}.bias" in self.checkpoint and self.tensor(f"{name}.bias", rows).any():
                raise ModelError(f"The checkpoint holds {name}.bias, which the model in config.json has no place for.")
        return None

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight, offset = self.tensor(f"{name}.weight", width or self.spec.hidden_size), self.spec.norm_offset
        # In 16 bits the sum would round away most of what is stored.
        return Norm(weight.float() + offset if offset else weight, self.spec.norm_eps)

    def residual_norm(self, name: str) -> AnyNorm:
        norm = self.norm(name)
        if not self.spec.centred_norms:
            return norm
        return LayerNorm(norm.weight, self.tensor(f"{name}.bias", self.spec.hidden_size), norm.eps)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.checkpoint.tensor(name, shape, dtype or self.dtype)

    def _for_chip(self, matrix: Matrix, format_: Format) -> Matrix:
        own = self.stored_as or self.rounded_to
        if matrix.kind == "dense" or (own and not own.is_kept_in(self.dtype.itemsize)):
            return Matrix("dense", matrix.dequantized().to(self.dtype))
        return replace(matrix, weight_only=matrix.kind == "fp8" and (format_.weight_only or not self._multiplies_fp8))

    def _remark(self, module: str, cause: str) -> None:
        self.remarks.setdefault(cause, []).append(module)
