"""The operations and bytes that a model cannot avoid, for the roofline. No torch."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from everyflop.hardware.roofline import Work
from everyflop.models.parameters import Parameters, count_parameters
from everyflop.models.spec import ModelSpec

# For each value of a recurrent matrix, a token decays it, reads it twice and adds to it.
FLOPS_PER_STATE_VALUE = 7


@dataclass(frozen=True)
class ModelCost:
    """Every step streams `weight_bytes`, the head included, and those of `routed_bytes` that its tokens choose.

    `fp8_layers` run at the 8-bit rate.
    """

    spec: ModelSpec
    weight_bytes: int
    kv_element_bytes: float
    fp8_layers: bool = False
    routed_bytes: int = 0

    @cached_property
    def parameters(self) -> Parameters:
        return count_parameters(self.spec)

    @cached_property
    def _by_window(self) -> dict[int, tuple[int, int]]:
        """Bytes to read a key, and operations for a query to use it, summed over the layers with each window."""
        totals: dict[int, tuple[int, int]] = {}
        for read in (read for layer in self.spec.layers for read in layer.mixer.reads):
            size, flops = totals.get(window := read.most or self.spec.max_context, (0, 0))
            totals[window] = size + int(read.elements * self.kv_element_bytes), flops + read.flops
        return totals

    @cached_property
    def _state_values(self) -> int:
        return sum(math.prod(layer.mixer.recurrent[1]) for layer in self.spec.layers if layer.mixer.recurrent)

    def streamed_bytes(self, tokens: float) -> float:
        """The weights that a step of `tokens` reads, if they choose their experts evenly and independently."""
        if not self.routed_bytes:
            return self.weight_bytes
        unchosen = (1 - self.parameters.routed_active / self.parameters.routed) ** tokens
        return self.weight_bytes + self.routed_bytes * (1 - unchosen)

    def step(
        self, first_positions: NDArray[np.integer], counts: NDArray[np.integer], logit_rows: int, shared_keys: int = 0
    ) -> Work:
        """Each sequence computes `counts` tokens from its first position, and reads its context once.

        Layers with no window are spared `shared_keys` of those reads.
        """
        tokens = int(counts.sum()) if np.count_nonzero(counts != 1) else len(counts)
        moved, flops = self.streamed_bytes(tokens), 0.0
        if shared_keys and self.spec.max_context in self._by_window:
            moved -= shared_keys * self._by_window[self.spec.max_context][0]
        for window, (key_bytes, key_flops) in self._by_window.items():
            if tokens == len(counts):
                seen = first_positions if window == self.spec.max_context else np.minimum(first_positions, window - 1)
                keys = int(seen.sum()) + tokens
                moved, flops = moved + key_bytes * keys, flops + key_flops * keys
                continue
            firsts = first_positions.astype(np.float64)
            ends = firsts + counts
            moved += key_bytes * np.minimum(ends, window + counts - 1).sum()
            flops += key_flops * (_pairs_before(ends, window) - _pairs_before(firsts, window)).sum()
        return self._work(tokens, logit_rows, len(counts), moved, flops)

    def workload(self, requests: int, input_len: int, output_len: int, concurrency: int) -> Work:
        """Equal requests under the best schedule: every step is full, and prompts ride along with decoding."""
        live = min(concurrency, requests)
        steps, length = max(output_len, -(-requests * output_len // live)), input_len + output_len - 1
        moved, flops = steps * self.streamed_bytes(live), 0.0
        for window, (key_bytes, key_flops) in self._by_window.items():
            in_prompt, in_all = _pairs_before(np.array([input_len, length], np.float64), window)
            moved += requests * key_bytes * (input_len + in_all - in_prompt)
            flops += requests * key_flops * in_all
        return self._work(requests * length, requests * output_len, requests * output_len, moved, flops)

    def _work(self, tokens: int, logit_rows: int, sequence_steps: int, moved: float, flops: float) -> Work:
        """In each of its steps, a sequence reads and writes its float32 recurrent state."""
        moved += sequence_steps * 2 * 4 * self._state_values
        flops += 2.0 * logit_rows * self.parameters.head + tokens * FLOPS_PER_STATE_VALUE * self._state_values
        layer_flops = 2.0 * tokens * self.parameters.active_in_layers
        fp8_flops = layer_flops if self.fp8_layers else 0.0
        return Work(float(moved), float(flops + layer_flops - fp8_flops), fp8_flops)


def _pairs_before(lengths: NDArray[np.float64], window: int) -> NDArray[np.float64]:
    """Query-key pairs among a sequence's first `lengths` tokens."""
    growing = np.minimum(lengths, window)
    return growing * (growing + 1) / 2 + (lengths - growing) * window
