"""One engine of `against_vllm`, in a Python that need not have the other. It answers JSON lines with JSON lines."""

import gc
import importlib
import json
import multiprocessing
import os
import random
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path

# Below both vocabularies' special tokens.
PROMPT_TOKENS = range(128000)


class TimedEngine:
    def __init__(self, side):
        self._side, self._package = side, importlib.import_module(side)
        self._build = self._package.LLM
        self._asleep = self._needs_weights = False

    def start(self, **settings):
        self._llm = self._build(**settings)
        vocabulary = json.loads(Path(settings["model"], "config.json").read_text())["vocab_size"]
        self._tokens = PROMPT_TOKENS[:vocabulary]
        versions = {self._side: self._package.__version__} | {name: version(name) for name in ("torch", "triton")}
        if self._side == "everyflop":
            return {"versions": versions, "hardware": self._llm.engine.info.device_name}
        self._asleep, self._needs_weights = settings.get("enable_sleep_mode", False), True
        if self._asleep:
            self._llm.sleep(level=2)
        return {"versions": versions} | self._llm.collective_rpc("describe")[0]

    def generate(self, prompts, input_len, output_len, sampling, seed):
        if self._asleep:
            self._llm.wake_up()
        if self._needs_weights:
            self._llm.collective_rpc("redraw")
        self._asleep = self._needs_weights = False
        draw = random.Random(repr((prompts, input_len, sampling, seed)))
        inputs = [{"prompt_token_ids": draw.choices(self._tokens, k=input_len)} for _ in range(prompts)]
        params = self._package.SamplingParams(max_tokens=output_len, ignore_eos=True, **sampling)
        # With torch loaded, a full collection takes as long as a short round does.
        gc.freeze()
        began = time.perf_counter()
        results = self._llm.generate(inputs, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        outputs = [result.outputs[0].token_ids for result in results]
        if list(map(len, outputs)) != [output_len] * prompts:
            raise RuntimeError(f"{sum(map(len, outputs))} tokens came, not {prompts * output_len}.")
        # A model whose weights give NaN, or that crowds onto a few experts, repeats a few tokens.
        return {"seconds": seconds, "distinct_tokens": len({token for output in outputs for token in output})}

    def stop(self):
        """vLLM's engine is a child process, and its memory is free only once that has ended."""
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
        return {}


def main():
    # The engines log to the standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    engine = TimedEngine(sys.argv[1])
    for line in sys.stdin:
        command, arguments = json.loads(line)
        try:
            reply = getattr(engine, command)(**arguments)
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
