"""Answers from running text: the reader's span, or a sentence that has all that the question names."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from everyflop.apps.rag.answering.evidence import Sentence, sentences_of
from everyflop.apps.rag.answering.subject import absent_terms, entails, is_another_kind, missing_terms
from everyflop.apps.rag.models import Models, Read
from everyflop.apps.rag.records import ENGLISH, Finding, Hit, Span
from everyflop.apps.rag.text.blocks import ITEM, LABEL, trim
from everyflop.apps.rag.text.grammars import Kind, find, keywords
from everyflop.apps.rag.text.markup import plain_view
from everyflop.apps.rag.text.questions import Question, Term
from everyflop.apps.rag.text.statements import statement
from everyflop.apps.rag.text.words import has_digit, has_number, words
from everyflop.apps.rag.tracing import stage

# Each further passage is one more chance to find an answer to a question that has none.
_READ_PASSAGES = 3
_READ_DISTANCE = 2.0
_CLOSEST_SENTENCES = 2
# What a passage loses for each logit by which the reranker puts it behind the best.
_RANK_PENALTY = 1.5
# This far below the threshold a reading is out of the running, and not worth the entailment model's time.
_HOPELESS = 4.0
# From this margin on, the reader may excuse a reworded verb. A reading that is not entailed gets no more support.
_SURE_MARGIN = 4.0
# Below this margin the reader has the right sentence more often than the right words in it.
_EXACT_MARGIN = 6.0
_MAX_SHOWN_WORDS = 60
_MEASURE = (
    r"\w*(?:daily|weekly|monthly|yearly|annual|täglich|wöchentlich|monatlich|jährlich)\w*|once|twice|half|every|each"
    r"|unlimited|free|no|none|an? (?:hour|day|week|month|year)|\w+(?:teen|ty)|hundred|thousand|\w+day|tomorrow"
    r"|january|february|march|april|june|july|august|september|october|november|december"
    r"|\w*mal|\w+tel|hälfte|kein\w*|jede\w*|ein\w* (?:stunde|tag|woche|monat|jahr)\w*|\w+(?:zehn|zig)|\w+tags?"
    r"|deux|trois|quatre|cinq|dix|une? (?:an|mois|semaine|jour)|dos|tres|cuatro|cinco|diez|una? (?:año|mes|semana|día)"
)
_EXAMPLE = re.compile(r"for (?:example|instance)|zum beispiel", re.IGNORECASE)
_CONDITION = r"if|when|after|before|until|within|during|wenn|falls|sobald|nach|vor|bis|si|lorsque|quand|cuando"


class _Candidate(NamedTuple):
    sentence: Sentence
    relevance: float
    answer: str = ""
    margin: float = 0.0


def find_in_prose(models: Models, question: Question, hits: Sequence[Hit], threshold: float) -> Finding | None:
    """The best supported answer, which may be below the threshold."""
    prose = [hit for hit in hits if not hit.passage.cells]
    closest = _closest(question, prose) + _across_languages(models, question, prose[:1])
    findings = [_by_sentence(models, question, candidate) for candidate in closest]
    for candidate in _readings(models, question, prose, closest):
        support = candidate.margin - _RANK_PENALTY * (prose[0].relevance - candidate.relevance)
        if support > threshold - _HOPELESS:
            findings.append(_by_reader(models, question, candidate, support))
    return max(filter(None, findings), key=lambda finding: finding.support, default=None)


def _models_for(models: Models, question: Question, language: str) -> Models:
    return models.speaking(language if question.grammar.language == ENGLISH else question.grammar.language)


def _closest(question: Question, hits: Sequence[Hit]) -> list[_Candidate]:
    """The sentences that lack the fewest of the question's words. The reranker can miss one in a long passage."""
    ranked = []
    for passage, relevance in hits:
        for sentence in sentences_of(passage):
            own = len(question.missing_from(sentence.text, passage.language))
            is_title = sentence.text in passage.heading or sentence.text.endswith("?")
            if not is_title and words(sentence.text) and _could_answer(question, sentence):
                missing = missing_terms(question, sentence)
                rank = sum(1 if term.is_loose else 2 for term in missing), own - relevance / 2
                ranked.append((rank, _Candidate(sentence, relevance)))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])[:_CLOSEST_SENTENCES]]


