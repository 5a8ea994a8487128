"""What the operator's settings do to each conversation."""

from dataclasses import replace

from everyflop.core.errors import InputError
from everyflop.frontend.chat_format import Conversation
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.formats import ReasoningFormat
from everyflop.frontend.tools import Tools


def as_configured(conversation: Conversation, config: FrontendConfig) -> Conversation:
    tools, variables = conversation.tools, conversation.template_variables
    if config.exclude_tools_when_tool_choice_none and tools.mode == "none":
        conversation = replace(conversation, tools=Tools())
    elif config.tool_strict_level != "auto":
        conversation = replace(conversation, tools=replace(tools, strict_level=config.tool_strict_level))
    if isinstance(asked := variables.get("reasoning_effort"), str) and asked in config.reasoning_effort_map:
        effort = config.reasoning_effort_map[asked]
        switch = {"enable_thinking": effort != "none"} if "none" in (asked, effort) else {}
        conversation = replace(conversation, template_variables=variables | {"reasoning_effort": effort} | switch)
    return conversation


def check_reasoning_config(config: FrontendConfig, reasoning: ReasoningFormat | None) -> None:
    """It may add words before the closing marker. The markers themselves are the parser's."""
    opening, ending = (config.reasoning_config.get(f"reasoning_{edge}_str") for edge in ("start", "end"))
    if not (opening or ending):
        return
    if reasoning is None:
        raise InputError("reasoning_config needs a model that reasons, or a reasoning_parser.")
    if opening not in (None, "", reasoning.opening) or not (ending or reasoning.closing).endswith(reasoning.closing):
        raise InputError(
            f"In reasoning_config, reasoning_start_str must be {reasoning.opening}, and reasoning_end_str must end "
            f"with {reasoning.closing}. For other markers, name another reasoning_parser."
        )
