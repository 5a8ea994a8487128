"""One request's way through the guard, with no network in it."""

import hashlib
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec

from everyflop.apps.security.credentials import MIN_CHARS
from everyflop.apps.security.guard.admission import admit
from everyflop.apps.security.guard.budgets import Budget
from everyflop.apps.security.guard.checks import WITHHELD_ERROR
from everyflop.apps.security.guard.disguises import fold
from everyflop.apps.security.guard.fields import choice_count, output_allowance, prompt_estimate
from everyflop.apps.security.guard.logits import LogitLimits
from everyflop.apps.security.guard.policy import Policy, from_environment
from everyflop.apps.security.guard.protocols.base import Protocol, upstream_error
from everyflop.apps.security.guard.protocols.chat import CHAT, COMPLETIONS
from everyflop.apps.security.guard.protocols.messages import COUNT_TOKENS, MESSAGES
from everyflop.apps.security.guard.protocols.responses import RESPONSES
from everyflop.apps.security.guard.refusal import Refusal
from everyflop.apps.security.wire import Json
from everyflop.core.errors import InputError

LOG_VERSION = 1
PROTOCOLS = {protocol.route: protocol for protocol in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, COUNT_TOKENS)}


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
        if any(len(fold(secret)) < MIN_CHARS for secret in self._secrets):
            raise InputError(f"A secret needs at least {MIN_CHARS} letters or digits, or it matches everywhere.")
        self._salt = secrets.token_bytes(16)
        self._names = {self._digest(from_environment(variable)): name for name, variable in self.policy.keys.items()}
        self._log = log
        self._logits = LogitLimits(self.policy.logits)
        self._requests = Budget("requests", budget.requests_per_minute)
        self._tokens = Budget("tokens", budget.tokens_per_minute)

    def admit(
        self,
        request: Json,
        key: str = "",
        *,
        chat: bool = True,
        route: str | None = None,
        foreign_tokens: Collection[str] = (),
    ) -> "Exchange":
        """Screen the body of a chat completion, of a completion (`chat=False`), or of any `route`. Raises `Refusal`."""
        if route is not None and route not in PROTOCOLS:
            raise InputError(f"The route must be one of {', '.join(PROTOCOLS)}, not {route!r}.")
        exchange = Exchange(self, PROTOCOLS[route] if route else CHAT if chat else COMPLETIONS)
        try:
            exchange._admit(request, key, foreign_tokens)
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
    """Send `request` to the model, and pass what comes back through `filter_response` or `filter_event`.

    Use it as a context manager: leaving it settles the token budget and writes the log.
    """

    request: Json

    def __init__(self, guard: Guard, protocol: Protocol) -> None:
        self._guard, self._protocol = guard, protocol
        self.id = secrets.token_hex(8)
        self.actions: set[str] = set()
        self._started = time.monotonic()
        self._client: str | None = None
        self._prompt_tokens = self._reserved_tokens = 0
        self._hide_usage = False

    def _admit(self, body: Json, key: str, foreign_tokens: Collection[str]) -> None:
        guard = self._guard
        self._client = guard.client_name(key)
        # Anyone can make up a key, so those that the policy does not list share one budget.
        self._account = self._client if guard.policy.keys else ""
        guard._requests.take(self._account, 1)
        admitted = admit(body, self._protocol, guard.policy, guard._secrets, self.actions, foreign_tokens)
        self.request, self._checks = admitted.request, admitted.checks
        wants_logprobs = guard._logits.limit_request(self.request, self._protocol is not COMPLETIONS, self.actions)
        if wants_logprobs and self._checks.holds_secrets:
            self.actions.add("logprob_alternatives_withheld")
        self._answer = self._protocol.answer(self.request, self._checks, guard._logits if wants_logprobs else None)
        self._reserve_tokens()

    def _reserve_tokens(self) -> None:
        request, limit = self.request, self._guard.policy.budget.tokens_per_minute
        self._prompt_tokens = prompt_estimate(request)
        if limit is None:
            return
        self._reserved_tokens = self._prompt_tokens + choice_count(request) * output_allowance(request, limit)
        self._guard._tokens.take(self._account, self._reserved_tokens)
        options = request.get("stream_options") or {}
        if self._protocol in (CHAT, COMPLETIONS) and request.get("stream") and not options.get("include_usage"):
            request["stream_options"] = {**options, "include_usage": True}
            self._hide_usage = True

    @property
    def finished(self) -> bool:
        """Whether every choice has ended. A stream that stops before then was cut off."""
        return self._answer.finished

    @property
    def blocked(self) -> bool:
        """Whether a choice or a call was stopped. Once `finished` too, the rest of the stream need not be read."""
        return bool(self._checks.blocks)

    def filter_response(self, response: Json) -> Json:
        """Filter a whole answer. One that leaks keeps no text."""
        with _failing_closed():
            return self._answer.whole(response)

    def filter_event(self, event: Json) -> list[Json]:
        """Filter one event of a stream, and return those that can be sent now."""
        with _failing_closed():
            events = self._answer.event(event)
        if self._hide_usage:
            return [{name: value for name, value in one.items() if name != "usage"} for one in events if one["choices"]]
        return events

    def filter_chunk(self, chunk: Json) -> Json | None:
        """`filter_event` for completions, where a chunk gives at most one."""
        return next(iter(self.filter_event(chunk)), None)

    def filter_error(self, message: str) -> str:
        """Servers quote the request in their errors, system prompt included."""
        if (safe := self._checks.error_text(message)) == WITHHELD_ERROR:
            self.actions.add("error_withheld")
        return safe

    def refusal_for(self, error_body: Json, status: int) -> Refusal:
        """The server's error, as the client may see it."""
        return upstream_error(error_body, self._checks, status)

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        answer = self._answer
        used = self._prompt_tokens + answer.seen_tokens if answer.reported_tokens is None else answer.reported_tokens
        # A client that hangs up before any answer may have cost all that it asked for.
        if error is not None and not isinstance(error, Refusal) and not answer.seen_tokens:
            used = max(used, self._reserved_tokens)
        self._guard._tokens.adjust(self._account, used - self._reserved_tokens)
        if str(error) == WITHHELD_ERROR:
            self.actions.add("error_withheld")
        if self.blocked:
            self._record("blocked", self._checks.blocks[0], used)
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


@contextmanager
def _failing_closed() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal("The guard could not check the model's answer.", "filter_failed", 502) from error
