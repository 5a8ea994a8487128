"""The engine's settings. Names follow vLLM's; a value of None is chosen from the model and the device."""

import math
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any

from everyflop.core.errors import InputError
from everyflop.core.kv_transfer import KVTransferConfig
from everyflop.core.profiler import ProfilerConfig
from everyflop.core.speculation import SpeculationConfig
from everyflop.core.weight_transfer import WeightTransferConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_IMAGES = 999

DTYPE_NAMES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "fp16": "float16",
    "half": "float16",
    "float32": "float32",
    "fp32": "float32",
    "float": "float32",
}

# These differ only in how vLLM reads the same safetensors files.
_SAFETENSORS_FORMATS = ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_REFUSED_LOAD_FORMATS = {
    **dict.fromkeys(("pt", "npcache"), "its files are pickles, which can run code"),
    **dict.fromkeys(("sharded_state", "runai_streamer_sharded"), "its files hold vLLM's own layers, cut for its ranks"),
    **dict.fromkeys(
        ("ipc_cache", "model_share", "modelexpress"), "it takes the weights from another of vLLM's processes"
    ),
    **dict.fromkeys(("tensorizer", "bitsandbytes"), "its files cannot be read here"),
}

_CHOICES = {
    "runner": ("auto", "generate", "pooling"),
    "task": ("auto", "generate", "embed", "embedding", "classify", "score"),
    "convert": ("auto", "none", "embed", "classify"),
    "dtype": tuple(DTYPE_NAMES),
    "load_format": ("auto", "mistral", "gguf", "dummy", *_SAFETENSORS_FORMATS),
    "config_format": ("auto", "hf", "mistral"),
    "tokenizer_mode": ("auto", "hf", "slow", "mistral", "deepseek_v32"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3", "nvfp4"),
    "lm_head_dtype": ("auto", "fp8"),
    "scheduling_policy": ("fcfs", "priority"),
    "device": ("auto", "cuda", "cpu"),
    "max_lora_rank": (1, 8, 16, 32, 64, 128, 256),
    "block_size": (None, 16, 32, 64, 128),
    "logprobs_mode": ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"),
}
_COUNTS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "num_gpu_blocks_override", "max_loras"),
    *("tensor_parallel_size", "pipeline_parallel_size", "kv_cache_memory_bytes", "encoder_cache_tokens"),
)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = DEFAULT_MODEL
    revision: str | None = None
    # Whether it generates or pools follows from its files, unless one of these three says.
    runner: str = "auto"
    task: str = "auto"
    convert: str = "auto"
    pooler_config: dict[str, Any] | None = None
    dtype: str = "auto"
    load_format: str = "auto"
    config_format: str = "auto"
    tokenizer_mode: str = "auto"
    download_dir: str | None = None
    hf_overrides: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    lm_head_dtype: str = "auto"
    device: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.92
    block_size: int | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    enable_prompt_embeds: bool = False
    enable_prefix_caching: bool = True
    async_scheduling: bool | None = None
    enforce_eager: bool = False
    seed: int | None = None
    deterministic: bool = False
    speculative_config: dict[str, Any] | None = None
    language_model_only: bool = False
    encoder_cache_tokens: int | None = None
    limit_mm_per_prompt: dict[str, Any] | None = None
    enable_lora: bool = False
    max_loras: int = 8
    max_lora_rank: int = 16
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False
    cpu_offload_gb: float = 0.0
    kv_offload_gb: float = 0.0
    kv_offload_dir: str | None = None
    kv_offload_disk_gb: float | None = None
    kv_transfer_config: dict[str, Any] | None = None
    scheduling_policy: str = "fcfs"
    profiler_config: dict[str, Any] | None = None
    logprobs_mode: str = "raw_logprobs"
    enable_sleep_mode: bool = False
    weight_transfer_config: dict[str, Any] | None = None
    watermark_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._check_loading()
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                listed = ", ".join(str(choice) for choice in choices if choice is not None)
                raise InputError(f"{name} must be one of {listed}, not {getattr(self, name)!r}.")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise InputError(f"gpu_memory_utilization must be above 0 and up to 1, not {self.gpu_memory_utilization}.")
        SpeculationConfig.parse(self.speculative_config)
        if self.profiler_config is not None:
            ProfilerConfig.parse(self.profiler_config)
        self._check_offload()
        if self.weight_transfer_config is not None:
            object.__setattr__(self, "weight_transfer_config", WeightTransferConfig.plain(self.weight_transfer_config))
        if self.kv_transfer and self.changes_weights:
            raise InputError(
                "kv_transfer_config cannot go with weight_transfer_config or enable_sleep_mode: "
                "its peers know a server by the weights that it started with."
            )
        if self.kv_transfer and self.changes_weights:
            raise InputError(
                "kv_transfer_config cannot go with weight_transfer_config or enable_sleep_mode: after an update, "
                "pages from another server would be those of other weights."
            )
        if self.kv_transfer and self.tensor_parallel_size * self.pipeline_parallel_size > 1:
            raise InputError(
                "kv_transfer_config cannot go with a tensor_parallel_size or pipeline_parallel_size above 1: "
                "pages move only between engines of one GPU each."
            )
        if not self.max_images:
            object.__setattr__(self, "language_model_only", True)

    @property
    def max_images(self) -> int:
        """In one prompt."""
        limits = self.limit_mm_per_prompt or {}
        count = limits.get("image", DEFAULT_MAX_IMAGES) if isinstance(limits, dict) else None
        count = count.get("count", DEFAULT_MAX_IMAGES) if isinstance(count, dict) else count
        if type(count) is not int or count < 0:
            raise InputError(f'limit_mm_per_prompt must be like {{"image": 4}}, not {limits!r:.80}.')
        return count

    @property
    def speculation(self) -> SpeculationConfig | None:
        return SpeculationConfig.parse(self.speculative_config)

    @property
    def kv_transfer(self) -> KVTransferConfig | None:
        return None if self.kv_transfer_config is None else KVTransferConfig.parse(self.kv_transfer_config)

    @property
    def keys_pages(self) -> bool:
        """Pages move between servers by their keys. Without prefix caching, each request then has keys of its own."""
        return self.enable_prefix_caching or self.kv_transfer_config is not None

    @property
    def weight_transfer(self) -> WeightTransferConfig | None:
        return None if self.weight_transfer_config is None else WeightTransferConfig(**self.weight_transfer_config)

    @property
    def changes_weights(self) -> bool:
        return self.enable_sleep_mode or self.weight_transfer_config is not None

    @property
    def flush_s(self) -> float:
        """How long the engine may take, as it stops, to write its prefix cache to the disk."""
        return 0.0 if self.kv_offload_dir is None else 20.0

    @property
    def config_overrides(self) -> dict[str, Any]:
        """The values that replace those of the model's config."""
        return (self.hf_overrides or {}) | ({"rope_scaling": self.rope_scaling} if self.rope_scaling else {})

    def _check_loading(self) -> None:
        if reason := _REFUSED_LOAD_FORMATS.get(str(self.load_format)):
            raise InputError(f"load_format {self.load_format} is not supported: {reason}. Use safetensors weights.")
        for name in ("hf_overrides", "rope_scaling", "pooler_config"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
                raise InputError(f"{name} must be a JSON object (a dict), not {value!r:.80}.")
        if (folder := self.download_dir) is not None:
            if not isinstance(folder, str | PathLike) or not folder or "\0" in fspath(folder):
                raise InputError(f"download_dir must name a folder, not {folder!r}.")
            object.__setattr__(self, "download_dir", fspath(folder))

    def _check_offload(self) -> None:
        for name in ("cpu_offload_gb", "kv_offload_gb", "kv_offload_disk_gb"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int | float) or not 0 <= value < math.inf):
                raise InputError(f"{name} must be a number of GiB, 0 or more, not {value!r}.")
        folder = self.kv_offload_dir
        if folder is not None:
            if not isinstance(folder, str | PathLike) or not folder or "\0" in fspath(folder):
                raise InputError(f"kv_offload_dir must name a folder, not {folder!r}.")
            object.__setattr__(self, "kv_offload_dir", fspath(folder))
            if not self.kv_offload_gb:
                raise InputError("kv_offload_dir needs kv_offload_gb: pages pass through host memory to the disk.")
        elif self.kv_offload_disk_gb is not None:
            raise InputError("kv_offload_disk_gb needs kv_offload_dir.")
        if self.kv_offload_gb and not self.enable_prefix_caching:
            raise InputError("kv_offload_gb needs prefix caching, which is turned off.")
