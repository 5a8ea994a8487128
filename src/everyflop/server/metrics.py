"""What the server counts, under vLLM's names. Plain numbers on the token path, read when Prometheus scrapes."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from everyflop.core.request import EngineInfo, EngineStats
from everyflop.engine.client import EngineClient
from everyflop.frontend.choice import Update

_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5)
_SECONDS_LONG = (5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 240.0, 480.0, 960.0)
_TOKENS = tuple(float(leading * 10**power) for power in range(6) for leading in (1, 2, 5))
_TRANSFER_COUNTERS = {
    "transfer_pages": "Pages pulled from prefill servers.",
    "transfer_bytes": "Their size.",
    "transfer_microseconds": "From each pull's start to its end, summed.",
    "transfer_failures": "Pulls that did not bring every page.",
    "transfer_expired_leases": "Leases that no decode server released in time.",
}
_ENGINE_COUNTERS = (
    *("steps", "preemptions", "prefix_query_tokens", "prefix_hit_tokens", "roofline_seconds"),
    *("drafts", "draft_tokens", "accepted_tokens"),
    *("offload_host_saves", "offload_disk_saves", "offload_host_restores", "offload_disk_restores"),
    *("offload_disk_skips", "offload_disk_errors"),
    *_TRANSFER_COUNTERS,
)


class Histogram:
    def __init__(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS + _SECONDS_LONG) -> None:
        self.name = name
        self.meaning = meaning
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Metrics(Collector):
    _client: EngineClient

    def __init__(self, model_name: str, replica: int = 0) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.finished = {"stop": 0, "length": 0, "abort": 0, "error": 0}
        self.time_to_first_token = Histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token_latency = Histogram("inter_token_latency_seconds", "Between the steps that give tokens.")
        self.latency = Histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.time_per_token = Histogram("request_time_per_output_token_seconds", "A request's mean after its first.")
        self.queue_time = Histogram("request_queue_time_seconds", "Waiting in the engine before the first step.")
        self.prefill_time = Histogram("request_prefill_time_seconds", "Time to the first token, less the queue.")
        self.decode_time = Histogram("request_decode_time_seconds", "From the first token to the last.")
        self.prompt_lengths = Histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.output_lengths = Histogram("request_generation_tokens", "Tokens in an answer.", _TOKENS)
        self._model_name = model_name
        self._engine = str(replica)
        self._of_earlier_engines = dict.fromkeys(_ENGINE_COUNTERS, 0.0)
        self._accepted_earlier: dict[str, int] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    @property
    def stats(self) -> EngineStats:
        return self._client.stats

    @property
    def info(self) -> EngineInfo:
        return self._client.info

    def add(self, collector: Collector) -> None:
        self._registry.register(collector)

    def follow(self, client: EngineClient) -> None:
        self._client = client
        client.on_loss.append(lambda error: self._keep_totals())

    def updated(self, update: Update, arrived_at: float, now: float) -> None:
        choice = update.choice
        prompt_tokens = len(choice.request.prompt_token_ids)
        self.generation_tokens += len(update.token_ids)
        if update.first and update.token_ids:
            queue_s = choice.start.queue_seconds if choice.start else 0.0
            self.prompt_tokens += prompt_tokens
            self.time_to_first_token.observe(now - arrived_at)
            self.queue_time.observe(queue_s)
            self.prefill_time.observe(max(0.0, now - arrived_at - queue_s))
        elif update.token_ids:
            self.inter_token_latency.observe(now - choice.last_token_at)
        if update.last and choice.finish_reason:
            self.finished[choice.finish_reason] += 1
        if update.last and choice.finish_reason in ("stop", "length"):
            decode_s = now - (choice.first_token_at or now)
            self.latency.observe(now - arrived_at)
            self.decode_time.observe(decode_s)
            self.prompt_lengths.observe(prompt_tokens)
            self.output_lengths.observe(choice.token_count)
            if choice.token_count > 1:
                self.time_per_token.observe(decode_s / (choice.token_count - 1))

    def pooled(self, sequences: list[list[int]], seconds: float) -> None:
        self.finished["stop"] += len(sequences)
        for sequence in sequences:
            self.prompt_tokens += len(sequence)
            self.prompt_lengths.observe(len(sequence))
            self.latency.observe(seconds)

    def dropped(self, reason: str, sequences: int) -> None:
        self.finished[reason] += sequences

    def _keep_totals(self) -> None:
        """Counters go on rising across a restart."""
        self._of_earlier_engines = {name: self._total(name) for name in _ENGINE_COUNTERS}
        self._accepted_earlier = self._accepted_by_position()

    def _accepted_by_position(self) -> dict[str, int]:
        counts = enumerate(self.stats.accepted_by_position)
        return {str(place): self._accepted_earlier.get(str(place), 0) + count for place, count in counts}

    @property
    def cache_usage(self) -> float:
        return self.stats.held_pages / max(1, self.info.num_pages)

    def _total(self, name: str) -> float:
        return self._of_earlier_engines[name] + getattr(self.stats, name)

    def snapshot(self) -> dict[str, Any]:
        """For the page, which takes rates from two of these."""
        return {
            "seconds": time.monotonic(),
            "model": self._model_name,
            "device": self.info.device_name,
            "dtype": self.info.dtype,
            "running": self.stats.running,
            "waiting": self.stats.waiting,
            "cache_usage": self.cache_usage,
            "generation_tokens": self.generation_tokens,
            "first_tokens": sum(self.time_to_first_token.counts),
            "first_token_seconds": self.time_to_first_token.sum,
            "token_gaps": sum(self.inter_token_latency.counts),
            "token_gap_seconds": self.inter_token_latency.sum,
        } | {name: self._total(name) for name in _ENGINE_COUNTERS}

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats, gauge, counter = self.stats, GaugeMetricFamily, CounterMetricFamily
        labels, values = ["engine", "model_name"], [self._engine, self._model_name]
        for kind, name, meaning, value in (
            (gauge, "vllm:num_requests_running", "Sequences in the batch.", stats.running),
            (gauge, "vllm:num_requests_waiting", "Sequences in the queue.", stats.waiting),
            (gauge, "vllm:kv_cache_usage_perc", "Share of pages that sequences hold, 0 to 1.", self.cache_usage),
            (counter, "vllm:prompt_tokens", "Prompt tokens, cached or not.", self.prompt_tokens),
            (counter, "vllm:generation_tokens", "Tokens generated.", self.generation_tokens),
            (counter, "vllm:prefix_cache_queries", "Prompt tokens looked up.", self._total("prefix_query_tokens")),
            (counter, "vllm:prefix_cache_hits", "Prompt tokens found.", self._total("prefix_hit_tokens")),
            (counter, "vllm:num_preemptions", "Sequences put back in the queue.", self._total("preemptions")),
            (counter, "vllm:spec_decode_num_drafts", "Drafts verified.", self._total("drafts")),
            (counter, "vllm:spec_decode_num_draft_tokens", "Tokens in them.", self._total("draft_tokens")),
            (counter, "vllm:spec_decode_num_accepted_tokens", "Draft tokens kept.", self._total("accepted_tokens")),
            (gauge, "everyflop:kv_transfer_leases", "Prompts kept for decode servers.", stats.transfer_leases),
            *((counter, f"everyflop:kv_{name}", text, self._total(name)) for name, text in _TRANSFER_COUNTERS.items()),
            (counter, "everyflop:steps", "Engine steps.", self._total("steps")),
            (counter, "everyflop:roofline_seconds", "Least time for the steps.", self._total("roofline_seconds")),
            (counter, "everyflop:engine_restarts", "Engines started after a failure.", self._client.restarts),
            (
                counter,
                "everyflop:kv_offload_skips",
                "Pages the disk was too slow for.",
                self._total("offload_disk_skips"),
            ),
            (
                counter,
                "everyflop:kv_offload_errors",
                "Failed or late disk accesses.",
                self._total("offload_disk_errors"),
            ),
        ):
            family = kind(name, meaning, labels=labels)
            family.add_metric(values, value)
            yield family
        pages = {"free": stats.free_pages, "cached": stats.cached_pages, "held": stats.held_pages}
        accepted = self._accepted_by_position()
        offloaded = {"host": stats.offload_host_bytes, "disk": stats.offload_disk_bytes}
        saves, restores = (
            {tier: self._total(f"offload_{tier}_{way}") for tier in offloaded} for way in ("saves", "restores")
        )
        for kind, name, meaning, label, split in (
            (counter, "vllm:request_success", "Sequences that ended.", "finished_reason", self.finished),
            (counter, "vllm:spec_decode_num_accepted_tokens_per_pos", "Draft tokens kept.", "position", accepted),
            (gauge, "everyflop:kv_pages", "Pages of the KV cache.", "state", pages),
            (gauge, "everyflop:kv_offload_bytes", "Size of the offloaded pages.", "tier", offloaded),
            (counter, "everyflop:kv_offload_saves", "Pages written to a tier.", "tier", saves),
            (counter, "everyflop:kv_offload_restores", "Pages brought back from a tier.", "tier", restores),
        ):
            family = kind(name, meaning, labels=[*labels, label])
            for key, value in split.items():
                family.add_metric([*values, key], value)
            yield family
        sizes = {"block_size": self.info.page_size, "num_gpu_blocks": self.info.num_pages}
        sizes["kv_cache_size_tokens"] = self.info.page_size * self.info.num_pages
        cache = gauge("vllm:cache_config_info", "The cache's size.", labels=["engine", *sizes])
        cache.add_metric([self._engine, *map(str, sizes.values())], 1)
        yield cache
        for histogram in (member for member in vars(self).values() if isinstance(member, Histogram)):
            buckets = list(zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True))
            spread = HistogramMetricFamily(f"vllm:{histogram.name}", histogram.meaning, labels=labels)
            spread.add_metric(values, buckets, histogram.sum)
            yield spread
