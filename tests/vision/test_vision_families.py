"""Each family with images in its prompts, against transformers."""

import json
import re
import shutil
from contextlib import suppress
from importlib.resources import files

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.image_tokens import compare
from everyflop import EveryflopError, LoRARequest
from everyflop.engine.vision_startup import image_limits
from everyflop.models.config import spec_from_config
from everyflop.models.fields import Fields
from everyflop.models.names import plain_name
from everyflop.models.vision.families import read_vision
from tests.adapters import random_adapter
from tests.engine.common import exactly, open_llm
from tests.models.test_mistral import PARAMS, consolidated
from tests.parallel.common import sizes, threaded_llm
from tests.speculation.heads import own_head
from tests.vision.families import FAMILIES, PICTURES, VOCAB_SIZE

TOLERANCE = 1e-3
A, B, C = PICTURES
QUICK = "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3", "internvl", "smolvlm"


def each(names, quick=()):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def ask(llm, model, prompts, count=4, oracle=None, **options):
    """Checks every answer."""
    params = exactly(count, logprobs=5, logit_bias={model.token: -100})
    results = llm.generate(prompts, params, **options)
    llm.engine.audit()
    for prompt, result in zip(prompts, results, strict=True):
        assert model.error(prompt, result, oracle) < TOLERANCE
    return results


