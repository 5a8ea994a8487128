import json

import pytest

from everyflop.core.config import EngineConfig
from everyflop.core.errors import EveryflopError
from everyflop.models.config import read_spec
from tests.tiny import tiny_settings

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
NEWER = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
OLDER = {"rope_theta": 5e5, "rope_scaling": None}
SCALED = {"rope_parameters": YARN | {"rope_theta": 5e5}}


def spec_of(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    return read_spec(folder, EngineConfig(**settings))


def text_config(family="qwen3", **values):
    return tiny_settings(family, model_type=family, **values)


@pytest.mark.parametrize("family", ["qwen3", "smollm3"])
def test_scaling_added_to_a_newer_config_keeps_its_theta(tmp_path, family):
    spec = spec_of(tmp_path, text_config(family, **NEWER, rope_scaling=YARN))
    assert spec.layers[0].mixer.rope.theta == 5e5 and spec == spec_of(tmp_path, text_config(family, **SCALED))


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize(
    ("stored", "settings", "meant"),
    [
        *((form, {"rope_scaling": YARN}, SCALED) for form in (NEWER, OLDER)),
        *((form, {"hf_overrides": {"rope_parameters": YARN}}, SCALED) for form in (NEWER, OLDER)),
        (NEWER, {"hf_overrides": {"text_config": {"rope_parameters": YARN}}}, SCALED),
        (SCALED, {"hf_overrides": {"rope_scaling": None}}, NEWER),
        (OLDER | {"rope_scaling": YARN}, {"hf_overrides": NEWER}, NEWER),
        (SCALED, {"hf_overrides": {"rope_theta": 9.0}}, {"rope_parameters": YARN | {"rope_theta": 9.0}}),
        (SCALED, {"hf_overrides": {"num_hidden_layers": 1}}, SCALED | {"num_hidden_layers": 1}),
    ],
)
def test_an_override_gives_the_model_that_an_edited_config_would(tmp_path, multimodal, stored, settings, meant):
    def config(values):
        return {"model_type": "qwen3_vl", "text_config": text_config(**values)} if multimodal else text_config(**values)

    assert spec_of(tmp_path, config(stored), **settings) == spec_of(tmp_path, config(meant))
    assert spec_of(tmp_path, config(stored)) != spec_of(tmp_path, config(meant))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hf_overrides": {"architectures": ["Qwen3ForSequenceClassification"]}}, "with its overrides: architectures"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"hf_overrides": {"text_config": 3}}, "hf_overrides: text_config"),
        ({"hf_overrides": lambda config: config}, "hf_overrides must be a JSON object"),
        ({"config_format": "mistral"}, r"has no params\.json"),
        ({"tokenizer_mode": "grok2"}, "tokenizer_mode must be one of"),
        ({"download_dir": 3}, "download_dir must name a folder"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(EveryflopError, match=message):
        spec_of(tmp_path, text_config(), **settings)
