"""How each family of models writes tool calls and reasoning, and which of those ways a model uses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """`opening` announces a call and `closing` ends it. `inner_markers` stand between a bare name and its arguments."""

    name: str
    opening: str
    closing: str = ""
    arguments_key: str = "arguments"
    inner_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for marker in (self.opening, self.closing, *self.inner_markers) if marker)


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str


# <tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>
HERMES = ToolFormat("hermes", "<tool_call>", "</tool_call>")
# {"name": "f", "parameters": {}} as the whole answer, with or without the tag in front.
LLAMA3 = ToolFormat("llama3_json", "<|python_tag|>", arguments_key="parameters")
# [TOOL_CALLS][{"name": "f", "arguments": {}}], or in newer models [TOOL_CALLS]f[ARGS]{}
MISTRAL = ToolFormat("mistral", "[TOOL_CALLS]", inner_markers=("[CALL_ID]", "[ARGS]"))

THINK_TAGS = ReasoningFormat("<think>", "</think>")
THINK_BRACKETS = ReasoningFormat("[THINK]", "[/THINK]")

# Keyed by the names of vLLM's parsers.
TOOL_FORMATS = {"hermes": HERMES, "llama3_json": LLAMA3, "llama4_json": LLAMA3, "mistral": MISTRAL}
REASONING_FORMATS = {"qwen3": THINK_TAGS, "deepseek_r1": THINK_TAGS, "mistral": THINK_BRACKETS, "none": None}


def detect_tool_format(chat_template: str) -> ToolFormat:
    """A template that knows no tools gets Hermes, which `tool_prompt` then teaches the model."""
    if MISTRAL.opening in chat_template:
        return MISTRAL
    if HERMES.opening not in chat_template and "ipython" in chat_template:
        return LLAMA3
    return HERMES


def detect_reasoning_format(chat_template: str) -> ReasoningFormat | None:
    for candidate in (THINK_TAGS, THINK_BRACKETS):
        if candidate.opening in chat_template or candidate.closing in chat_template:
            return candidate
    return None
