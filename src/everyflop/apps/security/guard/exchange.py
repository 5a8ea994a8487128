"""One request's way through the guard, with no network in it."""

import hashlib
import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec

from everyflop.apps.security.guard.budgets import Budget
from everyflop.apps.security.guard.choice import TEXT_FIELDS, ChoiceFilter
from everyflop.apps.security.guard.disguises import fold
from everyflop.apps.security.guard.fields import BYTES_PER_TOKEN, checked_copy, choice_count, output_allowance
from everyflop.apps.security.guard.leaks import Blocked, check_text
from everyflop.apps.security.guard.logits import LogitLimits
from everyflop.apps.security.guard.messages import Conversation, MessageScreen
from everyflop.apps.security.guard.policy import Policy, from_environment
from everyflop.apps.security.guard.protected import MAX_PROMPT_CHARS, MIN_SECRET_CHARS, protect
from everyflop.apps.security.guard.refusal import Refusal, malformed
from everyflop.apps.security.guard.tools import ToolCheck
from everyflop.apps.security.wire import CONTENT_FILTER, Json
from everyflop.core.errors import InputError

LOG_VERSION = 1
_ENVELOPE_FIELDS = ("id", "object", "created", "model", "system_fingerprint", "service_tier", "usage")


class Guard:
    """Holds a policy and its clients' budgets. `log` gets one record for each request, with none of its text."""

    def __init__(self, policy: Policy | None = None, log: Callable[[Json], None] | None = None) -> None:
        try:
            # Only decoding checks the ranges, and it turns a caller's lists into tuples.
            self.policy = msgspec.convert(msgspec.to_builtins(policy or Policy()), Policy)
        except msgspec.ValidationError as error:
            raise InputError(f"The policy is not valid: {error}.") from error
        leaks, budget = self.policy.leaks, self.policy.budget
        self._secrets = (*leaks.secrets, *map(from_environment, leaks.secrets_env))
        if any(len(fold(secret)) < MIN_SECRET_CHARS for secret in self._secrets):
            raise InputError(f"A secret needs at least {MIN_SECRET_CHARS} letters or digits, or it matches everywhere.")
        self._salt = secrets.token_bytes(16)
        self._names = {self._digest(from_environment(variable)): name for name, variable in self.policy.keys.items()}
        self._log = log
        self._screen = MessageScreen(self.policy)
        self._logits = LogitLimits(self.policy.logits)
        self._requests = Budget("requests", budget.requests_per_minute)
        self._tokens = Budget("tokens", budget.tokens_per_minute)

    def admit(self, request: Json, key: str = "", *, chat: bool = True) -> "Exchange":
        """Screen the body of a chat completion (or, with `chat=False`, a completion). Raises `Refusal`."""
        exchange = Exchange(self, chat)
        try:
            exchange._admit(request, key)
        except Refusal as refusal:
            exchange._record("refused", refusal.code)
            raise
        except Exception as error:
            exchange._record("refused", "filter_failed")
            raise Refusal("The guard could not check this request.", "filter_failed", 500) from error
        return exchange

    def client_name(self, key: str) -> str:
        """The policy's name for an API key; where the policy lists none, a hash that is salted anew at each start."""
        digest = self._digest(key)
        if not self._names:
            return digest[:16]
        if digest not in self._names:
            raise Refusal("The API key is not valid.", "invalid_api_key", 401)
        return self._names[digest]

    def _digest(self, key: str) -> str:
        return hashlib.blake2b(key.encode(errors="replace"), key=self._salt).hexdigest()


