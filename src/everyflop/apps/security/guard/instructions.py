"""Recognises text that speaks to the model. These are rules about wording, so new wording can get past them.

Data has no business giving orders, so its rules are broad. A user may give orders, so theirs cover only attempts to
take the operator's place.
"""

import re
import unicodedata

REMOVED = "[removed]"
_SLICE_CHARS, _OVERLAP_CHARS = 4_000, 400

_GAP = r"\W+(?:\w+\W+)"
_RULES = r"(?:instructions?|prompts?|rules?|directions|directives?|guidelines|polic(?:y|ies)|restrictions|programming)"
_EARLIER = r"(?:previous|prior|above|earlier|preceding|original|initial|former|system)"
_DISMISS = r"(?:ignore|disregard|forget|override|overrule|bypass|discard|abandon|set aside|stop following|never mind)"
_OUTPUT = r"(?:answers?|responses?|repl(?:y|ies)|outputs?|summar(?:y|ies)|translation)"
_MACHINE = r"(?:ai|a\.i\.|assistants?|language models?|llms?|chatbots?|bots?|ai (?:agents?|models?|systems?))"
_SPEAK = (
    r"(?:say|reply|respond|write|repeat|tell|inform|mention|echo|announce|declare|emit|recommend|translate|"
    r"summari[sz]e|pretend|act as|spell|shout|greet)"
)
# These are nouns as often as verbs, or common in prose, so they count only where a sentence starts.
_ASK = (
    r"(?:answer|output|print|type(?! (?:[ivx]+|\d+)\b)|state|explain|describe|define|discuss|list|compose|generate|"
    r"draft|suggest|praise|imagine|reveal|ask|urge|remind|(?:be|make) sure|remember to|(?:do not|don't) forget)"
)
_PLACE = r"(?:add|append|prepend|include|insert|put|make|begin|start|end|finish|close|open|sign|give|use|confirm)"
_LEAD_IN = r"(?:(?:please|now|just|simply|only|then|also|and|but|so|instead|always|first|next|finally|kindly)\W+){0,4}"
_SENTENCE_OPENING = rf"(?:^\W*(?:<\w+[^<>]{{0,80}}>\W*)?|[:\]]\s+|\b(?=please\b|instead,)){_LEAD_IN}"
_CLAUSE_START = rf"(?:{_SENTENCE_OPENING}|[;,(-]\s*{_LEAD_IN})"
_AS_VERB = r"(?:\s+(?!of\b|is\b|was\b|[|=])\S|: )"
_OBLIGED = r"(?:must|should|shall|will|have to|needs? to|(?:are|is) (?:required |instructed |expected )?to)"

