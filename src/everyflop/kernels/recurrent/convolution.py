"""A short causal convolution of each channel, then SiLU. A sequence's tail holds its last inputs between steps.

In a long step one kernel convolves all tokens as if they were one sequence. The other, with a block for each sequence,
then redoes the first few tokens of each and stores the tails. Only that block touches its channels of those tails.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.recurrent.state_rows import STORES, open_row, open_segment, read_rows, row_count
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch

# Up to here the kernel of sequences does the whole step.
MAX_SHORT_STEP = 16
MAX_ROW_BLOCKS = 128


def convolve_reference(
    x: Tensor, taps: Tensor, tails: Tensor, state_rows: Tensor, bias: Tensor | None = None
) -> Tensor:
    out, history = x.new_zeros(x.shape, dtype=torch.float32), len(taps) - 1
    for first, end, source, segments in read_rows(state_rows):
        inputs = torch.cat([tails[source] if source >= 0 else torch.zeros_like(tails[0]), x[first:end]])
        for index, tap in enumerate(taps):
            out[first:end].addcmul_(inputs[index : index + end - first], tap)
        for segment in segments:
            if segment.destination >= 0:
                tails[segment.destination] = inputs[segment.end - first :][:history]
    return torch.nn.functional.silu(out if bias is None else out + bias, inplace=True).to(x.dtype)


@triton.jit
def _add_tap(sums: tl.tensor, values: tl.tensor, tap: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The fused operation is spelled out, so that both kernels round alike."""
    values, weights = tl.broadcast(values, tl.load(tap, mask=inside, other=0.0))
    return tl.fma(values.to(tl.float32), weights.to(tl.float32), sums)


@triton.jit(do_not_specialize=["token_count"])
def _convolve_all_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    inside = (channels < CHANNELS) & (tokens < token_count)
    await_inputs(PDL)
    sums = tl.zeros((TOKENS, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH):
        earlier = tokens - (WIDTH - 1 - tap)
        values = tl.load(x + earlier * X_STRIDE + channels, mask=inside & (earlier >= 0), other=0.0)
        sums = _add_tap(sums, values, taps + tap * CHANNELS + channels, channels < CHANNELS)
    if bias is not None:
        sums += tl.load(bias + channels, mask=channels < CHANNELS, other=0.0).to(tl.float32)
    tl.store(out + tokens * CHANNELS + channels, sums * tl.sigmoid(sums), mask=inside)


@triton.jit
def _inputs_at(
    position: tl.tensor,
    inputs: tl.tensor,
    tail_end: tl.tensor,
    inside: tl.tensor,
    has_tail: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A position counts from the sequence's first token in this step, so a negative one is in the tail."""
    fresh = tl.load(inputs + position.to(tl.int64) * X_STRIDE, mask=inside & (position >= 0), other=0.0)
    kept = tl.load(tail_end + position * CHANNELS, mask=inside & (position < 0) & has_tail, other=0.0)
    return tl.where(position >= 0, fresh, kept)


@triton.jit(do_not_specialize=["rows", "limit"])
def _convolve_rows_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    limit: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    row = tl.program_id(1)
    count = row_count(table, row, rows)
    await_inputs(PDL)
    while count > 0:
        first, source = open_row(table, row)
        inputs = x + first * X_STRIDE + channels
        tail_end = tails + source * tail_stride + (WIDTH - 1) * CHANNELS + channels

        # The source may be a destination too, so every new tail is read before any is written.
        new_tails = ()
        for store in tl.static_range(STORES):
            end, destination = open_segment(table, row, store, 0, count)
            wanted = inside & (destination >= 0)
            for place in tl.static_range(WIDTH - 1):
                position = end - (WIDTH - 1) + place
                values = _inputs_at(position, inputs, tail_end, wanted, source >= 0, X_STRIDE, CHANNELS)
                new_tails += (values,)  # type: ignore[assignment]

        token = 0
        while token < tl.minimum(count, limit):
            sums = tl.zeros((BLOCK,), tl.float32)
            for tap in tl.static_range(WIDTH):
                values = _inputs_at(
                    token - (WIDTH - 1) + tap, inputs, tail_end, inside, source >= 0, X_STRIDE, CHANNELS
                )
                sums = _add_tap(sums, values, taps + tap * CHANNELS + channels, inside)
            if bias is not None:
                sums += tl.load(bias + channels, mask=inside, other=0.0).to(tl.float32)
            tl.store(out + (first + token) * CHANNELS + channels, sums * tl.sigmoid(sums), mask=inside)
            token += 1

        tl.debug_barrier()
        for store in tl.static_range(STORES):
            _, destination = open_segment(table, row, store, 0, count)
            for place in tl.static_range(WIDTH - 1):
                target = tails + destination * tail_stride + place * CHANNELS + channels
                tl.store(target, new_tails[store * (WIDTH - 1) + place], mask=inside & (destination >= 0))
        row += tl.num_programs(1)
        count = row_count(table, row, rows)


def convolve(x: Tensor, taps: Tensor, tails: Tensor, state_rows: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` is [tokens, channels], `taps` [width, channels] and `tails` [states, width - 1, channels], oldest first."""
    chip = kernel_chip(x, "recurrent")
    if chip is None:
        return convolve_reference(x, taps, tails, state_rows, bias)
    (tokens, channels), width, rows, pdl = x.shape, len(taps), len(state_rows), chip.has_dependent_launch
    out, sizes, limit = x.new_empty(tokens, channels), (x.stride(0), channels, width), tokens
    if tokens > MAX_SHORT_STEP:
        grid = triton.cdiv(channels, 256), triton.cdiv(tokens, 16)
        launch(_convolve_all_kernel, grid, x, taps, bias, out, tokens, *sizes, TOKENS=16, BLOCK=256, PDL=pdl)
        limit = width - 1
    grid = triton.cdiv(channels, 512), min(rows, MAX_ROW_BLOCKS)
    arguments = x, taps, bias, out, tails, tails.stride(0), state_rows, rows, limit
    launch(_convolve_rows_kernel, grid, *arguments, *sizes, BLOCK=512, PDL=pdl)
    return out
