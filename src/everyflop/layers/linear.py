"""A linear layer. How its matrix is stored and multiplied is the business of its weight format."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from everyflop.core.gates import UNGATED
from everyflop.kernels.elementwise.activation import activate
from everyflop.kernels.elementwise.layer_norm import AnyNorm, LayerNorm, layer_norm
from everyflop.kernels.elementwise.norm import rms_norm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.lora import AdapterBank, add_adapters
from everyflop.layers.weights import Weight


@dataclass(frozen=True)
class Linear:
    """A `gated` layer interleaves gate and up rows, and returns the activation of each pair."""

    weight: Weight
    bias: Tensor | None = None
    gated: int = UNGATED
    adapters: AdapterBank | None = None
    # Of its first module in the checkpoint.
    name: str = field(default="", compare=False)

    def __call__(
        self,
        x: Tensor,
        norm: AnyNorm | None = None,
        dtype: torch.dtype | None = None,
        adapter_tiles: Tensor | None = None,
    ) -> Tensor:
        if isinstance(norm, LayerNorm):
            # The GEMMs fuse only RMSNorm.
            x, norm = layer_norm(x, norm), None
        out = x.new_empty(len(x), self.weight.rows // (2 if self.gated else 1), dtype=dtype)
        if adapter_tiles is None or self.adapters is None:
            self.weight.multiply(x, norm, Epilogue(out, self.bias, self.gated))
            return out
        # The adapters need the normalised input, and add to the result before it is gated.
        x = rms_norm(x, norm) if norm else x
        projected = x.new_empty(len(x), self.weight.rows) if self.gated else out
        self.weight.multiply(x, None, Epilogue(projected, self.bias))
        add_adapters(projected, x, self.adapters, adapter_tiles)
        if self.gated:
            activate(projected, out, self.gated)
        return out

    def write(self, x: Tensor, out: Tensor, accumulate: bool, adapter_tiles: Tensor | None = None) -> None:
        self.weight.multiply(x, None, Epilogue(out, self.bias, accumulate=accumulate))
        if adapter_tiles is not None and self.adapters is not None:
            add_adapters(out, x, self.adapters, adapter_tiles)
