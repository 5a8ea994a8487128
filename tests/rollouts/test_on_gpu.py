"""What only a card shows: graphs across sleep, and tensors of another process."""

import json
import subprocess
import sys

import pytest
import torch

from everyflop import InputError
from tests.engine.common import exactly, open_llm, tokens
from tests.oracle import greedy
from tests.rollouts.common import PROMPT, answer, assert_from

pytestmark = pytest.mark.gpu

SHARING = """
import json, sys
from safetensors.torch import load_file
from everyflop import ipc_update_info
weights = load_file(sys.argv[1], device="cuda")
print(json.dumps(ipc_update_info(weights.items())), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def llm(old):
    return open_llm(old, enable_sleep_mode=True, weight_transfer_config={"backend": "ipc"}, max_num_seqs=4)


@pytest.mark.parametrize("level", [1, 2])
def test_the_graphs_still_run_after_sleep(llm, old_oracle, level):
    graphs = dict(llm.engine.runner.graphs)
    llm.sleep(level)
    # It takes the memory that was freed.
    junk = torch.full((1 << 26,), torch.nan, device="cuda")
    llm.wake_up()
    del junk
    if level == 2:
        llm.collective_rpc("reload_weights")
    assert graphs and llm.engine.runner.graphs == graphs
    assert tokens(llm, [PROMPT], exactly(8)) == [greedy(old_oracle, PROMPT, 8)]


def test_weights_come_by_handles_from_another_process(llm, new, new_oracle):
    command = [sys.executable, "-c", SHARING, str(new / "model.safetensors")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        info = json.loads(trainer.stdout.readline())
        beyond = [{gpu: handle | {"offset": 1 << 40} for gpu, handle in one.items()} for one in info["ipc_handles"]]
        llm.start_weight_update()
        with pytest.raises(InputError, match="ends at byte"):
            llm.update_weights({"update_info": info | {"ipc_handles": beyond}})
        llm.start_weight_update()
        llm.update_weights({"update_info": info})
    llm.finish_weight_update()
    assert_from(new_oracle, *answer(llm))
    assert tokens(llm, [PROMPT], exactly(8)) == [greedy(new_oracle, PROMPT, 8)]
    llm.collective_rpc("reload_weights")
