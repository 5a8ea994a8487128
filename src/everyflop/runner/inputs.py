"""Brings a step's plan to the device."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyflop.core.step import Ints, StepPlan, bucket_sizes
from everyflop.hardware.transfer import aligned_offsets, upload
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.sampling.step_inputs import gather_rows
from everyflop.runner.buckets import Bucket, RowBucket, StepShape
from everyflop.runner.results import Turn

# A step with images has no graph, so a large one need not be padded to a bucket.
MIN_FITTED_TOKENS, FITTED_MULTIPLE = 512, 16


class _Copy(NamedTuple):
    host: Ints
    source: Tensor
    target: Tensor


class StepInputs:
    """The torch references take any size, so where they run there are no buckets and no padding."""

    def __init__(self, shape: StepShape, step_tokens: int, logit_rows: int) -> None:
        self._shape, like = shape, shape.page_tables
        self._sizes = bucket_sizes(step_tokens)
        padded = kernel_chip(like) is not None
        self.buckets = [Bucket(size, shape) for size in self._sizes if padded]
        self.row_buckets = [RowBucket(size) for size in bucket_sizes(logit_rows) if padded]
        self._middle = len(RowBucket(bucket_sizes(logit_rows)[-1]).padding)
        token_words = max(len(bucket.padding) for bucket in self.buckets or [Bucket(step_tokens, shape)])
        self._words = like.new_zeros(self._middle + token_words)
        self._derived = like.new_zeros(3 + len(like), aligned_offsets(self._sizes[-1:])[-1])
        self._shortfalls = self._derived[1] if shape.recurrent and shape.drafting else None
        # Steps take turns, since a copy may still wait in the stream when the next step is planned.
        self._staging = torch.zeros(2, len(self._words), dtype=torch.int32, pin_memory=like.is_cuda)
        self._sequence_words, self._sequence_staging = (
            like.new_zeros(self._middle),
            torch.zeros(2, self._middle, dtype=torch.int32, pin_memory=like.is_cuda),
        )
        self._sequence_rows: dict[int, RowBucket] = {}
        self._copies: dict[tuple[int, int, int], _Copy] = {}
        for bucket in self.buckets:
            self._bind(bucket)
        for rows in self.row_buckets:
            self._bind(rows)

    def send(
        self, plan: StepPlan, masked_rows: Ints | None, turn: Turn, pages_first: bool = False
    ) -> tuple[Bucket, RowBucket]:
        """A step with drafts has as many rows as tokens, so that a drafter's graph needs to know one size only.

        With `pages_first` the page tables change at once, and not in the forward pass.
        """
        tokens = len(plan.token_ids)
        row_count = tokens if plan.depth else max(1, len(plan.row_tokens))
        if self.buckets:
            bucket = self.buckets[bisect_left(self._sizes, tokens)]
            rows = self.row_buckets[bisect_left(self._sizes, row_count)]
            if plan.images and not plan.depth and tokens > MIN_FITTED_TOKENS:
                self._bind(bucket := Bucket(tokens + -tokens % FITTED_MULTIPLE, self._shape))
        else:
            self._bind(bucket := Bucket(tokens, self._shape))
            self._bind(rows := RowBucket(row_count))
        if plan.page_updates.shape[1] > (0 if pages_first else bucket.page_updates):
            places, pages = upload(self._words.device, *plan.page_updates)
            self._shape.page_tables.view(-1).scatter_(0, places.long(), pages)
        split = len(rows.padding)
        host, source, target = self._copy(bucket, rows, turn.number)
        rows.fill(host[:split], plan, masked_rows, turn.results_start)
        bucket.fill(host[split:], plan)
        target.copy_(source, non_blocking=True)
        return bucket, rows

    def send_sequences(self, plan: StepPlan, turn: Turn) -> RowBucket:
        """A row for each sequence that has drafts, at its first."""
        drafting = plan.logit_counts > 1
        count = int(np.count_nonzero(drafting))
        rows = self.sequence_rows(self._sizes[bisect_left(self._sizes, count)] if self.buckets else count)
        if (copy := self._copies.get(key := (0, rows.size, turn.number))) is None:
            source = self._sequence_staging[turn.number, : len(rows.padding)]
            copy = self._copies[key] = _Copy(source.numpy(), source, self._sequence_words[: len(source)])
        rows.fill_sequences(copy.host, plan.request_indices[drafting], plan.logit_counts[drafting])
        copy.target.copy_(copy.source, non_blocking=True)
        return rows

    def sequence_rows(self, size: int) -> RowBucket:
        if (rows := self._sequence_rows.get(size)) is None:
            rows = self._sequence_rows[size] = RowBucket(size)
            rows.bind(self._sequence_words)
        return rows

    def send_padding(self, bucket: Bucket, rows: RowBucket) -> None:
        """A step of no sequence, which changes nothing."""
        self._sequence_words[: len(rows.padding)].copy_(torch.from_numpy(rows.padding))
        self._copy(bucket, rows, 0).target.copy_(torch.cat([torch.from_numpy(each.padding) for each in (rows, bucket)]))

    def at_rows(self, hidden: Tensor, rows: RowBucket) -> Tensor:
        """Of each token's hidden state, those that logits are wanted for."""
        return gather_rows(hidden, rows.row_tokens, self._shortfalls)

    def _copy(self, bucket: Bucket, rows: RowBucket, turn: int) -> _Copy:
        if (copy := self._copies.get(key := (bucket.size, rows.size, turn))) is None:
            span = slice(self._middle - len(rows.padding), self._middle + len(bucket.padding))
            copy = _Copy(self._staging[turn, span].numpy(), self._staging[turn, span], self._words[span])
            if self.buckets:
                self._copies[key] = copy
        return copy

    def _bind(self, bucket: Bucket | RowBucket) -> None:
        if isinstance(bucket, Bucket):
            bucket.bind(self._words[self._middle :], self._derived)
        else:
            bucket.bind(self._words[self._middle - len(bucket.padding) :])
