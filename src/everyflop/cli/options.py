"""Flags that several commands share."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.frontend.config import FrontendConfig

if TYPE_CHECKING:
    from everyflop.api.llm import LLM


def _engine(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Engine")


def _sampling(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling")


Model = Annotated[str, typer.Option(help="A Hub id or a folder.")]
Revision = Annotated[str | None, _engine("A branch, tag or commit on the Hub.")]
Dtype = Annotated[str, _engine("auto, bfloat16, float16 or float32.")]
Device = Annotated[str, _engine("auto, cuda or cpu.")]
LoadFormat = Annotated[str, _engine("auto, safetensors, mistral, or dummy for random weights.")]
ConfigFormat = Annotated[str, _engine("auto, hf, or mistral for params.json.")]
TokenizerMode = Annotated[str, _engine("auto, hf, or mistral for tekken.json.")]
DownloadDir = Annotated[str | None, _engine("For files from the Hub, in place of its cache.")]
HfOverrides = Annotated[str | None, _engine("Values that replace the config's, as a JSON object.")]
RopeScaling = Annotated[str | None, _engine("The config's rope_scaling, as a JSON object.")]
Tokenizer = Annotated[str | None, _engine("A Hub id or a folder, in place of the model's tokenizer.")]
ChatTemplate = Annotated[str | None, _engine("A Jinja file, or the template itself.")]
TemplateKwargs = Annotated[str | None, _engine('Variables for the template, such as {"enable_thinking": false}.')]
TensorParallelSize = Annotated[int, _engine("GPUs that share each layer.")]
Quantization = Annotated[str | None, _engine("fp8 quantises while loading. Dummy weights take any scheme.")]
KVCacheDtype = Annotated[str, _engine("auto, fp8 to halve the cache, or nvfp4 for 28% of it.")]
LMHeadDtype = Annotated[str, _engine("auto, or fp8 to halve the output head.")]
MaxModelLen = Annotated[int | None, _engine("The context, in tokens.")]
MaxNumSeqs = Annotated[int | None, _engine("Sequences that run at once.")]
MaxNumBatchedTokens = Annotated[int | None, _engine("Tokens in one step.")]
GpuMemoryUtilization = Annotated[float, _engine("The share of the card's memory to use.")]
CpuOffloadGb = Annotated[float, _engine("GiB of weights to keep in host memory.")]
EnforceEager = Annotated[bool, _engine("Do without CUDA graphs.")]
Deterministic = Annotated[bool, _engine("Give the same bits in any batch.")]
SpeculativeConfig = Annotated[str | None, _engine('JSON, such as {"method": "ngram"}.')]

MaxTokens = Annotated[int, _sampling("The longest answer.")]
Temperature = Annotated[float, _sampling("0 always takes the likeliest token.")]
TopP = Annotated[float, _sampling("Keep the likeliest tokens that hold this much probability.")]
TopK = Annotated[int, _sampling("Keep this many tokens; 0 keeps all.")]
Seed = Annotated[int | None, _sampling("Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, _sampling("End before this text. May be repeated.")]


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} is not valid JSON: {error}. It reads {text!r:.80}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{flag} must be a JSON object, not {text!r:.80}.")
    return value


def config_fields(config: Any, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that are named like fields of the dataclass `config`, with JSON objects read."""
    given = {}
    for field in fields(config):
        if (value := flags.get(field.name)) is not None:
            is_object = isinstance(value, str) and "dict" in str(field.type)
            given[field.name] = json_object(f"--{field.name.replace('_', '-')}", value) if is_object else value
    return given


def open_llm(context: typer.Context) -> "LLM":
    """Start the engine from those of the command's parameters that are named like fields of a config."""
    settings = config_fields(EngineConfig, context.params)
    EngineConfig(**settings)  # A mistyped value is refused before torch is imported.
    from everyflop.api.llm import LLM

    return LLM(**settings, **config_fields(FrontendConfig, context.params))
