"""The adapters that are loaded. Each stays in host memory while a caller or a request holds it."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError, RequestError
from everyflop.lora.adapter import Adapter, read_adapter
from everyflop.models.spec import ModelSpec
from everyflop.models.vision.spec import VisionSpec


class AdapterLibrary:
    def __init__(
        self,
        config: EngineConfig,
        spec: ModelSpec,
        dtype: torch.dtype,
        place: Callable[[Adapter, int], None],
        vision: VisionSpec | None = None,
    ) -> None:
        self._config, self._spec, self._dtype, self._place = config, spec, dtype, place
        self._vision = vision
        self._adapters: dict[str, Adapter] = {}
        self._holders: Counter[str] = Counter()

    def load(self, folder: Path) -> str:
        if not self._config.enable_lora:
            raise ModelError("Adapters need --enable-lora (enable_lora=True).")
        adapter = read_adapter(folder, self._spec, self._config.max_lora_rank, self._dtype, self._vision)
        self._adapters.setdefault(adapter.key, adapter)
        self.hold(adapter.key)
        return adapter.key

    def check(self, key: str | None) -> None:
        if key is not None and key not in self._adapters:
            raise RequestError("The request's adapter is not loaded.", "model")

    def hold(self, key: str | None) -> None:
        if key is not None:
            self._holders[key] += 1

    def release(self, key: str | None) -> None:
        if key is not None and key in self._adapters:
            self._holders[key] -= 1
            if self._holders[key] == 0:
                del self._holders[key], self._adapters[key]

    def place(self, placements: dict[int, str]) -> None:
        for lora_index, key in placements.items():
            self._place(self._adapters[key], lora_index)
