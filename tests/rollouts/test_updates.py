"""Sleep and weight updates on `LLM`, against transformers."""

import shutil

import pytest
import torch

from everyflop import EveryflopError, InputError, LoRARequest
from everyflop.core.request import Request
from everyflop.engine.control_commands import FinishUpdate, Pause, Resume, Sleep, WakeUp
from everyflop.layers.members import tensors_of
from everyflop.models.loading.in_place import Reloader
from tests.adapters import save_adapter
from tests.engine.common import exactly, open_llm, run
from tests.models.gguf.files import write_model
from tests.oracle import greedy, load_oracle
from tests.parallel.common import sizes, threaded_llm
from tests.rollouts.common import INPROC, PROMPT, answer, assert_from, update, weights_in
from tests.tiny import save_tiny_model

DOWN = "model.layers.1.mlp.down_proj.weight"
SLOW_FAMILIES = "qwen2", "phi3", "mixtral", "gpt_oss", "deepseek_v3", "gemma3_text", "gemma4_text"


@pytest.fixture(scope="module")
def shared_llm(old):
    return open_llm(old, enable_sleep_mode=True, enable_lora=True, async_scheduling=True, **INPROC)


@pytest.fixture
def llm(shared_llm):
    shared_llm.wake_up()
    shared_llm.collective_rpc("reload_weights")
    return shared_llm


def test_an_update_serves_the_new_weights_and_no_cached_page_of_the_old(llm, new, old_oracle, new_oracle):
    assert_from(old_oracle, *answer(llm))
    llm.start_weight_update()
    llm.update_weights({"update_info": {"weights": new_oracle.named_parameters()}})
    assert_from(old_oracle, *answer(llm))
    llm.finish_weight_update("v2")
    assert_from(new_oracle, *answer(llm))
    assert llm.get_weight_version() == "v2"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda pairs: [pair for pair in pairs if pair[0] != DOWN], f"lacks the tensor {DOWN}"),
        (lambda pairs: [(f"module.{name}", value) for name, value in pairs], "and has module."),
        (lambda pairs: [*pairs, ("model.extra.weight", torch.ones(2))], "holds model.extra.weight"),
        (lambda pairs: [*pairs, pairs[0]], "twice"),
        (lambda pairs: [(name, value.T if name == DOWN else value) for name, value in pairs], "has shape"),
        (lambda pairs: [(name, value / (name != DOWN)) for name, value in pairs], "NaN or infinite"),
        (lambda pairs: [(name, value.int() if name == DOWN else value) for name, value in pairs], "torch.int32"),
        (lambda pairs: [], "either tensors or one folder"),
    ],
)
def test_a_wrong_update_changes_nothing(llm, new, spoil, cause):
    before = answer(llm)
    with pytest.raises(EveryflopError, match=cause):
        update(llm, spoil(list(weights_in(new).items())))
    llm.reset_prefix_cache()
    assert answer(llm) == before


def test_a_trainer_that_fails_half_way_cannot_finish(llm, new, old_oracle):
    def failing():
        yield from list(weights_in(new).items())[:5]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        update(llm, failing())
    with pytest.raises(InputError, match="No update is under way"):
        llm.finish_weight_update()
    assert_from(old_oracle, *answer(llm))


