"""Reasons to doubt a run that its own figures reveal. Those that need the hardware's limits are in physics.py."""

from collections import Counter
from collections.abc import Iterator

from everyflop.bench.results import Finding, Metrics, Run

CACHE_SLACK = 0.05
LENGTH_SLACK = 0.10
TIMING_ERROR = 0.02


def client_fell_behind(metrics: Metrics) -> bool:
    """Its usual delay is over 2% of the time to first token, or its stalls are long enough to merge chunks."""
    ttft_ms, tpot_ms = metrics["median_ttft_ms"] or 0, metrics["median_tpot_ms"] or 0
    usually_late = (metrics["client_mean_lag_ms"] or 0) > max(TIMING_ERROR * ttft_ms, 1)
    return usually_late or (metrics["client_p99_lag_ms"] or 0) > max(tpot_ms, 20)


def check_run(run: Run, errors: Counter[str], template_tokens: int) -> Iterator[Finding]:
    def total(key: str) -> int:
        return round(sum(repeat[key] or 0 for repeat in run.repeats))

    if errors:
        causes = "; ".join(f"{count} x {cause}" for cause, count in errors.most_common(3))
        yield Finding(
            "failed_requests",
            f"{total('failed')} of {total('failed') + total('completed')} requests failed and are left out of the "
            f"latencies and token counts: {causes}",
        )
    if not total("completed"):
        return
    if total("short_outputs"):
        yield Finding(
            "short_outputs",
            f"{total('short_outputs')} outputs were shorter than asked ({total('total_output_tokens'):,} of "
            f"{total('asked_output_tokens'):,} tokens in all). The server met an end token or its context limit.",
        )
    asked, counted = total("asked_input_tokens"), total("total_input_tokens")
    if abs(counted - asked) > LENGTH_SLACK * asked + template_tokens * total("completed") and not run.load.trace:
        yield Finding(
            "prompt_length",
            f"The server counted {counted:,} prompt tokens where {asked:,} were meant. Try --prompt-format tokens.",
        )
    yield from _check_cache(run, template_tokens * total("completed") / counted)
    if late := [repeat for repeat in run.repeats if client_fell_behind(repeat)]:
        yield Finding(
            "client_overloaded",
            f"The client could not keep up: it ran {late[0]['client_mean_lag_ms']:.1f} ms late on average and "
            f"{late[0]['client_p99_lag_ms']:.0f} ms at p99, using {late[0]['client_cpu_share']:.0%} of a core. That "
            "delay is in the latencies. Raise --processes, or give it cores of its own.",
        )


def _check_cache(run: Run, template_share: float) -> Iterator[Finding]:
    shareable = run.metrics["shareable_token_share"] or 0
    cached = max((share for r in run.repeats if (share := r["cached_token_share"]) is not None), default=None)
    if cached is not None and cached > shareable + template_share + CACHE_SLACK:
        yield Finding(
            "warm_cache",
            f"{cached:.0%} of prompt tokens came from the server's cache, and the load itself shares {shareable:.0%}. "
            "A warm cache inflated the figures. Drop --seed, or restart the server.",
        )
    elif cached is None and run.load.seed is not None:
        yield Finding(
            "cache_unknown",
            "--seed repeats the prompts of earlier runs, and the server does not say how much came from its cache.",
        )
