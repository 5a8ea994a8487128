"""Logprobs: computed on the device from the logits, and read back a table at a time."""

import numpy as np
from torch import Tensor

from everyflop.core.step import Ints, LogprobTable
from everyflop.hardware.transfer import download, upload
from everyflop.kernels.sampling.top_k import MAX_K, top_k, top_k_reference

# Rows of logits scored at a time. It bounds the memory that logprobs need.
SCORE_ROWS = 256

# Host copies that may still be on their way: a list of chunks, each with the columns of a LogprobTable.
PendingTable = list[list[Tensor]]


def score(
    logits: Tensor, targets: Tensor, top_count: int, named_tokens: Ints | None = None, normalize: bool = True
) -> list[Tensor]:
    logprobs = logits.log_softmax(-1) if normalize else logits
    chosen = logprobs.gather(1, targets.long()[:, None])
    ranks = (logprobs > chosen).sum(-1) + 1
    count = min(max(top_count, 1), logits.shape[1])
    top_logprobs, top_ids = (top_k if count <= MAX_K else top_k_reference)(logprobs, count)
    if named_tokens is not None:
        named = upload(logits.device, np.ascontiguousarray(named_tokens[:, :count]))[0].long()
        top_ids = named.where(named >= 0, top_ids)
        top_logprobs = logprobs.gather(1, top_ids)
    return [download(column) for column in (chosen[:, 0], ranks, top_ids, top_logprobs)]


def read_table(chunks: PendingTable) -> LogprobTable:
    return LogprobTable(*(np.concatenate([part.numpy() for part in column]) for column in zip(*chunks, strict=True)))
