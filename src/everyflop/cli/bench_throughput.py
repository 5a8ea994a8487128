"""`everyflop bench throughput`."""

from pathlib import Path
from typing import Annotated

import typer

from everyflop.cli import options
from everyflop.core.config import DEFAULT_MODEL, EngineConfig
from everyflop.support.files import write_json

app = typer.Typer(add_completion=False)


@app.command()
def throughput(
    context: typer.Context,
    model: options.Model = DEFAULT_MODEL,
    input_len: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 128,
    output_len: Annotated[int, typer.Option(min=1, help="Tokens in each answer.")] = 128,
    num_prompts: Annotated[int, typer.Option(min=1, help="Prompts, all submitted at once.")] = 32,
    json_path: Annotated[Path | None, typer.Option("--json", help="Save the result and its setup here.")] = None,
    revision: options.Revision = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    load_format: options.LoadFormat = "auto",
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KVCacheDtype = "auto",
    lm_head_dtype: options.LMHeadDtype = "auto",
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: options.MaxNumSeqs = None,
    max_num_batched_tokens: options.MaxNumBatchedTokens = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = EngineConfig.gpu_memory_utilization,
    cpu_offload_gb: options.CpuOffloadGb = 0,
    enforce_eager: options.EnforceEager = False,
    deterministic: options.Deterministic = False,
) -> None:
    """Measure the engine's output tokens/s, prefill included, against the roofline of the workload."""
    llm = options.open_llm(context)
    from everyflop.bench.throughput import Workload, measure_throughput, throughput_record

    workload = Workload(input_len, output_len, num_prompts)
    result = measure_throughput(llm, workload)
    info, ceilings = llm.engine.info, llm.engine.ceilings
    at_once = min(num_prompts, info.max_num_seqs)
    print(f"Device      {info.device_name}, {info.dtype}, CUDA graphs {'on' if result.cuda_graphs else 'off'}")
    print(f"Ceilings    {ceilings.bytes_per_second / 1e9:,.0f} GB/s, {ceilings.flops_per_second / 1e12:,.2f} TFLOP/s")
    print(f"Workload    {num_prompts:,} prompts, {input_len:,} in, {output_len:,} out, up to {at_once:,} at once")
    print(f"Throughput  {result.output_throughput:,.1f} tokens/s, over {result.duration:.2f} s")
    print(f"Roofline    {result.roofline_throughput:,.1f} tokens/s, bound by {result.bound_by}")
    print(f"Share       {result.roofline_share:.1%}")
    if result.roofline_share > 1:
        print("Warning     Above the roofline: the weights fit in a cache, or the ceilings were measured under load.")
    if result.cached_prompt_tokens:
        print(f"Warning     {result.cached_prompt_tokens:,} prompt tokens came from the prefix cache.")
    if json_path:
        write_json(json_path, throughput_record(llm, workload, result))
