"""Tiny tokenizers with each family's special tokens, short templates in its layout, and answers as it writes them."""

import json

import tokenizers

from everyflop.frontend.formats import CALL_BEGIN, CALL_END, DEEPSEEK_V3, GEMMA4, HARMONY, SEPARATOR
from everyflop.frontend.tokenizer import Tokenizer
from everyflop.models.loading.deepseek_chat import DEEPSEEK_V32_TEMPLATE
from everyflop.models.loading.tokenizer_files import TokenizerFiles
from tests.tiny import save_tiny_tokenizer

CALLS_BEGIN, CALLS_END = DEEPSEEK_V3.opening, DEEPSEEK_V3.closing
Q = '<|"|>'
D = "\uff5cDSML\uff5c"

_HARMONY = """
{{- '<|start|>system<|message|>Reasoning: ' + (reasoning_effort or 'medium') + '<|end|>' }}
{%- for tool in tools or [] %}{{ '// ' + tool.function.description + '\\n' + tool.function.name }}{% endfor %}
{%- set last = namespace(name=none) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set call = message.tool_calls[0].function %}{% set last.name = call.name %}
        {{- '<|start|>assistant<|channel|>analysis<|message|>' + message.thinking + '<|end|>' if message.thinking }}
        {{- '<|start|>assistant to=functions.' + call.name + '<|channel|>commentary ' + (call.content_type or 'json') }}
        {{- '<|message|>' + call.arguments | tojson + '<|call|>' }}
    {%- elif message.role == 'tool' %}
        {{- '<|start|>functions.' + last.name + ' to=assistant<|channel|>commentary<|message|>' }}
        {{- message.content | tojson + '<|end|>' }}
    {%- elif message.role == 'assistant' %}
        {{- '<|start|>assistant<|channel|>final<|message|>' + message.content }}
        {{- '<|end|>' if add_generation_prompt else '<|return|>' }}
    {%- elif message.role == 'user' or loop.first %}
        {{- '<|start|>' + message.role + '<|message|>' + message.content + '<|end|>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
_QWEN = """
{%- if tools %}{{ tools | tojson }} <tool_call><function=f><parameter=p></parameter></function></tool_call>{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}{{ message.tool_calls }}
{%- endfor %}
{{- '<|im_start|>assistant\\n<think>\\n' + ('\\n</think>\\n\\n' if enable_thinking is false else '') }}"""
_GEMMA = """
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {{- '<|turn>' + message.role + '\\n' }}
    {%- if message.reasoning %}<|channel>thought {{ message.reasoning }}<channel|>{% endif %}
    {%- for call in message.tool_calls or [] %}
        {{- '<|tool_call>call:' + call.function.name + '<|"|>' + call.function.arguments | tojson }}<|tool_response>
    {%- endfor %}
    {{- message.content + '<turn|>\\n' }}
{%- endfor %}
{{- '<|turn>model\\n' + ('' if enable_thinking else '<|channel>thought\\n<channel|>') }}"""
_DEEPSEEK = """
{%- for message in messages %}
    {%- if message.content is none %}{{ 'LAYOUT' + message.tool_calls[0].function.arguments }}
    {%- else %}{{ message.role + ': ' + message.content + '\\n' }}{% endif %}
{%- endfor %}
{{- 'assistant: ' + ('<think>' if thinking else '</think>') }}"""
_GLM = _QWEN.replace("<function=f><parameter=p></parameter></function>", "f<arg_key>p</arg_key>GAP<arg_value>")
_GLM_TOKENS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_DEEPSEEK_TOKENS = list(DEEPSEEK_V3.markers)

# Keyed by the name of the tool parser.
FAMILIES = {
    "openai": (_HARMONY, list(HARMONY.markers)),
    "qwen3_xml": (_QWEN, []),
    "gemma4": (_GEMMA, [*GEMMA4.markers, "<|channel>", "<channel|>", "<|turn>", "<turn|>", "<|tool_response>"]),
    "deepseek_v3": (
        _DEEPSEEK.replace("LAYOUT", CALL_BEGIN + "```json").replace("thinking", "enable_thinking"),
        _DEEPSEEK_TOKENS,
    ),
    "deepseek_v31": (_DEEPSEEK.replace("LAYOUT", CALL_BEGIN), _DEEPSEEK_TOKENS),
    "deepseek_v32": (DEEPSEEK_V32_TEMPLATE, []),
    "glm45": (_GLM.replace("GAP", "\n"), _GLM_TOKENS),
    "glm47": (_GLM.replace("GAP", ""), _GLM_TOKENS),
}


def save_family_tokenizer(folder, family):
    template, special = FAMILIES[family]
    path = str(save_tiny_tokenizer(folder, template) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.add_special_tokens(special)
    backend.save(path)
    return folder


def template_tokenizer(template):
    """Enough of a tokenizer to render prompts and to read answers."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.add_special_tokens(list(HARMONY.markers))
    return Tokenizer(TokenizerFiles(backend, {"bos_token": "<s>", "eos_token": "</s>"}, {"default": template}))


def _gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return Q + value + Q if isinstance(value, str) else json.dumps(value)


def _xml_call(name, arguments):
    texts = {key: _bare(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def _glm_call(gap, name, arguments):
    pairs = (f"<arg_key>{key}</arg_key>{gap}<arg_value>{_bare(one)}</arg_value>" for key, one in arguments.items())
    return gap.join([f"<tool_call>{name}", *pairs, "</tool_call>"])


def _dsml_call(name, arguments):
    tags = (
        f'<{D}parameter name="{key}" string="{json.dumps(isinstance(one, str))}">{_bare(one)}</{D}parameter>'
        for key, one in arguments.items()
    )
    return f'<{D}invoke name="{name}">\n' + "\n".join(tags) + f"\n</{D}invoke>\n"


def written_answer(family, reasoning, text, calls):
    """What follows a prompt that asks for thinking. `calls` are pairs of a name and arguments."""
    if family == "openai":
        messages = [f"analysis<|message|>{reasoning}", f"{'commentary' if calls else 'final'}<|message|>{text}"]
        messages += [f"commentary to=functions.{n} <|constrain|>json<|message|>{json.dumps(a)}" for n, a in calls]
        return "<|end|><|start|>assistant".join("<|channel|>" + message for message in messages)
    if family == "gemma4":
        written = "".join(f"<|tool_call>call:{name}{_gemma_value(given)}<tool_call|>" for name, given in calls)
        return f"<|channel>thought\n{reasoning}<channel|>{text}{written}"
    if family == "qwen3_xml":
        return f"{reasoning}</think>\n\n" + "\n".join([text, *(_xml_call(*call) for call in calls)])
    if family in ("glm45", "glm47"):
        gap = "\n" * (family == "glm45")
        return f"{reasoning}</think>" + gap.join([text, *(_glm_call(gap, *call) for call in calls)])
    if family == "deepseek_v32":
        written = f"\n\n<{D}function_calls>\n{''.join(_dsml_call(*call) for call in calls)}</{D}function_calls>"
        return f"{reasoning}</think>{text}{written if calls else ''}"
    form = "function{2}{0}\n```json\n{1}\n```" if family == "deepseek_v3" else "{0}{2}{1}"
    written = [CALL_BEGIN + form.format(name, json.dumps(given), SEPARATOR) + CALL_END for name, given in calls]
    listed = CALLS_BEGIN + ("\n" if family == "deepseek_v3" else "").join(written) + CALLS_END
    return f"{reasoning}</think>{text}{listed if calls else ''}"
