"""How each family of models writes tool calls and reasoning, and which of those ways a model uses."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

Notation = Literal["json", "python", "xml", "gemma", "deepseek", "harmony", "named"]


@dataclass(frozen=True)
class XmlTags:
    """`function` and `parameter` come before a name, and `name_end` after it. `line` follows each tag.

    Where `key_ends` are given, one of them ends a parameter's name: the first before text, and the last before JSON.
    `gap` stands between tags, but not around values.
    """

    function: str
    parameter: str
    parameter_end: str
    name_end: str
    line: str
    function_end: str = "</function>"
    key_ends: tuple[str, ...] = ()
    gap: str = ""

    def key_end(self, is_text: bool) -> str:
        return (self.key_ends or (self.name_end,))[0 if is_text else -1] + self.line

    @property
    def between(self) -> str:
        return self.line or self.gap


QWEN_TAGS = XmlTags("<function=", "<parameter=", "</parameter>", ">", "\n")
MINICPM_TAGS = XmlTags('<function name="', '<param name="', "</param>", '">', "")


@dataclass(frozen=True)
class ToolFormat:
    """`opening` and `closing` stand around each call or, if calls are `listed`, around all of a turn's.

    The model may write one of `other_openings`, or `other_closing`, instead.
    `other_markers` are any further special tokens.
    """

    name: str
    notation: Notation
    opening: str = ""
    closing: str = ""
    other_openings: tuple[str, ...] = ()
    other_markers: tuple[str, ...] = ()
    other_closing: str = ""
    listed: bool = False
    separator: str = ""
    padding: str = ""
    arguments_key: str = "arguments"
    quote: str = '<|"|>'
    tags: XmlTags = QWEN_TAGS

    @property
    def openings(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, *self.other_openings)))

    @property
    def triggers(self) -> tuple[str, ...]:
        """The markers from which a grammar holds a call. None if a call begins with only a bracket."""
        return tuple(filter(None, (self.opening, self.tags.function if self.notation == "xml" else "")))

    @property
    def in_brackets(self) -> bool:
        return self.listed and self.notation in ("json", "python")

    def bare_starts(self, names: Iterable[str]) -> tuple[str, ...]:
        """What a call without a marker begins with, if it is to one of these tools."""
        return tuple(f"{name}\n" for name in names) if self.notation == "named" else ("[" if self.listed else "{",)

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openings, self.closing, self.other_closing, *self.other_markers)))


# After one of these, a marker is only being talked about.
MENTION_ENDS = (" ", "`", ".", ",")


@dataclass(frozen=True)
class ReasoningFormat:
    """`label` is plain text that follows the opening marker, and is no part of the reasoning."""

    opening: str
    closing: str
    label: str = ""


# <tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>
HERMES = ToolFormat("hermes", "json", "<tool_call>", "</tool_call>", separator="\n", padding="\n")
# {"name": "f", "parameters": {}} as the whole answer, with or without the tag in front.
LLAMA3 = ToolFormat(
    "llama3_json", "json", other_openings=("<|python_tag|>",), separator="; ", arguments_key="parameters"
)
# [TOOL_CALLS][{"name": "f", "arguments": {}}], or in newer models [TOOL_CALLS]f[ARGS]{}
CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
MISTRAL = ToolFormat("mistral", "json", "[TOOL_CALLS]", other_markers=(CALL_ID, ARGS), listed=True, separator=", ")
# The same list between other markers. vLLM's template for Phi-4-mini teaches it a word in their place.
PHI4 = ToolFormat(
    "phi4_mini_json", "json", "<|tool_call|>", "<|/tool_call|>", ("functools",), listed=True, separator=", "
)
FUNCTOOLS = replace(PHI4, opening="functools", closing="", other_openings=(PHI4.opening,), other_closing=PHI4.closing)
XLAM = ToolFormat("xlam", "json", "", HERMES.closing, (MISTRAL.opening, HERMES.opening), listed=True, separator=", ")
NEMOTRON = ToolFormat("nemotron_json", "json", "<TOOLCALL>", "</TOOLCALL>", listed=True, separator=", ")
# One object after a marker. Before version 3.1, it is a message of its own.
_FUNCTION_CALL, _FUNCTION_MESSAGE = "<|function_call|>", "<|message_sep|>\n\nfunction call<|role_sep|>\n"
GIGACHAT31 = ToolFormat(
    "gigachat3", "json", _FUNCTION_CALL, "", (_FUNCTION_MESSAGE,), ("<|message_sep|>", "<|role_sep|>")
)
GIGACHAT3 = replace(GIGACHAT31, opening=_FUNCTION_MESSAGE, other_openings=(_FUNCTION_CALL,))
# [f(city="Oslo"), g()]
PYTHONIC = ToolFormat(
    "pythonic", "python", "", "<|python_end|>", ("<|python_start|>", "<|python_tag|>"), listed=True, separator=", "
)

# <tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>
QWEN_XML = replace(HERMES, name="qwen3_xml", notation="xml")
# <function name="f"><param name="city">Oslo</param></function>
MINICPM5 = ToolFormat(
    "minicpm5", "xml", other_markers=("<function", "</function>", "<param", "</param>"), tags=MINICPM_TAGS
)

# <tool_call>f<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>, in GLM-4.5 and 4.6 with line breaks
KEY_END, VALUE = "</arg_key>", "<arg_value>"
_GLM_TAGS = XmlTags(HERMES.opening, "<arg_key>", "</arg_value>", "", "", HERMES.closing, (KEY_END + VALUE,))
_GLM_MARKERS = (_GLM_TAGS.parameter, KEY_END, VALUE, _GLM_TAGS.parameter_end)
GLM47 = ToolFormat("glm45", "xml", "", "", (HERMES.opening,), _GLM_MARKERS, HERMES.closing, tags=_GLM_TAGS)
GLM45 = replace(GLM47, separator="\n", tags=replace(_GLM_TAGS, key_ends=(f"{KEY_END}\n{VALUE}",), gap="\n"))
# f\n{"city": "Oslo"} as a message of its own
GLM4 = ToolFormat("glm4", "named", other_openings=("<|assistant|>",), separator="<|assistant|>")
# With D for this token: <Dinvoke name="f">\n<Dparameter name="city" string="true">Oslo</Dparameter>\n</Dinvoke>
DSML = "\uff5cDSML\uff5c"
IS_STRING = '" string="'
DEEPSEEK_V32 = ToolFormat(
    "deepseek_v32",
    "xml",
    f"<{DSML}function_calls>",
    f"</{DSML}function_calls>",
    other_markers=(DSML,),
    listed=True,
    separator="\n",
    padding="\n",
    tags=XmlTags(
        *(f'<{DSML}invoke name="', f'<{DSML}parameter name="', f"</{DSML}parameter>", '">', "", f"</{DSML}invoke>"),
        key_ends=(f'{IS_STRING}true">', f'{IS_STRING}false">'),
        gap="\n",
    ),
)

# <|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
GEMMA4 = ToolFormat("gemma4", "gemma", "<|tool_call>", "<tool_call|>", other_markers=('<|"|>',))
FUNCTION_GEMMA = ToolFormat(
    "functiongemma", "gemma", "<start_function_call>", "<end_function_call>", (), ("<escape>",), quote="<escape>"
)

# Each call lies between CALL_BEGIN and CALL_END. V3 writes function SEPARATOR f\n```json\n{}\n```; V3.1, f SEPARATOR {}
_DEEPSEEK_MARKER = "<\uff5ctool\u2581{}\uff5c>".format
CALL_BEGIN, CALL_END, SEPARATOR = map(_DEEPSEEK_MARKER, ("call\u2581begin", "call\u2581end", "sep"))
DEEPSEEK_V31 = ToolFormat(
    "deepseek_v31",
    "deepseek",
    _DEEPSEEK_MARKER("calls\u2581begin"),
    _DEEPSEEK_MARKER("calls\u2581end"),
    other_markers=(CALL_BEGIN, CALL_END, SEPARATOR),
    listed=True,
)
DEEPSEEK_V3 = replace(DEEPSEEK_V31, name="deepseek_v3", separator="\n")

# An answer is a run of messages: <|start|>assistant<|channel|>commentary to=functions.f<|message|>{}<|call|>
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
NAMESPACE = "functions."
HARMONY = ToolFormat("openai", "harmony", START, CALL, other_markers=(CHANNEL, CONSTRAIN, MESSAGE, END, RETURN))

THINK_TAGS = ReasoningFormat("<think>", "</think>")
THINK_BRACKETS = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ReasoningFormat("<|channel>", "<channel|>", "thought\n")
HARMONY_ANALYSIS = ReasoningFormat(CHANNEL, END, "analysis")

# Keyed by the names of vLLM's parsers.
TOOL_FORMATS = {
    **{one.name: one for one in (HERMES, LLAMA3, MISTRAL, FUNCTOOLS, XLAM, GIGACHAT31, PYTHONIC, QWEN_XML, MINICPM5)},
    **{one.name: one for one in (GEMMA4, FUNCTION_GEMMA, DEEPSEEK_V3, DEEPSEEK_V31, HARMONY)},
    **{one.name: one for one in (DEEPSEEK_V32, GLM4, GLM45, NEMOTRON)},
    "glm47": GLM47,
    "qwen3_json": HERMES,
    "qwen3_coder": QWEN_XML,
    "llama4_json": LLAMA3,
    "llama4_pythonic": PYTHONIC,
}
REASONING_FORMATS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "holo2", "glm45", "glm47", "nemotron_v3"), THINK_TAGS),
    "mistral": THINK_BRACKETS,
    "gemma4": GEMMA_THOUGHT,
    "openai_gptoss": HARMONY_ANALYSIS,
    "none": None,
}

# The first row whose texts are all in the template decides.
_TOOL_SIGNS = (
    (HARMONY, (CHANNEL, MESSAGE)),
    (GEMMA4, (GEMMA4.opening, GEMMA4.quote)),
    (FUNCTION_GEMMA, (FUNCTION_GEMMA.opening,)),
    (DEEPSEEK_V32, (DSML, "function_calls")),
    (GLM47, (KEY_END + VALUE,)),
    (GLM45, (KEY_END, VALUE)),
    (GLM4, ("\u53ef\u7528\u5de5\u5177", "<|assistant|>", "metadata")),
    (NEMOTRON, (NEMOTRON.opening,)),
    (DEEPSEEK_V3, (CALL_BEGIN, "```json")),
    (DEEPSEEK_V31, (CALL_BEGIN,)),
    (MISTRAL, (MISTRAL.opening,)),
    (QWEN_XML, (QWEN_XML.opening, QWEN_TAGS.function, QWEN_TAGS.parameter)),
    (MINICPM5, (MINICPM_TAGS.function, MINICPM_TAGS.parameter)),
    (HERMES, (HERMES.opening,)),
    (GIGACHAT31, (_FUNCTION_CALL,)),
    (GIGACHAT3, ("<|role_sep|>", "function call")),
    (FUNCTOOLS, ("functools[",)),
    (PHI4, ("<|tool|>", "<|/tool|>")),
    (PYTHONIC, ("[func_name1(",)),
    (XLAM, ('[{"name": "',)),
    (LLAMA3, ("ipython",)),
)


def detect_tool_format(chat_template: str) -> ToolFormat:
    """A template that knows no tools gets Hermes, which the prompt then teaches the model."""
    return next((one for one, signs in _TOOL_SIGNS if all(sign in chat_template for sign in signs)), HERMES)


def detect_reasoning_format(chat_template: str) -> ReasoningFormat | None:
    if detect_tool_format(chat_template) is HARMONY:
        return HARMONY_ANALYSIS
    for candidate in (GEMMA_THOUGHT, THINK_TAGS, THINK_BRACKETS):
        if candidate.opening in chat_template or candidate.closing in chat_template:
            return candidate
    return None
