"""`everyflop generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from everyflop.api.batch.answer_file import AnswerFile
from everyflop.api.batch.prompt_file import SAMPLING_FIELDS, Entry, read_prompts
from everyflop.cli import options
from everyflop.cli.speed_line import Stopwatch
from everyflop.core.config import DEFAULT_MODEL, EngineConfig
from everyflop.core.errors import EveryflopError, InputError
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.images.parts import ImageSource

app = typer.Typer(add_completion=False)

_DECIDING_WHEN_SET = (
    *("config_format", "tokenizer_mode", "hf_overrides", "rope_scaling", "tokenizer", "chat_template"),
    "default_chat_template_kwargs",
)


@app.command()
def generate(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="The prompt, or - to read it from stdin.")] = None,
    model: options.Model = DEFAULT_MODEL,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    image: Annotated[list[str] | None, typer.Option(help="An image's file or URL. May be repeated.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print text, token_ids and finish_reason.")] = False,
    input_path: Annotated[Path | None, typer.Option("--input", help="JSONL, CSV, lines, or an OpenAI batch.")] = None,
    output_path: Annotated[Path | None, typer.Option("--output", help="Answers, as JSONL. A run resumes it.")] = None,
    max_tokens: options.MaxTokens = 256,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    seed: options.Seed = None,
    stop: options.Stop = None,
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
    max_num_seqs: options.MaxNumSeqs = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = EngineConfig.gpu_memory_utilization,
    enforce_eager: options.EnforceEager = False,
    deterministic: options.Deterministic = False,
    cpu_offload_gb: options.CpuOffloadGb = 0,
    speculative_config: options.SpeculativeConfig = None,
) -> None:
    """Answer a prompt, or a file of prompts."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop
    )
    if prompt is not None and input_path is None and output_path is None:
        _answer_one(context, sys.stdin.read() if prompt == "-" else prompt, params, raw, as_json)
    elif image:
        raise InputError("--image goes with one prompt. In a file, give images as parts of each line's messages.")
    elif prompt is None and input_path is not None and output_path is not None:
        _answer_file(context, input_path, output_path, params, raw)
    else:
        raise InputError("Give either a prompt, or both --input and --output.")


def _answer_one(context: typer.Context, text: str, params: SamplingParams, raw: bool, as_json: bool) -> None:
    if not text:
        raise InputError("The prompt is empty.")
    images = [ImageSource(_image(given), given[:200]) for given in context.params["image"] or ()]
    llm = options.open_llm(context)
    from everyflop.frontend.chat_format import Conversation

    if raw:
        job = llm.frontend.prompt_job(
            [llm.frontend.need_images(images).written(text, images) if images else text], params
        )
    else:
        job = llm.frontend.chat_job(Conversation(messages=[{"role": "user", "content": [*images, text]}]), params)
    stopwatch = Stopwatch(llm.engine)
    answer = llm.stream_job(job, lambda update: None if as_json else print(update.written, end="", flush=True))
    speed = stopwatch.line(len(answer.token_ids))
    fields = {"text": answer.text, "token_ids": answer.token_ids, "finish_reason": answer.finish_reason}
    print(json.dumps(fields) if as_json else "", flush=True)
    print(speed, file=sys.stderr)


def _image(given: str) -> str | Path:
    """The user's own files need no --allowed-local-media-path."""
    if given.lower().startswith(("http://", "https://", "data:")):
        return given
    if not (path := Path(given.removeprefix("file://")).expanduser()).exists():
        raise InputError(f"--image {given} does not exist.")
    return path


def _answer_file(context: typer.Context, source: Path, target: Path, params: SamplingParams, raw: bool) -> None:
    entries = read_prompts(source, _say)
    if target.exists() and target.samefile(source):
        raise InputError("--output is the same file as --input.")
    if any(entry.request for entry in entries):
        answers = _answer_requests(context, entries, source, target)
    else:
        names = (
            "model",
            "revision",
            "load_format",
            "quantization",
            "max_tokens",
            "temperature",
            "top_p",
            "top_k",
            "seed",
        )
        settings = [raw, params.stop_strings, *(context.params[name] for name in names)]
        # Only when set, so that a file which was begun before they existed can be resumed.
        settings += [
            (name, value) for name in _DECIDING_WHEN_SET if (value := context.params[name]) not in (None, "auto")
        ]
        with AnswerFile(target, entries, settings, _say) as answers:
            if answers.pending:
                llm = options.open_llm(context)
                from everyflop.api.batch.job import answer_all

                stopwatch = Stopwatch(llm.engine)
                _say(stopwatch.line(answer_all(llm, answers, params, raw, lambda text: _say(f"{source}, {text}"))))
    if answers.failed:
        raise EveryflopError(
            f"{answers.failed:,} of {len(entries):,} prompts failed; {target} gives each one's error. "
            "The same command tries them again."
        )


def _answer_requests(context: typer.Context, entries: list[Entry], source: Path, target: Path) -> AnswerFile:
    """An OpenAI batch file. --model answers every request, and the sampling flags that were typed fill their gaps."""
    from everyflop.cli.run_batch import answer_requests, batch_settings

    if context.params["raw"]:
        raise InputError(
            f"{source} is an OpenAI batch file, where each url says whether it is a chat. Leave --raw out."
        )
    typed = [name for name in SAMPLING_FIELDS if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"]
    for url, body in (entry.request for entry in entries if entry.request):
        body.pop("model", None)
        for name in typed:
            key = "max_output_tokens" if (name, url) == ("max_tokens", "/v1/responses") else name
            if body.get(key) is None:
                body[key] = context.params[name]
    return answer_requests(batch_settings(context.params), entries, str(source), target)


def _say(line: str) -> None:
    print(line, file=sys.stderr)
