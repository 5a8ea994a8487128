"""From a configuration to a warm runner: fetch, load, size, compile."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.core.request import EngineInfo
from everyflop.engine.drafters import draft_model_folder
from everyflop.hardware.ceilings import measure_ceilings
from everyflop.hardware.chip import chip_of
from everyflop.hardware.device import choose_device, device_name, memory_bytes
from everyflop.hardware.roofline import Ceilings
from everyflop.layers.repeatable import repeatable
from everyflop.models.adapters import with_adapter_banks
from everyflop.models.checkpoint import DummyCheckpoint, SafetensorsCheckpoint
from everyflop.models.config import read_spec
from everyflop.models.cost import ModelCost
from everyflop.models.decoder import decoder_cost
from everyflop.models.hub import resolve_model
from everyflop.models.loader import load_decoder
from everyflop.models.quantized.choice import choose_quantization, weight_bytes
from everyflop.models.spec import ModelSpec
from everyflop.runner.runner import Runner
from everyflop.runner.sizing import check_weights_fit, choose_dtype, choose_max_length, plan_capacity
from everyflop.runner.warmup import warm_up
from everyflop.text.tokenizer import Tokenizer

_measured: dict[tuple[torch.device, torch.dtype], Ceilings] = {}


@dataclass(frozen=True)
class Started:
    runner: Runner
    info: EngineInfo
    cost: ModelCost
    ceilings: Ceilings
    draft_runner: Runner | None


def start(config: EngineConfig) -> Started:
    device = choose_device(config.device)
    # The config comes first, so that a model which cannot run is refused before its weights are downloaded.
    spec = read_spec(resolve_model(config.model, config.revision, weights=False))
    dtype = choose_dtype(config, spec, device)
    max_length = choose_max_length(config, spec)
    dummy = config.load_format == "dummy"
    quantization = choose_quantization(config.quantization, spec, dummy)
    if quantization and "fp8" in quantization.kinds and device.type == "cuda" and not chip_of(device).has_fp8:
        raise ModelError(
            f"FP8 weights need sm_89 or later, and {device_name(device)} is older. Use an INT8 or a 4-bit model."
        )
    check_weights_fit(weight_bytes(spec, quantization, dtype.itemsize), config, device)
    folder = resolve_model(config.model, config.revision, weights=not dummy)
    draft_folder = draft_model_folder(config, spec, folder)
    graphs = device.type == "cuda" and not config.enforce_eager
    try:
        if (device, dtype) not in _measured:
            _measured[device, dtype] = measure_ceilings(device, dtype)
        free_before = memory_bytes(device)[0]
        open_checkpoint = (
            (lambda _: DummyCheckpoint(device)) if dummy else partial(SafetensorsCheckpoint, device=device)
        )
        decoder = load_decoder(spec, open_checkpoint(folder), dtype, max_length, quantization)
        if config.enable_lora:
            decoder = with_adapter_banks(decoder, config.max_loras, config.max_lora_rank)
        draft = None
        if draft_folder is not None:
            draft = load_decoder(read_spec(draft_folder), open_checkpoint(draft_folder), dtype, max_length)
        torch.cuda.empty_cache()
        loaded_bytes = free_before - memory_bytes(device)[0]
        capacity = plan_capacity(config, spec, device, dtype, loaded_bytes, draft.spec if draft else None)
        runner = Runner(
            decoder.map_linears(repeatable) if config.deterministic else decoder, capacity, config.deterministic
        )
        draft_runner = Runner(draft, replace(capacity, adapters=0)) if draft else None
        if draft_runner:
            draft_runner.last_tokens = runner.last_tokens
        if device.type == "cuda":
            for each in filter(None, (runner, draft_runner)):
                warm_up(each, graphs)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"{device_name(device)} ran out of memory while starting. Lower --gpu-memory-utilization or --max-num-seqs."
        ) from error

    info = EngineInfo(
        model_folder=str(folder),
        device_name=device_name(device),
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=spec.vocab_size,
        max_model_len=capacity.max_length,
        max_num_seqs=capacity.slots,
        page_size=capacity.page_size,
        num_pages=capacity.pages,
        eos_token_ids=_end_tokens(spec, folder),
        cuda_graphs=graphs,
    )
    cost = decoder_cost(decoder, quantization, capacity.kv_dtype.itemsize)
    return Started(runner, info, cost, _measured[device, dtype], draft_runner)


def _end_tokens(spec: ModelSpec, folder: Path) -> tuple[int, ...]:
    """Many chat models name their end-of-turn token only in the tokenizer's files."""
    own = Tokenizer.from_folder(folder).eos_token_id if (folder / "tokenizer.json").exists() else None
    return tuple(sorted({*spec.eos_token_ids, *([own] if own is not None and own < spec.vocab_size else [])}))
