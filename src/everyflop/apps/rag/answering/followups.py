"""Rewrites a follow-up as a question that stands alone, or asks back. It never guesses between two people."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from everyflop.apps.rag.models import Embed
from everyflop.apps.rag.records import ENGLISH, Span, Turn
from everyflop.apps.rag.text.grammars import Grammar, Kind, find
from everyflop.apps.rag.text.questions import Question, Term, parse_question
from everyflop.apps.rag.text.words import has_digit, stem, words

_REMEMBERED_TURNS = 3
_MAX_CHOICES = 5
_MAX_ANSWER_CHARS = 2000
_MAX_PHRASE_WORDS = 4
_CAPITALISED = r"[^\Wa-zß-ÿ\d_][^\W\d_]+(?:[-'’][^\W\d_]{2,})*"
_NAME = re.compile(rf"\b{_CAPITALISED}(?: (?:(?:van|von|de[lr]?|du|da|[A-Z]\.) )?{_CAPITALISED})*\b(?![\w ]*:)")
# A table may hold one person's name in two cells.
_SURNAME_CELL = re.compile(r"; (?:(?:last|family)[ _]?name|surname|nachname): ", re.IGNORECASE)
_POSSESSIVE = re.compile(r"his|hers|its|their|her(?= \w)|ihre?\w?|seine?\w?", re.IGNORECASE)
# "How long does it take to ...", "Is it possible to ...": this "it" stands for nothing.
_EMPTY_IT = re.compile(r"\bit(?: \w+){1,3} (?:to|that|if|when|for \w+ to) \w", re.IGNORECASE)
_TAKES_A_VERB = re.compile(r"\b(?:do|does|did|can|could|will|would|should|must|may)\b", re.IGNORECASE)
_PREPOSITION = re.compile(r"(?:in|on|at|for|with|of|from|by|to|im|für|bei|mit|am)\b", re.IGNORECASE)


class Understanding(NamedTuple):
    question: str
    clarification: str | None = None


def understand(text: str, history: Sequence[Turn], embed: Embed) -> Understanding:
    """`history` is oldest first."""
    question = parse_question(text)
    if history:
        last = history[-1]
        earlier = _last_part(last)
        opening = re.match(rf"\W*(?:{earlier.grammar.ellipsis})\b[ ,]*", question.text, re.IGNORECASE)
        rest = question.text[opening.end() :] if opening else ""
        if last.clarification and _is_fragment(question) and (pronoun := _dangling_pronoun(earlier)):
            return Understanding(_replaced(earlier, pronoun, (rest or text).strip(" .!?")))
        if words(rest) and _is_fragment(parse_question(rest)) and not _dangling_pronoun(parse_question(rest)):
            return Understanding(_varied(earlier, rest.strip(" .!?"), embed))
        if words(rest):
            asks = not _is_fragment(parse_question(rest)) or earlier.grammar.language != ENGLISH
            question = parse_question(rest[0].upper() + rest[1:] if asks else f"What is {rest}")
    pronoun = _dangling_pronoun(question)
    if pronoun is None:
        return Understanding(question.text if history else text)
    grammar = question.grammar
    is_person = bool(re.fullmatch(grammar.person_pronoun.replace(r"(?= \w)", ""), pronoun[0], re.IGNORECASE))
    choices: list[str] = []
    for turn in reversed(history[-_REMEMBERED_TURNS:]):
        # After a "who" that got no name, "she" is that unknown person and nobody earlier.
        if (choices := _referents(turn, is_person)) or _last_part(turn).kind is Kind.PERSON:
            break
    if len(choices) == 1:
        return Understanding(_replaced(question, pronoun, choices[0]))
    if not choices and not is_person and len(question.terms) > 2:
        return Understanding(text)  # It says enough of its own to be searched for.
    asking = grammar.who_is_meant if is_person else grammar.what_is_meant
    if 1 < len(choices) <= _MAX_CHOICES:
        return Understanding(question.text, f"{asking}: {', '.join(choices[:-1])} {grammar.either} {choices[-1]}?")
    joint = " by" if grammar.language == ENGLISH else ":"
    return Understanding(question.text, f'{asking}{joint} "{pronoun[0]}"?')


def _last_part(turn: Turn) -> Question:
    return parse_question((turn.understood or turn.question).rpartition("? ")[2])


def _is_fragment(question: Question) -> bool:
    opening = " ".join(question.text.split()[:2])
    asks = any(find(pattern, opening) for pattern in question.grammar.asking.values())
    return not asks and not (question.kind is Kind.YES_OR_NO and question.grammar.language == ENGLISH)


def _dangling_pronoun(question: Question) -> re.Match[str] | None:
    """A pronoun with nothing before it in the question that it could stand for."""
    grammar, text = question.grammar, question.text
    person = find(grammar.person_pronoun, text)
    pronoun = person or (None if _EMPTY_IT.search(text) else find(grammar.thing_pronoun, text))
    if pronoun is None or (pronoun.start() and not pronoun[0].islower()):
        return None
    before = [term for term in question.terms if term.end < pronoun.start()]
    # In "Can an employee take her leave early?" it is the employee. In "What number does she have?" it is nobody.
    subject = find(grammar.article, text[: pronoun.start()])
    has_subject = subject and before and not re.search(r"\b(?:of|for|von|für) $", text[: pronoun.start()])
    is_plural = pronoun[0].lower().startswith("the") and any(
        term.word.endswith("s") and _TAKES_A_VERB.search(text, 0, term.start) for term in before
    )
    return None if any(term.is_name for term in before) or has_subject or is_plural else pronoun


def _replaced(question: Question, pronoun: re.Match[str], referent: str) -> str:
    possessive = _POSSESSIVE.match(question.text, pronoun.start())
    if possessive and possessive.end() == pronoun.end():
        referent += "'s" if question.grammar.language == ENGLISH else "s"
    text = question.text[: pronoun.start()] + referent + question.text[pronoun.end() :]
    return text[0].upper() + text[1:]


def _names(text: str, grammar: Grammar) -> list[str]:
    found = []
    for match in _NAME.finditer(text):
        parts = match[0].split()
        while parts and parts[0].lower() in grammar.function_words:
            parts.pop(0)
        opens_sentence = not re.search(r"[\w,:] $", text[: match.start()]) and len(parts) == len(match[0].split())
        # One capital proves nothing at the start of a sentence, or in German.
        is_doubtful = len(parts) == 1 and (grammar.language == "de" or opens_sentence) and match[0] != text.strip(".")
        if parts and not is_doubtful:
            found.append(" ".join(parts))
    return list(dict.fromkeys(found))


def _referents(turn: Turn, is_person: bool) -> list[str]:
    """Whom or what an earlier turn was about."""
    question = _last_part(turn)
    if turn.clarification:
        return []
    if is_person:
        asked = _names(question.text, question.grammar)
        answer = _SURNAME_CELL.sub(" ", (turn.answer or "")[:_MAX_ANSWER_CHARS])
        given = [name for name in _names(answer, question.grammar) if name not in question.text]
        if question.kind is Kind.PERSON:
            # After "Who is Ada's manager?", "she" may be either.
            return given + [name for name in asked if given and re.search(rf"{re.escape(name)}['’]s", question.text)]
        if asked or question.grammar.language == ENGLISH:
            return asked
    return [topic] if (topic := _topic(question)) else []


def _runs(question: Question, *, at_verbs: bool = False) -> list[list[Term]]:
    runs: list[list[Term]] = []
    for term in question.terms:
        is_beside = runs and question.text[runs[-1][-1].end : term.start] in (" ", "-")
        if is_beside and not (at_verbs and term.is_loose != runs[-1][-1].is_loose):
            runs[-1].append(term)
        else:
            runs.append([term])
    return runs


def _topic(question: Question) -> str:
    """The last noun phrase: "the Kestrel pump" in "How long does the warranty on the Kestrel pump last?"."""
    text, language = question.text, question.grammar.language
    runs = _runs(question)
    if not runs:
        return ""
    if owner := next((run for run in runs if re.match(r"['’]s\b", text[run[-1].end :])), None):
        runs = [owner]
    else:
        last = runs[-1][-1]
        is_verb = re.search(r"(?:ed|\w{3}en|^built|^made|^held|^paid|^born)$", last.word) or (
            _TAKES_A_VERB.search(text) and not find("i|we|you", text) and not words(text[last.end :])
        )
        if not last.is_name and (is_verb if language == ENGLISH else text[last.start].islower()):
            runs = list(filter(None, [*runs[:-1], runs[-1][:-1]]))
    named = [run for run in runs if any(term.is_name for term in run)]
    if not runs:
        return ""
    run = (named or runs)[-1]
    if (
        named
        and len(run) > 1
        and not run[0].is_name
        and re.search(r"(?:^who|\b(?:i|we)) $", text[: run[0].start].lower())
    ):
        run = run[1:]
    article = re.search(rf"\b(?:{question.grammar.article}) $", text[: run[0].start], re.IGNORECASE)
    return text[article.start() if article else run[0].start : run[-1].end]


def _varied(earlier: Question, phrase: str, embed: Embed) -> str:
    """`earlier` with `phrase` in the place of the words that are most like it."""
    text, grammar = earlier.text, earlier.grammar
    core = re.sub(rf"^(?:{_PREPOSITION.pattern} )?(?:(?:{grammar.article}) )?", "", phrase, flags=re.IGNORECASE)
    spans = [
        Span(run[first].start, run[last].end)
        for run in _runs(earlier, at_verbs=True)
        for first in range(len(run))
        for last in range(first, min(first + _MAX_PHRASE_WORDS, len(run)))
        if not (first and run[first - 1].is_name and run[first].is_name)
        and not (last + 1 < len(run) and run[last].is_name and run[last + 1].is_name)
        # "Baguettes" takes the place of all of "rye bread".
        and not (first and last + 1 == len(run) and not run[first - 1].is_name and not run[first].is_name)
        and not (last + 1 < len(run) and not run[last].is_name and core.islower() and core.endswith("s"))
    ]
    verbs = [Span(term.start, term.end) for term in earlier.terms if term.is_loose]
    preposition = _PREPOSITION.match(phrase)
    if preposition:
        before = rf"\b{preposition[0]} (?:(?:{grammar.article}) )?$"
        spans = [span for span in spans if re.search(before, text[: span.start], re.IGNORECASE)] or [
            span for span in spans if core[:1].isupper() and text[span.start].isupper()
        ]
    if not spans or not core:
        return f"{text.rstrip('?. ')} {phrase}?"
    vectors = embed([core, *(span.of(text) for span in spans)], queries=True)
    stems = {stem(word, grammar.language) for word in words(core)}

    def fit(index: int) -> float:
        old = spans[index].of(text)
        same_shape = (old[0].isupper() == core[0].isupper()) + (has_digit(old) == has_digit(core))
        # A phrase that `core` only repeats would change nothing.
        is_repeated = {stem(word, grammar.language) for word in words(old)} <= stems
        surplus = abs(len(words(old)) - len(words(core)))
        return (
            float(vectors[0] @ vectors[index + 1])
            + 0.25 * same_shape
            - 0.1 * surplus
            - is_repeated
            - 0.3 * (spans[index] in verbs)
        )

    best = spans[max(range(len(spans)), key=fit)]
    article = re.compile(rf"\b(?:{grammar.article}) $", re.IGNORECASE)
    new = article.search(phrase.removesuffix(core))
    if new and new[0].lower() in ("a ", "an "):  # "A plumber" is no kind of "an HVAC technician", but another thing.
        best = Span(min(run[0].start for run in _runs(earlier, at_verbs=True) if run[-1].end > best.start), best.end)
    old = article.search(text[: best.start])
    return (
        text[: old.start() if old and new else best.start] + (new[0] if old and new else "") + core + text[best.end :]
    )
