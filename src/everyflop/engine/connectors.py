"""Opens the KV connector that the settings ask for."""

from everyflop.core.config import EngineConfig
from everyflop.engine.startup import Started
from everyflop.kv_cache.connectors.connector import KVConnector
from everyflop.kv_cache.connectors.offload.ranks import RankStore
from everyflop.kv_cache.connectors.offload.store import Store
from everyflop.kv_cache.connectors.transfer.connector import NixlConnector
from everyflop.runner.rank_runner import RankRunner


def open_connector(config: EngineConfig, started: Started) -> KVConnector | None:
    if not config.kv_offload_gb and config.kv_transfer_config is None:
        return None
    runner = started.runner
    models = list(zip(started.folders, runner.models, strict=True))
    if isinstance(runner, RankRunner):
        with runner.world.failing_together():
            return RankStore(config, models, runner.world)
    store = Store(config, models) if config.kv_offload_gb else None
    return NixlConnector(config, settings, models, store) if (settings := config.kv_transfer) else store
