"""Whatever the division, the output is the single process's."""

from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from everyflop import LoRARequest, SamplingParams, StructuredOutputsParams
from everyflop.core.ranks import RankError
from everyflop.layers.linear import Linear
from everyflop.layers.parts import find_parts
from tests.adapters import save_adapter
from tests.engine.common import exactly, open_llm, random_ids, tokens
from tests.models.quantized import stored
from tests.parallel.common import GEMMA_EXTRAS, PROMPTS, answers, assert_same, sizes, threaded_llm
from tests.tiny import save_tiny_model

SMALL = {"max_num_batched_tokens": 48, "max_model_len": 128}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
WITH_EXPERTS = [sizes(2), sizes(4), sizes(4, experts=True), sizes(2, 2, experts=True)]
DENSE = [sizes(2), sizes(4), sizes(1, 2)]
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, DENSE),
    "tied, uneven": (
        "qwen3",
        {"tie_word_embeddings": True, "vocab_size": 331, "intermediate_size": 160, "num_hidden_layers": 4},
        [sizes(4), sizes(1, 3), sizes(2, 2)],
    ),
    "phi3": ("phi3", {}, DENSE),
    "gemma3": ("gemma3_text", {}, DENSE),
    "gemma4 extras": ("gemma4_text", GEMMA_EXTRAS, [sizes(2), sizes(4)]),
    "gemma4 experts": (
        "gemma4_text",
        GEMMA_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        WITH_EXPERTS,
    ),
    "mixtral": ("mixtral", {}, WITH_EXPERTS),
    "qwen3_moe": ("qwen3_moe", {}, WITH_EXPERTS),
    "gpt_oss": ("gpt_oss", {}, WITH_EXPERTS),
    "deepseek_v2": ("deepseek_v2", {}, WITH_EXPERTS),
    "deepseek_v3": ("deepseek_v3", {}, WITH_EXPERTS),
    "qwen3_5": ("qwen3_5_text", {}, DENSE),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, WITH_EXPERTS),
    "deepseek_v32": ("deepseek_v32", {}, [sizes(2, 2)]),
    "gpt2": ("gpt2", {}, [sizes(2, 2)]),
    "opt": ("opt", {"tie_word_embeddings": True}, [sizes(2, 2)]),
    "glm4": ("glm4", {}, [sizes(4)]),
    "llama4": ("llama4_text", {}, [sizes(2), sizes(2, experts=True)]),
    "nemotron_h": ("nemotron_h", {}, [sizes(2, 2)]),
    "nemotron latent": ("nemotron_h", {"moe_latent_size": 32}, [sizes(2), sizes(2, experts=True)]),
    "qwen3_next": ("qwen3_next", {}, [sizes(2)]),
}


@pytest.mark.parametrize(
    "name", [name if name == "llama" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_family_gives_the_single_process_output(tmp_path, name):
    family, overrides, divisions = MODELS[name]
    folder = save_tiny_model(tmp_path, family, **overrides)
    expected = answers(open_llm(folder, device="cpu", **SMALL))
    for division in divisions:
        with threaded_llm(folder, async_scheduling=True, **SMALL, **division) as llm:
            assert_same(answers(llm), expected)
            # Now from cached pages, and snapshots of recurrent state.
            assert tokens(llm, PROMPTS, exactly(6)) == expected[0]


@pytest.mark.parametrize(
    "name",
    [
        "gptq asymmetric",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("awq", "modelopt nvfp4", "mxfp4", "mxfp8")),
    ],
)
def test_quantised_model_gives_the_single_process_output(tmp_path, name):
    settings, writer = stored.PLAIN_FORMATS[name]
    head = {"lm_head": writer} if name.startswith("gptq") else {}
    stored.save_checkpoint(tmp_path, settings | dict.fromkeys(head, True), writer, **head)
    expected = answers(open_llm(tmp_path, device="cpu"), PROMPTS[:2])
    for size in (2, 4):
        with threaded_llm(tmp_path, **sizes(size)) as llm:
            assert_same(answers(llm, PROMPTS[:2]), expected)


@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("phi3", "qwen3_5_text", "deepseek_v3"))],
)
def test_adapters_take_turns_in_one_slot_on_every_rank(tmp_path, family):
    folder = save_tiny_model(tmp_path / "model", family)
    first, second = (
        LoRARequest(f"a{seed}", seed, str(save_adapter(folder, tmp_path / f"a{seed}", seed))) for seed in (1, 2)
    )
    ask = partial(answers, lora_request=[first, second, None])
    alone = open_llm(folder, device="cpu", enable_lora=True)
    expected = ask(alone)
    assert expected[0][:2] != answers(alone)[0][:2]
    for division in (sizes(4), sizes(2, 2, experts=True)):
        with threaded_llm(folder, enable_lora=True, max_loras=1, **division) as llm:
            assert_same(ask(llm), expected)
            assert_same(ask(llm), expected)


