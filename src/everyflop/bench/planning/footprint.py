"""A model's bytes and operations in a chosen precision, on any engine."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path

from everyflop.bench.planning.precision import Precision, choose_precision, gguf_precision, kv_element_bytes
from everyflop.bench.planning.sizes import read_sizes
from everyflop.hardware.datasheets import Datasheet
from everyflop.hardware.roofline import Ceilings, Work
from everyflop.models.cache_types import NVFP4_BYTES, check_nvfp4_cache
from everyflop.models.config import read_fields
from everyflop.models.cost import ModelCost
from everyflop.models.fields import Fields
from everyflop.models.gguf.config import gguf_config
from everyflop.models.gguf.file import is_gguf
from everyflop.models.gguf.types import gguf_types
from everyflop.models.layer_specs import MixerSpec
from everyflop.models.linears import LinearSpec, model_linears, model_routed_linears, vocabulary_matrices
from everyflop.models.loading.hub import gguf_for_sizes, resolve_model
from everyflop.models.spec import ModelSpec

# Of whatever is not quantised, and of a recurrent matrix.
WIDE_BYTES, STATE_BYTES = 2, 4


@dataclass(frozen=True)
class Footprint:
    """Where a method takes `tp`, its bytes are those of all the GPUs together."""

    spec: ModelSpec
    precision: Precision
    kv_element_bytes: float

    def __post_init__(self) -> None:
        if self.kv_element_bytes == NVFP4_BYTES:
            check_nvfp4_cache(self.spec)

    @property
    def kv_cache_dtype(self) -> str:
        return {NVFP4_BYTES: "nvfp4", 1: "fp8"}.get(self.kv_element_bytes, "bf16")

    @cached_property
    def mixers(self) -> Counter[MixerSpec]:
        return Counter(layer.mixer for layer in self.spec.layers)

    @cached_property
    def _weightless(self) -> ModelCost:
        return ModelCost(self.spec, 0, self.kv_element_bytes)

    def _sum_over_weights(self, value_at: Callable[[float], float]) -> tuple[float, float, float]:
        """Of a value for a weight's bits: outside routed experts, in them, and in one token's experts."""

        def total(linear_spec: LinearSpec) -> float:
            return linear_spec.columns * sum(
                rows * value_at(self.precision.bits_of(module)) for module, rows in linear_spec.parts
            )

        routed = [(experts, total(linear_spec)) for experts, linear_spec in model_routed_linears(self.spec)]
        return (
            sum(map(total, model_linears(self.spec))),
            sum(experts.count * size for experts, size in routed),
            sum(experts.active * size for experts, size in routed),
        )

    @cached_property
    def _narrow(self) -> tuple[float, float, float]:
        """The quantised parameters."""
        return self._sum_over_weights(lambda bits: bits < 16)

    @cached_property
    def _cost(self) -> ModelCost:
        counts = self._weightless.parameters
        dense_saved, routed_saved, _ = self._sum_over_weights(lambda bits: WIDE_BYTES - bits / 8)
        return replace(
            self._weightless,
            weight_bytes=round(WIDE_BYTES * counts.dense - dense_saved + counts.head * self.precision.head_bits / 8),
            routed_bytes=round(WIDE_BYTES * counts.routed - routed_saved),
        )

    @property
    def layers(self) -> int:
        return len(self.spec.layers)

    @property
    def has_experts(self) -> bool:
        return self._cost.parameters.routed > 0

    @property
    def parameters(self) -> int:
        return self._cost.parameters.total

    @property
    def active_parameters(self) -> int:
        return self._cost.parameters.active_in_layers + self._cost.parameters.head

    @property
    def weight_bytes(self) -> int:
        _, *tables = vocabulary_matrices(self.spec)
        table_bits = sum(table.rows * table.columns * self.precision.table_bits(table.name) for table in tables)
        return self._cost.weight_bytes + self._cost.routed_bytes + round(table_bits / 8)

    @property
    def movable_bytes(self) -> int:
        """What may stay in host memory: the routed experts, or without any, the layers' matrices."""
        head_bytes = round(self._cost.parameters.head * self.precision.head_bits / 8)
        return self._cost.routed_bytes or self._cost.weight_bytes - head_bytes

    @cached_property
    def state_bytes(self) -> int:
        """What a sequence keeps in recurrent layers, whatever its length."""
        shapes = [layer.mixer.recurrent for layer in self.spec.layers if layer.mixer.recurrent]
        return sum(WIDE_BYTES * prod(tail) + STATE_BYTES * prod(matrix) for tail, matrix in shapes)

    def step_bytes(self, tokens: float) -> float:
        """The weights that a step of `tokens` reads, if they choose their experts evenly."""
        return self._cost.streamed_bytes(tokens)

    def kv_bytes(self, context: int, tp: int = 1) -> int:
        """What one sequence keeps. A layer with a window keeps only the window."""
        kept = ((mixer, mixer.window, mixer.elements_read_per_key) for mixer in self.mixers if mixer.paged)
        return sum(self._layers_kv_bytes(*each, context, tp) for each in kept)

    def kv_read_bytes(self, context: int, tp: int = 1) -> int:
        """What a sequence's next token reads: more, where layers share a cache."""
        reads = ((mixer, read.most, read.elements) for mixer in self.mixers for read in mixer.reads)
        return sum(self._layers_kv_bytes(*each, context, tp) for each in reads)

    def _layers_kv_bytes(self, mixer: MixerSpec, most: int | None, elements: int, context: int, tp: int) -> int:
        # With more GPUs than KV heads, each head is stored more than once.
        copies, keys = max(tp // (mixer.head_counts or (1, 1))[1], 1), min(context, most or context)
        return self.mixers[mixer] * copies * keys * int(elements * self.kv_element_bytes)

    def ceilings(self, gpu: Datasheet, tp: int = 1) -> Ceilings:
        """Of all the GPUs together. The rate for narrow linear layers stands in the FP8 slot, whatever their format."""
        return Ceilings(tp * gpu.memory_gb_s * 1e9, tp * gpu.bf16_tflops * 1e12, tp * self.precision.tflops(gpu) * 1e12)

    def work_without_weights(self, requests: int, input_len: int, output_len: int) -> Work:
        """All the operations of equal requests, and their traffic with the KV cache and the recurrent state."""
        work = self._weightless.workload(requests, input_len, output_len, requests)
        dense, _, active = self._narrow
        narrow = 2.0 * requests * (input_len + output_len - 1) * (dense + active)
        return Work(work.bytes_moved, work.flops - narrow, narrow)

    def work(self, requests: int, input_len: int, output_len: int, steps: float, tokens_a_step: float) -> Work:
        rest = self.work_without_weights(requests, input_len, output_len)
        return replace(rest, bytes_moved=rest.bytes_moved + steps * self.step_bytes(tokens_a_step))


def read_footprint(model: str, quantization: str | None = None, kv_cache_dtype: str | None = None) -> Footprint:
    """`model` is a config file, a folder, a GGUF model or a Hub id."""
    if file := gguf_for_sizes(model):
        spec = read_sizes(gguf_config(file))
        own = gguf_precision(spec, gguf_types(file, spec))
        precision = own if quantization in (None, "auto", "gguf") else choose_precision(quantization, Fields({}))
        return Footprint(spec, precision, kv_element_bytes(kv_cache_dtype, Fields({})))
    path = Path(model).expanduser()
    if not path.is_file():
        if is_gguf(folder := resolve_model(model, weights=False)):
            return read_footprint(str(folder), quantization, kv_cache_dtype)
        path = folder / "config.json"
    config = read_fields(path)
    settings = _quantisation_settings(path, config)
    precision, kv_bytes = choose_precision(quantization, settings), kv_element_bytes(kv_cache_dtype, settings)
    return Footprint(read_sizes(config), precision, kv_bytes)


def _quantisation_settings(path: Path, config: Fields) -> Fields:
    for source in (config, config.nested("text_config")):
        if source.get("quantization_config"):
            return source.nested("quantization_config")
    side_file = path.with_name("hf_quant_config.json" if path.stem == "config" else f"{path.stem}.hf_quant_config.json")
    return read_fields(side_file).nested("quantization") if side_file.exists() else Fields({})
