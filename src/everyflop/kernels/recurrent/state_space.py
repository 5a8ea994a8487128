"""Mamba-2's selective scan. Each head keeps a matrix S, [state size, head size], and a token does

    S = S * exp(-rate * step) + step * outer(B, x);  output = C @ S + skip * x

Heads share B and C in groups. A block holds one head's matrix in its registers, and takes a sequence a token at a
time or, if it is long, in chunks whose tokens see each other through GEMMs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.attention.choice import padded
from everyflop.kernels.recurrent.delta_problem import MIN_LOG_DECAY, REFERENCE_CHUNK, soft_positive
from everyflop.kernels.recurrent.delta_rule import MAX_ROW_BLOCKS, MAX_SHORT_ROW, MAX_SHORT_STEP
from everyflop.kernels.recurrent.state_rows import STORES, open_row, open_segment, read_rows, row_count
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch


class ScanHeads(NamedTuple):
    """float32, one value a head. A token's step is the softplus of its own value plus `step_bias`."""

    rates: Tensor
    step_bias: Tensor
    skips: Tensor


def scan_reference(
    xbc: Tensor, steps: Tensor, heads: ScanHeads, matrices: Tensor, state_rows: Tensor, repeatable: bool = False
) -> Tensor:
    _, count, state_size, head_size = matrices.shape
    x, shared = xbc.float().tensor_split([count * head_size], 1)
    x, shared = x.unflatten(1, (count, -1)), shared.unflatten(1, (-1, state_size))
    writers, readers = shared.repeat_interleave(2 * count // shared.shape[1], 1).chunk(2, 1)
    steps = torch.nn.functional.softplus(steps.float() + heads.step_bias)[..., None]
    tokens = x * steps, writers, readers, (-heads.rates[:, None] * steps).clamp(min=MIN_LOG_DECAY.value)

    out, size = torch.zeros_like(x), 1 if repeatable else REFERENCE_CHUNK
    for _, _, source, segments in read_rows(state_rows):
        state = matrices[source].clone() if source >= 0 else torch.zeros_like(matrices[0])
        for start, end, destination in segments:
            for chunk in (slice(first, min(first + size, end)) for first in range(start, end, size)):
                out[chunk] = _advance(state, *(part[chunk].transpose(0, 1) for part in tokens)).transpose(0, 1)
            if destination >= 0:
                matrices[destination] = state
    return (out + heads.skips[:, None] * x).flatten(1).to(xbc.dtype)


def _advance(state: Tensor, values: Tensor, writers: Tensor, readers: Tensor, log_decays: Tensor) -> Tensor:
    """Each is [heads, tokens, size]."""
    sums = log_decays.cumsum(1)
    between, from_start, to_end = (
        logarithms.clamp(MIN_LOG_DECAY.value, 0).exp() for logarithms in (sums - sums.mT, sums, sums[:, -1:] - sums)
    )
    results = (readers @ writers.mT * between.tril()) @ values + from_start * (readers @ state)
    state.mul_(from_start[:, -1:]).baddbmm_(writers.mT, to_end * values)
    return results


@triton.jit
def _advance_chunk(
    state: tl.tensor, x: tl.tensor, writers: tl.tensor, readers: tl.tensor, steps: tl.tensor, rate: tl.tensor
) -> tl.tuple:
    """A token past the end has a step of 0, and so changes nothing."""
    order = tl.arange(0, x.shape[0])
    log_decays = tl.maximum(-rate * steps, MIN_LOG_DECAY)
    sums, total = tl.cumsum(log_decays, 0), tl.sum(log_decays, 0)
    between = tl.exp(tl.minimum(sums[:, None] - sums[None, :], 0.0)) * steps[None, :]
    reads = tl.dot(readers, writers.T, input_precision="ieee") * tl.where(order[:, None] >= order[None, :], between, 0)
    results = tl.dot(readers, state.to(x.dtype), input_precision="ieee") * tl.exp(sums)[:, None]
    results += tl.dot(reads.to(x.dtype), x, input_precision="ieee")
    writes = x * (steps * tl.exp(tl.minimum(total - sums, 0.0)))[:, None]
    return state * tl.exp(total) + tl.dot(writers.T, writes.to(x.dtype), input_precision="ieee"), results


@triton.jit(do_not_specialize=["rows", "shortest", "longest"])
def _scan_kernel(
    xbc: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    state_stride: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    STEP_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    N: tl.constexpr,
    P: tl.constexpr,
    N_BLOCK: tl.constexpr,
    P_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    STRIDE: tl.constexpr = HEADS * P + 2 * GROUPS * N
    head, row = tl.program_id(0), tl.program_id(1)
    state_dims, head_dims = tl.arange(0, N_BLOCK), tl.arange(0, P_BLOCK)
    in_state, in_head = state_dims < N, head_dims < P
    columns, shared = head * P + head_dims, HEADS * P + head // (HEADS // GROUPS) * N + state_dims
    cells, in_matrix = state_dims[:, None] * P + head_dims[None, :], in_state[:, None] & in_head[None, :]
    matrices += head * (N * P)
    rate, step_bias, skip = tl.load(rates + head), tl.load(step_biases + head), tl.load(skips + head)
    await_inputs(PDL)

    count = row_count(table, row, rows)
    while count > 0:
        if (count >= shortest) & (count <= longest):
            first, source = open_row(table, row)
            state = tl.load(matrices + source * state_stride + cells, mask=in_matrix & (source >= 0), other=0.0)
            done = 0
            for segment in range(STORES + 1):
                end, destination = open_segment(table, row, segment, done, count)
                while done < end:
                    if CHUNK == 1:
                        token = first + done
                        x = tl.load(xbc + token * STRIDE + columns, mask=in_head, other=0.0).to(tl.float32)
                        writer = tl.load(xbc + token * STRIDE + shared, mask=in_state, other=0.0)
                        reader = tl.load(xbc + token * STRIDE + GROUPS * N + shared, mask=in_state, other=0.0)
                        step = soft_positive(tl.load(steps + token * STEP_STRIDE + head).to(tl.float32) + step_bias)
                        state = state * tl.exp(-rate * step) + writer.to(tl.float32)[:, None] * (step * x)[None, :]
                        result = tl.sum(state * reader.to(tl.float32)[:, None], 0) + skip * x
                        tl.store(out + token * (HEADS * P) + columns, result, mask=in_head)
                    else:
                        tokens, live = first + done + tl.arange(0, CHUNK), done + tl.arange(0, CHUNK) < end
                        starts = xbc + tokens[:, None] * STRIDE
                        has_x, has_shared = live[:, None] & in_head[None, :], live[:, None] & in_state[None, :]
                        x = tl.load(starts + columns[None, :], mask=has_x, other=0.0)
                        writer = tl.load(starts + shared[None, :], mask=has_shared, other=0.0)
                        reader = tl.load(starts + GROUPS * N + shared[None, :], mask=has_shared, other=0.0)
                        step = tl.load(steps + tokens * STEP_STRIDE + head, mask=live, other=0.0).to(tl.float32)
                        step = tl.where(live, soft_positive(step + step_bias), 0.0)
                        state, result = _advance_chunk(state, x, writer, reader, step, rate)
                        tl.store(out + tokens[:, None] * (HEADS * P) + columns[None, :], result + skip * x, mask=has_x)
                    done = tl.minimum(done + CHUNK, end)
                if destination >= 0:
                    tl.store(matrices + destination * state_stride + cells, state, mask=in_matrix)
        row += tl.num_programs(1)
        count = row_count(table, row, rows)


def scan(
    xbc: Tensor, steps: Tensor, heads: ScanHeads, matrices: Tensor, state_rows: Tensor, repeatable: bool = False
) -> Tensor:
    """A row of the contiguous `xbc` is every head's x, every group's B, and every group's C. `steps` has any stride.

    `matrices` is float32 [states, heads, state size, head size]. Returns [tokens, heads * head size], whose rows of
    padding are not defined. With `repeatable`, a result is bitwise the same however its sequence is cut into steps.
    """
    chip = kernel_chip(xbc, "recurrent")
    if chip is None:
        return scan_reference(xbc, steps, heads, matrices, state_rows, repeatable)
    (tokens, channels), (_, count, state_size, head_size) = xbc.shape, matrices.shape
    out, blocks = xbc.new_empty(tokens, count * head_size), (padded(state_size), padded(head_size))
    groups, cells = (channels - count * head_size) // (2 * state_size), blocks[0] * blocks[1]
    passes = [(1, 1, tokens)]
    if tokens > MAX_SHORT_STEP and not repeatable:
        chunk = 32 if xbc.element_size() == 4 or cells > 8192 else 64
        passes = [(chunk, MAX_SHORT_ROW + 1, tokens), (1, 1, MAX_SHORT_ROW)]
    for chunk, shortest, longest in passes:
        launch(
            _scan_kernel,
            (count, min(len(state_rows), MAX_ROW_BLOCKS)),
            *(xbc, steps, *heads, out, matrices, matrices.stride(0), state_rows, len(state_rows), shortest, longest),
            *(steps.stride(0), groups, count, state_size, head_size, *blocks, chunk),
            PDL=chip.has_dependent_launch,
            num_warps=8 if cells > 8192 else 4,
            num_stages=1,
        )
    return out
