"""What the gated delta rule takes, and its meaning in torch.

Each value head keeps a matrix S, [key size, value size]. With q and k scaled to unit length, a token does

    S *= decay;  S += outer(k, strength * (v - k @ S));  output = q @ S / sqrt(key size)
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad, softplus

from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.recurrent.gated_norm import gated_norm_reference
from everyflop.kernels.recurrent.state_rows import read_rows

LENGTH_EPS = tl.constexpr(1e-6)
# Forgetting is complete long before this. The floor keeps a sum of logarithms exact enough to take differences of.
MIN_LOG_DECAY = tl.constexpr(-30.0)
REFERENCE_CHUNK = 64


class DeltaHeads(NamedTuple):
    """A head's decay is exp(-rate * softplus(step + step_bias)). Both tensors are float32, one value a head."""

    rates: Tensor
    step_bias: Tensor
    norm: Norm


class DeltaInputs(NamedTuple):
    """One row a token, of any stride but in `qkv`. `controls` holds each head's strength as a logit, then its step."""

    qkv: Tensor
    gate: Tensor
    controls: Tensor


class DeltaShape(NamedTuple):
    key_heads: int
    heads: int
    key_size: int
    value_size: int


def shape_of(inputs: DeltaInputs, matrices: Tensor) -> DeltaShape:
    _, heads, key_size, value_size = matrices.shape
    return DeltaShape((inputs.qkv.shape[1] - heads * value_size) // (2 * key_size), heads, key_size, value_size)


@triton.jit
def soft_positive(step: tl.tensor) -> tl.tensor:
    """Softplus. The heads that remember longest have the smallest steps, whose digits log(1 + small) would lose."""
    small = tl.exp(-tl.abs(step))
    bend = tl.where(small < 0.03, small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4))), tl.log(1 + small))
    return tl.maximum(step, 0.0) + bend


@triton.jit
def open_controls(logit: tl.tensor, step: tl.tensor, rate: tl.tensor, step_bias: tl.tensor) -> tl.tuple:
    """The strength, and the logarithm of the decay."""
    strength, step = tl.sigmoid(logit.to(tl.float32)), step.to(tl.float32) + step_bias
    return strength, -rate * soft_positive(step)


def delta_rule_reference(
    inputs: DeltaInputs, heads: DeltaHeads, matrices: Tensor, state_rows: Tensor, repeatable: bool = False
) -> Tensor:
    shape = shape_of(inputs, matrices)
    qk, values = inputs.qkv.float().split([2 * shape.key_heads * shape.key_size, inputs.gate.shape[1]], 1)
    qk = qk.unflatten(1, (-1, shape.key_size))
    qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + LENGTH_EPS.value)
    queries, keys = qk.repeat_interleave(shape.heads // shape.key_heads, 1).chunk(2, 1)
    logits, steps = inputs.controls.float().chunk(2, 1)
    log_decays = (-heads.rates * softplus(steps + heads.step_bias)).clamp(min=MIN_LOG_DECAY.value)
    values = values.unflatten(1, (shape.heads, -1))
    tokens = queries * shape.key_size**-0.5, keys, values, logits.sigmoid()[..., None], log_decays[..., None]

    out = torch.zeros_like(values)
    for _, _, source, segments in read_rows(state_rows):
        if source < 0:
            state = torch.zeros_like(matrices[0])
        else:
            state = (
                matrices[source] if [part.destination for part in segments] == [source] else matrices[source].clone()
            )
        for start, end, destination in segments:
            advance = _advance_by_tokens if repeatable or end - start <= 2 else _advance_by_chunks
            advance(state, out[start:end], *(part[start:end] for part in tokens))
            if destination >= 0:
                matrices[destination] = state
    return gated_norm_reference(out.flatten(1), inputs.gate, heads.norm)


def _advance_by_tokens(state: Tensor, out: Tensor, *tokens: Tensor) -> None:
    for index in range(len(out)):
        query, key, value, strength, log_decay = (part[index, :, None] for part in tokens)
        state *= log_decay.exp()
        state.addcmul_(key.mT, strength * (value - key @ state))
        out[index] = (query @ state)[:, 0]


def _advance_by_chunks(state: Tensor, out: Tensor, *tokens: Tensor) -> None:
    """Within a chunk, what each token writes depends on the earlier writes through one triangular system."""
    size = min(len(out), REFERENCE_CHUNK)
    queries, keys, values, strengths, log_decays = (
        pad(part, (0, 0, 0, 0, 0, -len(out) % size)).unflatten(0, (-1, size)).transpose(1, 2).contiguous()
        for part in tokens
    )
    sums = log_decays.cumsum(2)
    between, from_start, to_end = _decay(sums - sums.mT).tril(), _decay(sums), _decay(sums[:, :, -1:] - sums)
    overlaps, reads = keys @ keys.mT * between * strengths, queries @ keys.mT * between
    for index, chunk_out in enumerate(out.split(size)):
        errors = strengths[index] * (values[index] - from_start[index] * (keys[index] @ state))
        writes = torch.linalg.solve_triangular(overlaps[index], errors, upper=False, unitriangular=True)
        results = torch.baddbmm(from_start[index] * (queries[index] @ state), reads[index], writes)
        chunk_out.copy_(results.transpose(0, 1)[: len(chunk_out)])
        state.mul_(from_start[index, :, -1:]).baddbmm_(keys[index].mT, to_end[index] * writes)


def _decay(logarithms: Tensor) -> Tensor:
    """Never so small that its GEMMs are subnormal, which a CPU is very slow at."""
    return logarithms.clamp(MIN_LOG_DECAY.value, 0).exp()
