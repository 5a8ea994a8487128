from concurrent.futures import ThreadPoolExecutor

import numpy as np
from safetensors.torch import load_file

from benchmarks.gloo_trainer import GlooTrainer
from everyflop.bench.study.launch import free_port
from tests.engine.common import exactly, random_ids, run
from tests.oracle import all_logprobs

PROMPT = random_ids(40)
INPROC = {"weight_transfer_config": {"backend": "inproc"}}


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def update(llm, weights):
    llm.start_weight_update()
    llm.update_weights({"update_info": {"weights": weights}})
    llm.finish_weight_update()


def answer(llm, **options):
    """The tokens and their logprobs."""
    output = run(llm, [PROMPT], exactly(5, logprobs=0), **options)[0].outputs[0]
    return output.token_ids, [
        table[token].logprob for token, table in zip(output.token_ids, output.logprobs, strict=True)
    ]


def assert_from(oracle, tokens, logprobs, prompt=PROMPT):
    expected = all_logprobs(oracle, prompt + tokens)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(logprobs, expected[range(len(tokens)), tokens], rtol=0, atol=1e-4)


def together(call, trainers_part):
    """Each waits for the other. Returns what both return."""
    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(trainers_part)
        return call(), theirs.result()


def connect(init, ranks=1, **settings):
    info = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "world_size": ranks + 1}
    return together(lambda: init({"init_info": info | settings}), lambda: GlooTrainer(info))[1]


def listing(weights):
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in weights.values()]
    return {"names": list(weights), "dtype_names": dtypes, "shapes": [list(each.shape) for each in weights.values()]}
