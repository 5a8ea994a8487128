"""`everyflop serve`, with its real engine, on a checkpoint that follows a script."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from everyflop.core.config import DEFAULT_MODEL
from everyflop.models.loading.hub import resolve_model
from tests.scripted_checkpoint import save_scripted_checkpoint
from tests.server.running import running_server
from tests.tiny import CHAT_TEMPLATE, MARKERS

CONTEXT = 20_480
_THOUGHT = "('<think>' + message.reasoning_content + '</think>' if message.reasoning_content else '')"
_TEMPLATE = CHAT_TEMPLATE.replace("+ message.content", f"+ {_THOUGHT} + message.content")


@contextmanager
def serving_script(first_answer, *lines):
    """Each line is a cue and an answer. The last line whose cue is in the context is spoken."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = Tokenizer.from_file(str(resolve_model(DEFAULT_MODEL, None, False, None) / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
        (folder / "chat_template.jinja").write_text(_TEMPLATE)
        ended = [(cue, f"{answer}<|im_end|>") for cue, answer in [("", first_answer), *lines]]
        save_scripted_checkpoint(folder, ended, "<|im_end|>\n<|im_start|>assistant\n", CONTEXT)
        # Codex chooses its tools by the model's name.
        flags = ("--served-model-name", "m", "gpt-5.5", "gpt-6-sol", "--max-num-batched-tokens", 512)
        with running_server(folder, *flags) as server:
            yield server


def each_prompt_was_cached_for_the_next(server):
    """An agent's first prompt is most of every later one, so a single miss would show."""
    requests = server.metric("vllm:request_success_total")
    share = server.metric("vllm:prefix_cache_hits_total") / server.metric("vllm:prefix_cache_queries_total")
    return share > 0.9 * (requests - 1) / requests > 0
