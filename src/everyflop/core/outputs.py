"""What `LLM.generate` returns. Names follow vLLM's."""

from dataclasses import dataclass, field

from everyflop.core.request import LoRARequest


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class ToolCall:
    """`arguments` is JSON text. In a DELTA output, a call with no name continues the one before."""

    name: str
    arguments: str = ""


@dataclass
class CompletionOutput:
    """`text` is all that the model wrote; `reasoning`, `content` and `tool_calls` are its parts.

    `stop_reason` is the stop string or stop token id that ended the output; None for an end token.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # Why, if `finish_reason` is "error".
    error: str | None = None
    lora_request: LoRARequest | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """`arrival_time` is on the wall clock, and the other times on the monotonic one. All are in seconds."""

    arrival_time: float
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float
    num_generation_tokens: int


@dataclass
class RequestOutput:
    """The first entry of `prompt_logprobs` is None: nothing predicts the first token."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = True
    lora_request: LoRARequest | None = None
    metrics: RequestMetrics | None = field(default=None, compare=False)
    num_cache_creation_tokens: int = 0
    # Always None: there is no encoder, and only servers move pages between engines.
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    kv_transfer_params: None = None


@dataclass
class BeamSearchSequence:
    """`tokens` and `text` begin with the prompt's. `logprobs` has an entry for each token after it."""

    tokens: list[int]
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    """Best first."""

    sequences: list[BeamSearchSequence]
