"""Scores a text through the engine's own steps, and compares the predictions with those of a reference model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError, ModelError
from everyflop.core.request import Request
from everyflop.core.sampling import SamplingParams
from everyflop.engine.engine import Engine
from everyflop.models.config import read_spec
from everyflop.models.loading.hub import resolve_model
from everyflop.quantize.windows import read_windows
from everyflop.runner.sizing import GPU_PAGE_SIZE
from everyflop.support.progress import track

DEFAULT_CONTEXT = 2048
# Each step reads the steps before it from the KV cache, and its logits are held at once.
STEP_TOKENS = 256


@dataclass(frozen=True)
class Comparison:
    """`kl_divergence` is of the model from the reference, in nats a token. An increase of 0.01 is 1%."""

    model: str
    perplexity: float
    weight_bytes: int
    perplexity_increase: float
    increase_standard_error: float | None
    kl_divergence: float
    top1_agreement: float


@dataclass(frozen=True)
class Quality:
    """`tokens` counts those predicted: all but the first of each window."""

    model: str
    quantization: str | None
    kv_cache_dtype: str
    lm_head_dtype: str
    dtype: str
    device: str
    context: int
    tokens: int
    perplexity: float
    weight_bytes: int
    against: Comparison | None


@torch.inference_mode()
def measure(
    config: EngineConfig, text: Path, against: str | None, context: int | None, max_tokens: int | None
) -> Quality:
    """The reference runs as it is stored, with an unquantised cache."""
    configs = [config]
    if against is not None:
        revision = config.revision if against == config.model else None
        plain = replace(config, quantization=None, kv_cache_dtype="auto", lm_head_dtype="auto")
        configs.append(replace(plain, model=against, revision=revision))
    context, windows = _shared_windows(configs, text, context, max_tokens)
    engines = [_start(each, context) for each in configs]
    # One row a window: the model's loss and, with a reference, its loss, the divergence and the agreements.
    sums = torch.stack([_score(engines, window) for window in track(windows, "Scoring")]).cpu()
    if not sums.isfinite().all():
        raise ModelError("The logits hold NaN or infinity, so the text cannot be scored.")
    counts = torch.tensor([len(window) - 1 for window in windows], dtype=torch.float64)
    means = sums.sum(0) / counts.sum()
    comparison = None
    if against is not None:
        ratio = float((means[0] - means[1]).exp())
        error = _standard_error(sums[:, 0] - sums[:, 1], counts)
        comparison = Comparison(
            model=against,
            perplexity=float(means[1].exp()),
            weight_bytes=engines[1].cost.weight_bytes,
            perplexity_increase=ratio - 1,
            increase_standard_error=None if error is None else ratio * error,
            kl_divergence=max(float(means[2]), 0.0),
            top1_agreement=float(means[3]),
        )
    stored_as = engines[0].cost.spec.quantization
    return Quality(
        model=config.model,
        quantization=stored_as.schemes if stored_as else config.quantization,
        kv_cache_dtype=config.kv_cache_dtype,
        lm_head_dtype=config.lm_head_dtype,
        dtype=engines[0].info.dtype,
        device=engines[0].info.device_name,
        context=context,
        tokens=int(counts.sum()),
        perplexity=float(means[0].exp()),
        weight_bytes=engines[0].cost.weight_bytes,
        against=comparison,
    )


def _shared_windows(
    configs: list[EngineConfig], text: Path, context: int | None, max_tokens: int | None
) -> tuple[int, list[list[int]]]:
    folders = [resolve_model(config.model, config.revision, weights=False) for config in configs]
    specs = [read_spec(folder) for folder in folders]
    longest = min(spec.max_context for spec in specs)
    if (context or 0) > longest:
        raise InputError(f"--context is {context:,} and the model's context is {longest:,}.")
    context = context or min(DEFAULT_CONTEXT, longest)
    pairs = zip(folders, specs, strict=True)
    windows, *others = (read_windows(text, folder, context, spec.vocab_size) for folder, spec in pairs)
    if others and (others[0] != windows or specs[0].vocab_size != specs[1].vocab_size):
        raise InputError(
            f"{configs[0].model} and {configs[1].model} have different vocabularies, and cannot be compared."
        )
    if max_tokens is not None:
        whole, rest = divmod(max_tokens, context)
        windows = windows[:whole] + [window[:rest] for window in windows[whole : whole + 1] if rest > 1]
    return context, windows


def _start(config: EngineConfig, context: int) -> Engine:
    """The cache holds one window and no more, so that two models fit on one device."""
    return Engine(
        replace(
            config,
            max_model_len=context,
            max_num_seqs=1,
            max_num_batched_tokens=STEP_TOKENS,
            block_size=GPU_PAGE_SIZE,
            num_gpu_blocks_override=math.ceil(context / GPU_PAGE_SIZE) + 1,
            enable_prefix_caching=False,
            async_scheduling=False,
            enforce_eager=True,
        )
    )


def _score(engines: list[Engine], window: list[int]) -> Tensor:
    targets = torch.tensor(window[1:], device=engines[0].runner.device).split(STEP_TOKENS)
    sums = []
    for expected, *predictions in zip(targets, *(_logprobs(engine, window[:-1]) for engine in engines), strict=True):
        by_token = [-logprobs.gather(1, expected[:, None])[:, 0] for logprobs in predictions]
        if len(predictions) == 2:
            model, reference = predictions
            by_token += [(reference.exp() * (reference - model)).sum(1), model.argmax(1) == reference.argmax(1)]
        sums.append(torch.stack([column.double().sum() for column in by_token]))
    return torch.stack(sums).sum(0)


def _logprobs(engine: Engine, prompt: list[int]) -> Iterator[Tensor]:
    """The whole distribution at each position, a step at a time. A request could return only its top entries."""
    engine.add(Request(0, prompt, SamplingParams(temperature=0, max_tokens=1)))
    for start in range(0, len(prompt), STEP_TOKENS):
        engine.step()
        hidden = engine.runner.model.hidden[: min(STEP_TOKENS, len(prompt) - start)]
        yield engine.runner.decoder.logits(hidden).log_softmax(1)
    assert not engine.has_work, "Each step must compute a full budget of the only prompt."


def _standard_error(sums: Tensor, counts: Tensor) -> float | None:
    """Of the mean over tokens. Tokens of one window are not independent, so each window is one sample."""
    if len(sums) < 2:
        return None
    residuals = sums - counts * sums.sum() / counts.sum()
    return float((residuals.square().sum() * len(sums) / (len(sums) - 1)).sqrt() / counts.sum())
