import gc
import json
import random
import shutil
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from everyflop import LoRARequest
from everyflop.core.config import EngineConfig
from everyflop.core.errors import EveryflopError, InputError
from everyflop.core.request import Request
from everyflop.kv_cache.connectors.offload import store
from everyflop.kv_cache.connectors.offload.disk import DiskTier
from everyflop.kv_cache.connectors.offload.mover import Mover
from tests.adapters import save_adapter
from tests.engine.common import exactly, open_llm, random_ids, run, tokens
from tests.oracle import all_logprobs, load_oracle
from tests.parallel.common import sizes, threaded_llm
from tests.server.running import running_server
from tests.tiny import save_tiny_model

# A page of the tiny Llama.
PAGE_GB = 8192 / 2**30
PROMPT, PARAMS = random_ids(100), exactly(3, logprobs=2)
MODELS = {
    "llama": ("llama", {}, 10),
    "windows": ("mistral", {"sliding_window": 20}, 10),
    "mixed": ("gemma3_text", {}, 26),
    "recurrent": ("qwen3_5_text", {}, 10),
}


class LateMover(Mover):
    """Each copy runs as late as a device could run it, so a missing wait gives a wrong page."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.queue, self.lock, self.rng = [], threading.RLock(), random.Random(0)

    def save(self, pages, slots):
        self.queue.append((super().save, pages, slots))

    def load(self, pages, slots):
        self.queue.append((super().load, pages, slots))

    def run_while(self, is_needed):
        with self.lock:
            while any(is_needed(pages, slots) for _, pages, slots in list(self.queue)):
                copy, *arguments = self.queue.pop(0)
                copy(*arguments)

    def settle(self, wanted):
        self.run_while(lambda pages, slots: set(pages) & set(wanted))

    def is_nearly_done(self, pages):
        return self.rng.random() < 0.4

    def synchronize(self):
        self.run_while(lambda pages, slots: True)

    def host_bytes(self, slot):
        self.run_while(lambda pages, slots: slot in slots)
        return super().host_bytes(slot)


@pytest.fixture(autouse=True)
def late_copies_and_a_patient_engine(monkeypatch):
    monkeypatch.setattr(store, "READ_GRACE_S", 300)
    if not torch.cuda.is_available():
        monkeypatch.setattr(store, "Mover", LateMover)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_tiny_model(tmp_path_factory.mktemp(family), family, **settings)
        for name, (family, settings, _) in MODELS.items()
    }


def offloading(folder, disk=None, host_pages=200, start=open_llm, **settings):
    defaults = {"num_gpu_blocks_override": 10, "max_model_len": 160, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    return start(folder, kv_offload_gb=host_pages * PAGE_GB, kv_offload_dir=disk, **defaults | settings)


def evict(llm, prompts=2):
    for seed in range(prompts):
        run(llm, [random_ids(150, 1000 + seed)], exactly(1))


def answer(llm, prompt=PROMPT, **options):
    (result,) = run(llm, [prompt], PARAMS, **options)
    return result.num_cached_tokens, result.outputs[0].token_ids, result.outputs[0].logprobs


def left_on_disk(folder, disk, **settings):
    """What a hit on the device gave, in an engine that has since been closed."""
    llm = offloading(folder, disk, **settings)
    answer(llm)
    hit = answer(llm)
    llm.engine.close()
    return hit


def step_until_finished(engine, request_id):
    written = []
    for _ in range(100_000):
        output = engine.step()
        written += [token for key, token in zip(output.request_ids, output.token_ids, strict=True) if key == request_id]
        if request_id in output.finished:
            return written
    raise AssertionError("The request did not finish.")


@pytest.mark.parametrize("name", MODELS)
def test_host_and_disk_give_the_bits_of_a_hit_on_the_device(folders, tmp_path, name):
    settings = {"num_gpu_blocks_override": MODELS[name][2], "host_pages": 2000}
    llm = offloading(folders[name], tmp_path, **settings)
    answer(llm)
    hit = answer(llm)
    best = all_logprobs(load_oracle(folders[name]), PROMPT + hit[1])[99:-1].argmax(-1)
    assert hit[:2] == (96, best.tolist())
    evict(llm, 2 + llm.engine.runner.capacity.states // 3)
    assert answer(llm) == hit
    # Six pages, two within a window, six and two of each of two windows, six and a snapshot.
    needed = {"llama": 6, "windows": 2, "mixed": 10, "recurrent": 7}[name]
    assert (llm.engine.stats().offload_host_restores, llm.engine.stats().offload_disk_restores) == (needed, 0)
    llm.engine.close()
    restarted = offloading(folders[name], tmp_path, **settings)
    assert answer(restarted) == hit
    assert restarted.engine.stats().offload_disk_restores == needed


@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])])
def test_random_traffic_through_small_tiers_matches_an_engine_without_a_cache(folders, tmp_path, name):
    rng, stems = random.Random(1), [random_ids(110, seed) for seed in range(5)]
    prompts = [rng.choice(stems)[: rng.choice([40, 70, 110])] + random_ids(rng.randrange(3), n) for n in range(40)]
    params = [exactly(rng.choice([1, 4, 12]), prompt_logprobs=rng.choice([None, None, None, 0])) for _ in prompts]
    expected = tokens(open_llm(folders[name], enable_prefix_caching=False), prompts, params)
    settings = {"num_gpu_blocks_override": MODELS[name][2] + 4, "kv_offload_disk_gb": 400 * PAGE_GB}
    engine = offloading(folders[name], tmp_path, 24, async_scheduling=True, **settings).engine
    written, finished, added = [[] for _ in prompts], set(), 0
    while added < len(prompts) or engine.has_work:
        if added < len(prompts) and rng.random() < 0.5:
            engine.add(Request(added, prompts[added], params[added]))
            added += 1
        if added < len(prompts) and rng.random() < 0.1:
            engine.abort(rng.randrange(added + 1))
        # The disk runs free for a few steps, but no load on the machine can leave it far behind.
        if added % 3 == 0:
            assert all(tiers.drain(300) for tiers in engine.connector.tiers)
        output = engine.step()
        for key, token in zip(output.request_ids, output.token_ids, strict=True):
            written[key].append(token)
        finished |= output.finished.keys()
        engine.audit()
    assert len(finished) > 25 and all(written[key] == expected[key] for key in finished)
    stats = engine.stats()
    assert stats.held_pages == 0 and stats.offload_host_restores + stats.offload_disk_restores > 20


def test_version_1_names_and_payloads_stay_as_they_are(tiny, tmp_path):
    """If this fails, users' folders are orphaned or misread: keep the names, or raise the format's version."""
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"model_type": "llama", "vocab_size": 320, "num_hidden_layers": 2, "max_position_embeddings": 512} | shape
    (tmp_path / "config.json").write_text(json.dumps(config))
    rng, stored = np.random.RandomState(0), sorted(load_file(tiny / "model.safetensors").items())
    weights = {name: torch.tensor(rng.randint(-64, 64, value.shape) / 256).float() for name, value in stored}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    answer(offloading(tmp_path, tmp_path / "disk"), prompt := list(range(3, 20)))
    gc.collect()
    (entry,) = tmp_path.glob("disk/*/*/pages-*/*")
    assert entry.name == "0b60cf3389dc2ce9184b981aac6c0c34"
    layers = load_oracle(tmp_path)(torch.tensor([prompt[:16]]), use_cache=True).past_key_values.layers
    expected = torch.cat([tensor.flatten() for layer in layers for tensor in (layer.keys, layer.values)])
    torch.testing.assert_close(torch.tensor(np.frombuffer(entry.read_bytes()[48:], "<f4")), expected)


def test_a_duplicate_page_is_not_reused_while_it_is_being_saved(tiny):
    llm = offloading(tiny, num_gpu_blocks_override=16, max_num_batched_tokens=256)
    answer(llm)
    hit = answer(llm)
    run(llm, [[5]], exactly(1))
    assert llm.engine.stats().offload_host_saves == 6
    # Scoring computes the pages again, which frees the first copies for the next prompt.
    run(llm, [PROMPT], exactly(1, prompt_logprobs=0))
    evict(llm)
    assert answer(llm) == hit


def test_a_prompt_larger_than_the_host_streams_from_disk(tiny, tmp_path):
    settings = {"host_pages": 2, "kv_offload_disk_gb": 50 * PAGE_GB}
    hit = left_on_disk(tiny, tmp_path, **settings)
    assert answer(offloading(tiny, tmp_path, **settings)) == hit


def test_the_draft_models_pages_come_back_too(tiny, always_drafting):
    llm = offloading(tiny, speculative_config={"model": str(tiny), "num_speculative_tokens": 3})
    expected = tokens(llm, [PROMPT], exactly(13))
    evict(llm)
    before = llm.engine.stats()
    assert tokens(llm, [PROMPT], exactly(13)) == expected
    after = llm.engine.stats()
    assert after.offload_host_restores == 6
    assert after.accepted_tokens - before.accepted_tokens == after.draft_tokens - before.draft_tokens > 0


def test_samples_of_one_prompt_share_one_restore_which_listeners_hear_of(tiny):
    known = {}

    class Listener:
        cleared = known.clear

        def stored(self, keys, parent_key, token_ids, request, first):
            known.update((key, token_ids[16 * n : 16 * n + 16]) for n, key in enumerate(keys))

        def removed(self, keys):
            for key in keys:
                del known[key]

    llm = offloading(tiny, num_gpu_blocks_override=16)
    llm.engine.listen(Listener())
    answer(llm)
    evict(llm)
    run(llm, [PROMPT], exactly(2, n=3, temperature=1))
    assert (llm.engine.stats().offload_host_restores, llm.engine.stats().prefix_hit_tokens) == (6, 3 * 96)
    assert all(PROMPT[first : first + 16] in known.values() for first in range(0, 96, 16))


def test_pages_are_found_only_by_the_same_weights_and_settings(tiny, tmp_path):
    disk, moved, tuned = tmp_path / "disk", tmp_path / "moved", tmp_path / "tuned"
    hit = left_on_disk(tiny, disk)
    for copy in moved, tuned:
        shutil.copytree(tiny, copy)
    weights = load_file(tiny / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][37, 5] += 1
    save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    changes = [{"quantization": "fp8"}, {"load_format": "dummy"}, {"deterministic": True}, {"block_size": 32}]
    changes += [{"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8", "dtype": "float16"}]
    for folder, settings in [(tuned, {}), *((tiny, change) for change in changes)]:
        llm = offloading(folder, disk, **settings)
        assert (answer(llm)[0], llm.engine.stats().offload_disk_errors) == (0, 0), settings
        llm.engine.close()
    assert answer(offloading(moved, disk, max_num_seqs=2, num_gpu_blocks_override=12)) == hit


def test_adapters_and_salts_keep_their_own_pages_across_a_restart(tiny, tmp_path):
    loras = [LoRARequest("teal", 1, str(save_adapter(tiny, tmp_path / str(seed), seed))) for seed in range(2)]
    cases = [(None, None), (None, "teal"), (loras[0], None), (loras[1], None)]
    runs = []
    for _ in range(2):
        llm = offloading(tiny, tmp_path / "disk", enable_lora=True)
        prompts = [({"prompt_token_ids": PROMPT, "cache_salt": salt}, lora) for lora, salt in cases]
        runs.append([llm.generate(prompt, PARAMS, lora_request=lora)[0] for prompt, lora in prompts])
        llm.engine.close()
    for cold, warm in zip(*runs, strict=True):
        assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 96)
        assert warm.outputs[0].token_ids == cold.outputs[0].token_ids


def test_a_corrupt_entry_ends_the_prefix_there(tiny, tmp_path):
    hit = left_on_disk(tiny, tmp_path)
    # A prefix's first page is its most recently used.
    third = sorted(tmp_path.glob("*/*/pages-*/*"), key=lambda path: -path.stat().st_mtime_ns)[2]
    third.write_bytes(third.read_bytes()[:-4] + b"\0\0\xc0\x7f")
    llm = offloading(tiny, tmp_path)
    assert answer(llm)[:2] == (32, hit[1])
    assert llm.engine.stats().offload_disk_errors == 1


def test_others_pass_a_request_that_waits_for_a_hung_disk_and_it_then_recomputes(tiny, tmp_path, monkeypatch, caplog):
    hit, returns, read = left_on_disk(tiny, tmp_path), threading.Event(), DiskTier.read
    monkeypatch.setattr(DiskTier, "read", lambda *arguments: returns.wait(300) and read(*arguments))
    engine = offloading(tiny, tmp_path).engine
    engine.add(Request(0, PROMPT, PARAMS))
    engine.add(Request(1, [5, 6, 7], exactly(4)))
    assert len(step_until_finished(engine, 1)) == 4
    assert (engine.stats().waiting, engine.stats().held_pages) == (1, 6)
    engine.abort(0)
    assert engine.stats().held_pages == 0
    monkeypatch.setattr(store, "READ_GRACE_S", 0.01)
    engine.add(Request(2, PROMPT, PARAMS))
    assert step_until_finished(engine, 2) == hit[1]
    assert engine.stats().prefix_hit_tokens == 0 and "too slow" in caplog.text
    returns.set()
    engine.audit()


def test_reset_empties_every_tier_even_during_a_restore(tiny, tmp_path):
    hit, llm = left_on_disk(tiny, tmp_path), offloading(tiny, tmp_path)
    evict(llm)
    llm.engine.add(Request(-1, PROMPT, PARAMS))
    llm.engine.step()
    llm.reset_prefix_cache()
    assert step_until_finished(llm.engine, -1) == hit[1] and llm.engine.stats().prefix_hit_tokens == 0
    llm.reset_prefix_cache()
    llm.engine.close()
    assert not list(tmp_path.glob("*/*/pages-*/*"))


def test_nan_pages_that_were_offloaded_go_when_a_request_fails(tiny, tmp_path):
    llm, expected = offloading(tiny, tmp_path), answer(offloading(tiny))
    embedding = llm.engine.runner.decoder.embedding
    healthy, embedding[PROMPT[20]] = embedding[PROMPT[20]].clone(), torch.nan
    # A prompt that is withdrawn half-way has no logits to give it away.
    llm.engine.add(Request(-1, PROMPT, PARAMS))
    llm.engine.step()
    llm.engine.abort(-1)
    embedding[PROMPT[20]] = healthy
    evict(llm)
    with pytest.raises(EveryflopError, match="NaN"):
        answer(llm)
    assert llm.engine.stats().offload_host_restores == 4
    llm.engine.close()
    assert answer(offloading(tiny, tmp_path)) == expected


def test_an_interrupted_step_offloads_no_unwritten_page_and_keeps_the_disk(tiny, tmp_path, monkeypatch):
    def interrupt(plan, batch):
        raise KeyboardInterrupt

    hit, llm, other = left_on_disk(tiny, tmp_path), offloading(tiny, tmp_path), random_ids(50, 7)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine.runner, "launch", interrupt)
        tokens(llm, [PROMPT, other], PARAMS)
    evict(llm)
    assert answer(llm, other) == answer(offloading(tiny), other)
    assert answer(llm) == hit


@pytest.mark.parametrize(("name", "ranks"), [("llama", sizes(tensor=2)), ("recurrent", sizes(pipeline=2))])
def test_each_rank_restores_its_slice_and_a_page_that_one_lacks_is_a_miss(folders, tmp_path, name, ranks):
    def started():
        return offloading(folders[name], tmp_path, 2000, threaded_llm, **ranks)

    with started() as llm:
        answer(llm)
        hit = answer(llm)
        evict(llm)
        assert answer(llm) == hit and llm.engine.stats().offload_host_restores == 6
    with started() as llm:
        assert answer(llm) == hit and llm.engine.stats().offload_disk_restores >= 6
        leaders = llm.engine.connector.disk.folder
    for path in set(tmp_path.glob("*/*/pages-*/*")) - set(leaders.iterdir()):
        path.write_bytes(b"")
    with started() as llm:
        assert answer(llm)[:2] == (0, hit[1])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stopped_server_leaves_its_cache_for_the_next(tiny, tmp_path, ranks):
    flags = ["--device", "cpu", "--kv-offload-gb", 0.01, "--kv-offload-dir", tmp_path, "--kv-offload-disk-gb", 0.01]
    replies = []
    for restored in 0, 6:
        with running_server(tiny, *flags, "--tensor-parallel-size", ranks) as server:
            replies.append(server.ok("/v1/completions", {"prompt": PROMPT, "temperature": 0, "max_tokens": 8}))
            assert server.metric("everyflop:kv_offload_restores_total", tier="disk") == restored
            assert server.metric("everyflop:kv_offload_bytes", tier="host") >= restored * 8192 / ranks
            assert server.metric("vllm:prefix_cache_hits_total") == 16 * restored
    assert replies[0]["choices"] == replies[1]["choices"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_offload_gb": -1}, "0 or more"),
        ({"kv_offload_gb": float("nan")}, "0 or more"),
        ({"kv_offload_gb": "4"}, "number of GiB"),
        ({"kv_offload_dir": "pages"}, "needs kv_offload_gb"),
        ({"kv_offload_gb": 1, "kv_offload_dir": ""}, "name a folder"),
        ({"kv_offload_gb": 1, "kv_offload_disk_gb": 1}, "needs kv_offload_dir"),
        ({"kv_offload_gb": 1, "enable_prefix_caching": False}, "needs prefix caching"),
    ],
)
def test_wrong_settings_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        EngineConfig(**settings)


def test_sizes_that_cannot_work_are_refused(tiny, tmp_path):
    for settings, message in (
        ({"host_pages": 1}, "kv-offload-gb must be at least"),
        ({"host_pages": 2**50}, "GiB is free"),
        ({"kv_offload_disk_gb": 0}, "disk-gb must be at least"),
    ):
        with pytest.raises(InputError, match=message):
            offloading(tiny, tmp_path, **settings)
