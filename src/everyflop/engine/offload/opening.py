"""Opens the store for an engine that has started."""

from pathlib import Path

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.engine.drafters import draft_model_folder
from everyflop.engine.offload.store import Store
from everyflop.engine.startup import Started


def open_store(config: EngineConfig, started: Started) -> Store:
    if config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        raise InputError("kv_offload_gb does not work with tensor or pipeline parallelism.")
    models = [(folder := Path(started.info.model_folder), started.runner)]
    if started.draft_runner and (draft_folder := draft_model_folder(config, started.cost.spec, folder)):
        models.append((draft_folder, started.draft_runner))
    return Store(config, models)
