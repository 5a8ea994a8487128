"""Words, and whether two of them say the same."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import pairwise

import simplemma
import Stemmer
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from everyflop.apps.rag.records import ENGLISH

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"
# A date or a decimal is one word. Scripts without spaces go by the character. \w lacks India's vowel signs.
WORD = re.compile(rf"\d+(?:[.,:/-]\d+)+|[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0980-\u0dff])+")
_COMPOUNDING = {"de", "nl", "sv", "da", "no", "fi", "hu"}
_SHORTEST_COMPOUND_PART = 4
_DERIVING = re.compile(r"(?<=e)r|\w?(?:er|or|ship|ment|ly|li|al|ion|anc|ant|up|out)")
_NUMBERS = {
    "en": "zero one two three four five six seven eight nine ten eleven twelve",
    "de": "null eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
}
_DIGITS = {
    language: {word: str(number) for number, word in enumerate(names.split())} for language, names in _NUMBERS.items()
}
_ORDINALS = dict(
    pair.split(":")
    for pair in [
        "1st:first",
        "2nd:second",
        "3rd:third",
        "4th:fourth",
        "5th:fifth",
        "6th:sixth",
        "7th:seventh",
        "8th:eighth",
        "9th:ninth",
        "10th:tenth",
        "11th:eleventh",
        "12th:twelfth",
        "13th:thirteenth",
        "14th:fourteenth",
        "15th:fifteenth",
        "16th:sixteenth",
        "17th:seventeenth",
        "18th:eighteenth",
        "19th:nineteenth",
        "20th:twentieth",
    ]
)
# Questions ask for a property in everyday words, and documents label it in their own.
_SYNONYMS = {
    "en": (
        "price cost fee charge rate fare",
        "year annual annum",
        "maximum max limit cap largest longest",
        "minimum min least smallest shortest",
        "weigh weight mass heavy",
        "phone telephone tel",
        "start begin",
        "end finish expire until",
        "buy purchase",
        "need require must",
        "ask request",
        "born birth birthday",
        "die death",
        "old age",
        "quantity qty amount count",
        "job profession occupation role position title",
        "employee staff worker",
        "company firm business",
        "attend attendee present participant",
        "remove delete",
        "keep store locate",
        "provide offer supply",
        "operate use usage run",
        "allow permit may",
        "percent percentage",
        "vacation pto",
    ),
    "de": ("preis kosten gebühr", "jahr jährlich", "monat monatlich", "wiegen gewicht", "heißen name", "tel telefon"),
}


def words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text).lower())


def squeeze(text: str) -> str:
    return " ".join(text.split())


def spaced(name: str) -> str:
    """A column's or a file's name as words: "unitPrice" and "unit_price" are "unit price"."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=\w[a-z])(?=[A-Z][a-z])|_", " ", name)


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def has_number(text: str, language: str) -> bool:
    return any(has_digit(stem(word, language)) for word in words(text))


def identify_language(text: str) -> str | None:
    """The language's ISO 639 code, or None if the text does not show it."""
    language, probability = _identifier().classify(text)
    return language if probability >= 0.9 else None


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@cache
def _stemmer(language: str) -> Stemmer.Stemmer | None:
    try:
        return Stemmer.Stemmer(language)
    except KeyError:
        return None


@lru_cache(1 << 16)
def stem(word: str, language: str) -> str:
    """`word` is in lower case."""
    if language == ENGLISH:  # Its stemmer takes an accented vowel for a consonant.
        word = _ORDINALS.get(word) or _without_accents(word)
    if has_digit(word):
        return re.sub(r",(?=\d{3}\b)", "", word) if language == ENGLISH else word
    if word in _DIGITS.get(language, ()):
        return _DIGITS[language][word]
    if language in _SYNONYMS and len(word) > 2:  # A stemmer alone does not get from "paid" to "pay".
        word = simplemma.lemmatize(word, language).lower()
    stemmer = _stemmer(language)
    return _without_accents(stemmer.stemWord(word) if stemmer else word)


def _without_accents(word: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))


@cache
def _synonyms(language: str) -> dict[str, frozenset[str]]:
    groups = [frozenset(stem(word, language) for word in group.split()) for group in _SYNONYMS.get(language, ())]
    return {root: group for group in groups for root in group}


class Vocabulary:
    """The words of a text. `word in vocabulary` holds for any form of one, and for a synonym."""

    def __init__(self, text: str, language: str) -> None:
        self._language = language
        listed = words(text)
        self.stems = {stem(word, language) for word in listed}
        # "e-mail" and "log in" are also written as one word, and "150GB" as two.
        self._respelled = {first + second for first, second in pairwise(listed) if (first + second).isalpha()}
        self._respelled.update(part for word in listed if word.isalnum() for part in re.findall(r"\d+|\D+", word))

    def spells(self, word: str) -> bool:
        """Whether the word itself is there, in some form."""
        return stem(word, self._language) in self.stems or word in self._respelled

    def __contains__(self, word: str) -> bool:
        if self.spells(word):
            return True
        if has_digit(word):
            parts = re.findall(r"\d+|\D+", word)
            return word.isalnum() and len(parts) > 1 and all(map(self.spells, parts))
        root = stem(word, self._language)
        roots = _synonyms(self._language).get(root, {root})
        if any(self._akin(each, other) for each in roots for other in self.stems):
            return True
        return self._language in _COMPOUNDING and self._has_parts(root)

    def _akin(self, root: str, other: str) -> bool:
        if root == other:
            return True
        if self._language in _COMPOUNDING:
            return len(root) >= _SHORTEST_COMPOUND_PART and root in other
        short, long = sorted((root, other), key=len)
        return len(short) >= 3 and long.startswith(short) and bool(_DERIVING.fullmatch(long, len(short)))

    def _has_parts(self, root: str) -> bool:
        """The compound "Einladungsfrist" is there if "Einladung" and "Frist" both are."""
        parts = [other for other in self.stems if len(other) >= 3 and other in root]
        return any(
            root.startswith(first) and root.endswith(last) and 0 <= len(root) - len(first + last) <= 4
            for first in parts
            for last in parts
        )

    def lacking(self, wanted: Iterable[str]) -> list[str]:
        return [word for word in wanted if word not in self]
