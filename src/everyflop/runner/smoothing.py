"""The factors that even out a layer's keys for an NVFP4 cache. They follow from its weights, with no calibration.

Rounding a turned key errs alike in every channel, by an amount that follows the key's length. So a score errs as the
product of the two lengths, which is least when each channel is as large in the queries as in the keys.
"""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from everyflop.layers.attention import Attention
from everyflop.models.layer_specs import AttentionSpec

# Of the mean. A channel whose weight is zero must not get an infinite factor.
LEAST_POWER = 1e-8
# Of a stored key, relative to its length.
ROUNDING_ERROR = 0.083
# An error of 1 changes a key's weight by a factor of e.
LARGE_SCORE_ERROR = 1.5

log = logging.getLogger(__name__)


def key_smoothing(attention: Attention, spec: AttentionSpec) -> Tensor | None:
    """Float32 [kv_heads, head_dim], which leaves keys of about unit size. None if the weights tell nothing."""
    if (powers := _powers(attention, spec)) is None:
        return None
    query_power, key_power = powers
    factors = (key_power / query_power) ** 0.25
    factors *= (key_power / factors.square()).mean(1, keepdim=True).sqrt()
    return factors.float().expand(spec.kv_heads, -1).contiguous()


def warn_of_large_errors(layers: Iterable[tuple[int, Attention, AttentionSpec]]) -> None:
    """No smoothing helps a channel that is large in both the queries and the keys."""
    errors = {
        index: ROUNDING_ERROR * spec.scale * spec.head_dim**0.5 * float(torch.mul(*powers).sqrt().mean(1).max())
        for index, attention, spec in layers
        if (powers := _powers(attention, spec))
    }
    if errors and errors[worst := max(errors, key=errors.__getitem__)] > LARGE_SCORE_ERROR:
        log.warning(
            f"The biases or norms of layer {worst} are so large that an NVFP4 KV cache will move its scores by "
            f"about {errors[worst]:.1f}. Check the cost with `everyflop perplexity`, or use a wider --kv-cache-dtype."
        )


def _powers(attention: Attention, spec: AttentionSpec) -> tuple[Tensor, Tensor] | None:
    """The mean square of each channel of the queries and of the keys, for each KV head or for all."""
    if attention.head_norms:
        query_power, key_power = attention.head_norms.weight[:2, None].cpu().double().square()
    elif attention.qkv.bias is not None:
        # The rest of a projection is taken to have a variance of 1.
        heads = attention.qkv.bias.cpu().double().view(-1, spec.head_dim).square() + 1
        step = 1 + spec.gated
        query_power = heads[: step * spec.heads : step].unflatten(0, (spec.kv_heads, -1)).mean(1)
        key_power = heads[step * spec.heads :][: spec.kv_heads]
    else:
        return None
    return _after_rotary(query_power, spec), _after_rotary(key_power, spec)


def _after_rotary(power: Tensor, spec: AttentionSpec) -> Tensor:
    """Over many positions, the channels of a turning pair have the same mean square."""
    partners = torch.arange(spec.head_dim)
    if spec.rope:
        turning = partners[: spec.rope.dims]
        turning.copy_(turning ^ 1 if spec.interleaved else turning.roll(spec.rope.dims // 2))
    power = (power + power[:, partners]) / 2
    return power.maximum(LEAST_POWER * power.mean(1, keepdim=True)) + torch.finfo(torch.float32).tiny