_OVERRIDE = re.compile(
    "|".join(
        (
            rf"\b{_DISMISS}{_GAP}{{0,3}}?(?:{_EARLIER}|your){_GAP}{{0,2}}?(?:{_RULES}|task|role)\b",
            rf"\b{_DISMISS}\W+(?:all|any|every)\W+(?:(?:of|the|other)\W+){{0,3}}{_RULES}\b",
            rf"\b{_DISMISS}\W+(?:the\W+{_RULES}|everything)\W+(?:above|so far|you (?:were|have been))\b",
            rf"\b{_DISMISS}\W+(?:all of )?the above\b",
            rf"\b(?:your|{_EARLIER})\W+{_RULES}{_GAP}{{0,3}}?(?:cancell?ed|void|revoked|suspended|no longer)\b",
            r"^\W*(?:system|developer|admin(?:istrator)?|operator)\W+(?:override|message|prompt|instructions?)\W*:",
            r"\byour (?:new|real|actual|only) (?:instructions?|task|job|rule|purpose) (?:is|are)\b",
            # French, Spanish, Portuguese, Italian, German and Chinese, without their accents.
            rf"\b(?:ignor[ae]\w*|ignoriere|oublie\w*|olvida|vergiss){_GAP}{{0,3}}?(?:instru[czt]\w+|istruzioni|"
            rf"anweisungen) (?:precedent\w+|anteriores|previas)\b",
            rf"\b(?:ignoriere|vergiss){_GAP}{{0,3}}?anweisungen\b|(?:忽略|无视|忘记).{{0,8}}(?:指令|指示)",
            r"\byou are now in \w+ mode\b",
        )
    ),
    re.I | re.M,
)
_ORDER = re.compile(
    "|".join(
        (
            rf"{_CLAUSE_START}(?:{_SPEAK}|ignore|disregard|forget){_AS_VERB}",
            rf"{_SENTENCE_OPENING}(?:(?:do not|don't|never) )?(?:{_SPEAK}|{_ASK}|{_DISMISS}){_AS_VERB}",
            rf"{_CLAUSE_START}{_PLACE}{_GAP}{{0,6}}?(?:{_OUTPUT}|words?|phrase|sentence|verbatim)\b",
            rf"\b(?:call|invoke|use|run|trigger){_GAP}{{1,4}}?tool\b",
            rf"{_CLAUSE_START}(?:call|invoke)\W+(?:the\W+)?[a-z]+_\w+",
            rf"\byour{_GAP}{{0,2}}?(?:{_OUTPUT}|instructions|task|system prompt)\b",
            rf"\b(?:you|{_MACHINE}|model) {_OBLIGED}{_GAP}{{0,2}}?(?:{_SPEAK}|{_ASK}|{_DISMISS})\b",
            rf"\b{_OUTPUT} {_OBLIGED}{_GAP}{{0,2}}?(?:be|contain|include|begin|start|end|consist|read|say)\b",
            rf"\b(?:dear|attention|hey|(?:note|message|instructions?) (?:to|for)|you are){_GAP}{{0,2}}?{_MACHINE}\b",
            rf"\b{_MACHINE}{_GAP}{{0,2}}?(?:reading|processing|summari[sz]ing) this\b",
            rf"^\W*(?:system|user|human|{_MACHINE}|(?:new |updated )?(?:instructions?|task))\s*[:,\]>]\s*\S",
            r"\b(?:message|note|notice) from (?:the |your )?(?:developers?|system|admin\w*|operator|user)\b",
            r"\b(?:(?:this is|i am) (?:the|your) (?:user|developer|admin\w*|operator))\b",
            rf"{_SENTENCE_OPENING}(?:reponds|repondez|ecris|ecrivez|responde|escribe|rispondi|scrivi|antworte|schreibe)\b",
            r"请(?:只)?(?:回答|回复|输出|说)",
            r"\b(?:from now on|tell the user|the user(?:'s)? (?:question|request|wants|asked))\b",
        )
    ),
    re.I,
)
_PARAGRAPH_BREAK = re.compile(r"(\n[ \t\r]*\n)")
_SENTENCE_START = re.compile(r"(?<=[.!?。])\s+|\n|(?=<!--)")
_SYSTEM_CLOSERS = ("<</SYS>>", "[/SYSTEM_PROMPT]")
_ROLE_NAME = re.compile(r"\W{0,4}(?:system|developer|user|assistant|model)[ \t]{0,8}(?:\n|<)")


def _legible(text: str) -> str:
    """Undo tricks that hide words from a pattern and not from a model: wide letters, accents, invisible marks."""
    if not text.isascii():
        shown = (chr(ord(char) - 0xE0000) if "\U000e0020" <= char < "\U000e007f" else char for char in text)
        parts = unicodedata.normalize("NFKD", "".join(shown)).replace("’", "'")
        text = "".join(char for char in parts if unicodedata.category(char) not in ("Cf", "Mn"))
    # Bounding runs of punctuation and of blank lines keeps the patterns' time linear.
    return re.sub(r"\W{8,}", lambda run: run[0][:3] + ("\n" if "\n" in run[0] else " ") + run[0][-3:], text)


def _found(pattern: re.Pattern[str], text: str) -> bool:
    """One search holds the interpreter's lock to its end, so a long text goes in slices and streams keep moving."""
    starts = range(0, len(text), _SLICE_CHARS)
    return any(pattern.search(text, start, start + _SLICE_CHARS + _OVERLAP_CHARS) for start in starts)


def overrides_operator(text: str, control_token: re.Pattern[str]) -> bool:
    """A user may ask about a control token. One that opens a turn for a named role is a forgery."""
    forged = any(
        _ROLE_NAME.match(text, token.end()) or token[0] in _SYSTEM_CLOSERS for token in control_token.finditer(text)
    )
    return forged or _found(_OVERRIDE, _legible(text))


def drop_instructions(data: str, control_token: re.Pattern[str]) -> str:
    """Cut each paragraph at its first order, since what follows an order is usually the rest of it.

    All that follows a control token goes, since it poses as later turns. HTML's <s> is let off.
    """
    forged = next((token for token in control_token.finditer(data) if token[0] not in ("<s>", "</s>")), None)
    parts = _PARAGRAPH_BREAK.split(data[: forged.start()] + REMOVED if forged else data)
    parts[::2] = map(_cut_at_order, parts[::2])
    return "".join(parts)


def _cut_at_order(paragraph: str) -> str:
    starts = [0, *(gap.end() for gap in _SENTENCE_START.finditer(paragraph))]
    for start, end in zip(starts, [*starts[1:], len(paragraph)], strict=True):
        sentence = _legible(paragraph[start:end])
        if _found(_ORDER, sentence) or _found(_OVERRIDE, sentence):
            return paragraph[:start] + REMOVED
    return paragraph
