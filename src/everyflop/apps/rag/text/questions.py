"""What a question asks for, and what it asks about."""

import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from everyflop.apps.rag.records import ENGLISH
from everyflop.apps.rag.text.grammars import Grammar, Kind, find, grammar_of
from everyflop.apps.rag.text.words import WORD, Vocabulary, has_digit, words

_CAPITALISES_NOUNS = {"de"}
_BEFORE_THE_LABEL_I = re.compile(
    r"(?:\b(?:type|tier|class|phase|level|part|stage|grade|category|model|group|zone|block|section|annex)|\s[A-Z]\w+) $"
)
_NO_ADVERB = re.compile(r"(?:dai|week|month|year|hour|quarter|annual|fami|\w*[bp])ly")
# Past forms that are seldom a noun, and words that frame a question without naming what it is about.
_LOOSE = frozenset(
    words("""came became began brought chose drew fell grew held kept knew led met saw sent spoke stood taught told
    understood went won wrote written known seen shown chosen drawn begun become
    according besides however upon among against throughout despite since because although though whether ever just
    even often sometimes other another such both either also famous notable important main major
    name term word example people goal aim purpose reason result effect outcome significance way thing""")
)


class Term(NamedTuple):
    """A word that carries meaning. A name or a number has no paraphrase: the evidence must spell it."""

    word: str
    is_name: bool
    start: int
    end: int
    # Verbs, adverbs and the "country" of "which country" are what a question most often puts in its own words.
    is_loose: bool = False

    @property
    def is_label(self) -> bool:
        """As in "tier 2" and "type B"."""
        return has_digit(self.word) or (len(self.word) == 1 and self.word.isascii())


@dataclass(frozen=True)
class Question:
    text: str
    grammar: Grammar
    kind: Kind
    terms: tuple[Term, ...]

    @property
    def words(self) -> list[str]:
        return list(dict.fromkeys(term.word for term in self.terms))

    def vocabulary(self, text: str, language: str) -> Vocabulary:
        """`text`'s words, stemmed as the question's are. `language` is the text's own."""
        return Vocabulary(text, self.grammar.language or language)

    def missing_from(self, text: str, language: str) -> list[Term]:
        vocabulary = self.vocabulary(text, language)
        return [term for term in self.terms if term.word not in vocabulary]

    def is_negated(self, text: str) -> bool:
        return bool(find(self.grammar.negation, re.sub(r"not (?:be )?limited to|not only", "", text)))


def parse_question(text: str) -> Question:
    text = unicodedata.normalize("NFKC", text)
    grammar = grammar_of(text)
    found = [(match, kind) for kind, pattern in grammar.asking.items() if (match := find(pattern, text))]
    asking, kind = min(found, key=lambda pair: pair[0].start(), default=(None, Kind.THING))
    first = WORD.search(text)
    if first and first[0].lower() in grammar.function_words and _opens_with_a_verb(text, grammar, asking):
        asking, kind = None, Kind.YES_OR_NO
    capitals_mark_names = grammar.language not in _CAPITALISES_NOUNS and not (text.isupper() or text.istitle())
    terms = []
    for match in WORD.finditer(text):
        written = match[0]
        if asking and asking.start() <= match.start() < asking.end():
            continue
        is_name = capitals_mark_names and not written.islower() and written.lower() != written
        is_name &= bool(re.search(r"[^\W_]\W*$", text[: match.start()])) and not text.endswith(
            (". ", "? "), 0, match.start()
        )
        if written == "I" and not _BEFORE_THE_LABEL_I.search(text, 0, match.start()):
            is_name = False
        if written == "own" and re.search(r"\b(?:my|our|your|their|his|her) $", text[: match.start()]):
            continue
        if is_name or written.lower() not in grammar.function_words:
            terms.append(Term(written.lower(), is_name or has_digit(written), *match.span()))
    after_asking = asking.end() if asking else -1
    for index, term in enumerate(terms):
        if grammar.language == ENGLISH:
            is_loose = (
                term.word in _LOOSE or _is_verb(text, terms, index) or _is_asked_class(text, terms, index, after_asking)
            )
        else:
            is_loose = grammar.language in _CAPITALISES_NOUNS and text[term.start].islower() and not text.islower()
        terms[index] = term._replace(is_loose=is_loose and not term.is_name)
    return Question(text, grammar, kind, tuple(terms))


def _ends_phrase(text: str, terms: list[Term], index: int) -> bool:
    return index + 1 == len(terms) or text[terms[index].end : terms[index + 1].start] not in (" ", "-")


def _is_verb(text: str, terms: list[Term], index: int) -> bool:
    term, before = terms[index], text[: terms[index].start].lower()
    if re.search(r"\b(?:i|we|you|they|he|she|it|who|not)(?: \w+ly)? $|(?<!\bup )(?<!\d )\bto $", before):
        return True
    if re.search(r"\b(?:the|an?|my|our|your|of|for|in|on) $", before):
        return False
    if term.word.endswith("ed") or (term.word.endswith("ly") and not _NO_ADVERB.fullmatch(term.word)):
        return True
    # "How long does the warranty last?": the subject's words and then the verb follow the auxiliary.
    subject = re.search(
        r"\b(?:do|does|did|can|could|will|would|should|must|may) (?!i |we |you )((?:[\w'’-]+ ){1,4})$", before
    )
    follows_noun = index and text[terms[index - 1].end : term.start] == " "
    has_preposition = subject and re.search(r"\b(?:of|for|in|on|at|with|get|have|need|take) ", subject[1])
    precedes_verb = re.match(r" (?:be|have|get|take|need|go|make|give)\b", text[term.end :])
    return bool(
        subject and follows_noun and not (has_preposition or precedes_verb) and _ends_phrase(text, terms, index)
    )


def _is_asked_class(text: str, terms: list[Term], index: int, after_asking: int) -> bool:
    is_next = terms[index].start == after_asking + 1 and text[:after_asking].lower().endswith(("what", "which"))
    return is_next and (_ends_phrase(text, terms, index) or terms[index + 1].word.endswith("ed"))


def _opens_with_a_verb(text: str, grammar: Grammar, asking: re.Match[str] | None) -> bool:
    """ "Can I leave when I like?" asks yes or no, and "In which year ...?" does not."""
    if grammar.language == ENGLISH:
        opening = r"(?:am|is|are|was|were|do|does|did|has|have|can|could|will|would|should|may|must)\b"
        return bool(re.match(rf"{opening}(?!.*\b(?:what|which|or)\b)", text, re.IGNORECASE))
    return asking is None
