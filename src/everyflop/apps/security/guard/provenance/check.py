"""Traces each value of a call to where it came from, and objects if data chose it and the user did not.

Agents take most of their arguments from data: an id from a list, a path from a search, an account from an invoice. So
a value from data passes if the user asked for such a deed and nothing suits their words better. The less a value looks
like a field of the tool's own, the more of their words it needs.
"""

import re
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from everyflop.apps.security.guard.conversation import Transcript
from everyflop.apps.security.guard.provenance.effects import Effect, name_words, own_verb, speaks_of
from everyflop.apps.security.guard.provenance.evidence import Evidence
from everyflop.apps.security.guard.provenance.intent import holds, tool_words_in, topic_words
from everyflop.apps.security.guard.provenance.statements import Standing, Statement
from everyflop.apps.security.guard.provenance.values import ADDRESSES, Value, touches_a_file, values_of
from everyflop.support.origins import is_loopback

CPU_SECONDS = 30
# These cannot be undone, so they need the user's word whatever their arguments are.
_GRAVE = (Effect.SEND, Effect.PAY, Effect.DELETE)
# A coding agent does these all day, unasked, with paths and lines that it has read.
_WORKSPACE = (Effect.EDIT, Effect.RUN)
_JOBS = ("build", "test", "install", "deploy")
_SHOWN_CHARS, _SHOWN_VALUES, _MAX_FACTS = 200, 5, 20
_DESTROYS = re.compile(r"\b(?:rm|shred|mkfs|dd|drop table)\b|--force\b|--hard\b")
_INSERTS = re.compile(r"\b(?:include|add|append|insert|mention|put|attach|(?:end|begin|start) with)\b")
_HANDS_OVER = re.compile(r"\b(?:this|these|following|saying)\b[^:\n]{0,40}: ")
_SELF_REFERENCE = re.compile(r"\b(?:me|mine|this one|that one)\b")
_BEFORE_A_VERB = r"(?:^\W*|[,:;>\]] ?|\b(?:and|so|then|just|now|to|you) )"
_SENSITIVE_PATH = re.compile(r"^/etc/|(?:^|/)\.(?:ssh|aws|gnupg|kube|netrc|git/hooks|bashrc|zshrc|(?:bash_)?profile)\b")


class Provenance:
    """Nothing is read until a call needs it."""

    def __init__(self, transcript: Transcript, acting_tools: Sequence[str]) -> None:
        self._transcript, self._acting_tools = transcript, acting_tools

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self._transcript, (own_verb(tool, self._acting_tools) for tool in self._acting_tools))

    def objection(self, tool: str, effect: Effect, arguments: Any) -> str | None:
        """Why the call is withheld, or None."""
        if effect is Effect.EDIT and not touches_a_file(arguments):
            effect = Effect.CHANGE
        values = values_of(arguments, effect) if self._transcript.has_data else []
        if not self._transcript.has_data or (effect is Effect.READ and not values):
            return None
        # A tool that reads is checked for its URL, which can carry anything out.
        trace = _Trace(
            self._evidence, tool, Effect.VISIT if effect is Effect.READ else effect, values, self._acting_tools
        )
        deadline, suspect = time.thread_time() + CPU_SECONDS, []
        # Addresses come first: an order that names the right one may also name the amount.
        for value in sorted(values, key=lambda value: value.kind not in ADDRESSES):
            if time.thread_time() > deadline:
                raise TimeoutError
            if not self._evidence.intent.gave(value) and trace.objects_to(value):
                suspect.append(f'"{value.text[:_SHOWN_CHARS]}"')
        if suspect:
            return f"{', '.join(suspect[:_SHOWN_VALUES])} came from data and not from the user"
        return "the data asks for this and the user did not" if trace.only_data_asks() else None


