"""Mamba-2: a mixer that keeps a state of fixed size for each sequence, in place of keys and values."""

from dataclasses import dataclass

from torch import Tensor

from everyflop.kernels.attention.kv_cache import StateCache
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.recurrent.convolution import convolve
from everyflop.kernels.recurrent.group_norm import gate_and_norm
from everyflop.kernels.recurrent.state_space import ScanHeads, scan
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear


@dataclass(frozen=True)
class Mamba:
    """`inputs` makes the output's gate, the convolution's channels, and a step for each head."""

    norm: Norm
    inputs: Linear
    taps: Tensor
    tap_bias: Tensor | None
    heads: ScanHeads
    groups: int
    group_norm: Norm
    output: Linear

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch, cache: StateCache) -> None:
        assert batch.state_rows is not None
        sizes = [len(self.group_norm.weight), self.taps.shape[1], len(self.heads.rates)]
        gate, channels, steps = self.inputs(x, self.norm, adapter_tiles=batch.adapter_tiles).split(sizes, 1)
        xbc = convolve(channels, self.taps, cache.tails, batch.state_rows, self.tap_bias)
        mixed = scan(xbc, steps, self.heads, cache.matrices, batch.state_rows, batch.attention.repeatable)
        self.output.write(
            gate_and_norm(mixed, gate, self.group_norm, self.groups), out, accumulate, batch.adapter_tiles
        )
