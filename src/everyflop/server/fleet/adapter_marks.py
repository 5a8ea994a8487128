"""Keeps adapters apart in the router's index."""

import zlib


def mark_adapter(token_ids: list[int], adapter_key: str) -> list[int]:
    """A prompt's ids as a fleet's router is told them: the first is replaced by one that no vocabulary has.

    vllm-router looks up every HTTP request as the base model's. Its index is a tree of prefixes, so a first id that
    depends on the adapter gives each adapter a branch of its own.
    """
    return [zlib.crc32(f"{adapter_key} {token_ids[0]}".encode()) | 1 << 31, *token_ids[1:]]
