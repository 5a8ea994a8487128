"""Whether to give prefill and decode replicas of their own, and how many: the rate that each fleet serves in time."""

import heapq
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle, islice, pairwise
from math import isfinite

from everyflop.bench.disaggregation.replay import Demand, ReplicaModel, Served
from everyflop.bench.load.shapes import Shape, shared_prefixes
from everyflop.bench.planning.plan import Deployment
from everyflop.core.errors import InputError
from everyflop.support.progress import track

LIMIT_NAMES = ("ttft", "tpot", "itl", "e2el")
MOST_REPLICAS, MOST_REQUESTS = 16, 20_000
STEP_TOKENS = (256, 512, 1024, 2048, 8192)
# A smaller gain is within the model's error, and does not pay for a second kind of server.
WORTHWHILE_SPLIT = 1.1
# A short trace is repeated, or a fleet would swallow it as one burst.
_REQUESTS_A_REPLICA = 500
# A fleet keeps up if the last first token comes this soon, as a share of the time that the arrivals took.
_KEEPING_UP = 1.05
_PRECISION, _LOWEST_LOAD = 1.02, 1e-3


@dataclass(frozen=True)
class Targets:
    """`attainment` of the requests must meet every limit. `itl` limits a request's longest gap between tokens."""

    limits_ms: dict[str, float]
    gpus: int
    attainment: float
    efficiency: float
    kv_link_gb_s: float

    def __post_init__(self) -> None:
        if not self.limits_ms:
            raise InputError("--trace needs latency targets, such as --goodput ttft:1000,tpot:30.")
        for name, limit in self.limits_ms.items():
            if name not in LIMIT_NAMES or not (limit > 0 and isfinite(limit)):
                raise InputError(f"--goodput takes {', '.join(LIMIT_NAMES)}, each above 0 ms; not {name}:{limit:g}.")
        for flag, share in (("--attainment", self.attainment), ("--efficiency", self.efficiency)):
            if not 0 < share <= 1:
                raise InputError(f"{flag} must be above 0 and up to 1, not {share}.")
        if not (self.kv_link_gb_s > 0 and isfinite(self.kv_link_gb_s)):
            raise InputError(f"--kv-link-gb-s must be above 0, not {self.kv_link_gb_s}.")


@dataclass(frozen=True)
class Arrangement:
    """With no `prefill` replicas, the `decode` ones do both. `requests_s` is 0 if no rate meets the targets."""

    prefill: int
    decode: int
    step_tokens: int
    requests_s: float


@dataclass(frozen=True, kw_only=True)
class Advice:
    """`together` has an entry for each token budget, and `split` one for each ratio."""

    targets: Targets
    requests: int
    skipped: int
    mean_input_len: float
    mean_output_len: float
    shared_share: float
    trace_requests_s: float | None
    together: list[Arrangement]
    split: list[Arrangement]
    best_together: Arrangement
    best_split: Arrangement
    splitting_pays: bool


def advise(deployment: Deployment, trace: Sequence[Shape], targets: Targets) -> Advice:
    replicas, rest = divmod(targets.gpus, deployment.tp)
    if rest or not 2 <= replicas <= MOST_REPLICAS:
        raise InputError(
            f"--gpus must make 2 to {MOST_REPLICAS} replicas of --tp {deployment.tp}, and {targets.gpus} does not. "
            "For a larger fleet, plan a part of it: the ratio carries over."
        )
    context = deployment.max_context
    shapes = [shape for shape in trace if shape.input_len + shape.output_len <= context]
    if not shapes:
        raise InputError(f"No request of the trace fits a replica, which holds {context:,} tokens. Raise --tp.")
    fleet = _Fleet(deployment, shapes, targets, replicas)
    candidates = [(0, tokens) for tokens in STEP_TOKENS] + [(count, STEP_TOKENS[-1]) for count in range(1, replicas)]
    found = [
        Arrangement(prefill, replicas - prefill, tokens, fleet.highest_rate(prefill, tokens))
        for prefill, tokens in track(candidates, "Replaying the trace")
    ]
    together, split = found[: len(STEP_TOKENS)], found[len(STEP_TOKENS) :]
    best_together, best_split = (max(group, key=lambda one: one.requests_s) for group in (together, split))
    prompt_tokens, span_s = sum(shape.input_len for shape in shapes), (shapes[-1].due or 0) - (shapes[0].due or 0)
    return Advice(
        targets=targets,
        requests=len(shapes),
        skipped=len(trace) - len(shapes),
        mean_input_len=prompt_tokens / len(shapes),
        mean_output_len=sum(shape.output_len for shape in shapes) / len(shapes),
        shared_share=sum(shared_prefixes(shapes)) / prompt_tokens,
        trace_requests_s=(len(shapes) - 1) / span_s if span_s else None,
        together=together,
        split=split,
        best_together=best_together,
        best_split=best_split,
        splitting_pays=best_split.requests_s > WORTHWHILE_SPLIT * best_together.requests_s,
    )


