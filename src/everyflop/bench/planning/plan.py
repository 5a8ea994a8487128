"""Whether a model fits on some GPUs, how many users they hold, and how fast they could possibly be."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from math import ceil

from everyflop.bench.collectives.sweep import Sweep, bus_factor
from everyflop.bench.planning.footprint import Footprint
from everyflop.core.errors import InputError
from everyflop.hardware.datasheets import Datasheet
from everyflop.hardware.roofline import Work

GIB = 1 << 30
RESERVED_BYTES = 2 * GIB  # On each GPU: activations, graphs and the CUDA context.
ASSUMED_ALL_REDUCE_US = 10.0
WORTHWHILE_GAIN = 1.25
MAX_TP = 16
ALL_REDUCES_A_LAYER = 2


@dataclass(frozen=True)
class Deployment:
    model: Footprint
    gpu: Datasheet
    tp: int = 1
    memory_utilization: float = 0.92
    all_reduce: Sweep | None = None

    def __post_init__(self) -> None:
        if not 0 < self.memory_utilization <= 1:
            raise InputError(f"--gpu-memory-utilization must be above 0 and up to 1, not {self.memory_utilization}.")
        if not self.can_split(self.tp):
            sizes = ", ".join(str(tp) for tp in range(1, MAX_TP + 1) if self.can_split(tp))
            heads, shared = next(pair for pair in self._head_counts if not _divides(self.tp, *pair))
            raise InputError(f"{heads} heads with {shared} for KV split {sizes} ways, not {self.tp}.")

    @property
    def _head_counts(self) -> list[tuple[int, int]]:
        return [pair for mixer in self.model.mixers if (pair := mixer.head_counts)]

    def can_split(self, tp: int) -> bool:
        return all(_divides(tp, *pair) for pair in self._head_counts)

    @property
    def kv_budget_bytes(self) -> float:
        """Over all the GPUs. Below zero, it is how much the weights overflow."""
        usable = self.gpu.memory_gib * GIB * self.memory_utilization - RESERVED_BYTES
        return self.tp * usable - self.model.weight_bytes

    def users(self, context: int) -> int:
        return max(int(self.kv_budget_bytes / (self.model.kv_bytes(context, self.tp) + self.model.state_bytes)), 0)

    @property
    def max_context(self) -> int:
        return bisect_right(range(1, self.model.spec.max_context + 1), False, key=lambda n: self.users(n) == 0)

    def all_reduce_s(self, tokens: float) -> float:
        """All of one step's all-reduces. Each waits for the layer before it, so none of this time is hidden."""
        if self.tp == 1:
            return 0.0
        size = 2 * tokens * self.model.spec.hidden_size
        bus_bytes = size * bus_factor("all_reduce", self.tp)
        if self.all_reduce is None:
            each_us = ASSUMED_ALL_REDUCE_US + bus_bytes / self.gpu.link_gb_s / 1000
        else:
            # The size that put as many bytes on each link among the ranks that were measured.
            each_us = self.all_reduce.time_us(bus_bytes / bus_factor("all_reduce", self.all_reduce.ranks or self.tp))
        return ALL_REDUCES_A_LAYER * self.model.layers * each_us / 1e6

    def _seconds(self, work: Work) -> float:
        return work.seconds(self.model.ceilings(self.gpu, self.tp))

    def decode_step_s(self, batch: int, context: int) -> float:
        after, before = (self.model.work_without_weights(batch, max(context - 1, 1), tokens) for tokens in (2, 1))
        copies = batch * (self.model.kv_read_bytes(context, self.tp) - self.model.kv_read_bytes(context))
        read = after.bytes_moved - before.bytes_moved + copies + self.model.step_bytes(batch)
        step = Work(read, after.flops - before.flops, after.fp8_flops - before.fp8_flops)
        return self._seconds(step) + self.all_reduce_s(batch)

    def prefill_s(self, input_len: int) -> float:
        return self._seconds(self.model.work(1, input_len, 1, 1, input_len)) + self.all_reduce_s(input_len)

    def output_tokens_s(self, concurrency: int, input_len: int, output_len: int) -> float:
        """Under the best schedule: every step is full, and prompts ride along with decoding."""
        work = self.model.work(concurrency, input_len, output_len, output_len, concurrency)
        tokens_a_step = concurrency * (input_len + output_len) / output_len
        return concurrency * output_len / (self._seconds(work) + output_len * self.all_reduce_s(tokens_a_step))


