"""Spares a prompt's tokens the last layer's feed-forward block, whose result nothing reads unless they give logits."""

from dataclasses import dataclass, replace

from torch import Tensor

from everyflop.kernels.attention.tiles import MAX_GRAPH_TOKENS
from everyflop.kernels.sampling.step_inputs import gather_rows
from everyflop.layers.batch import Batch
from everyflop.layers.layer import FeedForward
from everyflop.models.decoder import Decoder
from everyflop.runner.buckets import RowBucket

# A graph cannot know how many rows a step has, and smaller steps gain little.
MOST_WHOLE_TOKENS = MAX_GRAPH_TOKENS


@dataclass(frozen=True)
class _ForRows:
    """`feed` on the tokens of the first `count` rows. The rest of `rows` is padding."""

    feed: FeedForward
    rows: RowBucket
    count: int

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None:
        own = gather_rows(x, self.rows.row_tokens, None)
        # Experts read a KV slot only to tell padding, whose request is -1 too.
        self.feed.write(own, own, accumulate, replace(batch, kv_slots=self.rows.rows.requests))
        if not accumulate:
            out.zero_()
        out.index_copy_(0, self.rows.row_tokens[: self.count].long(), own[: self.count])


def feeding_only(decoder: Decoder, tokens: int, rows: RowBucket, count: int) -> Decoder:
    """A decoder whose last hidden states are right only for `count` of a step's `tokens`, where that saves time."""
    *others, last = decoder.layers
    # Another rank may have a drafter, which needs this one's share of every token.
    if tokens <= MOST_WHOLE_TOKENS or 2 * rows.size > tokens or last.reduce is not None or not decoder.has_head:
        return decoder
    feeds = tuple(_ForRows(feed, rows, count) for feed in last.feeds)
    return replace(decoder, layers=(*others, replace(last, feeds=feeds)))
