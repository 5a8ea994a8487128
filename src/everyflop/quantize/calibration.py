"""Runs calibration text through the model a layer at a time, and records what each linear layer is given."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from everyflop.core.errors import InputError
from everyflop.core.step import EMPTY_STATE_ROW
from everyflop.kernels.attention.kv_cache import KVCache, StateCache
from everyflop.kernels.attention.paged import AttentionPlan, plan_attention
from everyflop.kernels.attention.tiles import Sequences
from everyflop.kernels.elementwise.norm import Norm, rms_norm_reference
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.recurrent.state_rows import make_rows
from everyflop.layers.batch import Batch
from everyflop.layers.latent import Latent
from everyflop.layers.layer import FeedForward
from everyflop.layers.weights import Weight
from everyflop.models.layer_specs import AttentionSpec, ExpertSpec, LatentSpec, MixerSpec
from everyflop.models.linears import LinearSpec, model_linears
from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.loading.loader import Loader
from everyflop.models.loading.moe import load_experts
from everyflop.models.loading.quantized.matrix import Matrix
from everyflop.models.spec import ModelSpec
from everyflop.quantize.experts import ObservedExperts
from everyflop.quantize.windows import read_windows
from everyflop.runner.sizing import GPU_PAGE_SIZE

WINDOW_TOKENS = 1024

log = logging.getLogger(__name__)


def calibration_windows(text: Path, folder: Path, spec: ModelSpec, max_tokens: int) -> list[list[int]]:
    """Windows of one length, spread evenly over the text."""
    if spec.layer_input_size or any(layer.mixer.cache_source is not None for layer in spec.layers):
        raise InputError(
            f"Calibration runs one layer at a time, and this {spec.family}'s share their caches or inputs. "
            "Leave out --calibration."
        )
    length = min(WINDOW_TOKENS, max_tokens, spec.rope_switch or spec.max_context)
    windows = read_windows(text, folder, length, spec.vocab_size)
    windows = [window for window in windows if len(window) == len(windows[0])]
    count = min(max_tokens // length, len(windows))
    tokens, widest = count * len(windows[0]), max(linear_spec.columns for linear_spec in model_linears(spec))
    if tokens < widest:
        log.warning(f"{tokens:,} tokens are few to calibrate matrices of {widest:,} columns. More text will do better.")
    return [windows[index * len(windows) // count] for index in range(count)]


@dataclass
class _Observed:
    """A weight that sums x xᵀ over its inputs."""

    inner: Weight
    moments: Tensor

    @property
    def rows(self) -> int:
        return self.inner.rows

    @property
    def nbytes(self) -> int:
        return self.inner.nbytes

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        inputs = (rms_norm_reference(x, norm) if norm else x).float()
        self.moments.addmm_(inputs.T, inputs)
        self.inner.multiply(x, norm, epilogue)


class Calibration(Loader):
    """For each layer: `observe`, then round its modules with what was seen and `replace` them, then `advance`.

    So a layer is calibrated on what the quantised layers before it give, and corrects some of their error too.
    """

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, dtype: torch.dtype, windows: list[list[int]]) -> None:
        super().__init__(spec, checkpoint, dtype, len(windows[0]))
        self._hidden = self.embedding()[torch.tensor(windows, device=checkpoint.device)]
        self._hidden *= self.embedding_scale()
        if (positions := self.positions()) is not None:
            self._hidden += positions[: len(windows[0])]
        self.routed: ObservedExperts | None = None
        self._index, self._observing = 0, False
        self._moments: dict[str, Tensor] = {}
        self._replaced: dict[str, Matrix] = {}

    def observe(self, index: int) -> None:
        self._index, self._observing = index, True
        self._replaced.clear()
        layer, mixer = self.layer(index), self.spec.layers[index].mixer
        batch, cache = _one_window(mixer, self._hidden[0])
        for window in self._hidden:
            layer.forward(window.clone(), batch, cache)
            if isinstance(layer.mixer, Latent) and isinstance(cache, KVCache):
                # This matrix is never applied to its inputs, which are the cached latents.
                latents = cache.keys.flatten(0, 2)[: len(window), : layer.mixer.head_matrices.shape[2]].float()
                self._moments_of(layer.mixer.expand_latent.name, latents.shape[1]).addmm_(latents.T, latents)

    def take_moments(self, linear_spec: LinearSpec) -> Tensor:
        return self._moments.pop(linear_spec.name)

    def replace(self, module: str, quantized: Matrix) -> None:
        self._replaced[module] = quantized

    def advance(self) -> None:
        self.routed, self._observing = None, False
        self._moments.clear()
        layer = self.layer(self._index)
        batch, cache = _one_window(self.spec.layers[self._index].mixer, self._hidden[0])
        for window in self._hidden:
            layer.forward(window, batch, cache)

    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        if module in self._replaced:
            return Matrix("dense", self._replaced.pop(module).dequantized().to(self.dtype))
        return super().matrix(module, rows, columns)

    def fused(self, linear_spec: LinearSpec) -> Weight:
        weight = super().fused(linear_spec)
        return _Observed(weight, self._moments_of(linear_spec.name, linear_spec.columns)) if self._observing else weight

    def experts(self, layer_name: str, spec: ExpertSpec, norm: Norm) -> FeedForward:
        block = load_experts(self, layer_name, spec, norm)
        self.routed = ObservedExperts(block) if self._observing else None
        return self.routed or block

    def _moments_of(self, module: str, columns: int) -> Tensor:
        return self._moments.setdefault(module, torch.zeros(columns, columns, device=self.checkpoint.device))


def _one_window(spec: MixerSpec, hidden: Tensor) -> tuple[Batch, KVCache | StateCache | None]:
    """A step that computes a whole window, and a cache for it. Every window uses the same two."""
    length, zero = len(hidden), np.zeros(1, np.int32)
    pages, sequences = -(-length // GPU_PAGE_SIZE), Sequences(zero, zero + length, zero)
    positions, page_table = (torch.arange(count, dtype=torch.int32, device=hidden.device) for count in (length, pages))
    if isinstance(spec, AttentionSpec | LatentSpec):
        tensors = [hidden.new_zeros(pages, heads, GPU_PAGE_SIZE, size) for heads, size in spec.paged]
        cache, queries = KVCache(tensors[0], tensors[-1]), hidden.new_empty(length, spec.heads, spec.paged[0][1])
        attention = plan_attention(sequences, page_table[None], queries, cache, spec.window)
        return Batch(positions, positions, positions, attention), cache
    state_rows = make_rows([[0, length, *EMPTY_STATE_ROW[2:]]], hidden.device)
    no_attention = AttentionPlan(sequences, page_table[None], page_table[:0], page_table[:0])
    batch = Batch(positions, positions, positions, no_attention, state_rows=state_rows)
    if not spec.recurrent:
        return batch, None
    tail, matrix = spec.recurrent
    return batch, StateCache(hidden.new_zeros(1, *tail), hidden.new_zeros(1, *matrix, dtype=torch.float32))
