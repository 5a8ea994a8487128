"""A chat's history. When it outgrows the context, the oldest turns are dropped."""

import logging
from collections.abc import Callable

from everyflop.core.outputs import CompletionOutput
from everyflop.core.sampling import SamplingParams
from everyflop.engine.llm import LLM

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, llm: LLM, params: SamplingParams, system: str | None = None) -> None:
        self._llm, self._params = llm, params
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns = []

    def say(self, text: str, on_text: Callable[[str], object]) -> CompletionOutput:
        """A turn that fails or is interrupted leaves the history as it was."""
        context = self._llm.engine.info.max_model_len
        room = context - min(self._params.max_tokens or context, context // 4)
        turns = [*self._turns, {"role": "user", "content": text}]
        while len(token_ids := self._llm.get_tokenizer().encode_chat(self._opening + turns)) > room and len(turns) > 1:
            turns = turns[2:]
        if len(turns) <= len(self._turns):
            log.warning("The context is full, so the oldest turns are left out.")
        answer = self._llm.stream({"prompt_token_ids": token_ids}, self._params, on_text)
        self._turns = [*turns, {"role": "assistant", "content": answer.text}]
        return answer
