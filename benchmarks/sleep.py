"""What sleep frees and what waking takes, against a plain copy of the weights' bytes from pinned memory. Needs a GPU.

python -m benchmarks.sleep CONFIG_FOLDER results.json [--rounds 3] [--updates]

The engine has dummy weights and its default share of the card. After each waking it must give the very tokens and
logprobs that it gave before. It is woken at once, and after a moment such as any training step takes.
--updates adds level 2, and updates by tensors of this process, as a trainer on the card makes them.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import torch

from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.layers.members import tensors_of
from everyflop.models.loading.checkpoint import DummyCheckpoint
from everyflop.models.loading.loader import Loader
from everyflop.models.placement import GIB
from everyflop.support.files import write_json

LATER_S = 0.75


class Shapes(DummyCheckpoint):
    """Lists the tensors that a model reads."""

    def __init__(self):
        self.device, self.read = torch.device("meta"), {}

    def tensor(self, name, shape, dtype, select=None):
        self.read[name] = torch.empty(shape, dtype=dtype, device=self.device)
        return self.read[name]


def timed(call, *arguments):
    torch.cuda.synchronize()
    began = time.perf_counter()
    call(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def used_bytes():
    free, total = torch.cuda.mem_get_info()
    return total - free


def link_bytes_per_second():
    host, card = (
        torch.empty(GIB, dtype=torch.uint8, pin_memory=True),
        torch.empty(GIB, dtype=torch.uint8, device="cuda"),
    )
    return GIB / min(timed(card.copy_, host, True) for _ in range(5))


def answers(llm):
    prompts = [{"prompt_token_ids": list(range(100, 140 + 50 * index))} for index in range(4)]
    llm.reset_prefix_cache()
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8, logprobs=1), use_tqdm=False)
    return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]


def update(llm, shapes):
    weights = ((name, torch.full_like(like, 0.01, device="cuda")) for name, like in shapes.items())
    llm.start_weight_update()
    return timed(llm.update_weights, {"update_info": {"weights": weights}}), timed(llm.finish_weight_update)


def measure(model, rounds, updates):
    rate = link_bytes_per_second()
    torch.cuda.empty_cache()
    llm = LLM(model, load_format="dummy", enable_sleep_mode=True, weight_transfer_config={"backend": "inproc"})
    if updates:
        # A reload draws its dummies in another order than the start does.
        llm.collective_rpc("reload_weights")
    decoder, expected = llm.engine.runner.decoder, answers(llm)
    weight_bytes = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_of(decoder, weights=True)}.values())
    yield {"link_gb_per_s": rate / 1e9, "weight_bytes": weight_bytes, "copy_s": weight_bytes / rate}
    awake = used_bytes()
    yield {"first_sleep_s": timed(llm.sleep, 1), "awake_bytes": awake, "freed": 1 - used_bytes() / awake}
    llm.wake_up()
    for name, asleep_s in (("wake_at_once", 0), ("wake_later", LATER_S)):
        sleeps, wakes = [], []
        for _ in range(rounds):
            sleeps.append(timed(llm.sleep, 1))
            time.sleep(asleep_s)
            wakes.append(timed(llm.wake_up))
            assert answers(llm) == expected, "the engine woke with other answers"
        yield {"sleep_s": sleeps, f"{name}_s": wakes, f"{name}_over_copy": median(wakes) * rate / weight_bytes}
    if not updates:
        return
    yield {"level_2_sleep_s": timed(llm.sleep, 2), "level_2_freed": 1 - used_bytes() / awake}
    yield {"level_2_wake_s": timed(llm.wake_up)}
    llm.collective_rpc("reload_weights")
    assert answers(llm) == expected, "the engine reloaded with other answers"
    Loader(decoder.spec, shapes := Shapes(), decoder.embedding.dtype, 1).decoder()
    for name in ("first_update", "update"):
        yield dict(zip((f"{name}_gather_s", f"{name}_finish_s"), update(llm, shapes.read), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("results", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", action="store_true")
    options, began = parser.parse_args(), time.perf_counter()
    record = {"format": "everyflop.sleep", "format_version": 1, **provenance(torch.cuda.get_device_name())}
    for figures in measure(options.model, options.rounds, options.updates):
        print(f"{time.perf_counter() - began:5.1f} s", json.dumps(figures), flush=True)
        write_json(options.results, record := record | figures)


if __name__ == "__main__":
    main()