def _across_languages(models: Models, question: Question, hits: Sequence[Hit]) -> list[_Candidate]:
    """Where the question is in another language than the passage, shared words say nothing."""
    candidates = [
        _Candidate(sentence, relevance)
        for passage, relevance in hits
        if question.grammar.language != passage.language
        for sentence in sentences_of(passage)
        if _could_answer(question, sentence)
    ]
    with stage("rerank", passages=len(candidates)):
        scores = models.speaking("").rerank([(question.text, each.sentence.premise(0)) for each in candidates])
    return [candidates[scores.index(max(scores))]] if candidates else []


def _could_answer(question: Question, sentence: Sentence) -> bool:
    """Whether it has the kind of thing that is asked for."""
    text = sentence.shown
    if question.kind not in (Kind.NUMBER, Kind.TIME):
        return bool(question.vocabulary(question.text, sentence.passage.language).lacking(keywords(text))) or (
            question.kind is Kind.YES_OR_NO
        )
    is_timed = question.kind is Kind.TIME and find(_CONDITION, text)
    return bool(has_number(text, sentence.passage.language) or find(_MEASURE, text) or is_timed)


def _readings(
    models: Models, question: Question, hits: Sequence[Hit], closest: list[_Candidate]
) -> Iterator[_Candidate]:
    if question.kind is Kind.YES_OR_NO:  # No span answers it, and no model here can tell a right yes from a wrong one.
        return
    found = {}
    for hit in hits[:_READ_PASSAGES]:
        read = _models_for(models, question, hit.passage.language).read
        if read and hits[0].relevance - hit.relevance <= _READ_DISTANCE and (each := _read(read, question, hit)):
            found[hit.passage.id, each.sentence.span] = each.margin
            yield each
    for sentence, relevance, *_ in closest:
        read = _models_for(models, question, sentence.passage.language).read
        is_new = found.get((sentence.passage.id, sentence.span), 0) < _SURE_MARGIN
        if read and is_new and all(term.is_loose for term in missing_terms(question, sentence)):
            text = sentence.premise(1)
            with stage("read", passages=1):
                (reading,) = read([(question.text, text)])
            if reading.start >= len(text) - len(sentence.text):
                answer = _whole_words(question, text, Span(reading.start, reading.end)).of(text)
                yield _Candidate(sentence, relevance, answer, reading.margin)


def _read(read: Read, question: Question, hit: Hit) -> _Candidate | None:
    view, heading = plain_view(hit.passage.text), hit.passage.heading.replace(" > ", ": ")
    prefix = f"{heading}. " if heading and not view.text.startswith(heading) else ""
    with stage("read", passages=1):
        (reading,) = read([(question.text, prefix + view.text)])
    if reading.start < len(prefix):
        return None
    span = _whole_words(question, view.text, Span(reading.start - len(prefix), reading.end - len(prefix)))
    if not words(span.of(view.text)):
        return None
    start, end = view.source(span)
    touched = [each for each in sentences_of(hit.passage) if each.span.start < end and start < each.span.end]
    if not touched or start < touched[0].span.start or touched[-1].span.end < end:
        return None
    sentence = touched[0]._replace(span=Span(touched[0].span.start, touched[-1].span.end))
    return _Candidate(sentence, hit.relevance, span.of(view.text), reading.margin)


def _whole_words(question: Question, text: str, span: Span) -> Span:
    """The reader picks tokens. It may stop inside "3.5" or an address, and leave out a unit."""
    start, end = trim(text, span)

    def joined(offset: int) -> bool:
        pair = text[max(offset - 2, 0) : offset + 2]
        return bool(
            re.search(r"\d[.,:]\d|\w[@/.]\w", pair) or re.fullmatch(r"[\w–-]{2}", text[offset - 1 : offset + 1])
        )

    while 0 < start < end and joined(start):
        start -= 1
    while start < end < len(text) and joined(end):
        end += 1
    unit = re.match(r" (?:second|minute|hour|day|week|month|year)s?\b", text[end : end + 10])
    return Span(start, end + (unit.end() if unit and question.kind is Kind.NUMBER else 0))


