"""The five models of the pipeline, each a function of a batch, and the choice between local and remote."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from everyflop.apps.rag.records import Reading
from everyflop.apps.rag.settings import EMBEDDING_MODEL, RERANK_MODEL, Settings
from everyflop.core.config import DEFAULT_MODEL

Chat = list[dict[str, str]]
ScorePairs = Callable[[Sequence[tuple[str, str]]], list[float]]
Read = Callable[[Sequence[tuple[str, str]]], list[Reading]]
Generate = Callable[[Sequence[Chat], int], list[str]]


class Embed(Protocol):
    def __call__(self, texts: Sequence[str], *, queries: bool) -> np.ndarray: ...


@dataclass(frozen=True)
class Models:
    """`names` has each model's name, by the field that holds it."""

    embed: Embed
    rerank: ScorePairs
    generate: Generate | None
    read: Read
    entail: ScorePairs
    names: dict[str, str]


class LocalGenerator:
    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self._device = device

    @cached_property
    def _llm(self) -> Any:
        from everyflop import LLM

        # The encoders share the device, so the engine must not take it all.
        return LLM(self.name, device=self._device, gpu_memory_utilization=0.6, max_num_seqs=32)

    def __call__(self, chats: Sequence[Chat], max_tokens: int) -> list[str]:
        from everyflop import SamplingParams

        if not chats:
            return []
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        return [result.outputs[0].text.strip() for result in self._llm.chat(list(chats), params, use_tqdm=False)]


def open_embedder(settings: Settings, stored_model: str | None) -> Any:
    """The model named in `settings`, else the store's own, else the default."""
    name = settings.embedding_model or stored_model
    if settings.embedding_base_url:
        from everyflop.apps.rag.endpoints import RemoteEmbedder

        return _remote(RemoteEmbedder, settings.embedding_base_url, name, settings.embedding_api_key, settings)
    from everyflop.apps.rag.encoders import Embedder

    return Embedder(name or EMBEDDING_MODEL, settings.device)


def open_models(settings: Settings, embedder: Any) -> Models:
    from everyflop.apps.rag import encoders, endpoints

    chosen = {"embed": embedder}
    if settings.rerank_base_url:
        chosen["rerank"] = _remote(
            endpoints.RemoteReranker, settings.rerank_base_url, settings.rerank_model, settings.rerank_api_key, settings
        )
    else:
        chosen["rerank"] = encoders.Reranker(settings.rerank_model or RERANK_MODEL, settings.device)
    if not settings.generate:
        chosen["generate"] = None
    elif settings.base_url:
        chosen["generate"] = _remote(
            endpoints.RemoteGenerator, settings.base_url, settings.model, settings.api_key, settings
        )
    else:
        chosen["generate"] = LocalGenerator(settings.model or DEFAULT_MODEL, settings.device)
    chosen["read"] = encoders.Reader(settings.reader_model, settings.device)
    chosen["entail"] = encoders.Entailment(settings.entailment_model, settings.device)
    return Models(**chosen, names={role: model.name for role, model in chosen.items() if model})


def _remote(kind: Any, base_url: str, model: str | None, api_key: str | None, settings: Settings) -> Any:
    return kind(base_url, model, api_key, settings.timeout, settings.retries)


def warm_up(models: Models) -> None:
    """Load every model and reach every endpoint, so that a server fails at its start, not on a question."""
    pairs = [("What is ready?", "The server is ready.")]
    models.embed(["ready"], queries=True)
    models.rerank(pairs)
    models.read(pairs)
    models.entail(pairs)
    if models.generate:
        models.generate([[{"role": "user", "content": "Say yes."}]], 16)