@pytest.mark.parametrize("method", [pytest.param("ngram", marks=pytest.mark.slow), "draft_model"])
def test_speculation_changes_nothing(tiny, method):
    prompts, params = [random_ids(5) * 6, random_ids(9)], exactly(40)
    settings = {"method": method, "num_speculative_tokens": 3} | ({"model": str(tiny)} if method != "ngram" else {})
    with threaded_llm(tiny, speculative_config=settings, **sizes(2, 2)) as llm:
        assert tokens(llm, prompts, params) == tokens(open_llm(tiny, device="cpu"), prompts, params)
        assert llm.engine.stats().draft_tokens > 0


@pytest.mark.slow
def test_only_the_leader_draws_preempts_and_cancels(tiny):
    """Followers have no scheduler, clock or seed. They never see a penalty or a mask, so their own draws differ."""

    def work(llm):
        params = [
            SamplingParams(max_tokens=60, ignore_eos=True, top_k=20, repetition_penalty=1.5),
            SamplingParams(max_tokens=60, ignore_eos=True, logit_bias={319: 4.0}),
            SamplingParams(max_tokens=60, structured_outputs=StructuredOutputsParams(regex="[a-f]{50}")),
        ]
        with llm.run() as abandoned:
            abandoned.add(llm.frontend.prompt_job([PROMPTS[2]], params[0]))
            for _ in range(3):
                abandoned.step()
        return tokens(llm, [random_ids(30, seed) for seed in range(3)], params)

    settings = SMALL | {"seed": 1, "num_gpu_blocks_override": 10, "async_scheduling": True}
    with threaded_llm(tiny, **settings, **sizes(2, 2)) as llm:
        assert work(llm) == work(open_llm(tiny, device="cpu", **settings))
        assert llm.engine.stats().preemptions > 0


def test_in_a_pipeline_half_the_sequences_decode_while_the_other_half_are_in_flight(tiny, monkeypatch):
    prompts, plans = [random_ids(5, seed) for seed in range(6)], []
    with threaded_llm(tiny, async_scheduling=True, **sizes(1, 2)) as llm:
        launch = llm.engine.runner.launch
        monkeypatch.setattr(llm.engine.runner, "launch", lambda plan, batch: plans.append(plan) or launch(plan, batch))
        assert tokens(llm, prompts, exactly(8)) == tokens(open_llm(tiny, device="cpu"), prompts, exactly(8))
    assert [len(plan.counts) for plan in plans] == [6, *[3] * 14]
    assert all(plan.token_ids.min() >= 0 for plan in plans)


def test_a_rank_holds_only_its_share(tiny):
    def held_bytes(llm):
        decoder = llm.engine.runner.decoder
        return decoder.embedding.nbytes + sum(linear.weight.nbytes for linear in find_parts(decoder, Linear))

    whole = open_llm(tiny, device="cpu")
    for division in (sizes(2), sizes(1, 2)):
        with threaded_llm(tiny, **division) as llm:
            assert held_bytes(llm) == held_bytes(whole) // 2
            assert llm.engine.runner.model.storage[:, 0].nbytes == whole.engine.runner.model.storage[:, 0].nbytes // 2
            assert llm.engine.cost == whole.engine.cost


@pytest.mark.slow
def test_a_missing_expert_fails_the_rank_that_owns_it(tmp_path):
    folder = save_tiny_model(tmp_path, "mixtral")
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    save_file(tensors, folder / "model.safetensors")
    with (
        pytest.raises(RankError, match=r"^Rank 1 failed: .* lacks the tensor .*experts\.3\.w2"),
        threaded_llm(folder, **sizes(2, experts=True)),
    ):
        pass
