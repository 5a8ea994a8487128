"""OpenAI's POST /v1/decisions."""

from typing import Any, Literal

from msgspec import Struct

from everyflop.core.errors import RequestError
from everyflop.frontend.generation import Usage
from everyflop.frontend.templates.call_text import as_json
from everyflop.server.protocols.decisions.questions import Odds, Question, QuestionFields, QuestionsExchange, described
from everyflop.server.served_model import ServedModel


class DecisionPart(Struct):
    type: str
    text: str | None = None


class DecisionMessage(Struct):
    role: Literal["user"]
    content: str | list[DecisionPart]


class DecisionChoice(Struct):
    value: str | bool
    description: str = ""


class DecisionLevel(Struct):
    label: str
    description: str = ""


class DecisionQuestion(Struct):
    type: Literal["predicate", "choice", "score"]
    instructions: str
    name: str | None = None
    choices: list[DecisionChoice] = []
    levels: list[DecisionLevel] = []

    def question(self) -> Question:
        options = {
            "predicate": ["", ""],
            "choice": [described(as_json(one.value), one.description) for one in self.choices],
            "score": [described(one.label, one.description) for one in self.levels],
        }
        return Question(self.type, self.instructions, options[self.type])

    def answer(self, odds: Odds) -> dict[str, Any]:
        head = {"type": self.type, "name": self.name}
        if self.type == "predicate":
            return head | {"probability": odds.shares[0]}
        found: dict[str, Any] = {"score": odds.mean}
        options = [{"value": level, "label": one.label} for level, one in enumerate(self.levels)]
        if self.type == "choice":
            found, options = {"choice": self.choices[odds.best].value}, [{"value": one.value} for one in self.choices]
        listed = [one | {"probability": share} for one, share in zip(options, odds.shares, strict=True)]
        return head | found | {"probabilities": listed, "confidence": odds.confidence}


class DecisionsRequest(QuestionFields, kw_only=True):
    input: str | list[DecisionMessage]
    questions: list[DecisionQuestion]


def _text_of(content: str | list[DecisionPart]) -> str:
    if isinstance(content, str):
        return content
    if any(part.text is None for part in content):
        raise RequestError("Decisions take text input only.", "input")
    return "\n".join(part.text or "" for part in content)


class Decisions(QuestionsExchange):
    body_type = DecisionsRequest

    def __init__(self, model: ServedModel, body: DecisionsRequest) -> None:
        self._asked, given = body.questions, body.input
        text = given if isinstance(given, str) else "\n\n".join(_text_of(message.content) for message in given)
        super().__init__(model, body, text, [one.question() for one in body.questions])

    def answers(self, odds: list[Odds], usage: Usage) -> dict[str, Any]:
        cached = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.newly_cached_tokens}
        return {
            "answers": [asked.answer(one) for asked, one in zip(self._asked, odds, strict=True)],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
