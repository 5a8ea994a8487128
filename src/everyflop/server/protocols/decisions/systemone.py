"""vLLM's POST /v1/systemone: the same questions as /v1/decisions, keyed by name."""

from typing import Any, Literal

from msgspec import Struct

from everyflop.core.errors import RequestError
from everyflop.frontend.generation import Usage
from everyflop.frontend.templates.call_text import as_json
from everyflop.server.exchange import new_id
from everyflop.server.protocols.decisions.questions import Odds, Question, QuestionFields, QuestionsExchange, described
from everyflop.server.served_model import ServedModel


class NamedQuestion(Struct):
    """`criteria` is a score's list of levels, or describes each option: of a noul, `true` and `false`."""

    type: Literal["noul", "choice", "score"]
    instructions: str | None = None
    criteria: list[str] | dict[str, str | None] | None = None

    def question(self) -> Question:
        criteria, instructions = self.criteria or {}, self.instructions or ""
        if isinstance(criteria, list) and self.type == "score":
            return Question("score", instructions, criteria)
        if isinstance(criteria, dict) and self.type == "choice":
            return Question("choice", instructions, [described(*option) for option in criteria.items()])
        if isinstance(criteria, dict) and self.type == "noul" and criteria.keys() <= {"true", "false"}:
            return Question("predicate", instructions, [criteria.get(name) or "" for name in ("true", "false")])
        message = "criteria is a list for a score, an object for a choice, and has only true and false for a noul."
        raise RequestError(message, "questions")

    def answer(self, odds: Odds) -> dict[str, Any]:
        names = list(self.criteria or ()) if self.type == "choice" else self.question().labels
        found: dict[str, Any] = {"noul": odds.shares[0]} if self.type == "noul" else {"choice": names[odds.best]}
        if self.type == "score":
            found = {"score": odds.mean, "legend": dict(zip(names, self.criteria or (), strict=True))}
        shares = dict(zip(names, odds.shares, strict=True))
        return {"type": self.type, **found, "probabilities": shares, "confidence": odds.confidence}


class SystemOneRequest(QuestionFields, kw_only=True):
    state: Any
    questions: dict[str, NamedQuestion]
    instructions: str | None = None


class SystemOne(QuestionsExchange):
    body_type = SystemOneRequest

    def __init__(self, model: ServedModel, body: SystemOneRequest) -> None:
        state = body.state if isinstance(body.state, str) else as_json(body.state)
        text = "\n\n".join(filter(None, (body.instructions, state)))
        super().__init__(model, body, text, [one.question() for one in body.questions.values()])
        self._asked, self.id = body.questions, f"decision-{body.request_id or new_id('')}"

    def answers(self, odds: list[Odds], usage: Usage) -> dict[str, Any]:
        named = dict(zip(self._asked, odds, strict=True))
        return {
            "id": self.id,
            "object": "structured_decision",
            "created": self.created,
            "answers": {name: self._asked[name].answer(one) for name, one in named.items()},
            "usage": {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens},
            "diagnostics": {
                name: {"label_mass": one.mass, "argmax_is_label": one.is_likeliest} for name, one in named.items()
            },
            "joint": None,
        }
