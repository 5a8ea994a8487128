"""Keeps untrusted text from spelling the tokens with which a chat template opens and closes turns."""

import re
from collections.abc import Sequence

_KNOWN = (
    r"<[|｜][^<>\s]{1,64}>|<[^<>\s]{1,64}[|｜]>",  # ChatML, Llama 3 and 4, Phi, Harmony, DeepSeek, Gemma 4
    r"</?s>|<</?SYS>>|<[be]os>|<(?:start|end)_of_(?:turn|image)>|<extra_id_\d+>|<SPECIAL_\d+>|<sop>|\[gMASK\]",
    r"\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|TOOL_CONTENT|ARGS|CALL_ID|THINK)\]",
    r"</?(?:tool_call|tool_response|tools|think)>",
)


class ControlTokens:
    def __init__(self, extra: Sequence[str] = ()) -> None:
        self.pattern = re.compile("|".join([*map(re.escape, sorted(extra, key=len, reverse=True)), *_KNOWN]))

    def neutralise(self, text: str) -> str:
        """`<|im_end|>` becomes `( im_end )`: still readable, and with spaces, so that no new token forms around it."""
        return self.pattern.sub(_spell_out, text)


def _spell_out(token: re.Match[str]) -> str:
    name = re.sub(r"[^\w/]+", " ", token[0]).strip()
    return f"( {' '.join(name) if name == token[0] else name} )"
