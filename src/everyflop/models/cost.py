"""The operations and bytes that a model cannot avoid, for the roofline. No torch."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from everyflop.hardware.roofline import Work
from everyflop.models.spec import ModelSpec


@dataclass(frozen=True)
class ModelCost:
    """`weight_bytes` is what one step streams: every layer and the head. `fp8_layers` run at the 8-bit rate."""

    spec: ModelSpec
    weight_bytes: int
    kv_element_bytes: int
    fp8_layers: bool = False

    @cached_property
    def _layers_by_window(self) -> Counter[int]:
        return Counter(layer.window or self.spec.max_context for layer in self.spec.layers)

    def step(self, first_positions: NDArray[np.integer], counts: NDArray[np.integer], logit_rows: int) -> Work:
        """Each sequence computes `counts` tokens from its first position, and reads its context once."""
        firsts = first_positions.astype(np.float64)
        ends = firsts + counts
        keys_read = pairs = 0.0
        for window, layers in self._layers_by_window.items():
            keys_read += layers * np.minimum(ends, window + counts - 1).sum()
            pairs += layers * (_pairs_before(ends, window) - _pairs_before(firsts, window)).sum()
        return self._work(1, int(counts.sum()), logit_rows, keys_read, pairs)

    def workload(self, requests: int, input_len: int, output_len: int, concurrency: int) -> Work:
        """Equal requests under the best schedule: every step is full, and prompts ride along with decoding."""
        steps = max(output_len, -(-requests * output_len // min(concurrency, requests)))
        length = input_len + output_len - 1
        keys_read = pairs = 0.0
        for window, layers in self._layers_by_window.items():
            in_prompt, in_all = _pairs_before(np.array([input_len, length], np.float64), window)
            keys_read += requests * layers * (input_len + in_all - in_prompt)
            pairs += requests * layers * in_all
        return self._work(steps, requests * length, requests * output_len, keys_read, pairs)

    def _work(self, steps: int, tokens: int, logit_rows: int, keys_read: float, pairs: float) -> Work:
        spec = self.spec
        kv_bytes = keys_read * 2 * spec.kv_heads * spec.head_dim * self.kv_element_bytes
        layer_flops = 2.0 * tokens * spec.layer_parameters
        other_flops = 2.0 * logit_rows * spec.head_parameters + 4 * pairs * spec.heads * spec.head_dim
        fp8_flops = layer_flops if self.fp8_layers else 0.0
        return Work(
            float(steps * self.weight_bytes + kv_bytes), float(other_flops + layer_flops - fp8_flops), fp8_flops
        )


def _pairs_before(lengths: NDArray[np.float64], window: int) -> NDArray[np.float64]:
    """Query-key pairs among a sequence's first `lengths` tokens."""
    growing = np.minimum(lengths, window)
    return growing * (growing + 1) / 2 + (lengths - growing) * window
