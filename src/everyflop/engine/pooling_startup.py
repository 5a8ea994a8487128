"""From a configuration to a warm pooling model."""

from pathlib import Path
from typing import NamedTuple

import torch

from everyflop.core.config import DTYPE_NAMES, EngineConfig
from everyflop.core.errors import InputError, ModelError
from everyflop.core.request import EngineInfo
from everyflop.hardware.chip import chip_of
from everyflop.hardware.device import choose_device, device_name
from everyflop.kernels.validation.first_start import choose_safe_kernels
from everyflop.models.kernel_use import kernel_uses
from everyflop.models.loading.checkpoint import Checkpoint, DummyCheckpoint
from everyflop.models.loading.hub import model_folder
from everyflop.models.pooling.bert import Bert, BertCheckpoint
from everyflop.models.pooling.bert_spec import read_bert
from everyflop.models.pooling.decoder import DecoderCheckpoint, PackedDecoder, read_decoder
from everyflop.models.pooling.head import PoolingHead
from everyflop.models.pooling.packed import Backbone
from everyflop.models.pooling.spec import PoolingSpec, read_pooling
from everyflop.models.quantization import choose_quantization, weight_bytes
from everyflop.runner.pooling import PoolingRunner
from everyflop.runner.sizing import check_weights_fit, choose_dtype

GPU_PASS_TOKENS, CPU_PASS_TOKENS = 32_768, 1024
PASS_SEQUENCES = 2048
_ONLY_FOR_GENERATION = (
    *("tensor_parallel_size", "pipeline_parallel_size", "speculative_config", "enable_lora", "deterministic"),
    *(
        "cpu_offload_gb",
        "kv_offload_gb",
        "kv_transfer_config",
        "enable_sleep_mode",
        "weight_transfer_config",
        "lm_head_dtype",
    ),
)


class StartedPooling(NamedTuple):
    runner: PoolingRunner
    info: EngineInfo
    pass_tokens: int


def start_pooling(config: EngineConfig) -> StartedPooling:
    spec, device = read_pooling(model_folder(config, weights=False), config), choose_device(config.device)
    assert spec is not None
    for name in (*_ONLY_FOR_GENERATION, *["quantization"] * spec.is_encoder):
        if getattr(config, name) != getattr(EngineConfig, name):
            raise InputError(f"--{name.replace('_', '-')} is not supported with this model, which pools.")
    model = _Encoder(config, spec, device) if spec.is_encoder else _Decoder(config, spec, device)
    if (config.max_model_len or 0) > model.context:
        raise ModelError(f"max_model_len is {config.max_model_len:,} and the model's context is {model.context:,}.")
    max_length = config.max_model_len or min(model.context, spec.max_length or model.context)
    pass_tokens = config.max_num_batched_tokens or (GPU_PASS_TOKENS if device.type == "cuda" else CPU_PASS_TOKENS)
    if device.type == "cuda":
        choose_safe_kernels(device, model.uses() | {"encoder"})

    folder = model_folder(config, extra_files=[f"{dense.folder}/model.safetensors" for dense in spec.dense])
    try:
        checkpoint = DummyCheckpoint(device) if config.load_format == "dummy" else model.open(folder)
        runner = PoolingRunner(model.load(checkpoint, max_length), PoolingHead(spec, checkpoint, folder), device)
        if device.type == "cuda":
            runner.warm_up(pass_tokens, max_length)
    except torch.OutOfMemoryError as error:
        advice = "Lower --max-num-batched-tokens and --max-model-len."
        raise ModelError(f"{device_name(device)} ran out of memory while starting. {advice}") from error
    info = EngineInfo(
        model_folder=str(folder),
        device_name=device_name(device),
        dtype=str(model.dtype).removeprefix("torch."),
        vocab_size=model.spec.vocab_size,
        max_model_len=max_length,
        max_num_seqs=config.max_num_seqs or PASS_SEQUENCES,
        page_size=0,
        num_pages=0,
        eos_token_ids=(),
        cuda_graphs=False,
    )
    return StartedPooling(runner, info, pass_tokens)


class _Encoder:
    def __init__(self, config: EngineConfig, pooling: PoolingSpec, device: torch.device) -> None:
        self.spec, self._device = read_bert(pooling.config), device
        self.context = self.spec.max_context
        stored = pooling.config.get("dtype", pooling.config.get("torch_dtype"))
        # Normalised after every block, the activations stay small, and float16 rounds them eight times less.
        own = "float32" if device.type == "cpu" else "bfloat16" if stored == "bfloat16" else "float16"
        self.dtype: torch.dtype = getattr(torch, own if config.dtype == "auto" else DTYPE_NAMES[config.dtype])

    def uses(self) -> set[str]:
        return set()

    def open(self, folder: Path) -> Checkpoint:
        return BertCheckpoint(folder, self._device)

    def load(self, checkpoint: Checkpoint, max_length: int) -> Backbone:
        return Bert.load(self.spec, checkpoint, self.dtype)


class _Decoder:
    def __init__(self, config: EngineConfig, pooling: PoolingSpec, device: torch.device) -> None:
        self.spec = spec = read_decoder(pooling.config)
        self._config, self._device, self._causal = config, device, pooling.config.flag("is_causal", True)
        self.context, self.dtype = spec.max_context, choose_dtype(config, spec, device)
        self._quantization = choose_quantization(config.quantization, spec, config.load_format == "dummy")
        check_weights_fit(weight_bytes(spec, self._quantization, self.dtype.itemsize), config, device)

    def uses(self) -> set[str]:
        return kernel_uses(self._config, self.spec, self._quantization, chip_of(self._device).has_fp8)

    def open(self, folder: Path) -> Checkpoint:
        return DecoderCheckpoint(folder, self._device)

    def load(self, checkpoint: Checkpoint, max_length: int) -> Backbone:
        return PackedDecoder(self.spec, checkpoint, self.dtype, max_length, self._quantization, self._causal)
