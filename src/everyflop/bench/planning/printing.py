"""A plan, for the terminal."""

from everyflop.bench.planning.plan import ASSUMED_ALL_REDUCE_US, GIB, RESERVED_BYTES, WORTHWHILE_GAIN, Deployment, Plan
from everyflop.bench.tables import Table, figure
from everyflop.hardware.datasheets import FIGURES, Datasheet


def print_plan(plan: Plan, deployment: Deployment) -> None:
    active = f" ({plan.active_parameters / 1e9:.3g}B active)" if deployment.model.has_experts else ""
    print(
        f"{plan.parameters / 1e9:.3g}B parameters{active} in {plan.quantization}, KV cache in {plan.kv_cache_dtype}, "
        f"on {plan.tp} x {deployment.gpu.name}"
    )
    room = plan.kv_budget_bytes + plan.weight_bytes
    print(
        f"{'Fits' if plan.fits else 'Does not fit'}: the weights take {figure(plan.weight_bytes / GIB)} GiB of "
        f"{figure(room / GIB)} ({deployment.memory_utilization:.0%} of memory, less {RESERVED_BYTES // GIB} GiB a GPU "
        "for activations)."
    )
    if plan.fits:
        _print_capacity(plan, deployment)
    else:
        fewest = next((split.tp for split in plan.splits if split.fits), None)
        print(
            f"It fits with --tp {fewest}, or try --quantization." if fewest else "Try --quantization, or a larger GPU."
        )
    print()
    _print_splits(plan, deployment)


def _print_capacity(plan: Plan, deployment: Deployment) -> None:
    cost = f"{plan.kv_bytes_per_token / 1024:,.4g} KiB a token"
    if windows := [mixer.window for mixer in deployment.model.mixers if mixer.window]:
        beyond = deployment.model.kv_bytes(max(windows) + 1) - deployment.model.kv_bytes(max(windows))
        cost += f", and {beyond / 1024:,.4g} KiB past the window of {max(windows):,}"
    if plan.state_bytes_per_user:
        cost += f", and {figure(plan.state_bytes_per_user / 2**20)} MiB of recurrent state a user"
    print(
        f"KV cache: {figure(plan.kv_budget_bytes / GIB)} GiB at {cost}. "
        f"The longest context is {plan.max_context:,} tokens.\n"
    )
    Table(
        ["Context", "Users at once"], [[f"{n:,}", f"{users:,}"] for n, users in plan.users_by_context.items()], 0
    ).print()
    print(f"\nCeilings for {plan.input_len:,} tokens in and {plan.output_len:,} out. No engine can pass them.")
    print(f"Decode, one user: {figure(plan.decode_ceiling_tokens_s)} tokens/s")
    first_token_ms = 1000 * plan.input_len / plan.prefill_ceiling_tokens_s
    print(f"Prefill: {figure(plan.prefill_ceiling_tokens_s)} tokens/s, a first token in {figure(first_token_ms)} ms\n")
    most = plan.users_by_context[plan.input_len + plan.output_len]
    rows = [
        [
            f"{batch.users:,}" + (" (do not fit)" if batch.users > most else ""),
            *map(figure, (batch.step_ms, batch.decode_tokens_s, batch.output_tokens_s)),
        ]
        for batch in plan.batches
    ]
    Table(["Users", "Step ms", "Decode tokens/s", "With prefill"], rows, 0).print()


def _print_splits(plan: Plan, deployment: Deployment) -> None:
    measured = deployment.all_reduce
    basis = f"as measured ({measured.describe()})" if measured else f"assumed at {ASSUMED_ALL_REDUCE_US:g} us"
    print(f"One user on more GPUs, with all-reduce {basis}" + (":" if measured else " (see --collectives):"))
    rows = [
        [str(s.tp), "yes" if s.fits else "no", *map(figure, (s.step_ms, s.all_reduce_ms, s.decode_tokens_s))]
        for s in plan.splits
    ]
    Table(["GPUs", "Fits", "Step ms", "All-reduce ms", "Tokens/s"], rows, 0).print()
    last = plan.splits[-1]
    if plan.gain_ends_at_tp:
        print(
            f"The gain ends at {plan.gain_ends_at_tp}: past that, twice the GPUs add under {WORTHWHILE_GAIN - 1:.0%}."
        )
    if last.all_reduce_ms:
        print(f"All-reduce latency alone holds any number of GPUs under {figure(1000 / last.all_reduce_ms)} tokens/s.")


def print_sources(gpu: Datasheet) -> None:
    print()
    rows = [[name, f"{value:g}", gpu.source_of(name)] for name in FIGURES if (value := getattr(gpu, name))]
    Table([gpu.name, "Figure", "Source"], rows, 3).print()
