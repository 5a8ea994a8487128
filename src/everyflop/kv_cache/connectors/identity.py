"""Names everything outside a request that decides a page's bytes. A page's own key covers the request's part."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash

from everyflop import __version__
from everyflop.core.config import EngineConfig
from everyflop.hardware.device import device_name
from everyflop.kernels.attention.nvfp4_pages import VERSION as NVFP4_VERSION
from everyflop.models.config import CONFIG_FILES
from everyflop.models.loading.checkpoint import shard_paths
from everyflop.runner.paged_model import PagedModel
from everyflop.runner.sizing import NVFP4
from everyflop.support.progress import progress_bar

_HASHING_THREADS = 8


def identity_of(config: EngineConfig, models: list[tuple[Path, PagedModel]], rank: int) -> bytes:
    """`models` holds the model and any draft model. Paths and names play no part, so a moved model keeps its pages."""
    device = models[0][1].device
    facts: dict[str, Any] = {
        "models": [_model_facts(folder, model, config.load_format == "dummy") for folder, model in models],
        "quantization": config.quantization,
        "rank": [rank, config.tensor_parallel_size, config.pipeline_parallel_size],
    }
    if config.config_overrides:
        facts["overrides"] = config.config_overrides
    if config.deterministic or config.load_format == "dummy":
        # Other kernels round differently, and another generator draws other weights.
        facts["exact"] = [config.deterministic, config.enable_lora, device_name(device), __version__, torch.__version__]
    return hashlib.blake2b(json.dumps(facts, sort_keys=True).encode(), digest_size=16).digest()


def named_facts(config: EngineConfig, models: list[tuple[Path, PagedModel]]) -> dict[str, str]:
    """What two engines must share to use each other's pages, each under the name that a user knows it by."""
    is_dummy, device = config.load_format == "dummy", models[0][1].device
    model, *drafts = (_model_facts(folder, each, is_dummy) for folder, each in models)
    config_file, *weights = model["files"]
    return {
        "weights": _digest([device_name(device), __version__, torch.__version__] if is_dummy else weights),
        "config.json": _digest(config_file),
        "--hf-overrides": _digest(config.config_overrides) if config.config_overrides else "none",
        "--quantization": config.quantization or "none",
        "--dtype": model["dtype"].removeprefix("torch."),
        "--kv-cache-dtype": model["kv_dtype"].removeprefix("torch."),
        "--block-size": str(model["page"][0]),
        "--enable-prefix-caching": str(config.enable_prefix_caching).lower(),
        "--deterministic": str(config.deterministic).lower(),
        "the draft model of --speculative-config": _digest(drafts) if drafts else "none",
        "the cache's layout, which --max-model-len can change": _digest([model["groups"], model["layers"]]),
    }


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def _model_facts(folder: Path, model: PagedModel, dummy: bool) -> dict[str, Any]:
    layout, groups = model.layout, model.capacity.groups
    return {
        "files": _hash_files([_config_file(folder), *([] if dummy else shard_paths(folder))]),
        "dtype": str(model.hidden.dtype),
        "kv_dtype": f"nvfp4 v{NVFP4_VERSION}" if model.capacity.kv_dtype == NVFP4 else str(model.capacity.kv_dtype),
        "page": [model.capacity.page_size, layout.planes, layout.width],
        "groups": [groups.full, groups.windowed, groups.window],
        "layers": [[index, layout.groups[index], places] for index, places in sorted(layout.places.items())],
    }


def _config_file(folder: Path) -> Path:
    """A GGUF model is its own."""
    return next((folder / name for name in CONFIG_FILES.values() if (folder / name).exists()), folder)


def _hash_files(paths: list[Path]) -> list[str]:
    """Every byte counts: a fine-tuned model has its base's names and sizes, and may differ in one tensor."""
    digests = []
    with ThreadPoolExecutor(_HASHING_THREADS) as threads, progress_bar("Hashing weights", len(paths)) as advance:
        for digest in threads.map(_hash_file, paths):
            digests.append(digest)
            advance(1)
    return digests


def _hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
