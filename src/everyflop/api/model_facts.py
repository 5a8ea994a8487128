"""What scripts ask of vLLM's `model_config`, `llm_engine` and `get_metrics()`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from everyflop.core.request import EngineStats
from everyflop.frontend.frontend import Frontend

_COUNTERS = {
    "num_preemptions": "preemptions",
    "prefix_cache_queries": "prefix_query_tokens",
    "prefix_cache_hits": "prefix_hit_tokens",
    "spec_decode_num_drafts": "drafts",
    "spec_decode_num_draft_tokens": "draft_tokens",
    "spec_decode_num_accepted_tokens": "accepted_tokens",
}


@dataclass(frozen=True)
class ModelConfig:
    model: str
    dtype: str
    max_model_len: int
    vocab_size: int

    @classmethod
    def of(cls, frontend: Frontend) -> "ModelConfig":
        info = frontend.info
        return cls(frontend.engine_config.model, info.dtype, info.max_model_len, info.vocab_size)

    def get_vocab_size(self) -> int:
        return self.vocab_size


@dataclass(frozen=True)
class EngineFacts:
    model_config: ModelConfig
    get_num_unfinished_requests: Callable[[], int]

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0


@dataclass(frozen=True)
class Counter:
    name: str
    value: int
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Vector:
    name: str
    values: list[int]
    labels: dict[str, str] = field(default_factory=dict)


def counters(stats: EngineStats) -> list[Counter | Vector]:
    by_position = Vector("vllm:spec_decode_num_accepted_tokens_per_pos", stats.accepted_by_position)
    plain = [Counter(f"vllm:{name}", getattr(stats, ours)) for name, ours in _COUNTERS.items()]
    return [*plain, by_position] if by_position.values else [*plain]