def _divides(tp: int, heads: int, shared: int) -> bool:
    return tp > 0 and heads % tp == 0 and (shared % tp == 0 or tp % shared == 0)


@dataclass(frozen=True)
class Batch:
    users: int
    step_ms: float
    decode_tokens_s: float
    output_tokens_s: float  # With the prompts' work included.


@dataclass(frozen=True)
class Split:
    """One user's decoding on `tp` GPUs."""

    tp: int
    fits: bool
    step_ms: float
    all_reduce_ms: float
    decode_tokens_s: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    gpu: str
    tp: int
    quantization: str
    kv_cache_dtype: str
    input_len: int
    output_len: int
    parameters: int
    active_parameters: int
    weight_bytes: int
    kv_bytes_per_token: int
    state_bytes_per_user: int
    kv_budget_bytes: int
    fits: bool
    max_context: int
    users_by_context: dict[int, int]
    decode_ceiling_tokens_s: float
    prefill_ceiling_tokens_s: float
    batches: list[Batch]
    splits: list[Split]
    gain_ends_at_tp: int | None


def make_plan(deployment: Deployment, input_len: int, output_len: int, concurrencies: list[int] | None = None) -> Plan:
    """A model fits if its weights and one request of these lengths do."""
    model, length = deployment.model, input_len + output_len
    if length > model.spec.max_context:
        raise InputError(
            f"{input_len:,} tokens in and {output_len:,} out pass the model's context of {model.spec.max_context:,}. "
            "Lower --input-len or --output-len."
        )
    context = input_len + ceil(output_len / 2)
    most = deployment.users(length)
    contexts = {length, model.spec.max_context, *(n for n in (8192, 32768) if n < model.spec.max_context)}
    splits = [
        _split(replace(deployment, tp=tp), length, context)
        for tp in range(1, max(MAX_TP, deployment.tp) + 1)
        if deployment.can_split(tp)
    ]
    batches = []
    for users in concurrencies or sorted({1, max(most, 1), *(n for n in (8, 32, 128, 512) if n < most)}):
        step_s = deployment.decode_step_s(users, context)
        batches.append(
            Batch(users, step_s * 1000, users / step_s, deployment.output_tokens_s(users, input_len, output_len))
        )
    return Plan(
        gpu=deployment.gpu.key,
        tp=deployment.tp,
        quantization=model.precision.name,
        kv_cache_dtype=model.kv_cache_dtype,
        input_len=input_len,
        output_len=output_len,
        parameters=model.parameters,
        active_parameters=model.active_parameters,
        weight_bytes=model.weight_bytes,
        kv_bytes_per_token=model.kv_bytes(1),
        state_bytes_per_user=model.state_bytes,
        kv_budget_bytes=round(deployment.kv_budget_bytes),
        fits=most > 0,
        max_context=deployment.max_context,
        users_by_context={tokens: deployment.users(tokens) for tokens in sorted(contexts)},
        decode_ceiling_tokens_s=1 / deployment.decode_step_s(1, context),
        prefill_ceiling_tokens_s=input_len / deployment.prefill_s(input_len),
        batches=batches,
        splits=splits,
        gain_ends_at_tp=_end_of_gain(splits),
    )


def _split(deployment: Deployment, length: int, context: int) -> Split:
    step_s = deployment.decode_step_s(1, context)
    return Split(
        deployment.tp, deployment.users(length) > 0, step_s * 1000, deployment.all_reduce_s(1) * 1000, 1 / step_s
    )


def _end_of_gain(splits: list[Split]) -> int | None:
    """The fewest GPUs past which no doubling (or next split, where none doubles) is worth its price."""
    end = None
    for split in reversed(splits):
        if doubled := next((other for other in splits if other.tp >= 2 * split.tp), None):
            if doubled.decode_tokens_s >= WORTHWHILE_GAIN * split.decode_tokens_s:
                break
            end = split.tp
    return end
