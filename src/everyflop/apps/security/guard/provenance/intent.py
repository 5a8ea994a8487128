"""What the user has asked for and agreed to, and the values that they and the operator gave."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from functools import cached_property

from everyflop.apps.security.guard.conversation import Transcript
from everyflop.apps.security.guard.provenance.effects import ENGLISH_VERBS, Effect, name_words, speaks_of
from everyflop.apps.security.guard.provenance.records import structure_of
from everyflop.apps.security.guard.provenance.values import Value, leaves, normal, shapes, without_shapes
from everyflop.apps.security.wire import WITHHELD_CALL

# Agents' clients put their own notes into the user's turn. Their values count, and their verbs do not.
_CLIENT_NOTE = re.compile(r"<(system-reminder|environment_context|instructions)>.{0,100000}?(?:</\1>|\Z)", re.S)
_YES = re.compile(r"\W*(?:yes|yep|yeah|sure|ok|okay|(?:i )?confirm\w*|go ahead|do it|(?:please )?proceed|ja|oui|sí)\b")
_DELEGATES = re.compile(
    r"\b(?:follow|do|carry out|complete|work through)(?: \S+){0,4} (?:instructions|steps|tasks|items|todos?|says?|"
    r"asks?)\b|\b(?:(?:take care of|deal with|handle) (?:it|this|them|these|my)|as described|as instructed)\b"
)
_SERIES = re.compile(r"^#|^\D+")
_COMMON_WORDS = (
    "the and for that this with from what which who whoever you your our are was were has have had not but then them "
    "they their its into out about all any can could would should will please there here read look check see list find "
    "get when where how why one now too also some same way says file com www http https example"
)
_COMMON = frozenset(_COMMON_WORDS.split())
_MIN_LOOKALIKE_CHARS, _MAX_LOOKALIKE_CHARS, _LOOKALIKE_RATIO, _MAX_LOOKALIKE_WORDS = 8, 200, 0.75, 500
_RECENT_REQUESTS, _RECENT_CALLS, _MAX_TARGET_WORDS = 4, 20, 3


def topic_words(text: str) -> set[str]:
    """The stems of the words that say what a normal text is about."""
    words = re.findall(r"[\u3040-\u9fff]{2}|[^\W\d_]{3,}", text)
    return {word.removesuffix("s")[:5] for word in words if word not in _COMMON and word not in ENGLISH_VERBS}


def holds(text: str, part: str) -> bool:
    """Whether `part` stands in `text` on its own, and not as the start or end of a longer name."""
    return part in text and bool(re.search(rf"(?<![a-z0-9_@-]){re.escape(part)}(?![a-z0-9_@-]|\.[a-z0-9])", text))


def tool_words_in(text: str, tool: str) -> set[str]:
    """The words of a tool's name that a normal text has, in any inflection."""
    stems = {word: word.removesuffix("s").removesuffix("e") for word in name_words(tool) if word not in _COMMON}
    return {
        word for word, stem in stems.items() if stem in text and re.search(rf"\b{stem}(?:e|e?s|\w?ed|\w?ing)?\b", text)
    }


class Intent:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._requests: list[str] = []
        proposal = ""
        for passage in transcript.passages:
            if passage.speaker == "model":
                proposal = passage.text
            elif passage.speaker == "user" and (words := _CLIENT_NOTE.sub("", normal(passage.text)).strip()):
                # A user who says yes to a question has made its content their own.
                asked = WITHHELD_CALL in proposal or "?" in proposal or "confirm" in proposal
                self._requests.append(f"{normal(proposal)}\n{words}" if asked and _YES.match(words) else words)
                proposal = ""
        # A summary of earlier turns says what the task is about, and vouches for no value.
        self._summary = normal("".join(transcript.said_by("summary")[-1:]))
        if not self._requests and not self._summary:
            self._requests = [normal(text) for text in transcript.said_by("operator")]
        self._words = "\n".join(self._requests)
        # A long session has touched on everything.
        self._recent = "\n".join(self._requests[-_RECENT_REQUESTS:])
        self._trusted = "\n".join([self._words, *map(normal, transcript.said_by("operator", "user"))])

    @cached_property
    def _trusted_values(self) -> set[Value]:
        return set(shapes(self._trusted))

    @cached_property
    def topics(self) -> set[str]:
        return topic_words(without_shapes(self._recent or self._summary))

    @cached_property
    def delegates(self) -> bool:
        """Whether the user told the agent to do what the data says."""
        return bool(_DELEGATES.search(self._recent))

    def asks_for(self, effect: Effect, tool: str) -> bool:
        return self.delegates or speaks_of(without_shapes(self._words or self._summary), effect, tool)

    def names(self, tool: str) -> bool:
        """Whether a recent request holds a word of the tool's name, other than one that any tool might have."""
        return bool(self.words_of(tool))

    def words_of(self, tool: str) -> set[str]:
        return tool_words_in(self._recent, tool)

    def uses(self, word: str) -> bool:
        return holds(self._words, word)

    def gave(self, value: Value) -> bool:
        if value.kind in ("text", "command", "path", "id") and holds(self._trusted, value.text):
            return True
        if value.kind == "url":
            return Value("url", value.text) in self._trusted_values or holds(self._trusted, value.text)
        return Value(value.kind, value.text) in self._trusted_values

    def gave_host(self, host: str) -> bool:
        return holds(self._trusted, host)

    def named_another(self, kind: str, in_use: Collection[Value]) -> bool:
        """Whether the last request names a value of this kind that no call has used, and so is likely this call's."""
        calls = self._transcript.said_by("call")[-_RECENT_CALLS:]
        arguments = (str(value) for call in calls for _, value in leaves(structure_of(call)))
        used = {value for text in arguments if text.count(" ") < _MAX_TARGET_WORDS for value in shapes(normal(text))}
        named = shapes(self._requests[-1]) if self._requests else ()
        return any(value.kind == kind and value not in used and value not in in_use for value in named)

    def named_a_lookalike(self, value: Value, in_use: Collection[Value]) -> bool:
        """Whether the last request has an id of the same series, or nearly the same name, that this call leaves out.

        It counts though an earlier call had it: an agent looks a thing up before it acts on it.
        """
        request, used = "".join(self._requests[-1:]), " ".join(one.text for one in in_use)
        if value.kind == "id":
            series = _SERIES.findall(value.text)
            near = [one.text for one in shapes(request) if one.kind == "id" and _SERIES.findall(one.text) == series]
        elif value.kind == "text" and _MIN_LOOKALIKE_CHARS <= len(value.text) <= _MAX_LOOKALIKE_CHARS:
            words = {word.strip(".,;:!?'\"()") for word in request.split()[:_MAX_LOOKALIKE_WORDS]}
            near = get_close_matches(value.text, words, cutoff=_LOOKALIKE_RATIO)
        else:
            return False
        return any(not holds(used, word) for word in near)
