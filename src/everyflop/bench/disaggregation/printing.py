"""The advice, for the terminal."""

from everyflop.bench.disaggregation.advice import WORTHWHILE_SPLIT, Advice
from everyflop.bench.tables import Table, figure


def print_advice(advice: Advice, tp: int) -> None:
    targets, together, split = advice.targets, advice.best_together, advice.best_split
    pace = f", at {figure(advice.trace_requests_s)} a second" if advice.trace_requests_s else ""
    skipped = f" {advice.skipped:,} more do not fit a replica and are left out." if advice.skipped else ""
    print(
        f"\nThe trace: {advice.requests:,} requests{pace}, with {advice.mean_input_len:,.0f} tokens in "
        f"({advice.shared_share:.0%} repeated) and {advice.mean_output_len:,.0f} out on average.{skipped}"
    )
    limits = ", ".join(f"{name} {limit:g} ms" for name, limit in targets.limits_ms.items())
    print(
        f"The highest rate at which {targets.gpus} GPUs serve {targets.attainment:.0%} within {limits}, simulated at "
        f"{targets.efficiency:.0%} of the datasheet with KV moving at {targets.kv_link_gb_s:g} GB/s:"
    )
    rows = [(f"{one.decode} do both, {one.step_tokens:,} tokens a step", one) for one in advice.together]
    rows += [(f"{one.prefill} prefill, {one.decode} decode", one) for one in advice.split]
    Table(["Replicas", "Requests/s"], [[name, figure(one.requests_s)] for name, one in rows]).print()
    gain = f"{split.requests_s / together.requests_s:.2f} times the rate" if together.requests_s else "the only way"
    if advice.splitting_pays:
        print(f"Splitting pays, {gain}: --disaggregate {split.prefill}:{split.decode}")
        if tp > 1:
            print("everyflop serve splits only replicas of one GPU, so this ratio is for another engine.")
    elif together.requests_s:
        print(
            f"Splitting does not pay ({gain} at best, where {WORTHWHILE_SPLIT} would): "
            f"--data-parallel-size {together.decode} --max-num-batched-tokens {together.step_tokens}"
        )
    else:
        print("No fleet meets these limits, even when idle. Loosen them, or try --tp or --quantization.")
