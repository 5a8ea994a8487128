"""Opens a folder's weights in the way that `load_format` asks for."""

from pathlib import Path

import torch

from everyflop.models.gguf.file import is_gguf
from everyflop.models.loading.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from everyflop.models.loading.gguf.checkpoint import GgufCheckpoint
from everyflop.models.loading.mistral_checkpoint import MistralCheckpoint
from everyflop.models.loading.weight_files import MISTRAL_FILES, find_weight_files, layouts_for
from everyflop.models.spec import ModelSpec


def open_checkpoint(
    folder: Path, spec: ModelSpec, device: torch.device, load_format: str = "auto", config_format: str = "auto"
) -> Checkpoint:
    if load_format == "dummy":
        return DummyCheckpoint(device)
    if is_gguf(folder):
        return GgufCheckpoint(folder, spec, device)
    files = find_weight_files(folder, layouts_for(load_format, config_format))
    if files.layout == MISTRAL_FILES:
        return MistralCheckpoint(folder, device, files, spec)
    return SafetensorsCheckpoint(folder, device, files)
