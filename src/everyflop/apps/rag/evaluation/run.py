"""Runs the questions through the pipeline, and through the two baselines that share its first draft."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from everyflop.apps.rag.evaluation.recording import Recorder
from everyflop.apps.rag.evaluation.squad import Question
from everyflop.apps.rag.indexing import index_document
from everyflop.apps.rag.language import words
from everyflop.apps.rag.models import Embed, Models
from everyflop.apps.rag.pipeline import Attempt, Inquiry, Pipeline, compose
from everyflop.apps.rag.prompts import is_refusal, judging_chat
from everyflop.apps.rag.records import Reading, Section
from everyflop.apps.rag.settings import Settings
from everyflop.apps.rag.store import Store
from everyflop.support.progress import progress_bar, track

_BATCH = 25
_VERDICT_TOKENS = 4


@dataclass(frozen=True)
class Outcome:
    """`answers` is by arm, with None for a refusal. `candidate` is what a low enough threshold lets through."""

    question: Question
    rank: int | None
    answers: dict[str, str | None]
    candidate: str | None
    support: float | None
    retried: bool
    in_generator_words: bool


def index_paragraphs(store: Store, paragraphs: dict[str, Section], embed: Embed) -> None:
    known = store.digests()
    for source in known.keys() - paragraphs.keys():
        store.remove(source)
    for source, section in track(paragraphs.items(), "Indexing"):
        digest = hashlib.sha256(section.titled_text.encode()).hexdigest()
        if known.get(source) != digest:
            index_document(store, source, digest, [section], embed)


def recorded(models: Models, recorder: Recorder) -> Models:
    def recall(role: str, inputs: Sequence[Any], compute: Callable[[Any], Any], *more: object) -> list[Any]:
        return recorder.recall([role, models.names[role], *more], inputs, compute)

    def embed(texts: Sequence[str], *, queries: bool) -> np.ndarray:
        rows = recall("embed", texts, lambda new: models.embed(new, queries=queries).tolist(), queries)
        return np.array(rows, np.float32)

    def generate(chats: Sequence[Any], max_tokens: int) -> list[str]:
        return recall("generate", chats, lambda new: models.generate and models.generate(new, max_tokens), max_tokens)

    return replace(
        models,
        embed=embed,
        rerank=lambda pairs: recall("rerank", pairs, models.rerank),
        generate=generate if models.generate else None,
        read=lambda pairs: [Reading(*row) for row in recall("read", pairs, models.read)],
        entail=lambda pairs: recall("entail", pairs, models.entail),
    )


def run_questions(pipeline: Pipeline, questions: Sequence[Question]) -> list[Outcome]:
    outcomes = []
    with progress_bar("Asking", len(questions)) as advance:
        for start in range(0, len(questions), _BATCH):
            batch = questions[start : start + _BATCH]
            inquiries = pipeline.inquire([question.text for question in batch])
            approved = _self_approved(pipeline, [part.attempts[0] for parts in inquiries for part in parts])
            for question, parts in zip(batch, inquiries, strict=True):
                outcomes.append(_outcome(question, parts, approved if pipeline.models.generate else None))
            advance(len(batch))
    return outcomes


def _answers(attempt: Attempt) -> bool:
    return not is_refusal(attempt.draft or "")


def _self_approved(pipeline: Pipeline, attempts: list[Attempt]) -> set[int]:
    """The identities of the attempts whose drafts the generator itself passes."""
    if pipeline.models.generate is None:
        return set()
    judged = list(filter(_answers, attempts))
    chats = [judging_chat(attempt.chat, attempt.draft or "") for attempt in judged]
    # Only the first word counts, but a limit that was raised is for a model that reasons before it.
    limit = pipeline.settings.max_tokens
    verdicts = pipeline.models.generate(chats, limit if limit > Settings.max_tokens else _VERDICT_TOKENS)
    return {id(attempt) for attempt, verdict in zip(judged, verdicts, strict=True) if words(verdict)[:1] == ["yes"]}


def _outcome(question: Question, parts: list[Inquiry], approved: set[int] | None) -> Outcome:
    firsts = [part.attempts[0] for part in parts]
    answers = {}
    if approved is not None:
        answers["unguarded"] = "\n".join(first.draft or "" for first in firsts if _answers(first)) or None
        answers["self_judged"] = "\n".join(first.draft or "" for first in firsts if id(first) in approved) or None
    answers["validated"] = compose(question.text, parts).answer
    findings = [finding for part in parts for attempt in part.attempts for finding in attempt.findings]
    best = max(findings, key=lambda finding: finding.support, default=None)
    sources = [hit.passage.source for hit in firsts[0].ranking]
    return Outcome(
        question=question,
        rank=sources.index(question.source) + 1 if question.source in sources else None,
        answers=answers,
        candidate=answers["validated"] or (best.text if best else None),
        support=best.support if best else None,
        retried=any(len(part.attempts) > 1 for part in parts),
        in_generator_words=any(part.latest.in_generator_words for part in parts),
    )