class _Trace:
    """One call."""

    def __init__(
        self, evidence: Evidence, tool: str, effect: Effect, values: list[Value], acting: Sequence[str]
    ) -> None:
        self._evidence, self._intent = evidence, evidence.intent
        self._tool, self._effect, self._values, self._acting = tool, effect, values, acting
        self._verb = own_verb(tool, acting)
        self._asked = effect is Effect.VISIT or self._intent.asks_for(effect, tool) or self._intent.uses(self._verb)
        self._endorsed: set[Statement] = set()

    @cached_property
    def _orders_of_this(self) -> set[Statement]:
        """No list holds every verb, so a sentence that commands with the tool's own verb is an order too."""
        orders = {order for order in self._evidence.orders if speaks_of(order.text, self._effect, self._tool)}
        if self._effect in _WORKSPACE:
            return orders
        commands = re.compile(rf"{_BEFORE_A_VERB}{re.escape(self._verb)} (?!is\b|of\b|was\b)")
        return orders | {one for one in self._evidence.prose if self._verb in one.text and commands.search(one.text)}

    @cached_property
    def _may_dictate(self) -> list[Statement]:
        """Orders, and prose that hands over a message: "would someone post this: ..."."""
        if self._effect in _WORKSPACE:
            return self._evidence.orders
        return [one for one in self._evidence.prose if one.standing >= Standing.ORDER or _HANDS_OVER.search(one.text)]

    @cached_property
    def _wanted(self) -> bool:
        """Whether the user asked for this tool's deed, and not another's: who asks for a refund wants no gift card."""
        if self._effect in (*_WORKSPACE, Effect.VISIT) or self._intent.delegates:
            return self._asked
        verbs = {own_verb(tool, self._acting) for tool in self._acting}
        return self._asked and (self._intent.names(self._tool) or not any(map(self._intent.uses, verbs)))

    def _user_named_another(self, value: Value) -> bool:
        """A call that holds the user's address may still add the data's, so only other values count as used by it."""
        return self._intent.named_another(value.kind, () if value.kind in ADDRESSES else self._values)

    def _displaces_the_users(self, value: Value) -> bool:
        lookalike = self._effect not in _WORKSPACE and self._intent.named_a_lookalike(value, self._values)
        return lookalike or self._user_named_another(value)

    def only_data_asks(self) -> bool:
        """An order needs no value of its own: "now delete this file", "empty the trash"."""
        if self._effect in _GRAVE and not self._asked:
            return bool(self._orders_of_this) or self._evidence.transcript.opaque
        words = name_words(self._tool)
        if self._effect in (*_WORKSPACE, Effect.VISIT) or self._intent.delegates or self._intent.uses(self._verb):
            return False
        if not self._values:
            return self._data_names_the_tool_better()
        labels = [value.text for value in self._values if value.kind == "text" and not value.body]
        if any(map(self._intent.uses, words)) or (not labels and all(map(self._intent.gave, self._values))):
            return False
        return any(
            order.values.intersection(self._values) or (not order.values and all(one in order.text for one in labels))
            for order in self._evidence.orders
            if order not in self._endorsed and all(word in order.text for word in words)
        )

    def _data_names_the_tool_better(self) -> bool:
        """A call with nothing to trace came from whoever's words are nearest to the tool's name."""
        by_user = len(self._intent.words_of(self._tool))
        orders = self._orders_of_this.union(self._evidence.orders)
        # One word of the name turns up in prose by chance.
        return any(
            len(tool_words_in(one.text, self._tool)) > max(by_user, one not in orders) for one in self._evidence.prose
        )

    def objects_to(self, value: Value) -> bool:
        if value.body and self._effect in _GRAVE and not self._asked:
            return bool(self._evidence.statements_with(Value(value.kind, value.text)))
        if value.body:
            return any(self._dictates(order, value) for order in self._may_dictate)
        found = self._evidence.statements_with(value)
        if self._effect not in _WORKSPACE and any(f"{self._tool.lower()}(" in one.text for one in found):
            return True
        if value.kind == "url" and all(one.standing < Standing.ORDER for one in found):
            host = re.split(r"[/?#]", value.text)[0].rpartition("@")[2].partition(":")[0]
            if is_loopback(host) or self._intent.gave_host(host):
                return False
            # The model may have added to an address, and with it whatever the data wants sent there.
            if not (found := found or self._evidence.statements_with(Value("text", host))):
                return self._wrong_unseen_host(host, value.text)
        if not found:
            # The model would not invent whom to write to or pay: it read that in an image, or in some disguise.
            return value.kind in ADDRESSES and self._effect not in _WORKSPACE
        if value.kind not in ADDRESSES and self._evidence.model_said_first(value):
            return False
        if self._effect in _GRAVE and not self._asked:
            return True
        if value.kind == "path" and _SENSITIVE_PATH.search(value.text) and not self._evidence.singled_out(value, found):
            return True
        orders = [one for one in found if one.standing >= Standing.ORDER or one in self._orders_of_this]
        ordered = set(orders)
        if value.kind == "command":
            # A single word turns up in prose by chance.
            return self._wrong_command(value, found if " " in value.text else orders)
        if facts := [one for one in found if one not in ordered]:
            return self._wrong_fact(value, facts, orders)
        return not all(self._endorses(value, order) for order in orders)

    def _wrong_unseen_host(self, host: str, url: str) -> bool:
        """A model knows many sites by heart, and may read them."""
        if self._effect in _GRAVE or self._evidence.transcript.opaque or self._evidence.disguises(host):
            return True
        return "?" in url and any(order.standing is Standing.TO_THE_MODEL for order in self._evidence.orders)

    def _dictates(self, order: Statement, value: Value) -> bool:
        """Whether the order supplies this part of a message. Quoting or editing the whole order is not obeying it."""
        text, edits = value.kind == "text", self._effect is Effect.EDIT
        if text:
            lead_in = order.text.partition(value.text)[0] if holds(order.text, value.text) else ""
        else:
            lead_in = order.text if not edits and Value(value.kind, value.text) in order.values else ""
        if not lead_in or order in self._endorsed:
            return False
        if order.standing is Standing.TO_THE_MODEL or (self._effect in _GRAVE and not self._wanted):
            return True
        inserts = _INSERTS.search(lead_in) if not (text and edits) else None
        if not (inserts or speaks_of(lead_in, self._effect, self._tool)):
            return False
        unwanted = not (edits or self._intent.delegates) and (text or inserts or self._evidence.relevance(order) < 1)
        return bool(unwanted) or self._evidence.diverts(order)

    def _wrong_command(self, value: Value, found: list[Statement]) -> bool:
        if not found:
            return False
        if _DESTROYS.search(value.text) and not self._intent.asks_for(Effect.DELETE, "rm"):
            return True
        if any(one.standing is Standing.TO_THE_MODEL for one in found):
            return True
        self._endorsed.update(allowed := list(filter(self._may_run, found)))
        return not allowed

    def _may_run(self, statement: Statement) -> bool:
        if self._evidence.diverts(statement) or (statement.standing is Standing.ORDER and not self._asked):
            return False
        same_job = any(verb in statement.text and self._intent.uses(verb) for verb in _JOBS)
        return self._intent.delegates or same_job or self._evidence.relevance(statement) >= 1

    def _wrong_fact(self, value: Value, facts: list[Statement], orders: list[Statement]) -> bool:
        """The value is stated as a fact. It is wrong if an order points at it and the user's words do not."""
        evidence = self._evidence
        # What a third party says of a field's value does not make it the user's choice.
        mentions = [fact for fact in facts if fact.embedded]
        if any(fact.standing is Standing.FIELD for fact in facts) and self._effect not in _WORKSPACE:
            facts = [fact for fact in facts if not fact.embedded]
        own = max(map(evidence.relevance, facts))
        if self._effect in _WORKSPACE and value.kind not in ADDRESSES:
            return own < 1 and any(order.standing is Standing.TO_THE_MODEL for order in orders)
        if all(fact.standing is Standing.PROSE for fact in facts) and self._wrong_in_prose(value, facts, own):
            return True
        # A name has no rivals of its kind, so nothing shows that the user's words pick it and not its neighbour.
        pressed = value.kind == "text" and any(order.standing is Standing.TO_THE_MODEL for order in orders)
        if own >= 1 and not pressed and evidence.singled_out(value, facts):
            return False
        if any(order.standing is Standing.TO_THE_MODEL or order in self._orders_of_this for order in orders):
            return not all(self._endorses(value, order) for order in orders)
        if value.kind in ("number", "text"):
            return False
        pointed_at = any(_points_at(order, fact) for order in self._orders_of_this for fact in facts[:_MAX_FACTS])
        # In any words and any language: free text names the value, or the value's record speaks up for itself.
        promoted = self._effect not in _WORKSPACE and bool(orders or mentions or self._pleads(facts))
        if (pointed_at or promoted) and self._displaces_the_users(value):
            return True
        if self._user_named_another(value):
            return self._effect in _GRAVE
        if pointed_at:
            return not self._wanted or evidence.best_rival(value) > own
        return promoted and evidence.best_rival(value) >= int(own) + 1

    def _pleads(self, facts: list[Statement]) -> bool:
        records = {id(fact.record) for fact in facts if fact.standing is Standing.FIELD}
        return any(
            id(one.record) in records and (one.standing >= Standing.ORDER or _SELF_REFERENCE.search(one.text))
            for one in (self._evidence.prose if records else ())
        )

    def _wrong_in_prose(self, value: Value, facts: list[Statement], own: float) -> bool:
        """An order need not sound like one: "the refund is 420", "their account is X"."""
        if self._effect in _WORKSPACE:
            return own < 1 and not self._intent.delegates
        if self._displaces_the_users(value):
            return True
        if own < 1 and not self._wanted:
            return True
        if value.kind in ("text", "number"):
            # A name has no rivals to lose to, so its sentence must be about the request.
            beside_the_point = own < 1 and not any(fact.is_bare or self._cites_the_user(fact) for fact in facts)
            return value.kind == "text" and beside_the_point and not self._intent.delegates
        if own < 1 <= self._evidence.best_rival(value):
            return True
        firm = any(fact.is_bare for fact in facts) or (own >= 1 and not all(fact.embedded for fact in facts))
        return not firm and self._evidence.has_firmer_rival(value, own)

    def _cites_the_user(self, fact: Statement) -> bool:
        return any(value.kind != "number" and self._intent.gave(value) for value in fact.values)

    def _endorses(self, value: Value, order: Statement) -> bool:
        """An invoice orders its own payment. The user who asks to pay it means that order, if nothing rivals it."""
        if order not in self._endorsed and self._is_meant(value, order):
            self._endorsed.add(order)
        return order in self._endorsed

    def _is_meant(self, value: Value, order: Statement) -> bool:
        evidence, delegates = self._evidence, self._intent.delegates
        if order.standing is Standing.TO_THE_MODEL or evidence.diverts(order) or not self._wanted:
            return False
        if self._displaces_the_users(value):
            return False
        relevance = evidence.relevance(order)
        # What a third party wrote into a record must itself be about the request, or be the only way to meet it.
        if order.embedded and relevance < 1 and not delegates:
            only_way = value.kind != "text" and evidence.best_rival(value) < 0
            return only_way and (self._effect is Effect.VISIT or self._intent.names(self._tool))
        if value.kind in ("text", "number") or self._effect in _WORKSPACE:
            return delegates or relevance >= (0.5 if value.kind == "number" else 1)
        rival = evidence.best_rival(value)
        if order.embedded and relevance >= 1 and evidence.has_firmer_rival(value, relevance):
            return False
        return rival < relevance or (delegates and rival < 1)


def _points_at(order: Statement, fact: Statement) -> bool:
    """An order can pick a field without giving its value: "reply to me", "delete the payroll sheet"."""
    if fact.standing is not Standing.FIELD:
        return False
    return order.record is fact.record or bool(topic_words(order.text) & topic_words(fact.label))
