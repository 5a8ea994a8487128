"""everyflop runs language models on your own GPU, near the hardware's limit."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that commands which need no torch start at once.
_EXPORTS = {
    "LLM": "everyflop.api.llm",
    "AsyncLLM": "everyflop.api.async_llm",
    "AsyncEngineArgs": "everyflop.api.async_llm",
    "AsyncLLMEngine": "everyflop.engine.async_llm_engine",
    "EngineArgs": "everyflop.api.arguments",
    "TextPrompt": "everyflop.api.arguments",
    "TokensPrompt": "everyflop.api.arguments",
    "BeamSearchParams": "everyflop.core.sampling",
    "RepetitionDetectionParams": "everyflop.core.sampling",
    "RequestOutputKind": "everyflop.core.sampling",
    "PoolingParams": "everyflop.core.pooling",
    "PoolingRequestOutput": "everyflop.core.pooling",
    "ToolCall": "everyflop.core.outputs",
    "SamplingParams": "everyflop.core.sampling",
    "StructuredOutputsParams": "everyflop.core.sampling",
    "LoRARequest": "everyflop.core.request",
    "RequestOutput": "everyflop.core.outputs",
    "CompletionOutput": "everyflop.core.outputs",
    "Logprob": "everyflop.core.outputs",
    "EveryflopError": "everyflop.core.errors",
    "InputError": "everyflop.core.errors",
    "ModelError": "everyflop.core.errors",
    "RequestError": "everyflop.core.errors",
    "DEFAULT_MODEL": "everyflop.core.config",
    "WeightTransferConfig": "everyflop.core.weight_transfer",
    "WeightTransferInitRequest": "everyflop.core.weight_transfer",
    "WeightTransferUpdateRequest": "everyflop.core.weight_transfer",
    "ipc_update_info": "everyflop.kernels.runtime.ipc",
    "load_tokenizer": "everyflop.frontend.tokenizer",
    "watermark_uniforms": "everyflop.core.watermark",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'everyflop' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
