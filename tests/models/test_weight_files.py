import json

import pytest
import torch
from safetensors.torch import save_file

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError, ModelError
from everyflop.models.loading.checkpoint import SafetensorsCheckpoint

# vLLM 0.36's list, and two of earlier versions.
WORKING = ("auto", "hf", "dummy", "fastsafetensors", "instanttensor", "mistral", "runai_streamer", "safetensors")
REFUSED = (
    *("ipc_cache", "model_share", "modelexpress", "npcache", "pt", "runai_streamer_sharded", "sharded_state"),
    *("tensorizer", "bitsandbytes"),
)


def read(folder, files, weight_map=None):
    for name, values in files.items():
        save_file({key: torch.tensor(value) for key, value in values.items()}, folder / f"{name}.safetensors")
    if weight_map is not None:
        named = {key: f"{name}.safetensors" for key, name in weight_map.items()}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": named}))
    checkpoint = SafetensorsCheckpoint(folder, torch.device("cpu"))
    return {name: checkpoint.stored(name).item() for name in checkpoint.unread()}


@pytest.mark.parametrize(
    ("files", "weight_map"),
    [
        ({"one": {"a": 1, "b": 0}, "two": {"b": 2, "a": 0}}, {"a": "one", "b": "two"}),
        ({"model": {"a": 0, "c": 0}, "one": {"a": 1, "b": 2}, "zz": {"a": 0}}, {"a": "one", "b": "one"}),
        ({"model": {"a": 1}, "mtp": {"b": 2}}, {"a": "model", "b": "mtp"}),
        ({"model": {"a": 1, "b": 2}}, {"a": "one", "b": "two"}),
        ({"one": {"a": 1}, "two": {"b": 2}, "consolidated": {"a": 0}, "adapter_model": {"c": 0}}, None),
    ],
    ids=["stale copies in shards", "stale files", "a file beside the usual one", "stale index", "no index"],
)
def test_only_the_current_tensors_count(tmp_path, files, weight_map):
    assert read(tmp_path, files, weight_map) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("files", "weight_map", "message"),
    [
        ({"one": {"a": 1}, "model": {"a": 0, "b": 0}}, {"a": "one", "b": "two"}, r"two\.safetensors is missing"),
        ({}, {"a": "one"}, r"one\.safetensors is missing"),
        ({"one": {"a": 1}, "two": {"a": 2}}, None, r"a in one\.safetensors and again in two"),
        ({"one": {"a": 1}}, {"a": "../one"}, "outside the model's folder"),
        ({"one": {"a": 1}}, {}, "weight_map"),
        ({}, None, r"no \.safetensors weights"),
    ],
)
def test_weights_that_are_ambiguous_or_incomplete_are_refused(tmp_path, files, weight_map, message):
    with pytest.raises(ModelError, match=message):
        read(tmp_path, files, weight_map)


def test_each_load_format_of_vllm_is_taken_or_refused_by_name():
    assert [EngineConfig(load_format=name).load_format for name in WORKING] == list(WORKING)
    for name in REFUSED:
        with pytest.raises(InputError, match=f"load_format {name} is not supported: it"):
            EngineConfig(load_format=name)
