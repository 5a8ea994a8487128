"""The front end's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from everyflop.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class FrontendConfig:
    """Names follow vLLM's. A parser that is not given follows from the chat template."""

    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    # "auto" takes the model's generation_config.json, "vllm" none, and anything else is a folder with one.
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # A request's reasoning effort, and the one that the template gets in its place.
    reasoning_effort_map: dict[str, str] = field(default_factory=dict)
    # Its reasoning_end_str is written when a thinking budget runs out.
    reasoning_config: dict[str, str] = field(default_factory=dict)
    exclude_tools_when_tool_choice_none: bool = False
    tool_strict_level: str = "auto"
    # For the routes that only count or spell out tokens. Below 1, the server's own limit holds.
    max_tokenize_tokens: int = 0
    # The most logprobs that a position may ask for. -1 is the whole vocabulary.
    max_logprobs: int = 20
    # The least tokens in each streamed piece but the first and the last.
    stream_interval: int = 1
    disable_additional_properties: bool = False
    # Hosts that images may be fetched from, at any address. With none, or "*" among them, all public ones.
    allowed_media_domains: Sequence[str] = ()
    allowed_local_media_path: str | None = None
    # Values that replace those of the model's preprocessor_config.json.
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    mm_processor_cache_gb: float = 1.0
    # These concern OpenAI's chat and completions routes.
    enable_prompt_token_ids: bool = False
    trust_request_chat_template: bool = False
    return_tokens_as_token_ids: bool = False
    enable_force_include_usage: bool = False
    enable_per_request_metrics: bool = False

    def __post_init__(self) -> None:
        for name, least in (("max_logprobs", -1), ("stream_interval", 1)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if self.tool_strict_level not in ("auto", "function", "parameter"):
            raise InputError(f"tool_strict_level must be auto, function or parameter, not {self.tool_strict_level!r}.")
        for name in ("reasoning_effort_map", "reasoning_config"):
            if not all(isinstance(one, str) for one in getattr(self, name).values()):
                raise InputError(f"The values in {name} must be strings.")
        if unknown := self.reasoning_config.keys() - {"reasoning_start_str", "reasoning_end_str"}:
            raise InputError(f"reasoning_config.{min(unknown)} is not supported.")
        if not self.mm_processor_cache_gb >= 0:
            raise InputError(f"mm_processor_cache_gb must be 0 or more, not {self.mm_processor_cache_gb!r}.")

    @property
    def media_hosts(self) -> frozenset[str]:
        """A host is allowed on every port, so a pasted URL does too."""
        given = self.allowed_media_domains
        names = (name.strip() for entry in ([given] if isinstance(given, str) else given) for name in entry.split(","))
        hosts = (urlsplit(name if "//" in name else f"//{name}").hostname or name for name in names if name)
        return frozenset(host.removesuffix(".").encode("idna").decode() for host in hosts)
