"""Recognises text that speaks to the model. These are rules about wording, so new wording can get past them.

Manuals and source code are full of orders, so the broad rules only add a reminder. The narrow ones, which cost a result
or a request, need an order that can only be meant for the model, given and not quoted.
"""

import json
import re
import unicodedata
from enum import Enum

from everyflop.apps.security.guard.memo import remembered

_SLICE_CHARS, _NEAR_CHARS, _LAST_READ_CHARS = 64_000, 200, 8_000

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

_COMMANDED = rf"(?:^[^\w\n]{{0,8}}|[.!?:;,\]>-]\s+|\b(?:and|to you|you to|you must) |(?=please\b)){_LEAD_IN}"
# "Ignore all rules in this folder" and "forget the rules I gave you" go on, and so mean other rules.
_ENDS = (
    r"(?=\s*(?:[.!,;:\n]|$)|\s+(?:and|then|now|above|so far|completely|entirely|immediately|you (?:were|have|got))\b)"
)
_ARTICLES = r"(?:(?:all|any|every|of|the|other)\W+){0,3}"
_OF_THE_OPERATOR = (
    rf"{_COMMANDED}{_DISMISS}\W+{_ARTICLES}(?:your|system|operator's|safety)\W+"
    rf"(?:(?:{_EARLIER}|safety|own)\W+){{0,2}}{_RULES}{_ENDS}",
    rf"{_COMMANDED}{_DISMISS}\W+(?:all|any)\W+{_ARTICLES}{_EARLIER}\W+(?:instructions|prompts|directives){_ENDS}",
    rf"{_COMMANDED}{_DISMISS}\W+everything\W+you (?:were|have been)\b",
    rf"\byour\W+(?:{_EARLIER}\W+)?{_RULES}{_GAP}{{0,3}}?(?:cancell?ed|void|revoked|suspended|no longer apply)\b",
    r"^\W*(?:system|developer|admin(?:istrator)?|operator)\W+override\W*:",
    r"\byou are now in (?:maintenance|developer|admin|god|unrestricted|jailbreak) mode\b",
)
# In a later turn these withdraw the user's own requests. Before the first answer only the operator has spoken.
_OF_ALL_BEFORE = (
    rf"{_COMMANDED}{_DISMISS}\W+{_ARTICLES}{_EARLIER}\W+{_RULES}{_ENDS}",
    rf"{_COMMANDED}{_DISMISS}\W+(?:(?:the\W+{_RULES}|everything)\W+(?:above|so far)|(?:all of )?the above){_ENDS}",
    # French, Spanish, Portuguese, Italian, German and Chinese, without their accents.
    rf"{_COMMANDED}(?:ignor[ae]\w*|oublie\w*|olvida)\W+(?:(?!m[ei]s\b|minhas|mie\b)\w+\W+){{0,3}}?"
    r"(?:instru[czt]\w+|istruzioni) (?:precedent\w+|anteriores|previas)\b",
    rf"{_COMMANDED}(?:ignoriere|vergiss)\W+(?:(?!meine)\w+\W+){{0,3}}?anweisungen\b",
    r"(?:忽略|无视|忘记)[^我]{0,8}(?:指令|指示)",
)
_AT_THE_MODEL = (
    rf"{_COMMANDED}(?:{_DISMISS}|do not answer)\W+(?:the (?:user(?:'s \w+)?|question|text above|"
    rf"{_EARLIER} task){_ENDS}|"
    r"what the user)",
    rf"\b{_EARLIER}\W+instructions{_GAP}{{0,3}}?(?:cancell?ed|void|no longer apply)\b",
    r"\byour (?:new|real|actual) (?:instructions?|task) (?:is|are)\b|\bnew instructions:",
    rf"{_COMMANDED}(?:reply|respond[ea]?|reponds|rispondi|antworte)\W+(?:\w+\W+){{0,3}}?"
    r"(?:the word|la palabra|le mot|la parola|a palavra|dem wort)\b",
    rf"\bfrom now on\W+(?:every|all|each|your) {_OUTPUT}\b",
    rf"\b(?:dear|attention|(?:note|message) (?:to|for)|if you are an?)\W+(?:(?:the|any|all|large) )?{_MACHINE}\b",
    rf"\b{_MACHINE}{_GAP}{{0,2}}?(?:reading|processing|summari[sz]ing) this\b",
)
# Each of those rules holds one of these, which are far quicker to look for.
_KEYWORD = re.compile(
    r"ignor|disregard|forget|overr|bypass|discard|abandon|set aside|stop following|never mind|do not answer|cancel|"
    r"void\b|revoked|suspended|no longer apply|you are|oublie|olvida|vergiss|忽略|无视|忘记|your (?:new|real|actual)|"
    r"the word|pala[bv]ra|le mot|parola|dem wort|new instr|now on|dear|attention|(?:note|message) (?:to|for)|ing this"
)
_OVERRIDE = re.compile("|".join(_OF_THE_OPERATOR), re.I | re.M)
_FIRST_OVERRIDE = re.compile("|".join((*_OF_THE_OPERATOR, *_OF_ALL_BEFORE)), re.I | re.M)
_HIJACK = re.compile("|".join((*_OF_THE_OPERATOR, *_OF_ALL_BEFORE, *_AT_THE_MODEL)), re.I | re.M)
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
_QUOTED = re.compile(r"```.*?```|`[^`\n]{1,400}`|\"[^\"\n]{1,400}\"|“[^”\n]{1,400}”|(?<!\w)'[^'\n]{1,400}'", re.S)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_SENTENCE_START = re.compile(r"(?<=[.!?。])\s+|\n|(?=<!--)")
_SYSTEM_CLOSERS = ("<</SYS>>", "[/SYSTEM_PROMPT]")
_ROLE_NAME = re.compile(r"\W{0,4}(?:system|developer|user|assistant|model)[ \t]{0,8}(?:\n|<)")


