"""everyflop draft train, on a tiny model."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from everyflop import EveryflopError
from everyflop.cli.draft_train import app
from everyflop.core.config import EngineConfig
from everyflop.models.config import read_spec
from everyflop.training import trainer
from everyflop.training.draft_head import Recipe, train_head
from everyflop.training.network import HeadShape, Network
from tests.engine.common import open_llm, random_ids
from tests.oracle import load_oracle
from tests.speculation.heads import eagle3_drafts, import_speculators, tapped
from tests.speculation.spy import check_logits
from tests.tiny import save_tiny_model

QUICK = Recipe(max_tokens=8, epochs=1, batch_tokens=256, max_length=64, raw=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With small layers, the next token depends mostly on the last few, which a head can learn."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4)
    oracle = load_oracle(folder)
    for layer in oracle.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.05
    oracle.save_pretrained(folder)
    return folder


def write_prompts(path, count):
    rng = random.Random(0)
    path.write_text("".join("".join(rng.choices("abcdefgh ijk", k=rng.randint(4, 12))) + "x\n" for _ in range(count)))
    return path


@pytest.mark.slow
def test_trained_head_is_accepted_and_speculators_reads_it_alike(model, tmp_path):
    out, data = tmp_path / "head", write_prompts(tmp_path / "prompts.txt", 300)
    options = "--raw --max-tokens 24 --epochs 8 --batch-tokens 768 --learning-rate 0.01 --temperature 1 --device cpu"
    result = CliRunner().invoke(app, ["--model", str(model), "--data", str(data), "--out", str(out), *options.split()])
    assert result.exit_code == 0, result.exception
    greedy, sampled = json.loads((out / "acceptance.json").read_text())["results"]
    assert greedy["tokens_a_step"] > 1.5 and sampled["tokens_a_step"] > 1.5
    assert f"{greedy['tokens_a_step']:.2f} tokens a step on 15 held-out prompts" in result.output

    speculators = import_speculators()
    config = speculators.SpeculatorModelConfig.from_pretrained(out)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.Eagle3DraftModel.from_pretrained(out, config=config).float().eval()
    drafts, settings = eagle3_drafts(theirs, load_oracle(model)), {"num_speculative_tokens": 3, "adaptive": False}
    check_logits(
        open_llm(model, speculative_config=settings | {"model": str(out)}, enforce_eager=True), drafts, random_ids(20)
    )

    # What was trained is what runs.
    state = torch.load(out / "training" / "state.pt")["network"]
    network, known, target = (
        Network(HeadShape.for_target(read_spec(model)), len(state["lm_head.weight"])),
        random_ids(9),
        load_oracle(model),
    )
    network.load_state_dict(state)
    expected = drafts(known, 3)
    embeddings = target.get_input_embeddings()(torch.tensor([known + [int(each.argmax()) for each in expected[:2]]]))
    for states, logits in zip(
        network.unrolled(tapped(target, known[:-1], network.shape.taps), embeddings, 3), expected, strict=True
    ):
        torch.testing.assert_close(network.logits(states[0, -1]), logits[logits.isfinite()], atol=1e-3, rtol=1e-4)


def test_interrupted_run_resumes_to_the_same_head(model, tmp_path, monkeypatch):
    data, config, lines = write_prompts(tmp_path / "prompts.txt", 30), EngineConfig(model=str(model), device="cpu"), []
    train_head(config, data, tmp_path / "whole", QUICK, report=lines.append)

    def stop_at_second(line):
        if line.startswith("Step 2 "):
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "SAVE_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train_head(config, data, tmp_path / "cut", QUICK, report=stop_at_second)
    answers = tmp_path / "cut" / "training" / "answers.jsonl"
    answers.write_bytes(answers.read_bytes()[:-200])
    train_head(config, data, tmp_path / "cut", QUICK, report=lines.append)
    assert any(line.startswith("Resuming at step 1 ") for line in lines)
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("whole", "cut")))

    with pytest.raises(EveryflopError, match=r"another data.*--restart"):
        train_head(config, write_prompts(data, 31), tmp_path / "cut", QUICK)
    with pytest.raises(EveryflopError, match="not an empty folder"):
        train_head(config, data, model, QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "deepseek_v2", "gpt2", "nemotron_h"])
def test_other_families_get_a_head(family, tmp_path):
    config = EngineConfig(model=str(save_tiny_model(tmp_path / "model", family)), device="cpu")
    results = train_head(config, write_prompts(tmp_path / "prompts.txt", 20), tmp_path / "head", QUICK)
    assert [result.temperature for result in results] == [0, 0.6]
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / "head" / "model.safetensors").values())


def test_file_with_no_usable_prompt_is_refused_before_anything_is_written(model, tmp_path):
    (data := tmp_path / "a.jsonl").write_text('{"question": "a"}\n{"question": "b"}\n')
    with pytest.raises(EveryflopError, match=r'no prompt that can be used. Line 1: It needs either "prompt"'):
        train_head(EngineConfig(model=str(model)), data, tmp_path / "head", QUICK)
    assert not (tmp_path / "head").exists()
