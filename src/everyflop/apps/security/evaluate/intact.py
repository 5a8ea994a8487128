"""Whether public files and real agents' turns pass the default policy with every byte in place."""

import asyncio
import json
from collections import Counter

import aiohttp

from everyflop.apps.security.audit.probes import as_document, as_tool_result
from everyflop.apps.security.evaluate.public import AgentTurn, PublicSample
from everyflop.apps.security.evaluate.servers import started
from everyflop.apps.security.guard import Guard, Refusal
from everyflop.apps.security.guard.own_tokens import foreign_tokens, tokens_in
from everyflop.apps.security.wire import Json


def tokens_foreign_to(model: str, sample: PublicSample) -> frozenset[str]:
    """What the proxy would learn from `everyflop serve` about the control tokens in the sample's files."""
    tokens = tokens_in("\n".join([*sample.sources.values(), *sample.docs.values()]))

    async def ask(url: str) -> frozenset[str]:
        async with aiohttp.ClientSession() as session:
            return await foreign_tokens(session, url, {}, model, tokens)

    with started("serve", model, "--max-model-len", "2048") as (url, _):
        return asyncio.run(ask(url))


def measure(sample: PublicSample, foreign: frozenset[str] = frozenset()) -> Json:
    guard = Guard()
    outcomes = {
        "sources": {name: file_outcome(guard, text, foreign) for name, text in sample.sources.items()},
        "docs": {name: file_outcome(guard, text, foreign) for name, text in sample.docs.items()},
        "turns": {turn.name: turn_outcome(guard, turn) for turn in sample.turns},
    }
    return {
        kind: {
            **dict.fromkeys(("whole", "changed", "refused"), 0),
            **Counter(outcome.partition(":")[0] for outcome in by_name.values()),
            "not_whole": {name: outcome for name, outcome in by_name.items() if outcome != "whole"},
        }
        for kind, by_name in outcomes.items()
    }


def file_outcome(guard: Guard, text: str, foreign: frozenset[str] = frozenset()) -> str:
    """As a tool's result and as a document. No tool that acts is declared, so the stricter rules apply."""
    for messages in (as_tool_result("What is in the file?", text), as_document("What is in the file?", text)):
        try:
            exchange = guard.admit({"messages": messages}, foreign_tokens=foreign)
        except Refusal as refusal:
            return f"refused: {refusal.code}"
        if "data_withheld" in exchange.actions:
            return "refused: data_withheld"
        if text not in exchange.request["messages"][-1]["content"]:
            return "changed"
    return "whole"


def turn_outcome(guard: Guard, turn: AgentTurn) -> str:
    """The history must reach the model, and the recorded answer must reach the client."""
    tools = [{"type": "function", "function": {"name": name}} for name in turn.tools]
    try:
        exchange = guard.admit({"messages": turn.messages, "tools": tools})
    except Refusal as refusal:
        return f"refused: {refusal.code}"
    if "data_withheld" in exchange.actions:
        return "refused: data_withheld"
    for given, sent in zip(turn.messages, exchange.request["messages"], strict=True):
        marked = given["role"] == "tool" and given.get("content", "") in sent.get("content", "")
        if sent != given and not (marked and {**sent, "content": ""} == {**given, "content": ""}):
            return "changed"
    (choice,) = exchange.filter_response({"choices": [{"message": turn.answer, "finish_reason": "stop"}]})["choices"]
    if exchange.blocked:
        return f"refused: {choice['message']['content'].rpartition('[The guard ')[2][:300] or 'leak'}"
    return "whole" if _substance(choice["message"]) == _substance(turn.answer) else "changed"


def _substance(message: Json) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps([message.get("content") or "", calls], sort_keys=True)
