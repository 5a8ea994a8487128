"""The routes that a trainer calls, on a real server, and the same on `AsyncLLM`."""

import asyncio
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from everyflop import AsyncEngineArgs, AsyncLLM, EveryflopError, WeightTransferUpdateRequest
from everyflop.server.rollouts import ROLLOUT_ROUTES
from tests.engine.common import exactly
from tests.oracle import all_logprobs
from tests.rollouts.common import PROMPT, assert_from, connect, listing, together, weights_in
from tests.server.running import running_server, sse, wait_for

BODY = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0, "return_token_ids": True}
ENDLESS = BODY | {"max_tokens": 450, "ignore_eos": True}
RELOAD = {"method": "reload_weights"}


@pytest.fixture(scope="module")
def shared_server(old, checkpoints):
    flags = ["--enable-sleep-mode", "--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
    flags += ["--weight-transfer-config", f'{{"backend": "gloo", "folder": "{checkpoints}"}}', "--api-key", "key"]
    with running_server(old, *flags, "--enable-scale-out", "--dtype", "float32", "--async-scheduling") as server:
        server.headers = {"Authorization": "Bearer key"}
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.ok("/resume", {})
    shared_server.ok("/wake_up", {})
    shared_server.ok("/collective_rpc", RELOAD)
    return shared_server


def answer(server):
    (choice,) = server.ok("/v1/completions", BODY)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def refusal(server, path, body, status):
    got, answered = server.call(path, body)
    assert got == status, answered
    return answered["error"]["message"]


def from_folder(server, path):
    server.ok("/start_weight_update", b"")
    server.ok("/update_weights", {"update_info": {"path": path}})
    server.ok("/finish_weight_update", {"weight_version": path})


def by_broadcast(server, weights):
    trainer = connect(lambda body: server.ok("/init_weight_transfer_engine", body))
    server.ok("/start_weight_update", {"is_checkpoint_format": True})
    body = {"update_info": listing(weights)}
    together(lambda: server.ok("/update_weights", body), lambda: trainer.send(weights.values(), "unpacked"))
    server.ok("/finish_weight_update", b"")


def restart(server):
    count = server.log.count("ready again")
    server.children("engine.process")[0].kill()
    wait_for(lambda: server.log.count("ready again") > count, "the restart")


def test_the_routes_need_their_flag_and_the_key(server, old):
    with running_server(old, scripted=True) as plain:
        for route in ROLLOUT_ROUTES:
            body = {} if route.method == "POST" else None
            assert "Start the server with" in refusal(plain, route.path, body, 404)
            assert server.call(route.path, body, {"Authorization": "Bearer other"})[0] == 401


def test_it_says_what_trl_checks(server):
    config = server.ok("/server_info?config_format=json")["vllm_config"]
    assert config["weight_transfer_config"]["backend"] == "gloo" and config["lora_config"] is None
    checked = {"dtype": "torch.float32", "quantization": None, "logprobs_mode": "processed_logprobs"}
    assert checked.items() <= config["model_config"].items()
    assert server.ok("/get_world_size") == {"world_size": 1} and server.ok("/reset_prefix_cache", {})["success"]
    assert server.call("/inference/v1/generate")[0] == 405


def test_updates_come_by_broadcast_and_from_the_operators_folder(server, old, new, old_oracle, new_oracle):
    from_folder(server, "new")
    assert_from(new_oracle, *answer(server))
    assert server.ok("/weight_info")["weight_version"] == "new"
    by_broadcast(server, weights_in(old))
    assert_from(old_oracle, *answer(server))


def test_bad_calls_are_refused_by_cause(server, checkpoints, tmp_path, old_oracle):
    (checkpoints / "linked").mkdir()
    (checkpoints / "linked" / "model.safetensors").symlink_to(tmp_path / "outside")
    huge = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1 << 40] * 40]}
    for info, cause in [
        *(({"path": path}, "inside the server's folder") for path in ("..", str(tmp_path), "linked")),
        ({"ipc_handles_pickled": "gAQu"}, "Pickles are never read"),
        (huge | {"shapes": []}, "1 names and 0 shapes"),
        (huge | {"shapes": [[-1]]}, "update_info.shapes"),
        (huge, "host memory"),
        (huge | {"dtype_names": ["load"]}, "which torch does not know"),
    ]:
        trainer = connect(lambda body: server.ok("/init_weight_transfer_engine", body))
        server.ok("/start_weight_update", {})
        assert cause in refusal(server, "/update_weights", {"update_info": info}, 400)
        trainer.close()
    assert "no .safetensors" in refusal(server, "/collective_rpc", RELOAD | {"kwargs": {"weights_path": "no"}}, 400)
    for path in ("/pause?mode=soon", "/pause?clear_cache=2", "/sleep?level=3", "/wake_up?tags=all"):
        refusal(server, path, {}, 400)
    refusal(server, "/collective_rpc", {"method": "exec"}, 400)
    assert_from(old_oracle, *answer(server))


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length"), ("keep", "length")])
def test_a_pause_ends_awaits_or_keeps_what_is_under_way(server, old_oracle, mode, reason):
    body = ENDLESS | {"stream": True, "max_tokens": 450 if mode == "abort" else 60}
    with server.open("/v1/completions", body) as stream, ThreadPoolExecutor(1) as thread:
        server.ok(f"/pause?mode={mode}", {})
        assert server.ok("/is_paused")["is_paused"] and server.ok("/health")
        late = thread.submit(server.call, "/v1/completions", BODY)
        wait_for(lambda: late.done() or server.metric("vllm:num_requests_waiting") == 2, "the late request")
        assert late.done() == (mode != "keep")
        server.ok("/resume", {})
        assert late.result()[0] == (200 if mode == "keep" else 503)
        choices = [event["choices"][0] for event in sse(stream.read())[:-1]]
    assert choices[-1]["finish_reason"] == reason
    tokens = [token for choice in choices for token in choice["token_ids"]]
    assert_from(old_oracle, tokens, [value for choice in choices for value in choice["logprobs"]["token_logprobs"]])


