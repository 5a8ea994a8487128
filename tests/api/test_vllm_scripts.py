"""What scripts written for vLLM do, with only the package's name changed."""

from dataclasses import fields
from importlib import import_module

import pytest

from everyflop import LLM, BeamSearchParams, EngineArgs, RequestError, SamplingParams, StructuredOutputsParams
from tests.frontend.conftest import sentencepiece_folder  # noqa: F401
from tests.tiny import save_tiny_model, save_tiny_tokenizer

IMPORTS = {
    "sampling_params": "SamplingParams StructuredOutputsParams GuidedDecodingParams RequestOutputKind BeamSearchParams",
    "lora.request": "LoRARequest",
    "outputs": "RequestOutput CompletionOutput",
    "inputs": "TextPrompt TokensPrompt PromptType",
    "logprobs": "Logprob",
    "engine.arg_utils": "EngineArgs AsyncEngineArgs",
    "engine.async_llm_engine": "AsyncLLMEngine",
    "v1.engine.async_llm": "AsyncLLM",
    "utils": "random_uuid",
    "tokenizers": "get_tokenizer",
    "transformers_utils.tokenizer": "get_tokenizer",
    "distributed.parallel_state": "destroy_model_parallel destroy_distributed_environment",
}
# vLLM 0.36's names.
SAMPLING_FIELDS = """
    n presence_penalty frequency_penalty repetition_penalty temperature watermarking top_p top_k min_p seed stop
    stop_token_ids ignore_eos max_tokens min_tokens logprobs prompt_logprobs logprob_token_ids flat_logprobs detokenize
    skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval skip_clone
    structured_outputs logit_bias allowed_token_ids bad_words skip_reading_prefix_cache thinking_token_budget
    repetition_detection
"""
REFUSED_SAMPLING_FIELDS = """
    prompt_logprob_token_ids prompt_logprob_start extra_args routed_experts_prompt_start trace_decode_token_ids
"""
HONOURED_ARGUMENTS = {
    "logprobs_mode": "processed_logprobs",
    "enable_sleep_mode": True,
    "weight_transfer_config": {"backend": "ipc"},
    "tokenizer": "other",
    "tokenizer_mode": "mistral",
    "tokenizer_revision": "v2",
    "skip_tokenizer_init": True,
    "tensor_parallel_size": 2,
    "dtype": "float16",
    "quantization": "fp8",
    "revision": "v2",
    "chat_template": "{{ x }}",
    "seed": 1,
    "gpu_memory_utilization": 0.5,
    "enforce_eager": True,
    "hf_overrides": {"rope_theta": 5},
    "structured_outputs_config": {"backend": "xgrammar", "disable_additional_properties": True},
    "profiler_config": {"profiler": "torch", "torch_profiler_dir": "traces"},
    "max_logprobs": 0,
    "kv_cache_memory_bytes": 1 << 20,
    "chat_template_config": {"default_chat_template_kwargs": {"a": 1}, "chat_template_content_format": "openai"},
    "runner": "pooling",
    "convert": "embed",
    "pooler_config": {"pooling_type": "MEAN"},
    "allowed_local_media_path": "pictures",
    "allowed_media_domains": ["a.test"],
    "cpu_offload_gb": 0.0001,
    "mm_processor_kwargs": {"max_pixels": 4096},
}
IGNORED_ARGUMENTS = """
    trust_remote_code disable_custom_all_reduce
    attention_config compilation_config enable_extensible_kv_cache
"""
REFUSED_ARGUMENTS = """
    offload_group_size offload_num_in_group offload_prefetch_step
    offload_params enable_return_routed_experts return_sampling_mask hf_token
    quantization_config logits_processors
"""
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
CHAT = [{"role": "user", "content": "the hat"}]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    arguments = EngineArgs(folder, device="cpu", max_model_len=128, max_logprobs=40, runner="generate", revision=None)
    return LLM.from_engine_args(arguments)


def test_vllms_import_lines_work():
    for module, names in IMPORTS.items():
        assert set(names.split()) <= vars(import_module(f"everyflop.{module}")).keys()


def test_each_sampling_field_is_taken_or_refused_by_name():
    assert {field.name for field in fields(SamplingParams)} == {*SAMPLING_FIELDS.split(), "guided_decoding"}
    for name in REFUSED_SAMPLING_FIELDS.split():
        with pytest.raises(TypeError, match=name):
            SamplingParams(**{name: 1})
    choice = StructuredOutputsParams(choice=["a"])
    assert SamplingParams(guided_decoding=choice, seed=-1) == SamplingParams(structured_outputs=choice)


def test_each_argument_of_llm_is_honoured_or_refused_by_name_unless_it_changes_no_output(caplog):
    def settings(**given):
        arguments = EngineArgs("m", **given)
        return arguments.engine, arguments.frontend

    for name, value in HONOURED_ARGUMENTS.items():
        assert settings(**{name: value}) != settings(), name
    spelled_out = {"method": "ngram", "num_speculative_tokens": 2}
    assert settings(spec_method="ngram", spec_tokens=2) == settings(speculative_config=spelled_out)
    for name in IGNORED_ARGUMENTS.split():
        assert settings(**{name: 7}) == settings() and name in caplog.text
    for name in REFUSED_ARGUMENTS.split():
        with pytest.raises(TypeError, match=f"^{name} is "):
            settings(**{name: 7})


