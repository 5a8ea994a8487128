"""`everyflop chat`."""

import contextlib
import sys
from typing import Annotated

import typer

from everyflop.cli import options
from everyflop.cli.speed_line import Stopwatch
from everyflop.core.config import DEFAULT_MODEL, EngineConfig
from everyflop.core.errors import RequestError
from everyflop.core.sampling import SamplingParams

app = typer.Typer(add_completion=False)


@app.command()
def chat(
    context: typer.Context,
    model: options.Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: options.MaxTokens = 1024,
    temperature: options.Temperature = 0.6,
    top_p: options.TopP = 0.9,
    seed: options.Seed = None,
    revision: options.Revision = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    load_format: options.LoadFormat = "auto",
    config_format: options.ConfigFormat = "auto",
    tokenizer_mode: options.TokenizerMode = "auto",
    download_dir: options.DownloadDir = None,
    hf_overrides: options.HfOverrides = None,
    rope_scaling: options.RopeScaling = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    default_chat_template_kwargs: options.TemplateKwargs = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KVCacheDtype = "auto",
    lm_head_dtype: options.LMHeadDtype = "auto",
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = EngineConfig.gpu_memory_utilization,
    cpu_offload_gb: options.CpuOffloadGb = 0,
    speculative_config: options.SpeculativeConfig = None,
) -> None:
    """Chat with a model in the terminal."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    llm = options.open_llm(context)
    from everyflop.api.chat_session import ChatSession

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives input() editing and history.

    conversation = ChatSession(llm, params, system)
    print("/clear forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves.", file=sys.stderr)
    while (text := _next_message()) not in ("/exit", "/quit"):
        if text == "/clear":
            conversation.clear()
        elif text:
            stopwatch = Stopwatch(llm.engine)
            try:
                answer = conversation.say(text, lambda piece: print(piece, end="", flush=True))
                note = stopwatch.line(len(answer.token_ids))
            except KeyboardInterrupt:
                note = "Stopped."
            except RequestError as error:
                note = f"error: {error}"
            print(flush=True)
            typer.secho(note, dim=True, err=True)


def _next_message() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"
