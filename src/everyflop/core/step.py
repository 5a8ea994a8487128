"""One step, as plain arrays: what the scheduler plans, what is sampled, and what comes back."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everyflop.core.image_steps import ImageTokens

Ints = NDArray[np.signedinteger]
Floats = NDArray[np.float32]

# In a plan, in place of a token that the host has not read yet, or of a draft.
ON_DEVICE = -1
# In a result, in place of a token: the row's logits are NaN or infinite; or it follows a draft that was wrong.
NO_TOKEN, REJECTED = -1, -2

# A sequence's row for recurrent layers: its first token in the step, its count of tokens, and the entry that its state
# starts from. Then come pairs of an end and an entry, which gets the state after that many of the tokens.
STATE_FIRST_TOKEN, STATE_COUNT, STATE_SOURCE, STATE_STORES = range(4)
MAX_STATE_STORES = 3
STATE_FIELDS = 12
# As a source it means zeros, and as a destination that nothing is stored.
NO_STATE = -1
EMPTY_STATE_ROW = (0, 0, NO_STATE, *(0, NO_STATE) * MAX_STATE_STORES, 0, 0, 0)

# Attention takes a chunk of up to this many tokens as it takes a single one. Only such chunks share prefixes.
MAX_SHORT_QUERY = 16
# Shared prefixes begin and end on multiples of this, which every size of page and of attention's tiles divides.
SHARED_GRAIN = 128
# The deepest that they nest, and the most tokens in a step that use them, a token counting once for each.
MAX_SHARED_LEVELS, MAX_SHARED_MEMBERS = 8, 4096
# A step must spare this many reads of a key to repay two more launches a layer.
MIN_SAVED_KEYS = 16_384


def bucket_sizes(max_tokens: int) -> list[int]:
    """Below 128 tokens a step is weight streaming and padding is nearly free. Above, GEMMs work in tiles of 128."""
    sizes = [1, 2, 4, 8, 16, 32, 64, 96, *range(128, 512, 64), *range(512, max_tokens + 128, 128)]
    return sizes[: bisect_left(sizes, max_tokens) + 1]


class SharedPrefixes(NamedTuple):
    """Runs of keys that several of a step's sequences have in common. `members` lists each run's sequences in turn.

    A sequence's runs follow each other from position 0 up to its entry of `skips`.
    """

    members: Ints
    sizes: Ints
    begins: Ints
    ends: Ints
    skips: Ints


@dataclass(slots=True)
class StepPlan:
    """The sequences of one step, and their tokens laid end to end.

    It counts on every draft in flight being accepted. The device, which knows better, corrects the positions.
    """

    # One entry a sequence. A serial tells a request index's present owner from an earlier one.
    request_indices: Ints
    serials: NDArray[np.int64]
    counts: Ints
    first_positions: Ints
    # Rows of logits wanted from the sequence's last tokens: 0 in mid-prompt, 1 as a rule, 1 + drafts to verify.
    logit_counts: Ints
    # One entry a token. An id may be ON_DEVICE.
    token_ids: Ints
    token_requests: Ints
    positions: Ints
    # One entry a row of logits: its token in the step, its request, and how many drafts come before it.
    row_tokens: Ints
    row_requests: Ints
    row_offsets: Ints
    # Changes to the page tables, as [2, n]: flat indices, then pages.
    page_updates: Ints
    # The most drafts that a sequence verifies.
    depth: int = 0
    # For each token, the length that was assumed for its sequence, or 0 if that is certain. None if all are.
    assumed_lengths: Ints | None = None
    # For each token, what is added to its position for the rotary table. None if nothing is.
    rotation_offsets: Ints | None = None
    # For each token, the one after it or ON_DEVICE, if a drafter needs that. None if the host knows none.
    next_ids: Ints | None = None
    # For each sequence, its adapter's index on the device or -1. None if no sequence has one.
    lora_indices: Ints | None = None
    # [sequences, STATE_FIELDS]. None if no layer is recurrent.
    state_rows: Ints | None = None
    images: ImageTokens | None = None
    shared: SharedPrefixes | None = None

    @property
    def is_decode(self) -> bool:
        """Every token has a row of logits."""
        return len(self.row_tokens) == len(self.token_ids)


class ScoreRequest(NamedTuple):
    """Logprobs of known tokens: the step's token `first_token + i` predicts `targets[i]`."""

    first_token: int
    targets: Ints
    top_count: int


@dataclass(slots=True)
class SamplingBatch:
    """What a step's sampling needs from the host. As a rule that is nothing."""

    # The settings of requests that start in this step, as [3, n]: request indices, columns and words.
    state_writes: Ints | None = None
    # The rows that wait for a mask.
    masked_rows: Ints | None = None
    logprob_rows: Ints | None = None
    top_count: int = 0
    # [logprob_rows, top_count]: the tokens to report in place of the likeliest, or -1. None if no row names any.
    named_tokens: Ints | None = None
    scores: list[ScoreRequest] = field(default_factory=list)


class LogprobTable(NamedTuple):
    logprobs: Floats
    ranks: Ints
    top_ids: Ints
    top_logprobs: Floats


@dataclass(slots=True)
class StepResult:
    """A token for each row of logits. At a sequence's first row, `evidence` is how sure its drafter is of what follows.

    `logprobs` follows the batch's `logprob_rows`, and `scores` its `scores`.
    """

    token_ids: Ints
    evidence: Ints
    logprobs: LogprobTable | None = None
    scores: list[LogprobTable] = field(default_factory=list)
