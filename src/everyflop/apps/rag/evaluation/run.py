"""Runs a question through the pipeline, and through the two baselines that take its generator at its word."""

from dataclasses import dataclass

from everyflop.apps.rag.answering.prompts import answering_chat, is_refusal, judging_chat
from everyflop.apps.rag.evaluation.scoring import Question
from everyflop.apps.rag.indexing import index_document
from everyflop.apps.rag.models import Embedders, Generate
from everyflop.apps.rag.pipeline import DRAFTED_FROM, Inquiry, Pipeline, compose
from everyflop.apps.rag.records import Section
from everyflop.apps.rag.store import Store
from everyflop.apps.rag.text.words import words
from everyflop.support.progress import track


@dataclass(frozen=True)
class Outcome:
    """`answers` is by arm, with None for a refusal. `candidate` is what a low enough threshold lets through."""

    question: Question
    rank: int | None
    answers: dict[str, str | None]
    candidate: str | None
    support: float | None
    in_generator_words: bool


def index_paragraphs(paragraphs: dict[str, Section], store: Store, embedders: Embedders) -> None:
    for source, section in track(paragraphs.items(), "Indexing"):
        index_document(store, source, "", [section], embedders)


def run_question(pipeline: Pipeline, question: Question) -> Outcome:
    parts = pipeline.inquire(question.text)
    answers = {}
    if generate := pipeline.models.generate:
        drafts = [_baselines(generate, part, pipeline.settings.max_tokens) for part in parts]
        answers["unguarded"] = "\n".join(draft for draft, _ in drafts if draft) or None
        answers["self_judged"] = "\n".join(draft for draft, is_approved in drafts if is_approved) or None
    answers["validated"] = compose(question.text, parts).answer
    best = max(filter(None, (part.best for part in parts)), key=lambda finding: finding.support, default=None)
    sources = [hit.passage.source for hit in parts[0].ranking]
    return Outcome(
        question=question,
        rank=sources.index(question.source) + 1 if question.source in sources else None,
        answers=answers,
        candidate=answers["validated"] or (best.text if best else None),
        support=best.support if best else None,
        in_generator_words=any(part.in_generator_words for part in parts),
    )


def _baselines(generate: Generate, part: Inquiry, max_tokens: int) -> tuple[str, bool]:
    """The generator's draft, and whether the generator itself then passes it."""
    chat = answering_chat(part.question, [hit.passage for hit in part.ranking[:DRAFTED_FROM]])
    draft = generate([chat], max_tokens)[0] if part.draft is None else part.draft
    if is_refusal(draft):
        return "", False
    (verdict,) = generate([judging_chat(chat, draft)], max_tokens)
    return draft, words(verdict)[:1] == ["yes"]
