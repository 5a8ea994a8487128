"""A request before it has words: its lengths, its time, and what it shares with others."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Shape:
    input_len: int
    output_len: int
    due: float | None = None
    # (id, tokens) of the prompt's leading blocks. Blocks with the same id hold the same tokens.
    blocks: tuple[tuple[Hashable, int], ...] = ()
    # (role, text), where a data set brings its own words.
    turns: tuple[tuple[str, str], ...] = ()


def shared_prefixes(shapes: Sequence[Shape]) -> Iterator[int]:
    """For each prompt, the tokens that an unbounded cache, empty at the start, could serve."""
    seen: set[Hashable] = set()
    for shape in shapes:
        total = 0
        for block, tokens in shape.blocks:
            if block not in seen:
                break
            total += tokens
        seen.update(block for block, _ in shape.blocks)
        yield total


def shareable_tokens(shapes: Sequence[Shape]) -> int:
    return sum(shared_prefixes(shapes))
