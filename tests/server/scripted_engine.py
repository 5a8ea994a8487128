"""A stand-in for the engine that says what the prompt tells it to, so that tests control the model's words.

Run as a module, it is `everyflop serve` with this engine.
"""

import hashlib
import os
import re
import sys
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from everyflop.core.errors import ModelError, RequestError
from everyflop.core.request import EngineInfo, EngineStats, Finish, RequestStart, StepOutput, TokenLogprobs
from everyflop.frontend.tokenizer import Tokenizer

CONTEXT = 1_000_000
PAGES = 1000


def say(answer):
    """A prompt that makes the engine give `answer`. Hex keeps templates and special tokens out of it."""
    return f"SAY:{answer.encode().hex()}."


def scored(token, count, named=None):
    """The token is always the likeliest, and the ids from 100 on follow it, unless the request names its own."""
    ids = named or [token, *range(100, 99 + count)][:count]
    return TokenLogprobs(token, -0.5, 1, ids, [-0.5 - n for n in range(len(ids))])


class ScriptedEngine:
    """Other words in a prompt: FAST skips the pause in each step, PAUSE:s. stretches one, FAIL and REFUSE do that."""

    def __init__(self, config):
        if (gate := Path(config.model) / "gate").exists():
            gate.read_text()
        if (Path(config.model) / "broken").exists():
            raise ModelError("The weights are broken.")
        self.tokenizer = Tokenizer.from_folder(config.model)
        context, slots = config.max_model_len or CONTEXT, config.max_num_seqs or 64
        ends = (self.tokenizer.eos_token_id,)
        self.info = EngineInfo(
            config.model,
            "script",
            "float32",
            len(self.tokenizer),
            context,
            slots,
            16,
            PAGES,
            ends,
            False,
        )
        self.requests = {}
        self.steps = 0
        self.listener = None
        self.cached = set()

    def listen(self, listener):
        """Only now does it keep a prefix cache, of prompts, which never evicts."""
        self.listener = listener

    def _cache(self, request):
        """The tokens that were cached already."""
        prompt = request.prompt_token_ids
        ends = range(16, len(prompt) + 1, 16) if self.listener else ()
        keys = [hashlib.sha256(repr((request.cache_salt, prompt[:end])).encode()).digest() for end in ends]
        hits = len(self.cached.intersection(keys))
        if keys[hits:]:
            self.cached.update(keys)
            parent = keys[hits - 1] if hits else None
            self.listener.stored(keys[hits:], parent, prompt[16 * hits : 16 * len(keys)], request, 16 * hits)
        return 16 * hits

    @property
    def has_work(self):
        return bool(self.requests)

    def add(self, request):
        prompt = self.tokenizer.decode(request.prompt_token_ids[-4000:])
        if "REFUSE" in prompt:
            raise RequestError("The engine refuses this prompt.", "prompt")
        scripts = re.findall(r"SAY:([0-9a-f]*)\.", prompt)
        tokens = self.tokenizer.encode(bytes.fromhex(scripts[-1]).decode() if scripts else "la ", False)
        tokens = cycle(tokens) if request.params.ignore_eos else iter([*tokens, self.tokenizer.eos_token_id])
        self.requests[request.id] = {"request": request, "prompt": prompt, "tokens": tokens, "count": 0}

    def abort(self, request_id):
        self.requests.pop(request_id, None)

    def step(self):
        output, pause = StepOutput(), 0.002
        for request_id, state in list(islice(self.requests.items(), self.info.max_num_seqs)):
            params = state["request"].params
            if not state["count"]:
                start = output.started[request_id] = RequestStart(self._cache(state["request"]), 0.0)
                if (count := params.prompt_logprobs) is not None:
                    start.prompt_logprobs = [scored(token, count) for token in state["request"].prompt_token_ids[1:]]
            if state["count"] == 1 and (stretch := re.search(r"PAUSE:(\d+)\.", state["prompt"])):
                pause = int(stretch[1])
            elif "FAST" in state["prompt"]:
                pause = 0
            state["count"] += 1
            if "FAIL" in state["prompt"] and state["count"] == 3:
                output.finished[request_id] = Finish("error", error="The sampler failed.")
            else:
                token = next(state["tokens"])
                output.request_ids.append(request_id)
                output.token_ids.append(token)
                if params.logprobs is not None:
                    output.logprobs[request_id] = [scored(token, params.logprobs, params.logprob_token_ids)]
                if token == self.tokenizer.eos_token_id:
                    output.finished[request_id] = Finish("stop")
                elif state["count"] == params.max_tokens:
                    output.finished[request_id] = Finish("length")
            if request_id in output.finished:
                del self.requests[request_id]
        self.steps += 1
        time.sleep(pause)
        return output

    def stats(self):
        running = min(len(self.requests), self.info.max_num_seqs)
        waiting = len(self.requests) - running
        return EngineStats(
            running, waiting, PAGES - running, 0, running, self.steps, roofline_seconds=self.steps / 1000
        )

    def reset_prefix_cache(self):
        self.cached.clear()
        if self.listener:
            self.listener.cleared()

    def close(self):
        pass

    def audit(self):
        pass


def serve_with(engine_class):
    from everyflop.cli.main import main
    from everyflop.server import run

    serve = run.serve
    run.serve = lambda settings: serve(replace(settings, process=replace(settings.process, engine_class=engine_class)))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    main()


if __name__ == "__main__":
    serve_with(f"{__spec__.name}:ScriptedEngine")
