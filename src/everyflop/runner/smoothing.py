"""The factors that even out a layer's keys for an NVFP4 cache. They follow from its weights, with no calibration.

Rounding a turned key errs alike in every channel, by an amount that follows the key's length. So a score errs as the
product of the two lengths, which is least when each channel is as large in the queries as in the keys.
"""

import torch
from torch import Tensor

from everyflop.layers.attention import Attention
from everyflop.models.layer_specs import AttentionSpec

# Of the mean. A channel whose weight is zero must not get an infinite factor.
LEAST_POWER = 1e-4


def key_smoothing(attention: Attention, spec: AttentionSpec) -> Tensor | None:
    """Float32 [kv_heads, head_dim], which leaves keys of about unit size. None if the weights show no outliers."""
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
    query_power, key_power = (_after_rotary(power, spec) for power in (query_power, key_power))
    factors = (key_power / query_power) ** 0.25
    factors *= (key_power / factors.square()).mean(1, keepdim=True).sqrt()
    return factors.float().expand(spec.kv_heads, -1).contiguous()


def _after_rotary(power: Tensor, spec: AttentionSpec) -> Tensor:
    """Over many positions, the channels of a turning pair have the same mean square."""
    partners = torch.arange(spec.head_dim)
    if spec.rope:
        turning = partners[: spec.rope.dims]
        turning.copy_(turning ^ 1 if spec.interleaved else turning.roll(spec.rope.dims // 2))
    power = (power + power[:, partners]) / 2
    return power.maximum(LEAST_POWER * power.mean(1, keepdim=True)) + torch.finfo(torch.float32).tiny
