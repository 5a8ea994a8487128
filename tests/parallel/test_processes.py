"""Ranks as the processes that users get: from a script, from `serve`, and from torchrun."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest

from everyflop.core.config import DEFAULT_MODEL
from everyflop.core.ranks import RankError
from tests.engine.common import exactly, open_llm, tokens
from tests.parallel.common import PROMPTS, answers, assert_same, sizes
from tests.server.running import PATIENCE_S, ROOT, running_server, serve_command, sse, wait_for
from tests.tiny import save_tiny_model

SCRIPT = """
import json, sys, time
from everyflop import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, pipeline_parallel_size=int(sys.argv[2]))
prompts = [{"prompt_token_ids": ids} for ids in json.loads(sys.argv[3])]
results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
print(json.dumps([result.outputs[0].token_ids for result in results]), flush=True)
time.sleep(float(sys.argv[4]))
"""


def followers(pid=None):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] if "everyflop.engine.follower" in child.cmdline() else []
    return found


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening(process):
    return {connection.laddr for connection in process.net_connections() if not connection.raddr}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def started(command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment | options, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def script_arguments(tmp_path, model, stages=1, idle_s=0):
    (tmp_path / "script.py").write_text(SCRIPT)
    return [str(value) for value in (tmp_path / "script.py", model, stages, json.dumps(PROMPTS), idle_s)]


def torchrun(node, port, processes, *arguments):
    nodes = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={processes}"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return started(
        [sys.executable, "-m", "torch.distributed.run", *nodes, *meeting, *arguments], GLOO_SOCKET_IFNAME="lo"
    )


def test_a_rank_survives_ctrl_c_listens_on_loopback_and_fails_the_engine_when_killed(tiny, request):
    before, llm = listening(psutil.Process()), open_llm(tiny, device="cpu", **sizes(2))
    (follower,) = followers()
    assert {address.ip for address in listening(psutil.Process()) - before | listening(follower)} == {"127.0.0.1"}

    tensor = llm.engine.runner.world.links.tensor

    def interrupted_once(values):
        del tensor.all_reduce
        follower.send_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        tensor.all_reduce(values)

    # A shell's background job ignores the signal.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    tensor.all_reduce = interrupted_once
    with pytest.raises(KeyboardInterrupt):
        answers(llm)
    assert_same(answers(llm), answers(open_llm(tiny, device="cpu")))

    follower.kill()
    for _ in range(2):
        with pytest.raises(RankError, match=r"Rank 1 died \(signal 9\)"):
            answers(llm)


@pytest.mark.slow
def test_smollm2_on_three_ranks_gives_the_single_process_output():
    def ask(llm):
        text = ["The capital of France is", "def fibonacci(n):\n"]
        return answers(llm, [llm.get_tokenizer().encode(each) for each in text], 12)

    expected = ask(open_llm(DEFAULT_MODEL, device="cpu", max_model_len=256))
    llm = open_llm(DEFAULT_MODEL, device="cpu", max_model_len=256, **sizes(3))
    ranks = followers()
    assert_same(ask(llm), expected, atol=2e-4)
    del llm
    assert len(ranks) == 2 and all(map(gone, ranks))


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_leaves_no_rank_even_a_suspended_one(tiny, tmp_path):
    with started([sys.executable, *script_arguments(tmp_path, tiny, idle_s=999)]) as script:
        assert json.loads(script.stdout.readline()) == tokens(open_llm(tiny, device="cpu"), PROMPTS, exactly(6))
        (follower,) = followers(script.pid)
        follower.suspend()
        script.kill()
        wait_for(lambda: gone(follower), "the follower to end")
        assert script.stderr.read() == ""


@pytest.mark.slow
def test_two_torchrun_nodes_join(tiny, tmp_path):
    port, arguments = free_port(), script_arguments(tmp_path, tiny, stages=2)
    with torchrun(0, port, 2, *arguments) as first, torchrun(1, port, 2, *arguments) as second:
        (printed, log), (others, other_log) = (node.communicate(timeout=4 * PATIENCE_S) for node in (first, second))
    assert (first.returncode, second.returncode, others) == (0, 0, ""), log + other_log
    assert json.loads(printed) == tokens(open_llm(tiny, device="cpu"), PROMPTS, exactly(6))


@pytest.mark.slow
def test_a_server_under_torchrun_ends_when_another_node_dies(tiny):
    port, command = free_port(), ["-m", "--", "everyflop", "serve", str(tiny), "--port=0", "-pp", "2", "--device=cpu"]
    with torchrun(0, port, 1, *command) as first, torchrun(1, port, 1, *command) as second:
        assert any("Serving" in line and "2 ranks" in line for line in first.stderr)
        (follower,) = psutil.Process(second.pid).children()
        follower.kill()
        assert "lost another rank" in first.communicate(timeout=PATIENCE_S)[1] and first.returncode == 1


@pytest.mark.slow
def test_a_server_replaces_its_ranks_when_one_dies_busy_or_idle(tiny):
    body = {"prompt": PROMPTS[1], "temperature": 0, "max_tokens": 400, "ignore_eos": True}
    with running_server(tiny, "-tp", 2, "--device", "cpu", "--max-restarts", 1, exit_status=1) as server:
        expected = server.ok("/v1/completions", body | {"max_tokens": 6})["choices"]
        (follower,) = followers(server.process.pid)
        with server.open("/v1/completions", body | {"stream": True, "n": 100}) as stream:
            follower.kill()
            assert "The engine died" in sse(stream.read())[-2]["error"]["message"]
        wait_for(lambda: server.call("/health")[0] == 200, "the restart")
        assert server.ok("/v1/completions", body | {"max_tokens": 6})["choices"] == expected
        everyone = psutil.Process(server.process.pid).children(recursive=True)
        followers(server.process.pid)[0].kill()
        server.process.wait(PATIENCE_S)
        assert server.log.count("Rank 1 died (signal 9).") == 2 and all(map(gone, everyone))


@pytest.mark.slow
def test_a_followers_failure_to_load_is_one_line(tmp_path):
    from safetensors.torch import load_file, save_file

    weights = save_tiny_model(tmp_path) / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(weights).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][-1] = float("nan")
    save_file(tensors, weights)
    with started(serve_command(tmp_path, "-tp", 2, "--device", "cpu")) as server:
        _, error = server.communicate(timeout=PATIENCE_S)[1].splitlines()
    assert error.startswith("error: Rank 1 failed: model.layers.1.mlp.up_proj.weight holds values that are NaN")
    assert server.returncode == 1