def _by_reader(models: Models, question: Question, candidate: _Candidate, support: float) -> Finding | None:
    sentence, relevance, answer, margin = candidate
    models = _models_for(models, question, sentence.passage.language)
    missing, absent = missing_terms(question, sentence), absent_terms(question, sentence)
    repeats = not question.vocabulary(question.text, sentence.passage.language).lacking(words(answer))
    if repeats and " or " not in question.text:
        return None
    if _names_another_item(question, sentence, missing):
        return None
    if any(has_digit(term.word) for term in absent) or (
        margin < _SURE_MARGIN and not _could_answer(question, sentence)
    ):
        return None
    is_english = question.grammar.language == ENGLISH
    hypothesis = statement(question.text, answer) if is_english else f"{question.text} {answer}"
    lacks_a_noun = any(not term.is_loose for term in absent)
    # The rest of the passage can supply only the words that it has.
    is_further_off = len(absent) < len(missing) or (bool(absent) and not lacks_a_noun)
    if entails(models, sentence, hypothesis, whole_passage=is_further_off):
        lift = 2 if not missing else 0 if lacks_a_noun else 1
        support = max(support, min(support + lift, _SURE_MARGIN))
    elif not missing or (margin >= _SURE_MARGIN and all(term.is_loose for term in missing)):
        support = min(support, _SURE_MARGIN)
    else:
        return None
    if absent:
        if is_another_kind(models, question, sentence, absent):
            return None
        support += min(relevance, 0) / 2
    needs_sentence = question.kind in (Kind.STEPS, Kind.REASON) or margin < _EXACT_MARGIN or _label_of(sentence)
    if needs_sentence and len(sentence.shown.split()) <= _MAX_SHOWN_WORDS:
        answer = sentence.shown
    return Finding((sentence.passage.cite(sentence.span, answer),), support)


def _names_another_item(question: Question, sentence: Sentence, missing: Sequence[Term]) -> bool:
    """In a list of "Plumber: $82" and "Roofer: $78", a word of one item's label says nothing of the next item."""
    items = [each for each in sentences_of(sentence.passage) if ITEM.match(each.text) and _label_of(each)]
    if not any(each.span == sentence.span for each in items):
        return False
    labels = question.vocabulary(" ".join(map(_label_of, items)), sentence.passage.language)
    return any(term.word in labels for term in missing if not term.is_loose)


def _label_of(sentence: Sentence) -> str:
    """The "Phone" of "Phone: 555-0100"."""
    label = LABEL.match(sentence.shown)
    return label["label"] if label and len(label["label"].split()) <= 6 else ""


def _by_sentence(models: Models, question: Question, candidate: _Candidate) -> Finding | None:
    """Where the reader is no judge: it knows only English, and learnt on an encyclopaedia's questions and prose."""
    sentence = candidate.sentence
    language = sentence.passage.language
    models = _models_for(models, question, language)
    missing = missing_terms(question, sentence)
    label = keywords(_label_of(sentence))
    is_labelled = bool(label) and not question.vocabulary(question.text, language).lacking(label)
    is_personal = bool(find("i|my|me|we|our", question.text))
    if models.read and not (is_labelled or is_personal or question.kind in (Kind.YES_OR_NO, Kind.STEPS)):
        return None
    if not question.terms or _EXAMPLE.match(sentence.shown):
        return None
    if question.kind is not Kind.YES_OR_NO and question.is_negated(question.text) > question.is_negated(sentence.scope):
        return None
    if missing:
        is_foreign = question.grammar.language != language
        may_be_paraphrased = all(not term.is_name and (term.is_loose or is_foreign) for term in missing)
        has_better_judge = models.read and question.kind is not Kind.YES_OR_NO
        if has_better_judge or not may_be_paraphrased or not entails(models, sentence, question.text):
            return None
    with stage("rerank", passages=1):
        (relevance,) = models.rerank([(question.text, sentence.premise(sentence.refers_back))])
    # On the scale of the reader's margin, and below a reading that is sure of its words.
    if is_labelled:
        support = min(relevance, _SURE_MARGIN) + _SURE_MARGIN
    else:
        support = min(relevance + (-3 if models.read else 0 if missing else 2), _SURE_MARGIN)
    return Finding((sentence.passage.cite(sentence.span, sentence.shown),), support)