def test_files_that_change_between_the_check_and_the_write_stop_the_engine(llm, old, new, tmp_path, monkeypatch):
    folder, load = shutil.copytree(new, tmp_path / "moving"), Reloader.load

    def load_and_overwrite(self, checkpoint, write):
        fingerprint = load(self, checkpoint, write)
        shutil.copy(old / "model.safetensors", folder)
        return fingerprint

    monkeypatch.setattr(Reloader, "load", load_and_overwrite)
    with pytest.raises(EveryflopError, match="changed while they were read"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    with pytest.raises(EveryflopError, match="has no weights"):
        answer(llm)


def test_a_tied_head_must_stay_tied(tmp_path):
    folders = [save_tiny_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in range(2)]
    llm, oracle = open_llm(folders[0], enable_sleep_mode=True, **INPROC), load_oracle(folders[1])
    with pytest.raises(EveryflopError, match="tied"):
        update(llm, oracle.state_dict() | {"lm_head.weight": torch.ones(320, 64)})
    for weights in (oracle.state_dict(), oracle.named_parameters()):
        update(llm, weights)
        assert_from(oracle, *answer(llm))


def test_level_1_keeps_weights_updates_and_adapters(llm, old, new, tmp_path):
    adapter = LoRARequest("a", 1, str(save_adapter(old, tmp_path, target_modules="all-linear")))
    addresses = [tensor.data_ptr() for tensor in tensors_of(llm.engine.runner.decoder)]
    for folder in (old, new):
        update(llm, weights_in(folder))
        before = answer(llm, lora_request=adapter)
        llm.sleep()
        with pytest.raises(EveryflopError, match="asleep"):
            answer(llm)
        assert (llm.wake_up(["weights"]), llm.is_sleeping(), llm.wake_up(["kv_cache"])) == (False, True, True)
        assert answer(llm, lora_request=adapter) == before
    assert_from(load_oracle(new, adapter.lora_path), *before)
    assert [tensor.data_ptr() for tensor in tensors_of(llm.engine.runner.decoder)] == addresses


def test_level_2_runs_nothing_until_it_has_weights_again(llm, new, new_oracle):
    llm.sleep(level=2)
    with pytest.raises(InputError, match="weights are asleep"):
        update(llm, weights_in(new))
    llm.wake_up()
    if llm.engine.runner.device.type == "cpu":
        assert not llm.engine.runner.decoder.embedding.any()
    with pytest.raises(EveryflopError, match="sleep at level 2 dropped them"):
        answer(llm)
    update(llm, weights_in(new))
    assert_from(new_oracle, *answer(llm))


def half_answered(engine, request_id, count):
    engine.add(Request(request_id, PROMPT, exactly(count)))
    return [token for _ in range(4) for token in engine.step().token_ids] + engine.loop.drain().token_ids


def the_rest(engine):
    tokens = []
    while engine.has_work:
        tokens += engine.step().token_ids
    engine.audit()
    return tokens


def test_a_request_goes_on_through_sleep(llm, old_oracle):
    tokens = half_answered(llm.engine, -1, 8)
    llm.engine.run_control(Sleep(1))
    assert not llm.engine.has_work
    llm.engine.run_control(WakeUp(None))
    assert tokens + the_rest(llm.engine) == greedy(old_oracle, PROMPT, 8)


@pytest.mark.parametrize("clear_cache", [True, False])
def test_a_request_that_spans_an_update_shares_no_page_with_later_ones(llm, new, new_oracle, clear_cache):
    engine = llm.engine
    llm.start_weight_update()
    llm.update_weights({"update_info": {"weights": weights_in(new)}})
    first, preemptions = half_answered(engine, -2 - clear_cache, 30), engine.stats().preemptions
    for command in (Pause(clear_cache), FinishUpdate(), Resume()):
        engine.run_control(command)
    rest = the_rest(engine)
    assert engine.stats().preemptions - preemptions == clear_cache
    assert (rest == greedy(new_oracle, PROMPT + first, len(rest))) == clear_cache
    answer(llm)
    output = run(llm, [PROMPT + first + rest], exactly(1, logprobs=0))[0].outputs[0]
    assert_from(new_oracle, output.token_ids, [output.cumulative_logprob], PROMPT + first + rest)


def test_pages_on_the_disk_go_with_the_weights_that_made_them(old, new, old_oracle, new_oracle, tmp_path):
    settings = {"kv_offload_gb": 0.001, "kv_offload_dir": tmp_path, **INPROC}
    llm = open_llm(old, **settings)
    answer(llm)
    update(llm, weights_in(new))
    assert_from(new_oracle, *answer(llm))
    llm.engine.close()
    assert len(list(tmp_path.glob("*/*/pages-*/*"))) >= 2
    llm = open_llm(old, **settings)
    assert_from(old_oracle, *answer(llm))
    assert llm.engine.stats().offload_disk_restores == 0
    llm.engine.close()


def test_a_model_that_is_quantised_as_it_loads_is_so_again(old, new):
    llm = open_llm(old, quantization="fp8", **INPROC)
    update(llm, weights_in(new))
    assert answer(llm) == answer(open_llm(new, quantization="fp8"))


def test_a_draft_model_sleeps_too_and_the_answers_are_the_new_models(old, new, new_oracle):
    drafting = {"model": str(old), "num_speculative_tokens": 2}
    llm = open_llm(old, speculative_config=drafting, enable_sleep_mode=True, **INPROC)
    embedding = llm.engine.runner.drafter.decoder.embedding
    before = embedding.clone()
    llm.sleep(2)
    llm.wake_up()
    update(llm, weights_in(new))
    assert torch.equal(embedding, before)
    assert_from(new_oracle, *answer(llm))


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe_text", *(pytest.param(family, marks=pytest.mark.slow) for family in SLOW_FAMILIES)]
)
def test_each_family_takes_the_tensors_of_transformers_model_after_starting_on_dummies(family, tmp_path):
    oracle = load_oracle(save_tiny_model(tmp_path, family))
    weights = oracle.state_dict()
    # These are arguments of the kernels, which no update can change.
    load_format = "auto" if family in ("gemma4_text", "deepseek_v3") else "dummy"
    llm = open_llm(tmp_path, load_format=load_format, enable_sleep_mode=True, **INPROC)
    llm.sleep(2)
    llm.wake_up()
    update(llm, weights)
    assert_from(oracle, *answer(llm))


@pytest.mark.parametrize("shape", [sizes(tensor=2), sizes(pipeline=2)], ids=["tensor", "pipeline"])
def test_no_rank_changes_unless_all_can(old, new, old_oracle, new_oracle, shape):
    weights = weights_in(new)
    spoiled = weights | {(name := "model.layers.0.mlp.down_proj.weight"): weights[name].clone()}
    # Only the follower reads this value.
    spoiled[name][0, -1] = torch.nan
    with threaded_llm(old, enable_sleep_mode=True, **shape, **INPROC) as llm:
        with pytest.raises(EveryflopError, match="NaN"):
            update(llm, spoiled)
        assert_from(old_oracle, *answer(llm))
        update(llm, weights)
        llm.sleep(1)
        llm.wake_up()
        assert_from(new_oracle, *answer(llm))


def test_a_gguf_model_sleeps_and_takes_no_update(tmp_path):
    llm = open_llm(write_model(tmp_path, "llama", {"": "Q8_0"}), enable_sleep_mode=True, **INPROC)
    before = answer(llm)
    with pytest.raises(InputError, match="GGUF"):
        update(llm, weights_in(tmp_path))
    llm.sleep(2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert answer(llm) == before


def test_each_feature_names_its_flag(old):
    llm = open_llm(old)
    for call, flag in ((llm.sleep, "enable-sleep-mode"), (llm.start_weight_update, "weight-transfer-config")):
        with pytest.raises(InputError, match=flag):
            call()
    with pytest.raises(InputError, match="backend"):
        open_llm(old, weight_transfer_config={"backend": "sparse_nccl"})
