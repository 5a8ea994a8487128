"""A short GRPO run against `everyflop serve`, driven by TRL's own HTTP client. It needs `pip install --no-deps trl`.

python -m benchmarks.grpo results.json [--model MODEL] [--updates 6]

The reward is the share of an answer's tokens that have an "e". All weights are trained, in float32 on the CPU. After
each update, the logprobs of the server's next rollouts are compared with the trainer's own.

TRL sends the weights through vLLM's NCCL sender, which needs two GPUs. Here that sender alone is replaced, by one that
broadcasts the same bytes over gloo. Every HTTP call is TRL's.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import mean

import torch
import transformers
import trl
from trl.generation import vllm_client

from benchmarks.gloo_trainer import GlooTrainer
from everyflop.bench.load.server import Server
from everyflop.bench.provenance import provenance
from everyflop.bench.study.launch import free_port, launched, wait_until_healthy
from everyflop.core.config import DEFAULT_MODEL
from everyflop.hardware.device import device_name
from everyflop.support.files import write_json

PROMPTS = ("Once upon a time,", "My plan for today is")
GROUP, ANSWER_TOKENS, TEMPERATURE, LEARNING_RATE = 12, 4, 0.9, 5e-5
TOLERANCE = 1e-4


def trl_client(url):
    vllm_client.is_vllm_available = lambda: True
    vllm_client._HAS_STATEFUL_TRAINER_ENGINE = vllm_client._HAS_RESET_PREFIX_CACHE_SUCCESS = True
    vllm_client.get_ip = lambda: "127.0.0.1"
    vllm_client.open_trainer_endpoint = GlooTrainer
    vllm_client.packed_nccl_broadcast_producer = lambda iterator, group, src, post_iter_func: group.send(
        map(post_iter_func, iterator)
    )
    client = vllm_client.VLLMClient(url, group_port=free_port())
    # It refuses any other device, and touches none if it is given no index.
    client.init_communicator("cuda")
    return client


def own_logprobs(model, prompts, answers):
    """[sequences, ANSWER_TOKENS], for prompts of one length."""
    tokens = torch.tensor([prompts[index // GROUP] + answer for index, answer in enumerate(answers)])
    logits = model(tokens[:, :-1], logits_to_keep=ANSWER_TOKENS, use_cache=False).logits
    return (logits / TEMPERATURE).log_softmax(-1).gather(2, tokens[:, -ANSWER_TOKENS:, None])[..., 0]


def train(client, name, updates):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer, prompts = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True), tokenizer(PROMPTS).input_ids
    prompts = [prompt[: min(map(len, prompts))] for prompt in prompts]
    for update in range(updates + 1):
        settings = {"n": GROUP, "temperature": TEMPERATURE, "max_tokens": ANSWER_TOKENS}
        rollouts = client.generate(prompts, **settings, generation_kwargs={"seed": update, "ignore_eos": True})
        answers, served = rollouts["completion_ids"], torch.tensor(rollouts["logprobs"])[..., 0]
        rewards = torch.tensor([mean("e" in tokenizer.decode(token) for token in one) for one in answers]).float()
        logprobs = own_logprobs(model, prompts, answers)
        row = {"updates": update, "reward": rewards.mean().item(), "gap": (logprobs - served).abs().max().item()}
        if update < updates:
            groups = rewards.view(-1, GROUP)
            advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
            # With one step a batch, the ratio is 1 and is never clipped.
            (-(logprobs - served).exp() * advantages.view(-1, 1)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            began = time.perf_counter()
            client.update_model_params(model)
            client.reset_prefix_cache()
            client.reset_encoder_cache()
            row["next_update_s"] = time.perf_counter() - began
        print(json.dumps(row), flush=True)
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--updates", type=int, default=6)
    options, port = parser.parse_args(), free_port()
    transfer = json.dumps({"backend": "gloo", "trainer_vllm_version": "0.35"})
    command = ["everyflop", "serve", options.model, "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    command += ["--max-model-len", "64", "--weight-transfer-config", transfer, "--logprobs-mode", "processed_logprobs"]
    with tempfile.TemporaryDirectory() as scratch, launched(command, {}, Path(scratch) / "log") as process:
        wait_until_healthy(process, server := Server(f"http://127.0.0.1:{port}"), "/health", 600)
        client = trl_client(server.base_url)
        rows = list(train(client, options.model, options.updates))
        client.close_communicator()
    record = {"format": "everyflop.grpo", "format_version": 1, **provenance(device_name(torch.device("cpu")))}
    write_json(options.results, record | {"model": options.model, "trl": trl.__version__, "rollouts": rows})
    assert max(row["gap"] for row in rows) <= TOLERANCE, "the server's logprobs are not the trainer's"
    assert rows[-1]["reward"] > rows[0]["reward"], "the reward did not rise"


if __name__ == "__main__":
    main()