def copy_of(model, folder, rename=lambda tensors: tensors, **config):
    shutil.copytree(model.folder, folder, dirs_exist_ok=True)
    save_file(rename(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    values = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(
        json.dumps({name: value for name, value in values.items() if value is not None})
    )
    return folder


def renamed(tensors, *rules):
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


@pytest.mark.parametrize("name", each(FAMILIES, QUICK))
def test_answers_match_transformers_in_chunks_and_from_the_caches(name, tiny_model):
    model = tiny_model(name)
    llm = open_llm(model.folder, max_num_batched_tokens=72 if name == "gemma4" else 28)
    ask(llm, model, [model.prompt(A), {"prompt": "Words alone"}, model.prompt(B, A, before="")])
    assert llm.engine.stats().encoded_images == 2

    # The last has the very tokens of the first, and other pixels.
    again, other = ask(llm, model, [model.prompt(A, after="and say what it shows me now"), model.prompt(C)])
    assert llm.engine.stats().encoded_images == 3
    assert other.num_cached_tokens <= other.prompt_token_ids.index(model.token) < again.num_cached_tokens


@pytest.mark.parametrize("name", each(["qwen3_vl", "qwen3_5", "gemma3"], ["qwen3_vl"]))
def test_preemption_drafts_and_overlap_change_nothing(name, tiny_model):
    model = tiny_model(name)
    drafts = {"method": "draft_model", "model": str(model.folder), "num_speculative_tokens": 2}
    llm = open_llm(model.folder, speculative_config=drafts, async_scheduling=True, encoder_cache_tokens=40)
    scheduler = llm.engine.loop.scheduler
    schedule = scheduler._continue_running

    def preempting(budget, images):
        if llm.engine.stats().steps in (2, 8) and len(scheduler.running):
            scheduler._preempt(int(scheduler.running[-1]))
            scheduler.cache.forget_prefixes()
        return schedule(budget, images)

    scheduler._continue_running = preempting
    ask(llm, model, [model.prompt(A, B), model.prompt(C)], count=20)
    assert llm.engine.stats().draft_tokens > 0 and llm.engine.stats().preemptions > 0


@pytest.mark.parametrize(
    "name", each(["internvl", "qwen3_vl", "gemma3", "gemma4_small", "mistral3", "smolvlm"], ["internvl"])
)
def test_adapters_of_the_language_model_the_tower_and_both_match_peft(name, tiny_model, tmp_path):
    model = tiny_model(name)
    llm, prompts = open_llm(model.folder, enable_lora=True, max_loras=1), [model.prompt(A)]
    (plain,) = ask(llm, model, prompts)
    kinds = torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d
    modules = [name for name, module in model.oracle.named_modules() if isinstance(module, kinds)]
    modules = [name for name in modules if name != "lm_head" and ".head." not in name]
    text = [name for name in modules if "language_model" in name or "text_model" in name]
    for number, targets in enumerate([modules, text, sorted(set(modules) - set(text))], 1):
        adapted = random_adapter(model.load(), number, target_modules=targets, alpha_pattern={targets[-1]: 40}).eval()
        adapted.save_pretrained(folder := tmp_path / str(number))
        ask(llm, model, prompts, oracle=adapted, lora_request=LoRARequest(str(number), number, str(folder)))
        assert model.error(prompts[0], plain, adapted) > 20 * TOLERANCE


@pytest.mark.parametrize("name", each(["qwen3_vl", "gemma4", "internvl", "gemma3"], ["qwen3_vl"]))
def test_images_padded_to_the_towers_graphs_give_the_same_answers(name, tiny_model):
    """Without a GPU, what would be captured runs in place of each graph."""
    model = tiny_model(name)
    llm, replayed = open_llm(model.folder, max_num_batched_tokens=2048), []
    graphs = llm.engine.runner.images.graphs or llm.engine.runner.images.plan_graphs(512)
    replays = graphs.replays or graphs.parts()
    graphs.replays = {size: lambda run=run: replayed.append(run()) for size, run in replays.items()}
    ask(llm, model, [model.prompt(A), model.prompt(B, C)])
    assert len(replayed) == 3


def test_an_adapter_that_replaces_the_projector_is_refused(tiny_model, tmp_path):
    model = tiny_model("internvl")
    random_adapter(model.load(), target_modules=["q_proj"], modules_to_save=["linear_2"]).save_pretrained(tmp_path)
    with pytest.raises(EveryflopError, match="modules_to_save"):
        open_llm(model.folder, enable_lora=True).engine.load_adapter(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline"),
    [
        ("qwen3_vl", 2, 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("qwen3_vl", 1, 3), ("gemma3", 2, 2))),
    ],
)
def test_ranks_give_the_same_answers_with_an_adapter_too(name, tensor, pipeline, tiny_model, tmp_path):
    model = tiny_model(name)
    adapted = random_adapter(model.load()).eval()
    adapted.save_pretrained(tmp_path)
    with threaded_llm(model.folder, enable_lora=True, max_num_batched_tokens=28, **sizes(tensor, pipeline)) as llm:
        ask(llm, model, [model.prompt(A, B), model.prompt(C)])
        ask(llm, model, [model.prompt(A)], oracle=adapted, lora_request=LoRARequest("all", 1, str(tmp_path)))


def test_a_quantised_checkpoint_runs_whichever_modules_it_quantised(tiny_model, tmp_path):
    model, oracle = tiny_model("qwen3_vl"), tiny_model("qwen3_vl").load()

    def quantised(tensors):
        for name, module in oracle.named_modules():
            if isinstance(module, torch.nn.Linear) and re.search(r"(layers|blocks\.1)\.", name):
                scale = module.weight.data.abs().amax(1, keepdim=True) / 448
                values = (module.weight.data / scale).to(torch.float8_e4m3fn)
                tensors |= {f"{name}.weight": values, f"{name}.weight_scale": scale}
                module.weight.data = values.float() * scale
        return tensors

    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    settings = {"quant_method": "compressed-tensors", "format": "naive-quantized", "ignore": ["lm_head", "re:.*merger"]}
    settings["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    llm = open_llm(copy_of(model, tmp_path, quantised, quantization_config=settings))
    (result,) = ask(llm, model, [prompt := model.prompt(A)], oracle=oracle)
    assert model.error(prompt, result) > 20 * TOLERANCE


@pytest.mark.slow
def test_qwen3_vls_experts_load_either_way_round(tiny_model, tmp_path):
    model = tiny_model("qwen3_vl_moe")

    def transposed(tensors):
        return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}

    ask(open_llm(copy_of(model, tmp_path, transposed)), model, [model.prompt(A)])


def test_internvl_in_its_makers_layout_is_the_same_model(tiny_model, tmp_path):
    model = tiny_model("internvl")

    def original(tensors):
        for name in [name for name in tensors if ".attention.q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
        return renamed(
            tensors,
            *((r"^(model\.)?vision_tower", "vision_model"), (r"\.layer\.", ".layers."), ("lambda_", "ls")),
            *(("cls_token", "class_embedding"), ("position_embeddings", "position_embedding")),
            *(("patch_embeddings.projection", "patch_embedding"), ("attention.projection_layer", "attn.proj")),
            *(("layernorm_before", "norm1"), ("layernorm_after", "norm2"), (".*projector.layer_norm", "mlp1.0")),
            *((".*projector.linear_1", "mlp1.1"), (".*projector.linear_2", "mlp1.3")),
        )

    vision = model.family.vision | {"image_size": 24, "patch_size": 4, "qkv_bias": True, "qk_normalization": False}
    config = {"model_type": "internvl_chat", "architectures": ["InternVLChatModel"], "ps_version": "v2"}
    config |= {"vision_config": vision | {"norm_type": "layer_norm"}, "text_config": None, "max_dynamic_patch": 6}
    text = json.loads((model.folder / "config.json").read_text())["text_config"]
    llm = open_llm(copy_of(model, tmp_path, original, llm_config=text, **config))
    prompt = model.prompt(A)
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "family", model.family._replace(settings=model.family.settings | imagenet))
        ask(llm, model, [prompt | {"prompt": prompt["prompt"].replace("<IMG_CONTEXT>", "<image>")}])


@pytest.mark.slow
def test_mistrals_own_layout_is_the_same_model(tiny_model, tmp_path):
    model = tiny_model("mistral3")
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    tensors = {plain_name(name): each for name, each in load_file(tmp_path / "model.safetensors").items()}
    tower = {name: tensors.pop(name) for name in list(tensors) if name.startswith(("vision", "multi"))}
    for name in [name for name in tower if re.search("[qk]_proj", name)]:
        tower[name] = tower[name][[row // 24 * 24 + row % 24 // 2 + row % 2 * 12 for row in range(48)]]
    tower = renamed(
        tower,
        *(("vision_tower", "vision_encoder"), (r"\.([qkvo])_proj", r".w\1"), ("multi_modal_projector.", "")),
        *(("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"), ("^norm", "pre_mm_projector_norm")),
        *(("linear_1", "vision_language_adapter.w_in"), ("linear_2", "vision_language_adapter.w_out")),
    )
    save_file(consolidated(tensors) | tower, tmp_path / "consolidated.safetensors")
    vision = model.family.vision | {"mm_projector_id": "patch_merge", "spatial_merge_size": 2, "adapter_bias": False}
    text = {"vocab_size": VOCAB_SIZE, "norm_eps": 1e-6, "rope_theta": 1e4}
    text["tied_embeddings"] = "lm_head.weight" not in tensors
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | text | {"vision_encoder": vision}))
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).unlink()
    ask(open_llm(tmp_path), model, [model.prompt(A)])


