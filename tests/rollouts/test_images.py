"""Training a model that takes images."""

import base64
import io

import pytest
import torch

from tests.engine.common import exactly, open_llm
from tests.rollouts.common import INPROC, update
from tests.server.running import running_server
from tests.vision.families import FAMILIES, PICTURES, TinyModel


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3", "gemma4", "internvl"))]
)
@torch.no_grad()
def test_an_update_changes_the_tower_too_unless_it_has_none_of_it(name, tmp_path):
    model = TinyModel(FAMILIES[name], tmp_path)
    llm, prompt = open_llm(tmp_path, enable_sleep_mode=True, **INPROC), model.prompt(PICTURES[0])

    def error():
        return model.error(prompt, llm.generate(prompt, exactly(2, logprobs=5, logit_bias={model.token: -100}))[0])

    assert error() < 1e-3
    for weight_name, weight in model.oracle.named_parameters():
        weight.mul_(1 if "language_model" in weight_name else 1.3)
    assert error() > 1e-2
    update(llm, weights := model.oracle.state_dict())
    assert error() < 1e-3
    llm.sleep(2)
    llm.wake_up()
    update(llm, {key: weight for key, weight in weights.items() if "language_model" in key or "lm_head" in key})
    assert error() < 1e-3


@pytest.mark.slow
def test_the_features_that_render_gives_go_with_a_trainers_own_token_ids(tmp_path):
    model, file = TinyModel(FAMILIES["qwen3_vl"], tmp_path), io.BytesIO()
    PICTURES[0].save(file, "PNG")
    part = {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"}}
    with running_server(tmp_path, "--dtype", "float32") as server:
        rendered = server.ok("/v1/chat/completions/render", {"messages": [{"role": "user", "content": [part]}]})
        (place,) = rendered["features"]["mm_placeholders"]["image"]
        assert rendered["token_ids"].index(model.token) == place["offset"]
        prompt = [40] * 30 + [model.token] * place["length"] + [50, 60]
        body = {"token_ids": prompt, "sampling_params": {"max_tokens": 1, "temperature": 0, "logprobs": 0}}
        features = rendered["features"] | {"mm_placeholders": {"image": [place | {"offset": 30}]}}
        (choice,) = server.ok("/inference/v1/generate", body | {"features": features})["choices"]
        for wrong in ({"kwargs_data": {"image": ["gAQu"]}}, {"mm_placeholders": {"image": [place | {"offset": 999}]}}):
            assert server.call("/inference/v1/generate", body | {"features": features | wrong})[0] == 400
    (entry,) = choice["logprobs"]["content"]
    assert abs(model.logprobs(prompt, len(prompt), PICTURES[:1])[-1, entry["token_id"]] - entry["logprob"]) < 1e-3
