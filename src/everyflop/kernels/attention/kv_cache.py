"""One layer's paged keys and values, or its recurrent state."""

from typing import NamedTuple

import torch
from torch import Tensor

from everyflop.kernels.attention.nvfp4_pages import BLOCK, BLOCK_BYTES

FP8_LARGEST = 448.0


class KVCache(NamedTuple):
    """Both tensors are [pages, kv_heads, page_size, head_dim], so one head's share of a page is contiguous.

    The true key is the stored one times `key_scale`, and likewise the value.

    An NVFP4 cache is uint8, with 9 bytes for 16 channels. Its `smoothing` is float32 [kv_heads, head_dim].
    """

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0
    smoothing: Tensor | None = None

    @property
    def is_nvfp4(self) -> bool:
        return self.keys.dtype == torch.uint8

    @property
    def head_dim(self) -> int:
        """Of a value. A latent cache's keys are wider."""
        return self.values.shape[3] // BLOCK_BYTES * BLOCK if self.is_nvfp4 else self.values.shape[3]


class StateCache(NamedTuple):
    """`tails` is [entries, width - 1, channels], and `matrices` float32 [entries, heads, key size, value size].

    Each entry is contiguous, and there may be gaps between them.
    """

    tails: Tensor
    matrices: Tensor


def to_cache_type(x: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    if scale != 1.0:
        x = x.float() / scale
    return (x.clamp(-FP8_LARGEST, FP8_LARGEST) if dtype == torch.float8_e4m3fn else x).to(dtype)
