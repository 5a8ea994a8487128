"""With a strict tool the model stays free, and whatever comes back as a call to that tool fits its schema."""

import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers

from everyflop.frontend import formats
from everyflop.frontend.chat_format import ChatFormat, Conversation
from everyflop.frontend.parsers.pieces import merge_pieces
from everyflop.frontend.templates.call_text import written_calls
from everyflop.frontend.tokenizer import Tokenizer
from everyflop.frontend.tools import Tools, function_definition
from everyflop.sampling.grammar import GrammarMasks
from tests.tiny import CHAT_TEMPLATE, save_tiny_tokenizer

DAYS = {"properties": {"days": {"enum": [1, 2]}}, "required": ["days"], "additionalProperties": False}
TOOLS = [function_definition("held", None, DAYS, strict=True), function_definition("free", None, DAYS)]
PARSERS = sorted({one.name for one in formats.TOOL_FORMATS.values()})


class Model:
    def __init__(self, folder, parser):
        self.format = formats.TOOL_FORMATS[parser]
        path = str(save_tiny_tokenizer(folder, CHAT_TEMPLATE + "{# <think> #}") / "tokenizer.json")
        backend = tokenizers.Tokenizer.from_file(path)
        # Mistral's newer notation is another, in which nothing here is written.
        markers = [one for one in self.format.markers if one[0] in "<[" and "\n" not in one and one != formats.ARGS]
        backend.add_special_tokens([one for one in markers if backend.token_to_id(one) is None])
        backend.save(path)
        self.tokenizer = Tokenizer.from_folder(folder)
        self.chat_format = ChatFormat(self.tokenizer, parser)
        self.masks = GrammarMasks(folder, len(self.tokenizer), [self.tokenizer.eos_token_id])

    def call(self, name, **arguments):
        text = written_calls([{"name": name, "arguments": arguments}], self.format)
        return text.removeprefix("<|start|>assistant").removesuffix("<|call|>")

    def text(self, text):
        return f"<|channel|>final<|message|>{text}" if self.format is formats.HARMONY else text

    def write(self, text, rng=None, **options):
        """The pieces of `text`, or None if the grammar forbids it. With `rng`, it goes on from there at random."""
        conversation = Conversation(messages=[], tools=Tools(TOOLS, **options))
        reading = self.chat_format.reading(conversation, "", None)
        self.masks.start(0, reading.grammar)
        end, ids = self.tokenizer.eos_token_id, []
        wanted = [*self.tokenizer.encode(text), end]
        while end not in ids:
            allowed = np.flatnonzero(np.unpackbits(self.masks.fill([0]).view(np.uint8), bitorder="little"))
            if not (wanted and wanted[0] in allowed):
                if rng is None or len(ids) > 300:
                    return None
                wanted = [end if end in allowed else int(rng.choice(allowed))]
            ids.append(wanted.pop(0))
            assert self.masks.accept(0, ids[-1]) is None
        parser = reading.new_parser()
        return merge_pieces(parser.push(self.tokenizer.decode(ids[:-1], False)) + parser.finish())


@pytest.fixture(scope="module", params=PARSERS)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp(request.param), request.param)


def test_text_and_other_tools_stay_free_and_a_strict_tool_is_held(model):
    assert model.write(model.text("No {call}\n[needed].")) == [("text", "No {call}\n[needed].")]
    assert model.write(model.call("held", days=2)) == [("call", "held"), ("arguments", '{"days": 2}')]
    assert model.write(model.call("free", b="c d")) == [("call", "free"), ("arguments", '{"b": "c d"}')]
    assert model.write(model.call("held", days=3)) is None
    # Where only a tool's name marks a call, any other name begins a text.
    assert model.write(model.call("other")) == ([("text", "other\n{}")] if model.format is formats.GLM4 else None)
    assert model.write(model.call("free", b="c d"), strict_level="parameter") is None


@pytest.mark.parametrize("model", ["hermes", "qwen3_xml"], indirect=True)
def test_reasoning_may_mention_a_marker_and_may_end_in_a_call(model):
    made = [("call", "held"), ("arguments", '{"days": 1}')]
    thought, call = "Use <tool_call> tags.", model.call("held", days=1)
    answer = model.write(f"<think>{thought}</think>\n\nOne moment.\n{call}\n{call}")
    assert answer == [("reasoning", thought), ("text", "One moment."), *made, *made]
    assert model.write(f"<think>Now.{call}") == [("reasoning", "Now."), *made]


@pytest.mark.slow
def test_no_slip_gets_a_call_past_its_schema(model):
    rng, calls = random.Random(0), 0
    wrong = [{"name": "held", "arguments": {"days": 3}}]
    slips = [written_calls(wrong, one) for one in formats.TOOL_FORMATS.values()]
    slips += ["<function=held>\n<parameter=days>\n3\n</parameter>\n</function>", '<tool_call> {"name": "held"}']
    for slip in slips:
        for before in ("", "So.\n", "<think>", "<think></think>", "</think>", "```json\n", model.call("held", days=1)):
            pieces = model.write(before + slip, rng) or []
            for index in (index for index, piece in enumerate(pieces) if piece == ("call", "held")):
                jsonschema.validate(json.loads(pieces[index + 1].text), DAYS)
                calls += 1
    assert calls
