"""Lays the sequences that the scheduler chose end to end, as a StepPlan."""

import numpy as np

from everyflop.core.limits import Limits
from everyflop.core.request_table import RequestTable
from everyflop.core.step import ON_DEVICE, Ints, StepPlan
from everyflop.kv_cache.manager import KVCacheManager

_ON_DEVICE = np.array([ON_DEVICE], np.int32)


def lay_out_step(
    table: RequestTable, cache: KVCacheManager, request_indices: Ints, counts: Ints, limits: Limits
) -> StepPlan:
    firsts, lengths, pending = (column[request_indices] for column in (table.computed, table.lengths, table.pending))
    ends, assumed = firsts + counts, lengths + pending
    logit_counts = np.maximum(ends - assumed + 1, 0)
    token_count = int(counts.sum()) if np.count_nonzero(counts != 1) else len(counts)
    tokens = np.arange(token_count)

    if token_count == len(counts) == np.count_nonzero(logit_counts):
        # Plain decoding, where sequences, tokens and rows are one and the same.
        token_requests = row_requests = request_indices
        positions, known, row_tokens, row_offsets, depth = firsts, lengths, tokens, np.zeros(token_count, np.int32), 0
    else:
        token_ends, row_ends = counts.cumsum(), logit_counts.cumsum()
        token_requests, row_requests = request_indices.repeat(counts), request_indices.repeat(logit_counts)
        positions, known = tokens + (ends - token_ends).repeat(counts), lengths.repeat(counts)
        rows = tokens[: len(row_requests)]
        row_tokens = rows + (token_ends - row_ends).repeat(logit_counts)
        row_offsets, depth = rows - (row_ends - logit_counts).repeat(logit_counts), max(0, int(logit_counts.max()) - 1)

    if np.count_nonzero(on_host := positions < known):
        token_ids = np.where(on_host, table.tokens[token_requests, positions], ON_DEVICE)
    else:
        token_ids = _ON_DEVICE.repeat(token_count)
    plan = StepPlan(
        request_indices=request_indices,
        serials=table.serials[request_indices],
        counts=counts,
        first_positions=firsts,
        logit_counts=logit_counts,
        token_ids=token_ids,
        token_requests=token_requests,
        positions=positions,
        row_tokens=row_tokens,
        row_requests=row_requests,
        row_offsets=row_offsets,
        page_updates=cache.pages.take_updates(),
        depth=depth,
        state_rows=cache.mark_computed(request_indices, firsts, counts, assumed),
    )
    if limits.drafting_tokens and pending.max() > 1:
        plan.assumed_lengths = (assumed * (pending > 1)).repeat(counts)
    if limits.looks_ahead and np.count_nonzero(on_host := positions + 1 < known):
        plan.next_ids = np.where(on_host, table.tokens[token_requests, positions + 1], ON_DEVICE)
    if limits.rope_switch is not None:
        plan.rotation_offsets = table.rotation_offsets[token_requests]
    table.pending[request_indices] = pending + logit_counts
    return plan
