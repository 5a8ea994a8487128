"""What each routed expert is given during calibration."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from everyflop.kernels.elementwise.norm import rms_norm
from everyflop.kernels.elementwise.pointwise import pointwise_reference
from everyflop.kernels.moe.gating import gate_reference
from everyflop.kernels.moe.routing import choose_experts
from everyflop.layers.batch import Batch
from everyflop.layers.moe import Experts
from everyflop.layers.moe_variants import InputWeighedExperts, UngatedExperts

# Every expert also sees a sample of all tokens, of this many for each column of its first matrix.
SAMPLE_PER_COLUMN = 2
# Together they count as this many of its own.
SAMPLE_WORTH = 256
CHUNK_TOKENS = 8192


@dataclass
class ObservedExperts:
    """Keeps the block's inputs and choices, which take far less memory than every expert's moments would."""

    block: Experts
    _seen: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None:
        block = self.block
        inputs = rms_norm(x, block.norm)
        choices = choose_experts(block.logits(x, inputs), block.routing, batch.kv_slots)
        if isinstance(block, UngatedExperts) and block.latent:
            inputs = block.latent[0](inputs)
        self._seen.append((inputs, choices.experts, choices.weights))
        block.write(x, out, accumulate, batch)

    def reached(self, expert: int) -> bool:
        return bool((self._joined()[1] == expert).any())

    def moments(self, expert: int) -> tuple[Tensor, Tensor]:
        """The sums of x xᵀ for its two matrices. A token counts by the square of its router weight, as its error does.

        With the sample, an expert that the text reaches seldom is not fitted to those few tokens, and one that it never
        reaches is fitted to the text as a whole.
        """
        inputs, experts, weights = self._joined()
        tokens, places = (experts == expert).nonzero().unbind(1)
        count = min(len(inputs), SAMPLE_PER_COLUMN * inputs.shape[1])
        sample = torch.arange(count, device=inputs.device) * len(inputs) // count
        scores = torch.cat([weights[tokens, places], weights[sample].mean(1)])
        worth = torch.cat([scores.new_ones(len(tokens)), scores.new_full((count,), (SAMPLE_WORTH / count) ** 0.5)])
        matrices = self.block.gate_up.matrices
        matrix, bias = matrices.matrix(expert).float(), 0 if matrices.bias is None else matrices.bias[expert]
        first, second = (scores.new_zeros(k, k) for k in (matrices.shape[2], self.block.down.matrices.shape[2]))
        chunks = (part.split(CHUNK_TOKENS) for part in (torch.cat([tokens, sample]), scores[:, None], worth[:, None]))
        for rows, score, factor in zip(*chunks, strict=True):
            x = inputs[rows].float()
            x, factor = (x * score, factor) if isinstance(self.block, InputWeighedExperts) else (x, factor * score)
            for sums, given in ((first, x * factor), (second, self._activated(x @ matrix.T + bias) * factor)):
                sums.addmm_(given.T, given)
        return first, second

    def _activated(self, projected: Tensor) -> Tensor:
        if isinstance(self.block, UngatedExperts):
            return pointwise_reference(projected, self.block.activation)
        assert self.block.gate_up.gating is not None
        return gate_reference(projected, self.block.gate_up.gating)

    def _joined(self) -> tuple[Tensor, Tensor, Tensor]:
        if len(self._seen) > 1:
            inputs, experts, weights = map(torch.cat, zip(*self._seen, strict=True))
            self._seen = [(inputs, experts, weights)]
        return self._seen[0]