def test_prompts_and_options_in_vllms_forms(llm):
    ids = llm.get_tokenizer()("the cat and the hat").input_ids
    plain, listed = (llm.generate(prompt, GREEDY)[0] for prompt in ("the cat and the hat", ids))
    assert plain.outputs == listed.outputs and plain.metrics.num_generation_tokens == 4
    for options, kept in [
        ({"truncate_prompt_tokens": 3}, ids[-3:]),
        ({"truncation": True, "max_length": 3, "truncation_side": "right"}, ids[:3]),
    ]:
        assert llm.generate(plain.prompt, GREEDY, tokenization_kwargs=options)[0].prompt_token_ids == kept
    for call, name in [
        (lambda: llm.generate("a", tokenization_kwargs={"padding": True}), "padding"),
        (lambda: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal_data"),
        (lambda: llm.chat([CHAT, CHAT], priority=[]), "priority"),
        (lambda: llm.generate("a", SamplingParams(logprobs=41)), "max-logprobs"),
        (lambda: llm.generate("a", SamplingParams(watermarking=True)), "watermarking"),
    ]:
        with pytest.raises(RequestError, match=name):
            call()


def test_enqueued_prompts_and_chats_are_answered_together_and_once(llm):
    names = llm.enqueue(["a", "the cat"], GREEDY) + llm.enqueue_chat(CHAT, GREEDY)
    with pytest.raises(RequestError):
        llm.enqueue(["b", [10**9]], GREEDY)
    expected = llm.generate(["a", "the cat"], GREEDY) + llm.chat(CHAT, GREEDY)
    results = llm.wait_for_completion()
    assert [one.request_id for one in results] == names and len(set(names)) == 3
    assert [one.outputs for one in results] == [one.outputs for one in expected]
    assert llm.wait_for_completion() == []


def test_fields_set_after_the_parameters_were_built_count_and_are_checked(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens, params.logprobs, params.ignore_eos, params.temperature = 2, 40, True, 0
    assert list(map(len, llm.generate("a", params)[0].outputs[0].logprobs)) == [40, 40]
    params.top_p = 7
    with pytest.raises(RequestError, match="top_p"):
        llm.generate("a", params)


def test_a_request_can_leave_the_prefix_cache_unread(llm):
    settings = [SamplingParams(max_tokens=1, skip_reading_prefix_cache=skip) for skip in (None, None, True)]
    results = [llm.generate("z" * 40, params)[0] for params in settings]
    assert [(one.num_cached_tokens, one.num_cache_creation_tokens) for one in results] == [(0, 32), (32, 0), (0, 32)]


def test_one_beam_is_the_greedy_answer_and_more_beams_are_ranked(llm):
    (greedy,) = llm.generate("the cat", GREEDY)
    ((one,),), (three,) = (
        [found.sequences for found in llm.beam_search(["the cat"], BeamSearchParams(width, 4, ignore_eos=True))]
        for width in (1, 3)
    )
    answer = greedy.outputs[0]
    assert (one.tokens, one.text) == (greedy.prompt_token_ids + answer.token_ids, "the cat" + answer.text)
    scores = [beam.cum_logprob for beam in three]
    assert len(set(scores)) == 3 and scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_the_tokenizer_answers_as_that_of_transformers(kind, tmp_path, sentencepiece_folder):  # noqa: F811
    from transformers import PreTrainedTokenizerFast

    from everyflop.tokenizers import get_tokenizer

    folder = save_tiny_tokenizer(tmp_path) if kind == "byte_level" else sentencepiece_folder
    ours = get_tokenizer(folder)
    theirs = PreTrainedTokenizerFast.from_pretrained(folder, truncation_side="left", bos_token=ours.bos_token)
    text, texts = "the hall, 世界", ["a", "the hall is"]
    ids = [*theirs.encode(text), theirs.eos_token_id]
    for tokenizer in (ours, theirs):
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    for ask in [
        lambda t: (t(text).input_ids, t(text)["attention_mask"], t(texts, add_special_tokens=False)["input_ids"]),
        lambda t: [
            t(texts, padding=True, return_tensors="pt")[name].tolist() for name in ("input_ids", "attention_mask")
        ],
        lambda t: (t.encode(text, truncation=True, max_length=4), t.encode(text, return_tensors="np").tolist()),
        lambda t: t(text, return_offsets_mapping=True)["offset_mapping"],
        lambda t: (t.decode(ids), t.decode(ids, skip_special_tokens=True), t.decode(ids[1]), t.batch_decode([ids])),
        lambda t: (t.tokenize(text), t.convert_ids_to_tokens(ids), t.convert_tokens_to_string(t.tokenize(text))),
        lambda t: (t.convert_tokens_to_ids(t.eos_token), t.convert_tokens_to_ids(["a"]), t.get_vocab()),
        lambda t: (len(t), t.vocab_size, t.pad_token_id, t.bos_token_id, t.get_added_vocab(), t.chat_template),
        lambda t: t.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True),
        lambda t: t.apply_chat_template([CHAT], chat_template="{{ x }}", x="a", return_dict=True)["input_ids"],
        lambda t: t.apply_chat_template(CHAT, return_dict=False, return_tensors="pt").tolist(),
    ]:
        assert ask(ours) == ask(theirs)
