"""Which weights stay in host memory, and what speed that leaves. The engine and `plan` both ask here. No torch."""

from dataclasses import dataclass
from math import ceil

from everyflop.core.errors import ModelError
from everyflop.models.parameters import activation_values, count_parameters
from everyflop.models.spec import ModelSpec

GIB = 1 << 30
LARGE_CARD_BYTES = 40 * GIB
# Pinned memory cannot be paged out, so the system keeps the rest.
HOST_SHARE = 0.85
# Beyond what does not fit, more layers go to the host, up to this multiple: each gives its room to the cache.
MOST_ON_HOST = 4
# With no `max_model_len`: the context that makes a model fit as it is, and the one that is kept room for otherwise.
LEAST_CONTEXT, USUAL_CONTEXT, LARGEST_KV_SHARE = 2048, 32_768, 0.15


def default_batch(card_bytes: float) -> tuple[int, int]:
    """The sequences and the tokens of a step."""
    return (1024, 8192) if card_bytes > LARGE_CARD_BYTES else (256, 2048)


def working_bytes(spec: ModelSpec, sequences: int, step_tokens: int) -> int:
    """A generous figure for what a card needs besides weights and the KV cache."""
    activations = 2 * (step_tokens + min(step_tokens, 2048)) * activation_values(spec)
    return 3 * GIB // 2 + activations + 4 * spec.vocab_size * (2 * sequences + 1024)


def context_bytes(spec: ModelSpec, tokens: int, element_bytes: float) -> float:
    mixers = [layer.mixer for layer in spec.layers if layer.mixer.paged]
    return sum(min(tokens, 2 * (each.window or tokens)) * each.elements_read_per_key for each in mixers) * element_bytes


@dataclass(frozen=True)
class Sizes:
    """In bytes, for one card. `movable` is its routed experts if it has any, and otherwise its layers' matrices."""

    spec: ModelSpec
    weights: float
    movable: float
    layers: int
    # Of one context of `max_model_len`, or of the least and the usual one.
    least_kv: float
    usual_kv: float

    @classmethod
    def of(
        cls, spec: ModelSpec, weights: float, movable: float, context: int | None, kv_element_bytes: float
    ) -> "Sizes":
        lengths = [context or min(tokens, spec.max_context) for tokens in (LEAST_CONTEXT, USUAL_CONTEXT)]
        layers = sum(bool(layer.experts) for layer in spec.layers) or len(spec.layers)
        return cls(spec, weights, movable, layers, *(context_bytes(spec, each, kv_element_bytes) for each in lengths))

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.spec.layers)


@dataclass(frozen=True)
class Placement:
    """`host_bytes` of `layers` layers are on the host, and `cache_bytes` on the card hold copies of some of them."""

    experts: bool
    layers: int
    host_bytes: int
    cache_bytes: int
    # What one token reads on the card, and what it fetches if routing is even.
    read_bytes: int
    fetched_bytes: int

    @property
    def moved_bytes(self) -> int:
        """What the card is spared."""
        return self.host_bytes - self.cache_bytes

    def tokens_per_second(self, card_bytes_per_second: float, link_bytes_per_second: float) -> float:
        return 1 / (self.read_bytes / card_bytes_per_second + self.fetched_bytes / link_bytes_per_second)

    def describe(self, card_bytes_per_second: float, link_bytes_per_second: float) -> str:
        rate = self.tokens_per_second(card_bytes_per_second, link_bytes_per_second)
        where = f"of {self.layers} layers ({self.host_bytes / GIB:,.1f} GiB) are in pinned host memory"
        pace = f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"
        speed = f"With the link at {link_bytes_per_second / 1e9:.0f} GB/s, expect about {pace} tokens/s for one user"
        if not self.experts:
            return f"The matrices {where}, and cross the link in every step. {speed}."
        cache = f"the card caches the most used {self.cache_bytes / GIB:,.1f} GiB"
        return f"The experts {where}, and {cache}. {speed}, and more where routing favours some experts."


def place_weights(
    sizes: Sizes, usable_bytes: float, batch: tuple[int, int], host_bytes: float, asked_bytes: float = 0
) -> Placement | None:
    """None if all stay on the card, of which `usable_bytes` may be used. `host_bytes` is what the host has free."""
    card_bytes = usable_bytes - working_bytes(sizes.spec, *batch)
    spare = card_bytes - sizes.weights + asked_bytes
    moved = asked_bytes
    if sizes.has_experts and spare < sizes.least_kv:
        moved += max(sizes.least_kv, min(sizes.usual_kv, LARGEST_KV_SHARE * card_bytes)) - spare
    if not moved or sizes.layers < 2:
        return None
    # Whatever else it holds, the card needs room for the layer that it is computing.
    layer_bytes, pinnable = sizes.movable / sizes.layers, HOST_SHARE * host_bytes
    moved = min(moved, sizes.movable - layer_bytes)
    fewest = min(ceil(moved / layer_bytes) + 1, sizes.layers)
    if fewest * layer_bytes > pinnable or sizes.weights - moved > card_bytes:
        if not asked_bytes and sizes.weights <= usable_bytes:
            # The working memory is an estimate, so the model may yet fit as it is.
            return None
        raise ModelError(
            f"The weights need {sizes.weights / GIB:,.1f} GiB. The card has {max(card_bytes, 0) / GIB:,.1f} GiB for "
            f"them and the KV cache, and must hold {(sizes.weights - moved) / GIB:,.1f}. The host must hold "
            f"{fewest * layer_bytes / GIB:,.1f} GiB, and can pin {pinnable / GIB:,.1f}. "
            "Choose a smaller model or a narrower type, or free some memory."
        )
    counts = count_parameters(sizes.spec)
    fixed = (sizes.weights - sizes.movable) * (
        1 - counts.tables / max(counts.total - (counts.routed or counts.dense), 1)
    )
    if not sizes.has_experts:
        held = fewest * layer_bytes
        return Placement(False, fewest, *map(round, (held, layer_bytes, fixed + sizes.movable, held)))
    layers = max(fewest, min(sizes.layers, int(min(pinnable, MOST_ON_HOST * moved) / layer_bytes)))
    held, active = layers * layer_bytes, counts.routed_active / counts.routed
    read = fixed + active * sizes.movable
    return Placement(True, layers, *map(round, (held, held - moved, read, active * moved)))
