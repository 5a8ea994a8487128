import gzip
import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, processors

from everyflop.quantize.windows import read_windows
from tests.tiny import VOCAB_SIZE


def scored(everyflop, *arguments):
    return json.loads(everyflop("perplexity", *arguments, "--json"))


@torch.no_grad()
def test_figures_match_those_from_the_logits_of_transformers(everyflop, source, texts, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    everyflop("quantize", source, tmp_path, "--scheme", "w4a16")
    result = scored(everyflop, tmp_path, texts[0], "--against", source, "--context", 300, "--max-tokens", 700)

    windows = torch.tensor(AutoTokenizer.from_pretrained(source).encode(texts[0].read_text("utf-8"))[:700]).split(300)
    models = [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (tmp_path, source)]
    ours, reference = (torch.cat([model(window[None]).logits[0, :-1] for window in windows]) for model in models)
    targets = torch.cat([window[1:] for window in windows])
    losses = [float(torch.nn.functional.cross_entropy(logits, targets).exp()) for logits in (ours, reference)]
    divergence = torch.nn.functional.kl_div(ours.log_softmax(1), reference.softmax(1), reduction="batchmean")
    against = result["against"]
    assert (result["tokens"], result["quantization"], result["version"]) == (697, "w4a16", 1)
    assert [result["perplexity"], against["perplexity"]] == pytest.approx(losses, rel=1e-4)
    assert against["perplexity_increase"] == pytest.approx(losses[0] / losses[1] - 1, abs=1e-4)
    assert against["kl_divergence"] == pytest.approx(float(divergence), rel=1e-4)
    assert against["top1_agreement"] == pytest.approx(float((ours.argmax(1) == reference.argmax(1)).float().mean()))


def test_quantisation_and_the_cache_type_apply_to_the_model_alone(everyflop, source, texts):
    def against_itself(*flags):
        return scored(everyflop, source, texts[0], "--against", source, "--max-tokens", 300, *flags)["against"]

    same, *changed = (against_itself(*flags) for flags in [(), ("--quantization", "fp8"), ("--kv-cache-dtype", "fp8")])
    assert (same["kl_divergence"], same["top1_agreement"], same["perplexity_increase"]) == (0, 1, 0)
    assert all(0 < each["kl_divergence"] < 0.2 and each["perplexity"] == same["perplexity"] for each in changed)


def test_the_table_shows_each_figure(everyflop, source, texts):
    printed = everyflop("perplexity", source, texts[0], "--against", source, "--context", 8, "--max-tokens", 16)
    assert "14 tokens in windows of 8" in printed and "+0.00% (standard error 0.00%)" in printed
    assert "Top-1 agreement  100.00%" in printed


def test_every_window_begins_with_the_start_token_and_no_token_is_lost(source, texts, tmp_path):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    plain = tokenizer.encode(texts[0].read_text("utf-8")).ids
    marks = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A <|im_end|>", special_tokens=marks)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    windows = read_windows(texts[0], tmp_path, 100, VOCAB_SIZE)
    assert {window[0] for window in windows} == {1} and {len(window) for window in windows[:-1]} == {100}
    assert [token for window in windows for token in window[1:]] == plain


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_text_reads_the_same_however_it_was_saved(source, texts, tmp_path, encoding):
    saved = tmp_path / "saved.gz"
    saved.write_bytes(gzip.compress(texts[0].read_text("utf-8").replace("\n", "\r\n").encode(encoding)))
    assert read_windows(saved, source, 64, VOCAB_SIZE) == read_windows(texts[0], source, 64, VOCAB_SIZE)


def test_bad_input_is_refused(everyflop, source, texts, tmp_path):
    (tmp_path / "empty.txt").write_text(" \n\n")
    assert "too little text" in everyflop("perplexity", source, tmp_path / "empty.txt", status=2)
    assert "context is 512" in everyflop("perplexity", source, texts[0], "--context", 513, status=2)
    other = shutil.copytree(source, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"vocab_size": 400}))
    assert "different vocabularies" in everyflop("perplexity", source, texts[0], "--against", other, status=2)
