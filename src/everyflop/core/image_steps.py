"""What the scheduler knows of a vision tower, and what it plans for one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everyflop.core.images import ImagePixels

# The patches that the tower takes at once, unless one tile has more.
MAX_PASS_PATCHES = 16_384


@dataclass(frozen=True, kw_only=True)
class ImageLimits:
    """A token stands for a square of `token_side` pixels. The encoder cache has a row for each of `cache_tokens`."""

    token_side: int
    patches_per_token: int
    # In pixels: the side that every tile must have, if there is one, and the longest that any may.
    tile_side: int | None
    longest_side: int
    layers: int
    # What one of the tower's layers spends, in tokens of the language model: on a patch, and on a pair of them.
    patch_cost: float
    pair_cost: float
    cache_tokens: int
    # M-RoPE: an image's tokens are turned by their row and column, and it takes as many positions as its longer side.
    grid_positions: bool = False
    # An image's tokens see each other, so no step may end among them.
    bidirectional: bool = False


class EncoderWork(NamedTuple):
    """Run the tower for `layers` more layers. It makes one pass through all of them for each `tiles_at_once` tiles.

    With `pixels` an image begins, in place of any that is unfinished. Its embeddings go to `rows` of the encoder cache.
    """

    layers: int
    pixels: ImagePixels | None
    rows: NDArray[np.int32]
    tiles_at_once: int
    lora_index: int


class ImageTokens(NamedTuple):
    """The step's `tokens` that take their embeddings from `rows` of the encoder cache.

    For each of them, `grid` has its row and column in its image, and `ahead` how many later tokens it sees.
    """

    tokens: NDArray[np.int32]
    rows: NDArray[np.int32]
    grid: NDArray[np.int32]
    ahead: NDArray[np.int32]
