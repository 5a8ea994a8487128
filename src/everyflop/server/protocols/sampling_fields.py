"""The request fields that every protocol shares, and their way into SamplingParams."""

import json
from typing import Any, Literal

import msgspec
from msgspec import Struct

from everyflop.core.errors import RequestError
from everyflop.core.sampling import (
    MAX_BIASED_TOKENS,
    RepetitionDetectionParams,
    SamplingParams,
    StructuredOutputsParams,
)
from everyflop.frontend.prompts import PromptOptions
from everyflop.server.served_model import ServedModel
from everyflop.server.tickets import TransferParams

_PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed"),
    *("min_tokens", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("bad_words", "allowed_token_ids", "thinking_token_budget", "stream_interval", "watermarking"),
)
_REFUSED = ("logits_processors", "vllm_xargs", "ec_transfer_params")


class StructuredOutputs(Struct):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


class RepetitionDetection(Struct):
    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct, omit_defaults=True):
    """The chat API nests the schema under `json_schema`; the others put it beside the type."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None
    # A structural tag has a format, or in its older form structures and triggers.
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None

    def constraint(self) -> dict[str, Any]:
        """As a field of `StructuredOutputsParams`, or none."""
        if self.type == "structural_tag":
            return {"structural_tag": json.dumps(msgspec.to_builtins(self))}
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else {}
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None:
            raise RequestError("A format of type json_schema needs a schema.", "structured_outputs")
        return {"json": schema}


class SamplingFields(Struct, kw_only=True):
    """Null means the same as absent. Fields that are not listed are ignored."""

    model: str | None = None
    stream: bool | None = None
    stream_interval: int | None = None
    request_id: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    thinking_token_budget: int | None = None
    repetition_detection: RepetitionDetection | None = None
    watermarking: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    kv_transfer_params: TransferParams | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    # Listed so that a value is refused, not ignored.
    logits_processors: Any = None
    vllm_xargs: Any = None
    ec_transfer_params: Any = None

    def prompt_options(self) -> PromptOptions:
        return PromptOptions(cache_salt=self.cache_salt, priority=self.priority or 0)

    def sampling_params(
        self, model: ServedModel, output_format: ResponseFormat | None, max_tokens: int | None, **others: Any
    ) -> SamplingParams:
        """`others` are fields of `SamplingParams`. Those that are not None win over the body's."""
        self.refuse_unsupported(*_REFUSED)
        if not -(2**63) <= (self.seed or 0) < 2**63:
            # Clients look for pydantic's names of these bounds.
            raise RequestError(f"seed must be greater_than_equal {-(2**63)} and less_than_equal {2**63 - 1}.", "seed")
        settings: dict[str, Any] = {"max_tokens": None} | model.sampling_defaults
        own = {name: getattr(self, name) for name in _PASSED_ON} | {"logit_bias": self._bias()}
        for given in (own, others, {"max_tokens": max_tokens}):
            settings |= {name: value for name, value in given.items() if value is not None}
        if (cap := model.max_tokens_cap) is not None:
            settings["max_tokens"] = cap if settings["max_tokens"] in (None, -1) else min(cap, settings["max_tokens"])
        if self.repetition_detection:
            detection = msgspec.structs.asdict(self.repetition_detection)
            settings["repetition_detection"] = RepetitionDetectionParams(**detection)
        return SamplingParams(structured_outputs=self._constraint(output_format), **settings)

    def refuse_unsupported(self, *names: str) -> None:
        """These would change the answer, so they cannot be ignored."""
        for name in names:
            if getattr(self, name):
                raise RequestError(f"{name} is not supported.", name)

    def _bias(self) -> dict[int, float] | None:
        if not self.logit_bias:
            return None
        if len(self.logit_bias) > MAX_BIASED_TOKENS:
            raise RequestError(f"logit_bias may name at most {MAX_BIASED_TOKENS:,} tokens.", "logit_bias")
        if wrong := [key[:40] for key in self.logit_bias if not (key.isdecimal() and len(key) < 20)]:
            raise RequestError(f"The keys of logit_bias must be token ids, not {', '.join(wrong[:5])}.", "logit_bias")
        return {int(key): min(max(bias, -100.0), 100.0) for key, bias in self.logit_bias.items()}

    def _constraint(self, output_format: ResponseFormat | None) -> StructuredOutputsParams | None:
        guided = StructuredOutputs(self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        guided.whitespace_pattern = self.guided_whitespace_pattern
        given = output_format.constraint() if output_format else {}
        for one in filter(None, (self.structured_outputs, guided)):
            for name, value in msgspec.structs.asdict(one).items():
                if value is not None and value is not False and given.setdefault(name, value) != value:
                    message = "Give only one of response_format, structured_outputs and guided_*."
                    raise RequestError(message, "structured_outputs")
        constrains = any(not name.startswith("disable_") for name in given)
        return StructuredOutputsParams(**given) if constrains else None