@pytest.mark.slow
def test_qwens_prediction_head_drafts_after_an_image(tiny_model, tmp_path):
    model = tiny_model("qwen3_5")
    stored = load_file(own_head(tmp_path, "qwen3_5_text").model / "model.safetensors")
    head = {name: each for name, each in stored.items() if name.startswith("mtp.")}
    folder = copy_of(model, tmp_path / "seeing", lambda tensors: tensors | head)
    llm = open_llm(folder, speculative_config={"method": "mtp", "num_speculative_tokens": 2}, async_scheduling=True)
    ask(llm, model, [model.prompt(A, B), model.prompt(C)], count=16)
    assert llm.engine.stats().draft_tokens > 0


@pytest.mark.parametrize("name", each(["qwen3_vl", "gemma3", "gemma4", "mistral3", "internvl", "smolvlm"], QUICK))
def test_no_value_in_a_towers_config_gives_a_traceback(name, tiny_model):
    config = json.loads((tiny_model(name).folder / "config.json").read_text())
    text, vision = spec_from_config(Fields(config)), config["vision_config"]
    for odd in (None, "", "x", -1, 0, 1, 3, 1.5, 999, 2**70, True, [], [None], [[], {}, 1], [0.0], {}, {"a": 1}):
        changes = [{key: odd} for key in config.keys() - {"model_type", "text_config"}]
        for change in changes + [{"vision_config": vision | {key: odd}} for key in vision]:
            with suppress(EveryflopError):
                if spec := read_vision(Fields(config | change), text):
                    limits = image_limits(spec, text, 64)
                    assert 0 < limits.token_side <= (limits.tile_side or limits.token_side), change


def test_without_its_tower_a_model_answers_text_and_refuses_images(tiny_model, tmp_path, caplog):
    model = tiny_model("smolvlm")
    stripped = copy_of(model, tmp_path, lambda all: {name: each for name, each in all.items() if "vision" not in name})
    for llm in open_llm(model.folder, language_model_only=True), open_llm(stripped):
        assert llm.engine.runner.images is None
        ask(llm, model, [{"prompt": "Words alone"}])
        with pytest.raises(EveryflopError, match="image"):
            llm.generate(model.prompt(A))
    assert "its checkpoint lacks" in caplog.text


def test_an_image_that_cannot_run_is_refused_with_the_way_out(tiny_model):
    model = tiny_model("gemma3")
    for settings, message in (
        ({"encoder_cache_tokens": 24}, "Image 1 makes 25 tokens.*--encoder-cache-tokens"),
        ({"max_num_batched_tokens": 24}, "Image 1 has 25 tokens.*--max-num-batched-tokens"),
        ({"mm_processor_kwargs": {"size": {"height": 20, "width": 20}}}, "takes squares of 40"),
    ):
        llm = open_llm(model.folder, **settings)
        with pytest.raises(EveryflopError, match=message):
            llm.generate(model.prompt(A))
        assert not llm.engine.has_work


@pytest.mark.slow
def test_offloaded_pages_come_back_only_for_the_same_image(tiny_model, tmp_path):
    model = tiny_model("qwen3_vl")
    settings = {"kv_offload_gb": 0.01, "kv_offload_dir": tmp_path}
    llm = open_llm(model.folder, **settings)
    ask(llm, model, [model.prompt(A)])
    llm.engine.close()
    llm = open_llm(model.folder, **settings)
    other, same = (ask(llm, model, [model.prompt(picture)])[0] for picture in (C, A))
    llm.engine.close()
    assert other.num_cached_tokens == 0 and same.num_cached_tokens >= 48


@pytest.mark.slow
def test_smolvlms_real_weights_give_transformers_tokens():
    """On whole pictures: with tiles it takes minutes, and `benchmarks.image_tokens` does that."""
    paths = [files(pytest.importorskip("sklearn.datasets.images")) / name for name in ("china.jpg", "flower.jpg")]
    rows = list(compare("HuggingFaceTB/SmolVLM-256M-Instruct", paths, 12, do_image_splitting=False))
    assert [row["equal"] for row in rows] == [True] * 3
    assert rows[0]["text"] != rows[1]["text"]
