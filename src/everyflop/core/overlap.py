"""When a step ends sooner as two halves out of phase, one half's attention running beside the other's GEMMs.

Attention is bound by memory and the GEMMs by arithmetic, so each leaves idle what the other needs. The price is that
the halves read the weights twice, and that the card reaches its power limit and lowers its clock.
"""

from dataclasses import dataclass

# Up to here, reading the weights again costs as much as the GEMMs that it would hide.
MOST_WHOLE_TOKENS = 512
# Each half is whole tiles of the GEMMs.
OVERLAPPED_TOKENS = 768, 1024, 1280
# Fitted on an H100 and an H200: the share of the bandwidth that both lanes reach together, and, at the power limit,
# what attention and the GEMMs each add to a step for a second that they would take alone.
BANDWIDTH_SHARE, ATTENTION_COST, GEMM_COST = 0.85, 0.68, 1.24
LEAST_GAIN = 1.02


@dataclass(frozen=True)
class OverlapCosts:
    """`sizes` are the padded tokens of both halves together. The rest are seconds over all layers, on the whole chip.

    They are for reading one key and its value, for reading the weights, for a token's GEMMs, and for a prompt's token
    attending to one key.
    """

    sizes: tuple[int, ...]
    key_s: float
    weights_s: float
    token_s: float
    pair_s: float

    def choose(self, tokens: int, keys: float, pairs: float = 0) -> int | None:
        """The size for a step that decodes over `keys` and whose prompts have `pairs`, or None if whole is sooner."""
        size = next((size for size in self.sizes if tokens <= size), None)
        if size is None:
            return None
        attention_s, prompts_s = keys * self.key_s, pairs * self.pair_s
        whole_s = attention_s + prompts_s + tokens * self.token_s
        memory_s = (attention_s + 2 * self.weights_s) / BANDWIDTH_SHARE
        power_s = ATTENTION_COST * attention_s + GEMM_COST * (size * self.token_s + prompts_s)
        return size if max(memory_s, power_s) * LEAST_GAIN < whole_s else None