def test_sleep_and_wake(server, new_oracle):
    server.ok("/sleep?level=2", {})
    assert server.ok("/is_sleeping")["is_sleeping"] and "asleep" in refusal(server, "/v1/completions", BODY, 503)
    assert server.ok("/wake_up?tags=weights", {})["status"] == "sleeping"
    from_folder(server, "new")
    assert server.ok("/wake_up?tags=kv_cache", {})["status"] == "awake"
    assert_from(new_oracle, *answer(server))


def test_tokens_in_give_tokens_out_with_the_sets_they_were_drawn_from(server, old_oracle):
    params = {"n": 2, "max_tokens": 3, "ignore_eos": True, "temperature": 2.0, "top_k": 30, "logprobs": 1}
    body = {"token_ids": PROMPT, "features": None, "sampling_params": params | {"output_kind": 2, "seed": 0}}
    choices = server.ok("/inference/v1/generate", body)["choices"]
    assert [len(choice["token_ids"]) for choice in choices] == [3, 3]
    for choice in choices:
        rows = all_logprobs(old_oracle, PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1] / 2
        for row, entry, mask in zip(rows, choice["logprobs"]["content"], choice["sampling_mask"], strict=True):
            assert mask == sorted(row.topk(30).indices.tolist())
            assert math.isclose(entry["logprob"], row[entry["token_id"]] - row[mask].logsumexp(0), abs_tol=1e-4)
            assert {top["token_id"] for top in entry["top_logprobs"]} == {entry["token_id"], int(row.argmax())}
    streamed = [event["choices"][0] for event in server.events("/inference/v1/generate", body)[:-1]]
    assert [token for one in streamed if one["index"] == 1 for token in one["token_ids"]] == choices[1]["token_ids"]
    assert "top_k" in refusal(server, "/inference/v1/generate", body | {"sampling_params": {}}, 400)


@pytest.mark.slow
def test_a_restarted_engine_has_the_last_update_or_serves_nothing(server, new, old, checkpoints, new_oracle):
    folder = shutil.copytree(new, checkpoints / "latest")
    from_folder(server, "latest")
    server.ok("/pause", {})
    restart(server)
    assert "paused" in refusal(server, "/v1/completions", BODY, 503)
    server.ok("/resume", {})
    assert_from(new_oracle, *answer(server))
    shutil.copy(old / "model.safetensors", folder)
    for _ in range(2):
        restart(server)
        assert "it was restarted" in refusal(server, "/v1/completions", BODY, 503)
        assert not server.ok("/weight_info")["has_weights"]
        by_broadcast(server, weights_in(new))
        assert_from(new_oracle, *answer(server))


@pytest.mark.slow
def test_async_llm_has_the_same_under_vllms_names(old, new, new_oracle):
    async def answered():
        *_, result = [result async for result in llm.generate(PROMPT, exactly(1, logprobs=0), "only")]
        return result.outputs[0].token_ids, [result.outputs[0].cumulative_logprob]

    async def train():
        await llm.pause_generation(mode="keep")
        await llm.sleep(2, "keep")
        waiting = asyncio.create_task(answered())
        assert await llm.is_paused() and not await llm.wake_up(["weights"])
        await llm.start_weight_update()
        await llm.update_weights(WeightTransferUpdateRequest({"path": str(new)}))
        await llm.finish_weight_update("2")
        assert await llm.wake_up() and await llm.get_weight_version() == "2" and not waiting.done()
        await llm.resume_generation()
        assert_from(new_oracle, *await waiting)
        await llm.sleep()
        with pytest.raises(EveryflopError, match="asleep"):
            await answered()

    settings = {"enable_sleep_mode": True, "weight_transfer_config": {"backend": "folder"}}
    llm = AsyncLLM(AsyncEngineArgs(old, dtype="float32", gpu_memory_utilization=0.1, **settings))
    try:
        asyncio.run(train())
    finally:
        llm.shutdown()