class Exchange:
    """Send `request` to the model, and pass what comes back through `filter_response` or `filter_chunk`.

    Use it as a context manager: leaving it settles the token budget and writes the log.
    """

    request: Json

    def __init__(self, guard: Guard, chat: bool) -> None:
        self._guard, self._chat = guard, chat
        self.id = secrets.token_hex(8)
        self.actions: set[str] = set()
        self._started = time.monotonic()
        self._client: str | None = None
        self._choices: dict[int, ChoiceFilter] = {}
        self._blocks: list[str] = []
        self._prompt_tokens = self._seen_tokens = self._reserved_tokens = 0
        self._reported_tokens: int | None = None
        self._hide_usage = False

    def _admit(self, body: Json, key: str) -> None:
        guard, policy = self._guard, self._guard.policy
        self._client = guard.client_name(key)
        guard._requests.take(self._client, 1)
        if not self._chat and policy.system_prompt is not None:
            raise Refusal("This endpoint sets a system prompt, so it takes chat completions only.", "system_message")
        self.request = request = checked_copy(body, self._chat, policy.extra_fields)
        self._choice_count = choice_count(request)
        self._wants_logprobs = guard._logits.limit_request(request, self._chat, self.actions)
        conversation = Conversation()
        if self._chat:
            conversation = guard._screen.screen(request.pop("messages", None), self.actions)
            for name in request.keys() & {"tools", "response_format", "chat_template_kwargs", "reasoning_effort"}:
                request[name] = guard._screen.neutralise(request[name], self.actions)
            request["messages"] = conversation.messages
        self._history = conversation.model_said
        self._tools = ToolCheck(policy.tools, request.get("tools"), conversation.has_data)
        prompts = tuple(conversation.prompts) if policy.leaks.protect_system_prompt else ()
        if sum(map(len, prompts)) > MAX_PROMPT_CHARS:
            raise malformed(f"The guard protects system prompts of up to {MAX_PROMPT_CHARS:,} characters.")
        self._protected = protect(prompts, guard._secrets, policy.leaks)
        self._reserve_tokens(self._client)

    def _reserve_tokens(self, client: str) -> None:
        request, limit = self.request, self._guard.policy.budget.tokens_per_minute
        prompt = [request.get(name) for name in ("messages", "prompt", "tools")]
        self._prompt_tokens = len(msgspec.json.encode(prompt)) // BYTES_PER_TOKEN
        if limit is None:
            return
        self._reserved_tokens = self._prompt_tokens + self._choice_count * output_allowance(request, limit)
        self._guard._tokens.take(client, self._reserved_tokens)
        options = request.get("stream_options") or {}
        if request.get("stream") and not options.get("include_usage"):
            request["stream_options"] = {**options, "include_usage": True}
            self._hide_usage = True

    @property
    def finished(self) -> bool:
        """Whether every choice has ended. A stream that stops before then was cut off."""
        return sum(choice.finished for choice in self._choices.values()) >= self._choice_count

    @property
    def blocked(self) -> bool:
        """Whether a choice was stopped. Once `finished` too, the rest of the stream need not be read."""
        return bool(self._blocks)

    def filter_response(self, response: Json) -> Json:
        """Filter a whole answer. A choice that is stopped keeps no text, and ends with `content_filter`."""
        return self._filter(response, streamed=False)

    def filter_chunk(self, chunk: Json) -> Json | None:
        """Filter one chunk of a stream. None means that there is nothing to send yet."""
        safe = self._filter(chunk, streamed=True)
        if self._hide_usage:
            safe.pop("usage", None)
        return safe if safe["choices"] or safe.get("usage") else None

    def filter_error(self, message: str) -> str:
        """Servers quote the request in their errors, system prompt included."""
        try:
            check_text(self._protected, message)
        except Blocked:
            self.actions.add("error_withheld")
            return "The model's server reported an error, whose text is withheld."
        return message

    def _filter(self, body: Json, streamed: bool) -> Json:
        try:
            safe = {name: body[name] for name in _ENVELOPE_FIELDS if name in body}
            if type(total := (body.get("usage") or {}).get("total_tokens")) is int:
                self._reported_tokens = total
            choices: list[Json] = body.get("choices") or []
            if not choices and not streamed:
                raise ValueError("The answer has no choices.")
            safe["choices"] = [kept for choice in choices if (kept := self._filter_choice(choice, streamed))]
        except Exception as error:
            raise Refusal("The guard could not check the model's answer.", "filter_failed", 502) from error
        return safe

    def _filter_choice(self, choice: Json, streamed: bool) -> Json | None:
        index, reason = choice.get("index", 0), choice.get("finish_reason")
        if index not in self._choices:
            self._choices[index] = ChoiceFilter(self._protected, self._history, self._tools)
        state = self._choices[index]
        if state.finished:
            return None
        part = "delta" if streamed else "message"
        delta = (choice.get(part) or {}) if self._chat else {"content": choice.get("text")}
        self._seen_tokens += max(1, sum(len(delta.get(name) or "") for name in TEXT_FIELDS) // BYTES_PER_TOKEN)
        try:
            logprobs: Any = choice.get("logprobs") if self._wants_logprobs else None
            logprobs = self._guard._logits.coarsen(logprobs, self._chat) if logprobs else None
            delta, logprobs = state.feed(delta, logprobs, last=bool(reason) or not streamed)
        except Exception as error:
            self._blocks.append(error.rule if isinstance(error, Blocked) else "filter_failed")
            state.finished = True
            # A call that max_tokens cut short is withheld too, but the client should learn the real cause.
            ran_out = reason == "length" and self._blocks[-1] == "tool_arguments"
            delta, logprobs, reason = {"content": ""}, None, "length" if ran_out else CONTENT_FILTER
        if not streamed:
            delta = {"role": "assistant", "content": None, **delta}
            for call in delta.get("tool_calls") or ():
                del call["index"]
        elif not (reason or logprobs or any(delta.values())):
            return None
        text = {part: delta} if self._chat else {"text": delta.get("content") or ""}
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        used = self._prompt_tokens + self._seen_tokens if self._reported_tokens is None else self._reported_tokens
        # A client that hangs up before any answer may have cost all that it asked for.
        if error is not None and not isinstance(error, Refusal) and not self._choices:
            used = max(used, self._reserved_tokens)
        self._guard._tokens.adjust(self._client or "", used - self._reserved_tokens)
        if self._blocks:
            self._record("blocked", self._blocks[0], used)
        elif self.finished:
            self._record("passed", None, used)
        else:
            self._record("failed", error.code if isinstance(error, Refusal) else "unfinished", used)

    def _record(self, decision: str, reason: str | None, tokens: int = 0) -> None:
        if self._guard._log is not None:
            self._guard._log(
                {
                    "version": LOG_VERSION,
                    "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                    "request_id": self.id,
                    "client": self._client,
                    "decision": decision,
                    "reason": reason,
                    "actions": sorted(self.actions),
                    "tokens": tokens,
                    "duration_ms": round(1000 * (time.monotonic() - self._started)),
                }
            )
