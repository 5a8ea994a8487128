"""Sampling noise as a pure function of a key and a token id, so that a draw does not depend on the batch."""

import numpy as np
from numpy.typing import NDArray

# MurmurHash3's 32-bit finaliser. The sampling kernel computes the same function.
MIX_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


def derive_keys(seeds: NDArray[np.uint64], counters: NDArray[np.integer]) -> NDArray[np.uint64]:
    """The output of SplitMix64, started at each seed, after `counters` steps."""
    state = seeds + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(MIX_MULTIPLIERS[0])
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(MIX_MULTIPLIERS[1])
    return bits ^ (bits >> np.uint32(16))


def uniforms(keys: NDArray[np.uint64], tokens: NDArray[np.integer]) -> NDArray[np.float64]:
    """A value in (0, 1) for each pair. Gumbel-max sampling favours tokens whose value is near 1."""
    low, high = keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)
    return 1.0 - (_mix(_mix(tokens.astype(np.uint32) ^ low) + high) + 0.5) / 2.0**32