def _arrivals(shapes: Sequence[Shape], count: int) -> list[float]:
    """At one request a second, with the trace's own bursts. A trace without times gets a Poisson process."""
    # Requests with one time stamp came at some time before the next stamp.
    stamps = Counter(shape.due or 0 for shape in shapes)
    gaps = [(later - at) / stamps[at] for at, later in pairwise(stamps) for _ in range(stamps[at])]
    if total := sum(gaps):
        gaps = [gap * len(gaps) / total for gap in gaps]
        return list(islice(accumulate(cycle([1.0, *gaps])), count))
    draw = random.Random(0).expovariate
    return list(accumulate(draw(1) for _ in range(count)))


class _Fleet:
    def __init__(self, deployment: Deployment, shapes: Sequence[Shape], targets: Targets, replicas: int) -> None:
        self._targets, self._replicas = targets, replicas
        self._model = ReplicaModel(deployment, targets.efficiency)
        count, footprint = max(len(shapes), _REQUESTS_A_REPLICA * replicas), deployment.model
        demands = [
            self._model.demand(shape.input_len, shape.output_len, min(shared, shape.input_len - 1))
            for shape, shared in zip(shapes, shared_prefixes(shapes), strict=True)
        ]
        link_bytes_s = targets.kv_link_gb_s * 1e9 * deployment.tp
        sizes = [footprint.kv_bytes(shape.input_len, deployment.tp) + footprint.state_bytes for shape in shapes]
        self._transfer_s = [size / link_bytes_s for size in islice(cycle(sizes), count)]
        self._arrivals, self._whole = _arrivals(shapes, count), list(islice(cycle(demands), count))
        self._prompts = [one._replace(output_tokens=1) for one in self._whole]
        # The decode side computes the prompt's end again, and writes the first token.
        self._answers = [one._replace(prompt_tokens=1, prompt_compute_s=one.token_compute_s) for one in self._whole]

    def highest_rate(self, prefill: int, step_tokens: int) -> float:
        # No fleet passes this by much: it is the rate at which the weights would have to cost nothing.
        high = 2 * self._replicas * len(self._whole) / sum(map(self._model.busy_s, self._whole))
        meets, low = partial(self._meets_targets, prefill, step_tokens), high * _LOWEST_LOAD
        if not meets(low):
            return 0.0
        while high > _PRECISION * low:
            middle = (low * high) ** 0.5
            low, high = (middle, high) if meets(middle) else (low, middle)
        return low

    def _meets_targets(self, prefill: int, step_tokens: int, rate: float) -> bool:
        arrivals = [time / rate for time in self._arrivals]
        if prefill:
            ready = [one.ended_at for one in self._serve(prefill, arrivals, self._prompts, step_tokens)]
            served = self._serve(self._replicas - prefill, ready, self._answers, step_tokens, self._transfer_s)
        else:
            served = self._serve(self._replicas, arrivals, self._whole, step_tokens)
        if max(one.first_token_at for one in served) > _KEEPING_UP * arrivals[-1]:
            return False
        ttft, tpot, itl, e2el = (self._targets.limits_ms.get(name, float("inf")) / 1000 for name in LIMIT_NAMES)
        good = sum(
            first - arrival <= ttft
            and end - arrival <= e2el
            and gap <= itl
            and end - first <= tpot * max(1, demand.output_tokens - 1)
            for arrival, demand, (first, end, gap) in zip(arrivals, self._whole, served, strict=True)
        )
        return good >= self._targets.attainment * len(served)

    def _serve(
        self,
        replicas: int,
        arrivals: list[float],
        demands: list[Demand],
        step_tokens: int,
        transfer_s: list[float] | None = None,
    ) -> list[Served]:
        """Each request goes to the replica that will be through its work soonest. Its pages cross one link in turn."""
        loads = [(0.0, replica) for replica in range(replicas)]
        dealt: list[dict[int, float]] = [{} for _ in loads]
        link_free_at = [0.0] * replicas
        for request in sorted(range(len(arrivals)), key=arrivals.__getitem__):
            (busy_until, replica), at = loads[0], arrivals[request]
            heapq.heapreplace(loads, (max(busy_until, at) + self._model.busy_s(demands[request]), replica))
            if transfer_s:
                at = link_free_at[replica] = max(at, link_free_at[replica]) + transfer_s[request]
            dealt[replica][request] = at
        served: dict[int, Served] = {}
        for own in dealt:
            replayed = self._model.replay(list(own.values()), [demands[request] for request in own], step_tokens)
            served.update(zip(own, replayed, strict=True))
        return [served[request] for request in range(len(arrivals))]
