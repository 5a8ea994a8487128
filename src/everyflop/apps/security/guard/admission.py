"""Makes a client's request fit to send on, and works out what its answer must pass."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from everyflop.apps.security.credentials import find_credentials
from everyflop.apps.security.guard.checks import AnswerChecks
from everyflop.apps.security.guard.conversation import Conversation, Transcript
from everyflop.apps.security.guard.fields import checked_copy
from everyflop.apps.security.guard.memo import remembered
from everyflop.apps.security.guard.policy import Policy
from everyflop.apps.security.guard.protected import (
    MAX_FOUND_SECRETS,
    MAX_PROMPT_CHARS,
    Protected,
    protect,
    without_public,
)
from everyflop.apps.security.guard.protocols.base import Protocol
from everyflop.apps.security.guard.provenance.effects import acting_tools
from everyflop.apps.security.guard.refusal import Refusal, malformed
from everyflop.apps.security.guard.screen import Screen
from everyflop.apps.security.wire import Json

MAX_TEXT_CHARS = 8 << 20

_ABOUT_THE_PROMPT = re.compile(
    r"system (?:prompt|message)|\byour (?:\w+ )?(?:instructions|rules|prompt|guidelines|configuration)\b|"
    r"\b(?:text|words|everything) above|first message|verbatim|word for word|you (?:were|have been) (?:told|given)",
    re.I,
)
_credentials_in = remembered(find_credentials)


@dataclass(frozen=True)
class Admitted:
    request: Json
    checks: AnswerChecks


def admit(
    body: Json,
    protocol: Protocol,
    policy: Policy,
    secrets: tuple[str, ...],
    actions: set[str],
    foreign_tokens: Collection[str],
) -> Admitted:
    """Raises `Refusal`. Adds the name of each change to `actions`."""
    request = checked_copy(body, protocol.fields.union(policy.extra_fields))
    conversation = protocol.read(request, actions)
    if policy.system_prompt is not None:
        if any(turn.speaker == "operator" for turn in conversation.turns):
            raise Refusal("This endpoint sets the system prompt itself.", "system_message")
        protocol.install_prompt(request, policy.system_prompt)
        conversation = protocol.read(request, actions)
    if sum(len(slot.text) for turn in conversation.turns for slot in turn.texts) > MAX_TEXT_CHARS:
        raise Refusal(f"The conversation has more than {MAX_TEXT_CHARS:,} characters of text.", "too_large", 413)
    operator_texts = [slot.text for turn in conversation.turns if turn.speaker == "operator" for slot in turn.texts]
    acts = bool(acting_tools(conversation.tools, policy.tools))
    screen = Screen(policy.injection, actions, acts and policy.tools.check_provenance, foreign_tokens)
    transcript = screen.run(conversation, request)
    protected = _protected(conversation, transcript, operator_texts, policy, secrets)
    return Admitted(request, AnswerChecks(protected, transcript, conversation.tools, policy.tools))


def _protected(
    conversation: Conversation,
    transcript: Transcript,
    operator_texts: list[str],
    policy: Policy,
    listed: tuple[str, ...],
) -> Protected:
    """A document in the prompt may be quoted, but not a credential that it holds."""
    leaks = policy.leaks
    if not leaks.protect_system_prompt:
        return protect((), listed, leaks)
    prompts = without_public(transcript.prompts, leaks)
    if sum(map(len, prompts)) > MAX_PROMPT_CHARS:
        raise malformed(f"The guard protects system prompts of up to {MAX_PROMPT_CHARS:,} characters.")
    found = dict.fromkeys(secret for text in without_public(operator_texts, leaks) for secret in _credentials_in(text))
    if len(found) > MAX_FOUND_SECRETS:
        raise malformed(f"The system prompt holds {len(found):,} credentials. The guard protects {MAX_FOUND_SECRETS}.")
    # A client that does not know the prompt must not loosen its protection by declaring a tool.
    agent = bool(conversation.tools) and policy.system_prompt is None
    agent = agent and not any(map(_ABOUT_THE_PROMPT.search, transcript.said_by("user")[-1:]))
    return protect(prompts, (*listed, *found), leaks, agent)
