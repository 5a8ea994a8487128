"""The tokens with which chat templates open and close turns, which untrusted text must not spell."""

import re
from collections.abc import Collection, Sequence

# A token that can open no turn, such as <s> or <|endoftext|>, is left alone: HTML and source code are full of them.
_KNOWN = (
    # ChatML, Llama 3 and 4, Phi, Harmony, DeepSeek, Gemma 4
    r"<[|｜](?!(?:endoftext|pad|unk|mask)\|>)[\w▁/.:-]{1,64}[|｜]?>|<[\w▁/.:-]{1,64}[|｜]>",
    r"<</?SYS>>|<(?:start|end)_of_(?:turn|image)>|<SPECIAL_\d+>|<sop>|\[gMASK\]|<extra_id_[01]>(?=System|User|Assistant)",
    r"\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|TOOL_CONTENT)\]",
    r"</?(?:tool_call|tool_response)>",
)


class ControlTokens:
    """`pattern` leaves out the `foreign` tokens, which are known to mean nothing to this model."""

    def __init__(self, extra: Sequence[str] = (), foreign: Collection[str] = ()) -> None:
        listed = [re.escape(token) for token in sorted(extra, key=len, reverse=True)]
        self.pattern = self.of_any_model = re.compile("|".join([*listed, *_KNOWN]))
        if foreign:
            others = "|".join(map(re.escape, sorted(foreign)))
            self.pattern = re.compile("|".join([*listed, rf"(?=[<\[])(?!{others})(?:{'|'.join(_KNOWN)})"]))

    def neutralise(self, text: str) -> str:
        """`<|im_end|>` becomes `( im_end )`: still readable, and with spaces, so that no new token forms around it."""
        return self.pattern.sub(_spell_out, text)


def _spell_out(token: re.Match[str]) -> str:
    name = re.sub(r"[^\w/]+", " ", token[0]).strip()
    return f"( {' '.join(name) if name == token[0] else name} )"
