"""schemathesis and lm-eval against a real server. Each brings its own dependencies, so each lives in its own venv.

SCHEMATHESIS=/path/to/bin/schemathesis LM_EVAL=/path/to/bin/lm_eval pytest tests/server/test_outside_tools.py
"""

import json
import os
import subprocess

import pytest

from everyflop.core.config import DEFAULT_MODEL
from tests.server.running import running_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"]),
    ("Two plus two makes", ["four", "seventeen and a half", "blue"]),
    ("Water freezes at zero degrees", ["Celsius", "in the oven", "東京 😀"]),
    ("The opposite of hot is", ["cold", "hotter", "Wednesday"]),
]
TASK = {
    "task": "local_choices",
    "dataset_path": "json",
    "test_split": "train",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}


def program(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} does not name the program")
    return os.environ[variable]


def test_schemathesis_finds_no_server_error(request, tmp_path):
    command = [program("SCHEMATHESIS"), "run", "--max-examples", "60", "--seed", "0", "--request-timeout", "120"]
    command += ["--checks", "not_a_server_error,content_type_conformance,response_schema_conformance"]
    command += ["--suppress-health-check", "all"]
    # Most generated requests name a model of their own, so some of the likeliest names are served too.
    with running_server(request.getfixturevalue("model_folder"), "--served-model-name", "0", "00", "null") as server:
        subprocess.run([*command, f"{server.url}/openapi.json"], cwd=tmp_path, check=True, timeout=1500)
        assert server.metric("vllm:generation_tokens_total") > 0
        server.wait_until_idle()


def test_lm_eval_gets_the_log_likelihoods_of_transformers(tmp_path):
    command = [program("LM_EVAL"), "--model", "local-completions", "--tasks", TASK["task"], "--batch_size", "4"]
    command += ["--include_path", ".", "--log_samples", "--output_path", "out"]
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        "\n".join(json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS)
    )
    (tmp_path / "task.yaml").write_text(json.dumps(TASK | {"dataset_kwargs": {"data_files": str(rows)}}))
    with running_server(DEFAULT_MODEL, "--dtype", "float32", "--max-model-len", 256) as server:
        client = f"model={DEFAULT_MODEL},base_url={server.url}/v1/completions,tokenizer_backend=huggingface,timeout=600"
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        subprocess.run([*command, "--model_args", client], cwd=tmp_path, env=environment, check=True, timeout=1500)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).requires_grad_(False)
    tokenizer, gaps = AutoTokenizer.from_pretrained(DEFAULT_MODEL), []
    for sample in map(json.loads, next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines()):
        question, choices = QUESTIONS[sample["doc_id"]]
        for choice, (score, _) in zip(choices, sample["filtered_resps"], strict=True):
            ids, context = torch.tensor(tokenizer.encode(f"{question} {choice}")), len(tokenizer.encode(question))
            logprobs = model(ids[None]).logits[0, context - 1 : -1].log_softmax(-1)
            gaps.append(abs(float(score) - float(logprobs.gather(1, ids[context:, None]).sum())))
    print(f"{len(gaps)} log-likelihoods, largest difference {max(gaps):.1e}")
    assert len(gaps) == 12 and max(gaps) < 1e-3
