"""Whether a sentence is about the thing that a question asks about."""

import re
from collections.abc import Sequence
from itertools import pairwise

from everyflop.apps.rag.answering.evidence import Sentence
from everyflop.apps.rag.models import Models
from everyflop.apps.rag.text.markup import plain
from everyflop.apps.rag.text.questions import Question, Term
from everyflop.apps.rag.text.words import WORD
from everyflop.apps.rag.tracing import stage

ENTAILED = 0.5
# A whole passage has more words that only look like support.
_ENTAILED_BY_PASSAGE = 0.9


def missing_terms(question: Question, sentence: Sentence) -> list[Term]:
    return question.missing_from(sentence.scope, sentence.passage.language)


def absent_terms(question: Question, sentence: Sentence) -> list[Term]:
    """Those that the whole passage lacks."""
    return question.missing_from(f"{sentence.scope}\n{plain(sentence.passage.text)}", sentence.passage.language)


def entails(models: Models, sentence: Sentence, hypothesis: str, *, whole_passage: bool = False) -> bool:
    """Judged on the sentence under its headings, with the one before it and without, since that may mislead the model.
    A pronoun may need the rest of the passage."""
    bars = dict.fromkeys((sentence.premise(1), sentence.premise(0)), ENTAILED)
    if whole_passage:
        whole = f"{sentence.passage.heading}. {plain(sentence.passage.text)}".removeprefix(". ")
        bars.setdefault(whole, _ENTAILED_BY_PASSAGE)
    with stage("entail"):
        return any(models.entail([(premise, hypothesis)])[0] >= bar for premise, bar in bars.items())


def is_another_kind(models: Models, question: Question, sentence: Sentence, absent: Sequence[Term]) -> bool:
    """Whether the question has "signing bonus" where the evidence has "referral bonus".

    An entailment model overlooks one changed word in a reworded sentence, but not in the same sentence.
    """
    premise = sentence.premise(0)
    tokens = list(WORD.finditer(premise))
    for term, head in pairwise(question.terms):
        if term not in absent or term.is_loose or head in absent or question.text[term.end : head.start] != " ":
            continue
        if head.is_loose or (head.is_name and not term.is_name):  # A subject and its verb, or a verb and its object.
            continue
        noun = question.vocabulary(head.word, sentence.passage.language)
        rivals = [
            before
            for before, token in pairwise(tokens)
            if noun.spells(token[0].lower())
            and re.fullmatch(r"[ -]", premise[before.end() : token.start()])
            and before[0].lower() not in {*question.grammar.function_words, *question.words}
        ]
        if rivals:
            swapped = premise
            for rival in reversed(rivals):
                swapped = swapped[: rival.start()] + question.text[term.start : term.end] + swapped[rival.end() :]
            with stage("entail"):
                if models.entail([(premise, swapped)])[0] < ENTAILED:
                    return True
    return False
