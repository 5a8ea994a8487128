"""Search by words and by vectors, fused by rank, then reranked."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from everyflop.apps.rag.models import Embed, ScorePairs
from everyflop.apps.rag.records import Hit, Passage
from everyflop.apps.rag.store import Store
from everyflop.apps.rag.tracing import stage

_SEARCH_DEPTH = 50
_FUSION_OFFSET = 10


def search(store: Store, embed: Embed, query: str, limit: int, seen: Collection[int] = ()) -> list[Passage]:
    """The best `limit` chunks whose ids are not in `seen`."""
    with stage("retrieve"):
        with stage("embed", chunks=1):
            (vector,) = embed([query], queries=True)
        with store.snapshot():
            with stage("search_words"):
                by_words = store.search_words(query, _SEARCH_DEPTH + len(seen))
            with stage("search_vectors"):
                by_vector = store.search_vectors(vector, _SEARCH_DEPTH + len(seen))
            with stage("fuse"):
                unseen = [chunk_id for chunk_id in fuse(by_words, by_vector) if chunk_id not in seen]
                return [store.passage(chunk_id) for chunk_id in unseen[:limit]]


def fuse(*rankings: Sequence[int]) -> list[int]:
    """Reciprocal rank fusion: BM25 and cosine scores share no scale, but their ranks do."""
    scores: dict[int, float] = defaultdict(float)
    for ranking in rankings:
        for rank, chunk_id in enumerate(ranking, 1):
            scores[chunk_id] += 1 / (_FUSION_OFFSET + rank)
    return sorted(scores, key=lambda chunk_id: -scores[chunk_id])


def rerank(score: ScorePairs, query: str, passages: Sequence[Passage]) -> list[Hit]:
    with stage("rerank", passages=len(passages)):
        scores = score([(query, passage.titled_text) for passage in passages])
    return sorted(map(Hit, passages, scores), key=lambda hit: -hit.relevance)
