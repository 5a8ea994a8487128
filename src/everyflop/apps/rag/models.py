"""The five models of the pipeline, each a function of a batch, and the choice between local and remote."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from everyflop.apps.rag import settings as defaults
from everyflop.apps.rag.records import ENGLISH, Reading
from everyflop.apps.rag.settings import Settings
from everyflop.apps.rag.text.drafts import WITHOUT_REASONING, draft_in

Chat = list[dict[str, str]]
ScorePairs = Callable[[Sequence[tuple[str, str]]], list[float]]
Read = Callable[[Sequence[tuple[str, str]]], list[Reading]]
Generate = Callable[[Sequence[Chat], int], list[str]]


class Embed(Protocol):
    def __call__(self, texts: Sequence[str], *, queries: bool) -> np.ndarray: ...


class Embedders(NamedTuple):
    """`multilingual` takes what is not English, where `main` is the default model and so knows only that."""

    main: Embed
    multilingual: Embed | None = None


@dataclass(frozen=True)
class Models:
    """`names` has each model's name, by its field. `multilingual` takes the place of these for other languages."""

    embed: Embed
    rerank: ScorePairs
    generate: Generate | None
    read: Read | None
    entail: ScorePairs
    names: dict[str, str]
    multilingual: "Models | None" = None

    def speaking(self, language: str) -> "Models":
        return self if language == ENGLISH else self.multilingual or self

    @property
    def embedders(self) -> Embedders:
        other = self.multilingual
        return Embedders(self.embed, other.embed if other and other.names["embed"] != self.names["embed"] else None)


class LocalGenerator:
    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self._device = device

    @cached_property
    def _llm(self) -> Any:
        from everyflop import LLM

        # The default's full context would need more KV cache than most cards have.
        limits = {"max_model_len": 16_384} if self.name == defaults.GENERATOR_MODEL else {}
        # The encoders share the device, and some load later. Questions come one at a time, so one context is enough.
        return LLM(self.name, device=self._device, gpu_memory_utilization=0.6, max_num_seqs=1, **limits)

    def __call__(self, chats: Sequence[Chat], max_tokens: int) -> list[str]:
        from everyflop import SamplingParams

        if not chats:
            return []
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        results = self._llm.chat(list(chats), params, use_tqdm=False, chat_template_kwargs=WITHOUT_REASONING)
        return [draft_in(result.outputs[0].text, result.outputs[0].finish_reason) for result in results]


def open_embedders(settings: Settings, stored_model: str | None) -> tuple[Any, Any]:
    """The model named in `settings`, else the store's own, else the default; and the default's multilingual partner."""
    name = settings.embedding_model or stored_model
    if settings.embedding_base_url:
        from everyflop.apps.rag.endpoints import RemoteEmbedder

        main = _remote(RemoteEmbedder, settings.embedding_base_url, name, settings.embedding_api_key, settings)
    else:
        main = _local("Embedder", name or defaults.EMBEDDING_MODEL, settings)
    if main.name != defaults.EMBEDDING_MODEL:
        return main, None
    return main, _local("Embedder", defaults.MULTILINGUAL_EMBEDDING_MODEL, settings)


def open_models(settings: Settings, embedders: tuple[Any, Any]) -> Models:
    """A model that `settings` names serves every language."""
    from everyflop.apps.rag.endpoints import RemoteReranker

    english = {
        "embed": embedders[0],
        "generate": _open_generator(settings),
        "read": _local("Reader", settings.reader_model or defaults.READER_MODEL, settings),
        "entail": _local("Entailment", settings.entailment_model or defaults.ENTAILMENT_MODEL, settings),
    }
    if url := settings.rerank_base_url:
        english["rerank"] = _remote(RemoteReranker, url, settings.rerank_model, settings.rerank_api_key, settings)
    else:
        english["rerank"] = _local("Reranker", settings.rerank_model or defaults.RERANK_MODEL, settings)
    other = english | {"embed": embedders[1] or embedders[0], "read": settings.reader_model and english["read"]}
    if not (settings.rerank_model or settings.rerank_base_url):
        other["rerank"] = _local("Reranker", defaults.MULTILINGUAL_RERANK_MODEL, settings)
    if not settings.entailment_model:
        other["entail"] = _local("Entailment", defaults.MULTILINGUAL_ENTAILMENT_MODEL, settings)
    return _named(english, _named(other, None))


def _named(chosen: dict[str, Any], multilingual: Models | None) -> Models:
    names = {role: model.name for role, model in chosen.items() if model}
    return Models(**chosen, names=names, multilingual=multilingual)


def _open_generator(settings: Settings) -> Any:
    from everyflop.apps.rag.encoders import free_gpu_bytes
    from everyflop.apps.rag.endpoints import RemoteGenerator

    if not settings.generate:
        return None
    if settings.base_url:
        return _remote(RemoteGenerator, settings.base_url, settings.model, settings.api_key, settings)
    if settings.model or free_gpu_bytes(settings.device) >= defaults.GENERATOR_FREE_BYTES:
        return LocalGenerator(settings.model or defaults.GENERATOR_MODEL, settings.device)
    return None


def _local(kind: str, name: str, settings: Settings) -> Any:
    from everyflop.apps.rag import encoders

    return getattr(encoders, kind)(name, settings.device)


def _remote(kind: Any, base_url: str, model: str | None, api_key: str | None, settings: Settings) -> Any:
    return kind(base_url, model, api_key, settings.timeout, settings.retries)


def warm_up(models: Models) -> None:
    """Load every model and reach every endpoint, so that a server fails at its start, not on a question."""
    pairs = [("What is ready?", "The server is ready.")]
    models.embed(["ready"], queries=True)
    models.rerank(pairs)
    if models.read:
        models.read(pairs)
    models.entail(pairs)
    if models.generate:
        models.generate([[{"role": "user", "content": "Say yes."}]], 16)
