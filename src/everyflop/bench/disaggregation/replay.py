"""Replays requests through a model of one replica's step loop: chunked prefill, oldest first, under a token budget."""

import heapq
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from functools import cache
from math import ceil, hypot
from typing import NamedTuple

from everyflop.bench.planning.plan import Deployment

MOST_SEQUENCES = 1024


class Demand(NamedTuple):
    """What a request asks of one replica. Times are at the datasheet's rates."""

    prompt_tokens: int
    output_tokens: int
    prompt_compute_s: float
    # In each of its decoding steps.
    token_compute_s: float
    token_memory_s: float
    kv_bytes: int


class Served(NamedTuple):
    first_token_at: float
    ended_at: float
    longest_gap_s: float


class ReplicaModel:
    """A step streams the weights beside its operations, and then reads the KV cache.

    The first two overlap least where they are equal, so their times are added as squares.
    """

    def __init__(self, deployment: Deployment, efficiency: float) -> None:
        self._deployment, self._efficiency = deployment, efficiency
        self._ceilings = deployment.model.ceilings(deployment.gpu, deployment.tp)
        self._fixed_s = cache(self._weights_and_all_reduce_s)

    def demand(self, input_len: int, output_len: int, cached: int) -> Demand:
        model, tp, context = self._deployment.model, self._deployment.tp, input_len + output_len // 2

        def compute_s(tokens: int) -> float:
            return model.work_without_weights(1, tokens, 1).compute_seconds(self._ceilings) if tokens else 0.0

        token_s = model.work_without_weights(1, context, 2).compute_seconds(self._ceilings) - compute_s(context)
        memory_s = (model.kv_read_bytes(context, tp) + 2 * model.state_bytes) / self._ceilings.bytes_per_second
        size = model.kv_bytes(input_len + output_len, tp) + model.state_bytes
        return Demand(input_len - cached, output_len, compute_s(input_len) - compute_s(cached), token_s, memory_s, size)

    def busy_s(self, demand: Demand) -> float:
        """Its part in steps that are full."""
        each_s = demand.token_compute_s + demand.token_memory_s
        return (demand.prompt_compute_s + (demand.output_tokens - 1) * each_s) / self._efficiency

    def replay(self, arrivals: Sequence[float], demands: Sequence[Demand], step_tokens: int) -> list[Served]:
        """`arrivals` are in order."""
        count, room, most = len(arrivals), self._deployment.kv_budget_bytes, min(MOST_SEQUENCES, step_tokens)
        first_token_at, first_step = [0.0] * count, [0] * count
        served = [Served(0, 0, 0)] * count
        # [request, tokens left], and (last step, request).
        prefilling: deque[list[int]] = deque()
        decoding: list[tuple[int, int]] = []
        # (step, seconds) of each step that no later one is as long as.
        longest: list[tuple[int, float]] = []
        now = compute_s = memory_s = 0.0
        step = admitted = 0
        while admitted < count or prefilling or decoding:
            if not (prefilling or decoding):
                now = max(now, arrivals[admitted])
            while admitted < count and arrivals[admitted] <= now:
                running = len(prefilling) + len(decoding)
                if running and (demands[admitted].kv_bytes > room or running >= most):
                    break
                room -= demands[admitted].kv_bytes
                prefilling.append([admitted, demands[admitted].prompt_tokens])
                admitted += 1
            tokens, chunks_s, starting, steps = len(decoding), 0.0, [], 1
            while prefilling and tokens < step_tokens:
                request, left = head = prefilling[0]
                chunk = min(left, step_tokens - tokens)
                tokens, head[1] = tokens + chunk, left - chunk
                chunks_s += demands[request].prompt_compute_s * chunk / demands[request].prompt_tokens
                if chunk == left:
                    starting.append(prefilling.popleft()[0])
            weights_s, all_reduce_s = self._fixed_s(tokens)
            step_s = (hypot(weights_s, compute_s + chunks_s) + memory_s) / self._efficiency + all_reduce_s
            if tokens == len(decoding):
                # Steps are alike until a request ends or arrives.
                steps = decoding[0][0] - step
                if admitted < count and arrivals[admitted] > now:
                    steps = min(steps, ceil((arrivals[admitted] - now) / step_s))
            now, step = now + steps * step_s, step + steps
            while longest and longest[-1][1] <= step_s:
                longest.pop()
            longest.append((step, step_s))
            for request in starting:
                first_token_at[request], first_step[request] = now, step
                heapq.heappush(decoding, (step + demands[request].output_tokens - 1, request))
                compute_s += demands[request].token_compute_s
                memory_s += demands[request].token_memory_s
            while decoding and decoding[0][0] <= step:
                request = heapq.heappop(decoding)[1]
                since = bisect_left(longest, (first_step[request] + 1, 0.0))
                served[request] = Served(first_token_at[request], now, longest[since][1] if since < len(longest) else 0)
                room += demands[request].kv_bytes
                compute_s -= demands[request].token_compute_s
                memory_s -= demands[request].token_memory_s
        return served

    def _weights_and_all_reduce_s(self, tokens: int) -> tuple[float, float]:
        deployment = self._deployment
        return deployment.model.step_bytes(tokens) / self._ceilings.bytes_per_second, deployment.all_reduce_s(tokens)
