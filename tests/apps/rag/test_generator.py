"""The generator on the real engine, with Qwen3's architecture and chat template and weights that recite a script."""

import pytest

from everyflop.apps.rag.answering.prompts import answering_chat
from everyflop.apps.rag.endpoints import RemoteGenerator
from everyflop.apps.rag.models import LocalGenerator, open_embedders, open_models
from everyflop.apps.rag.settings import GENERATOR_MODEL, Settings
from everyflop.apps.rag.text.drafts import draft_in
from tests.apps.rag.stand_ins import models, pipeline_over
from tests.server.running import running_server
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE, save_tiny_tokenizer, tiny_settings

QUESTION = "How much does the pump weigh?"
THOUGHTS = ["<think>", "Perhaps the pump weighs 3 kilograms. ", "The passage does not say more.", "</think>"]
ANSWER = ["\n\n", "The pump weighs 14.5 kilograms. ", "The pump is red", "."]


def save_reciting_qwen3(folder, template):
    """Each token decides the next. The newline that opens a turn leads to the thoughts, and two lead to the answer."""
    import tokenizers
    import transformers

    save_tiny_tokenizer(folder, template)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([*THOUGHTS, *ANSWER])
    tokenizer.save(str(folder / "tokenizer.json"))
    script = [*(tokenizer.encode(piece).ids[0] for piece in ("\n", *THOUGHTS, *ANSWER)), EOS_TOKEN_ID]
    settings = tiny_settings("qwen3", vocab_size=VOCAB_SIZE + 16, max_position_embeddings=2048)
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings)).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(weight.ndim == 1)
    for step, token in enumerate(script[:-1]):
        model.model.embed_tokens.weight[token, step] = model.lm_head.weight[script[step + 1], step] = 1
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def template(data_dir):
    return (data_dir / "templates" / "qwen3.jinja").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(("always_reasons", "in_four_tokens"), [(False, "".join(ANSWER).strip()), (True, "")])
def test_local_qwen3_answers_without_its_reasoning(tmp_path, template, always_reasons, in_four_tokens):
    template = template.replace("enable_thinking is false", "false") if always_reasons else template
    generate = LocalGenerator(str(save_reciting_qwen3(tmp_path / "model", template)), "cpu")
    chosen = models({QUESTION: "14.5 kilograms"}, generate=generate)
    pipeline = pipeline_over(tmp_path, {"a.md": "The pump weighs 14.5 kilograms."}, chosen)
    assert pipeline.ask(QUESTION).answer == "The pump weighs 14.5 kilograms."
    assert generate([answering_chat(QUESTION, [])], 4) == [in_four_tokens]


@pytest.mark.slow
def test_served_qwen3_is_told_not_to_reason(tmp_path, template):
    with running_server(save_reciting_qwen3(tmp_path, template), "--device", "cpu") as server:
        generate = RemoteGenerator(server.url, None, None, 120, 0)
        assert generate([answering_chat(QUESTION, [])], 4) == ["The pump weighs 14.5 kilograms. The pump is red."]


@pytest.mark.parametrize(
    ("output", "finish_reason", "draft"),
    [
        ("<think>\nIt may be 3.\n</think>\n\nIt is 4.", "stop", "It is 4."),
        ("It may be 3.\n</think>\n\nIt is 4.", "stop", "It is 4."),
        ("<think>\nThe passage does not say. But", "length", ""),
        ("Tools are lent for a week. Refunds are given", "length", "Tools are lent for a week."),
    ],
)
def test_reasoning_and_cut_sentences_are_no_draft(output, finish_reason, draft):
    assert draft_in(output, finish_reason) == draft


@pytest.mark.slow
@pytest.mark.parametrize(("free_gib", "name"), [(0, None), (12, None), (23, GENERATOR_MODEL)])
def test_only_a_gpu_with_room_gets_a_generator_unasked(monkeypatch, free_gib, name):
    monkeypatch.setattr("everyflop.apps.rag.encoders.free_gpu_bytes", lambda device: free_gib << 30)
    assert open_models(Settings(), open_embedders(Settings(), None)).names.get("generate") == name
