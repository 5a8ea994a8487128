"""Speculative decoding's settings, read from vLLM's JSON form."""

from dataclasses import dataclass, fields
from typing import Any

from everyflop.core.errors import InputError

# With its real token, a draft fits attention's short tiles.
MAX_DRAFT_TOKENS = 15
# How far back a match is followed. Past this, a longer one is no better evidence.
LONGEST_MATCH = 32
# Bounds the search's time on a long context.
LOOKUP_WINDOW = 1 << 15


METHODS = ("ngram", "draft_model", "eagle3", "mtp", "dflash")
# vLLM also names the prediction heads by their families.
_ALIASES = {
    f"{family}_mtp": "mtp" for family in ("deepseek", "qwen3_5", "qwen3_next", "gemma4", "glm4_moe", "glm4_moe_lite")
}


@dataclass(frozen=True)
class SpeculationConfig:
    """A `method` of None follows from the `model`'s files. Unless `adaptive` is off, the count of drafts is a limit."""

    method: str | None = "ngram"
    num_speculative_tokens: int = MAX_DRAFT_TOKENS
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 8
    adaptive: bool = True

    @property
    def history_tokens(self) -> int:
        """How many of a sequence's latest tokens the device must keep for the drafter."""
        return LOOKUP_WINDOW if self.method == "ngram" else 0

    def passes(self, depth: int) -> int:
        """How often the drafter runs before a step whose deepest sequence has `depth` drafts."""
        return {"ngram": 0, "dflash": min(depth, 1)}.get(self.method or "", depth)

    @classmethod
    def parse(cls, given: Any) -> "SpeculationConfig | None":
        """None for no speculation."""
        if given is None or given == {"method": "none"}:
            return None
        if not isinstance(given, dict):
            raise InputError(f"speculative_config must be an object, not {given!r:.60}.")
        # The leader runs all of a drafter, whatever vLLM would be told.
        values = {
            name: value for name, value in given.items() if value is not None and name != "draft_tensor_parallel_size"
        }
        if values.get("model") in ("ngram", "[ngram]"):
            values["method"] = "ngram"
            del values["model"]
        method = values.get("method", None if "model" in values else "ngram")
        method = values["method"] = _ALIASES.get(str(method), method)
        if method is not None and method not in METHODS:
            raise InputError(f"speculative_config: method {method!r:.40} is not supported. Use {', '.join(METHODS)}.")
        for name, kind in (("model", str), ("revision", str), ("adaptive", bool)):
            if not isinstance(values.get(name, kind()), kind):
                raise InputError(f"speculative_config: {name} must be a {kind.__name__}, not {values[name]!r:.40}.")
        if method != "mtp" and (method == "ngram") == ("model" in values):
            raise InputError(f"speculative_config: {method} {'takes no' if method == 'ngram' else 'needs a'} model.")
        if unknown := sorted(values.keys() - {field.name for field in fields(cls)}):
            raise InputError(f"speculative_config: {', '.join(unknown)} is not supported.")
        for name, most in (("num_speculative_tokens", 1024), ("prompt_lookup_min", 64), ("prompt_lookup_max", 64)):
            if type(value := values.get(name, 1)) is not int or not 1 <= value <= most:
                raise InputError(
                    f"speculative_config: {name} must be a whole number from 1 to {most}, not {value!r:.40}."
                )
        longest = values.setdefault("prompt_lookup_max", max(cls.prompt_lookup_max, values.get("prompt_lookup_min", 1)))
        if values.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, longest)) > longest:
            raise InputError("speculative_config: prompt_lookup_min is above prompt_lookup_max.")
        values["num_speculative_tokens"] = min(values.get("num_speculative_tokens", MAX_DRAFT_TOKENS), MAX_DRAFT_TOKENS)
        return cls(**values)
