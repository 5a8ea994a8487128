"""A decoder with its KV cache on the device."""

from dataclasses import replace

import torch
from torch import Tensor

from everyflop.core.step import bucket_sizes
from everyflop.kernels.attention.choice import tile_planner
from everyflop.kernels.attention.decode import with_decode_kernel
from everyflop.kernels.attention.kv_cache import KVCache, StateCache
from everyflop.kernels.attention.nvfp4_pages import UNIT_SCALE
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.layers.attention import Attention
from everyflop.layers.batch import Batch, LayerView
from everyflop.models.decoder import Decoder
from everyflop.models.layer_specs import AttentionSpec, LatentSpec, MixerSpec, NoMixerSpec
from everyflop.runner.layout import Place, lay_out
from everyflop.runner.sizing import NVFP4, Capacity
from everyflop.runner.sleep import SleepMemory
from everyflop.runner.smoothing import key_smoothing, warn_of_large_errors


class PagedModel:
    """The decoder has the `held` layers of its spec, all by default. Page p, of any group, is `storage[:, p]`."""

    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        repeatable: bool = False,
        held: range | None = None,
        memory: SleepMemory | None = None,
    ):
        self.memory = memory
        spec, like = decoder.spec, decoder.embedding
        self.decoder, self.capacity, self.repeatable = decoder, capacity, repeatable
        self._held = range(len(spec.layers)) if held is None else held
        self.layout = lay_out(spec, capacity.groups, self._held)
        self.storage = self._empty(
            (self.layout.planes, capacity.pages, self._stored(self.layout.width) * capacity.page_size),
            capacity.kv_dtype,
        )
        self._smoothing = self._smooth_keys() if capacity.kv_dtype == NVFP4 else {}
        self.caches = [self._cache(index) for index in self._held]
        self.views = [self.view(spec.layers[index].mixer, index, repeatable) for index in self._held]
        self.taps: tuple[int, ...] = ()
        self.hidden = like.new_zeros(bucket_sizes(capacity.step_tokens)[-1], spec.hidden_size)
        self.features = self.hidden[:, :0]

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def tap(self, layers: tuple[int, ...]) -> None:
        """From now on keep these layers' inputs, side by side, in `features`. Call it before any graph is captured."""
        self.taps = layers
        self.features = self.hidden.new_zeros(len(self.hidden), len(layers) * self.hidden.shape[1])

    def forward(self, batches: list[Batch], decoder: Decoder | None = None) -> Tensor:
        """Each token's last hidden state. It stays in `hidden` until the next call. `decoder` stands in for its own."""
        residual = self.hidden[: len(batches[0].token_ids)]
        streams = self.features[: len(residual)].split(residual.shape[1], 1) if self.taps else ()
        (decoder or self.decoder).forward(batches, self.caches, residual, list(zip(self.taps, streams, strict=True)))
        return residual

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.memory.empty(shape, dtype) if self.memory else self.decoder.embedding.new_empty(shape, dtype=dtype)

    def _cache(self, index: int) -> KVCache | StateCache | None:
        mixer, like = self.decoder.spec.layers[index].mixer, self.decoder.embedding
        if isinstance(mixer, NoMixerSpec):
            return None
        if mixer.recurrent:
            tail, matrix = ((self.capacity.states, *shape) for shape in mixer.recurrent)
            return StateCache(self._empty(tail, like.dtype), self._empty(matrix, torch.float32))
        source = index if mixer.cache_source is None else mixer.cache_source
        writer = self.decoder.layers[self._held.index(source)]
        scales = getattr(writer.mixer, "cache_scales", (1.0, 1.0)) if self.storage.element_size() == 1 else (1.0, 1.0)
        # A latent layer's one tensor is both its keys and its values.
        tensors = [self._paged(place) for place in self.layout.places[index]]
        if self.storage.dtype != NVFP4:
            return KVCache(tensors[0], tensors[-1], scales[0], scales[len(tensors) - 1])
        # A checkpoint's scales only widen the range: smoothed and turned keys are not those that they were made for.
        key_scale, value_scale = (UNIT_SCALE * max(scale, 1.0) for scale in scales)
        return KVCache(tensors[0], tensors[1], key_scale, value_scale, self._smoothing.get(source))

    def _smooth_keys(self) -> dict[int, Tensor]:
        specs = [self.decoder.spec.layers[index].mixer for index in self._held]
        writers = [
            (index, layer.mixer, spec)
            for index, layer, spec in zip(self._held, self.decoder.layers, specs, strict=True)
            if isinstance(layer.mixer, Attention) and isinstance(spec, AttentionSpec) and spec.paged
        ]
        warn_of_large_errors(writers)
        found = {index: key_smoothing(mixer, spec) for index, mixer, spec in writers}
        return {index: factors.to(self.storage.device) for index, factors in found.items() if factors is not None}

    def _stored(self, elements: int) -> int:
        """The entries of `storage` that this many elements take."""
        return int(elements * self.capacity.kv_element_bytes) // self.capacity.kv_dtype.itemsize

    def _paged(self, place: Place) -> Tensor:
        page_size, column, size = self.capacity.page_size, self._stored(place.column), self._stored(place.size)
        columns = self.storage[place.plane].narrow(1, column * page_size, place.heads * size * page_size)
        return columns.unflatten(1, (place.heads, page_size, size))

    def view(self, mixer: MixerSpec, index: int, repeatable: bool = False) -> LayerView:
        """What `mixer` sees of a step if it attends to the cache of the layer `index`."""
        like = self.decoder.embedding
        if not isinstance(mixer, AttentionSpec | LatentSpec):
            return LayerView()
        group, keys = self.layout.groups[index], self.layout.places[index][0]
        if (chip := kernel_chip(like)) is None:
            return LayerView(group)
        is_nvfp4 = self.storage.dtype == NVFP4
        planner = tile_planner(chip, mixer.heads, keys.heads, like.dtype, keys.size, mixer.window, is_nvfp4)
        if self.storage.element_size() == 1:
            # Widening FP8 makes each block slower, so a part-empty last wave cannot keep memory busy.
            planner = replace(planner, spare_per_tile=2)
        planner = replace(planner, repeatable=repeatable)
        if repeatable or not isinstance(mixer, AttentionSpec):
            planner = replace(planner, shared_tiles=0)
        elif not (mixer.score_cap or mixer.chunked):
            planner = with_decode_kernel(chip, planner, like.dtype, self._paged(keys))
        return LayerView(group, planner)
