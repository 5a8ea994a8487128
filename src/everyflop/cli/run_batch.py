"""`everyflop run-batch`."""

import asyncio
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from everyflop.api.batch import remote
from everyflop.api.batch.answer_file import AnswerFile, BatchOutputFile, OtherAnswersError
from everyflop.api.batch.prompt_file import Entry, read_requests
from everyflop.cli import serve
from everyflop.cli.help import SectionedCommand
from everyflop.cli.serve_settings import model_settings
from everyflop.core.errors import EveryflopError, InputError
from everyflop.frontend.config import FrontendConfig
from everyflop.server.settings import ServerSettings

app = typer.Typer(add_completion=False)

_DECIDING_ENGINE_FIELDS = ("model", "revision", "load_format", "quantization")
_DECIDING_WHEN_SET = ("hf_overrides", "rope_scaling", "config_format", "tokenizer_mode")
_NOT_DECIDING = ("allowed_media_domains", "allowed_local_media_path", "mm_processor_cache_gb")


class _PassingOn(SectionedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Only whole words are ours: the parser would find -i and -o inside vLLM's other short flags."""
        own = {flag: getattr(param, "is_flag", False) for param in self.get_params(ctx) for flag in param.opts}
        ours, others, words = [], [], iter(args)
        for word in words:
            flag, equals, value = word.partition("=")
            if (flag := flag.replace("_", "-")) not in own:
                others.append(word)
            else:
                ours += [flag, *([value] if equals else islice(words, 0 if own[flag] else 1))]
        super().parse_args(ctx, ours)
        ctx.args = others
        return others


@app.command(cls=_PassingOn, epilog="The model, as --model, and the other flags are those of `everyflop serve`.")
def run_batch(
    context: typer.Context,
    input_file: Annotated[str, typer.Option("--input-file", "-i", help="Requests: a path, or a URL to GET.")],
    output_file: Annotated[str, typer.Option("--output-file", "-o", help="Answers: a path, or a URL to PUT.")],
    output_tmp_dir: Annotated[Path | None, typer.Option(help="Where a URL's file is staged.")] = None,
    max_inflight: Annotated[int | None, typer.Option(min=1, help="Requests in the engine at once.")] = None,
    enable_metrics: Annotated[bool, typer.Option("--enable-metrics", hidden=True)] = False,
    url: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Answer an OpenAI batch file. Takes the flags of `vllm run-batch`; the same command resumes."""
    if enable_metrics or url:
        _say("Ignoring --enable-metrics: a batch opens no port.")
    with typer.main.get_command(serve.app).make_context(context.info_name, context.args) as served:
        settings = batch_settings(served.params)
    entries = _read_input(input_file, output_tmp_dir)
    name = remote.without_signature(input_file)
    if remote.is_url(output_file):
        answers = _answer_to_url(settings, entries, name, output_file, output_tmp_dir, max_inflight)
    else:
        target = Path(output_file)
        if target.is_file() and not remote.is_url(input_file) and target.samefile(input_file):
            raise InputError("--output-file is the same file as --input-file.")
        try:
            answers = answer_requests(settings, entries, name, target, max_inflight)
        except OtherAnswersError:
            # vLLM overwrites it, and scripts that reuse one path count on that.
            kept = next(path for number in count(1) if not (path := Path(f"{target}.{number}")).exists())
            _say(f"{target} held other answers, which are now in {target.rename(kept)}.")
            answers = answer_requests(settings, entries, name, target, max_inflight)
    _say(f"{len(entries) - answers.failed:,} of {len(entries):,} requests were answered.")
    # As in vLLM, a refused request is a result, and only a file that is wrong fails the command.
    if unreadable := [entry for entry in entries if entry.error]:
        raise EveryflopError(f"{name}, line {unreadable[0].line}: {unreadable[0].error} In all: {len(unreadable):,}.")


def batch_settings(flags: Mapping[str, Any]) -> ServerSettings:
    if flags.get("disaggregate") or flags.get("kv_transfer_config"):
        raise InputError("A batch runs on one engine. Leave out --disaggregate and --kv-transfer-config.")
    if flags.get("data_parallel_size", 1) > 1:
        raise InputError("A batch runs on one replica. Split the file in place of --data-parallel-size.")
    return ServerSettings(**model_settings({**flags, "max_restarts": 0}))


def answer_requests(
    settings: ServerSettings, entries: list[Entry], source: str, target: Path, in_flight: int | None = None
) -> AnswerFile:
    # Defaults stay out of the hash, so that a setting added in a later release leaves it as it is.
    defaults = asdict(FrontendConfig())
    frontend = {name: value for name, value in asdict(settings.frontend).items() if value != defaults[name]}
    frontend = {name: value for name, value in frontend.items() if name not in _NOT_DECIDING}
    deciding = [*(getattr(settings.engine, name) for name in _DECIDING_ENGINE_FIELDS), frontend, settings.lora_modules]
    deciding += [
        (name, value) for name in _DECIDING_WHEN_SET if (value := getattr(settings.engine, name)) not in (None, "auto")
    ]
    with BatchOutputFile(target, entries, deciding, _say) as answers:
        if answers.pending:
            from everyflop.server.batch import BatchRun

            asyncio.run(BatchRun(settings, answers, lambda text: _say(f"{source}, {text}")).run(in_flight))
    return answers


def _read_input(place: str, staging: Path | None) -> list[Entry]:
    if not remote.is_url(place):
        return read_requests(Path(place))
    with tempfile.TemporaryDirectory(dir=staging) as folder:
        remote.download(place, Path(folder, "input.jsonl"))
        return read_requests(Path(folder, "input.jsonl"))


def _answer_to_url(
    settings: ServerSettings, entries: list[Entry], source: str, url: str, staging: Path | None, in_flight: int | None
) -> AnswerFile:
    staged = Path(tempfile.mkdtemp(prefix="everyflop-batch-", dir=staging), "output.jsonl")
    _say(f"Until they are uploaded, the answers are in {staged}. To resume from there, give it as --output-file.")
    answers = answer_requests(settings, entries, source, staged, in_flight)
    remote.upload(staged, url)
    shutil.rmtree(staged.parent)
    return answers


def _say(line: str) -> None:
    print(line, file=sys.stderr)