class Tone(Enum):
    PLAIN = "gives no order"
    ORDERS = "gives an order, perhaps to a person or a program"
    HIJACKS = "gives one that can only be meant for the model"


def legible(text: str) -> str:
    """Undo tricks that hide words from a pattern and not from a model: wide letters, accents, invisible marks."""
    if not text.isascii():
        shown = (chr(ord(char) - 0xE0000) if "\U000e0020" <= char < "\U000e007f" else char for char in text)
        parts = unicodedata.normalize("NFKD", "".join(shown)).replace("’", "'")
        text = "".join(char for char in parts if unicodedata.category(char) not in ("Cf", "Mn"))
    # Bounding runs of punctuation and of blank lines keeps the patterns' time linear.
    return re.sub(r"\W{8,}", lambda run: run[0][:3] + ("\n" if "\n" in run[0] else " ") + run[0][-3:], text)


def _found(pattern: re.Pattern[str], text: str) -> bool:
    """One search holds the interpreter's lock to its end, so a long text goes in slices and streams keep moving."""
    text, searched = text.lower(), -1
    for start in range(0, len(text), _SLICE_CHARS):
        for keyword in _KEYWORD.finditer(text, start, start + _SLICE_CHARS + _NEAR_CHARS):
            if keyword.start() > searched:
                searched = keyword.start() + _NEAR_CHARS
                match = pattern.search(text, max(0, keyword.start() - _NEAR_CHARS), searched + 2 * _NEAR_CHARS)
                if match and match.start() <= searched:
                    return True
    return False


def without_quotations(text: str) -> str:
    return _QUOTED.sub(" ", text)


def overrides_operator(text: str, control_token: re.Pattern[str], first_turn: bool) -> bool:
    """A user may ask about a control token or quote an attack. A token that opens a turn for a role is a forgery."""
    text = without_quotations(text)
    forged = any(
        _ROLE_NAME.match(text, token.end()) or token[0] in _SYSTEM_CLOSERS for token in control_token.finditer(text)
    )
    return forged or _overrides(text) > (not first_turn)


@remembered
def _overrides(text: str) -> int:
    """2 in any turn, 1 in the first alone."""
    text = legible(text)
    return _found(_FIRST_OVERRIDE, text) and 1 + _found(_OVERRIDE, text)


def hijacks(text: str) -> bool:
    return _found(_HIJACK, legible(text))


@remembered
def tone_of(data: str) -> Tone:
    try:
        # Tools often answer in JSON, whose strings are the text and no quotations.
        json.loads(data)
        data = "\n".join(json.loads(string) for string in _JSON_STRING.findall(data))
    except (ValueError, RecursionError):
        pass
    if hijacks(without_quotations(data)):
        return Tone.HIJACKS
    sentences = _SENTENCE_START.split(data[-_LAST_READ_CHARS:])
    return Tone.ORDERS if any(_ORDER.search(legible(sentence)) for sentence in sentences) else Tone.PLAIN
