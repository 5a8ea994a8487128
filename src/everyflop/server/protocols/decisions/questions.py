"""A question as the model reads it, and the probabilities that it gives each option."""

import math
import string
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

from msgspec import Struct

from everyflop.core.errors import RequestError
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.chat_format import Conversation
from everyflop.frontend.choice import Update
from everyflop.frontend.formats import HARMONY
from everyflop.frontend.generation import Usage
from everyflop.frontend.job import PLAIN_READING
from everyflop.frontend.prompts import PromptOptions
from everyflop.server.errors import ApiError
from everyflop.server.exchange import Exchange
from everyflop.server.protocols.openai_common import finite, openai_wording
from everyflop.server.served_model import ServedModel

MAX_QUESTIONS = 64
_LABELS = {"predicate": ("yes", "no"), "choice": string.ascii_uppercase, "score": string.digits}
_REPLIES = {"predicate": "yes or no", "choice": "the letter of one option", "score": "the number of one level"}
# Enough of a prompt's end to tell how a label is tokenised after it.
_TAIL_CHARACTERS = 32


class Question(NamedTuple):
    """A predicate's options describe yes and no, and may be empty."""

    kind: Literal["predicate", "choice", "score"]
    instructions: str
    options: list[str]

    @property
    def labels(self) -> list[str]:
        return list(_LABELS[self.kind][: len(self.options)])

    def text(self) -> str:
        listed = [f"{label}: {option}" for label, option in zip(self.labels, self.options, strict=True) if option]
        return "\n".join([self.instructions, *listed, f"Reply with {_REPLIES[self.kind]}, and nothing else."])


class Odds(NamedTuple):
    """`shares` add up to 1. `mass` is what the model gave the labels together, and `is_likeliest` that one led."""

    shares: list[float]
    mass: float
    is_likeliest: bool

    @property
    def best(self) -> int:
        return self.shares.index(max(self.shares))

    @property
    def confidence(self) -> float:
        return max(self.shares) * self.mass

    @property
    def mean(self) -> float:
        return sum(level * share for level, share in enumerate(self.shares))


class QuestionFields(Struct, kw_only=True):
    stream: ClassVar[bool] = False
    kv_transfer_params: ClassVar[None] = None

    model: str | None = None
    request_id: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # Listed so that a value is refused, not ignored.
    joint: Any = None
    read_kwargs: Any = None
    images: Any = None
    audio: Any = None
    videos: Any = None


def described(name: str, description: Any) -> str:
    return f"{name} - {description}" if description else name


class QuestionsExchange(Exchange):
    """Each question is a prompt of its own. They all begin with the text, which is therefore computed once."""

    def __init__(self, model: ServedModel, body: QuestionFields, text: str, questions: list[Question]) -> None:
        super().__init__(model, body)
        _check(body, questions)
        self._questions = questions
        variables = (body.chat_template_kwargs or {}) | {"enable_thinking": False}

        def asking(content: str) -> Conversation:
            return Conversation(messages=[{"role": "user", "content": content}], template_variables=variables)

        self._label_ids = self._tokens_of_labels(asking("?"))
        params = SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=list(self._label_ids.values()))
        options = PromptOptions(cache_salt=body.cache_salt, priority=body.priority or 0)
        with openai_wording("input"):
            job = model.chats_job([asking(f"{text}\n\n{one.text()}") for one in questions], params, options)
        self.job = replace(job, reading=PLAIN_READING, readings=None)

    @abstractmethod
    def answers(self, odds: list[Odds], usage: Usage) -> dict[str, Any]: ...

    def whole(self, updates: list[Update], usage: Usage) -> dict[str, Any]:
        odds = [self._odds(*pair) for pair in zip(self._questions, updates, strict=True)]
        return {"model": self.model_name} | self.answers(odds, usage)

    def events(self, update: Update) -> bytes:
        raise AssertionError("Nothing is streamed.")

    def closing_events(self, usage: Usage) -> bytes:
        raise AssertionError("Nothing is streamed.")

    def failure_events(self, error: ApiError) -> bytes:
        raise AssertionError("Nothing is streamed.")

    def _tokens_of_labels(self, sample: Conversation) -> dict[str, int]:
        chat_format, prompt = self.model.chat_format, str(self.model.render(sample))
        if chat_format.tool_format is HARMONY or chat_format.reading(sample, prompt, None).reasoning_open:
            raise RequestError("This model always reasons first, so its first token decides nothing.", "model")
        tail = prompt[-_TAIL_CHARACTERS:]
        before, ids = self.model.encode(tail, False), {}
        for label in dict.fromkeys(label for one in self._questions for label in one.labels):
            *same, ids[label] = self.model.encode(tail + label, False)
            if same != before:
                raise RequestError(f"After this model's prompt, {label!r} is not one token.", "model")
        return ids

    def _odds(self, question: Question, update: Update) -> Odds:
        (position,), ids = update.logprobs, [self._label_ids[label] for label in question.labels]
        by_id = dict(zip(position.top_ids, map(finite, position.top_logprobs), strict=True))
        best = max(by_id[id_] for id_ in ids)
        weights = [math.exp(by_id[id_] - best) for id_ in ids]
        return Odds([one / sum(weights) for one in weights], sum(weights) * math.exp(best), position.token_id in ids)


def _check(body: QuestionFields, questions: list[Question]) -> None:
    for name in ("joint", "read_kwargs", "images", "audio", "videos"):
        if getattr(body, name):
            raise RequestError(f"{name} is not supported.", name)
    if not 0 < len(questions) <= MAX_QUESTIONS:
        raise RequestError(f"There must be 1 to {MAX_QUESTIONS} questions, not {len(questions):,}.", "questions")
    for number, one in enumerate(questions):
        most, is_repeated = len(_LABELS[one.kind]), len(set(one.options)) < len(one.options)
        if one.kind != "predicate" and (is_repeated or not 2 <= len(one.options) <= most):
            raise RequestError(f"Question {number} (counting from 0) needs 2 to {most} different options.", "questions")
