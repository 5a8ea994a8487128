"""What goes to a model that gives one vector for each text, and what its callers get back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

Output = TypeVar("Output")


@dataclass(slots=True)
class PoolRequest:
    """Sequences end to end, in int32 `token_ids`. The answer is a float32 row for each, all in one piece.

    In a pair, the tokens from `second_starts` on have the second token type.
    """

    id: int
    token_ids: bytes
    lengths: list[int]
    second_starts: list[int] | None = None


@dataclass(frozen=True)
class PoolingParams:
    """`use_activation` turns the normalising of an embedding, or a classifier's sigmoid or softmax, on or off."""

    use_activation: bool | None = None
    dimensions: int | None = None


@dataclass(eq=False)
class EmbeddingOutput:
    """`data` is the vector in float32, and `embedding` the same as a list."""

    data: np.ndarray

    @cached_property
    def embedding(self) -> list[float]:
        return self.data.tolist()

    @property
    def hidden_size(self) -> int:
        return len(self.data)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
