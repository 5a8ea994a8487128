"""Measures loads on one server: probes it, warms it, repeats each load, and checks the figures."""

import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from pathlib import Path

from msgspec.structs import replace as with_fields
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from everyflop.bench.load.checks import check_run, client_fell_behind
from everyflop.bench.load.client import Job, Trial
from everyflop.bench.load.generator import Generator
from everyflop.bench.load.metrics import Samples, combine, summarise
from everyflop.bench.load.protocols import BACKENDS, Outcome, Prompt, request_body, route
from everyflop.bench.load.server import Server
from everyflop.bench.load.shapes import Shape
from everyflop.bench.load.workload import PromptWriter, plan_requests
from everyflop.bench.physics import Physics
from everyflop.bench.planning.footprint import Footprint, read_footprint
from everyflop.bench.planning.precision import choose_precision, kv_element_bytes
from everyflop.bench.results import Load, Metrics, Run, Setup
from everyflop.core.errors import EveryflopError, InputError
from everyflop.hardware.datasheets import DATASHEETS, find_datasheet, local_device_name, match_device
from everyflop.models.fields import Fields

STREAMS_PER_PROCESS = 256
BUSY_CORE = 0.6
WARMUP_OUTPUT_TOKENS = 8
PROBE_WORDS = (8, 40)
DEFAULT_VOCAB_SIZE = 10_000


def check_setup(setup: Setup) -> None:
    if setup.backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {setup.backend!r}.")
    if setup.prompt_format not in ("text", "tokens"):
        raise InputError(f"prompt_format must be text or tokens, not {setup.prompt_format!r}.")
    if setup.prompt_format == "tokens" and setup.backend != "openai":
        raise InputError(f"Only the openai backend takes token ids as a prompt, and this is {setup.backend}.")
    if setup.backend == "triton" and not setup.model:
        raise InputError("Triton needs the model's name, such as --model ensemble.")
    if setup.tp < 1:
        raise InputError(f"tp must be at least 1, not {setup.tp}.")
    if setup.gpu:
        find_datasheet(setup.gpu)
    choose_precision(setup.quantization, Fields({}))
    kv_element_bytes(setup.kv_cache_dtype, Fields({}))


class Session:
    """`setup` is completed with what the server says of itself. `processes=None` takes as many as the load needs."""

    def __init__(self, server: Server, setup: Setup, processes: int | None = None, timeout_s: float = 900.0) -> None:
        check_setup(setup)
        self._server, self._fixed_processes, self._timeout_s = server, processes, timeout_s
        self._context_limit: int | None = None
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._advance: Callable[[int], None] = lambda count: None
        self._generator = Generator(lambda count: self._advance(count))
        self.setup = self._identify(setup)
        self._model = self._read_model(asked=bool(setup.model_config))
        gpu = DATASHEETS.get(self.setup.gpu or "")
        self.physics = Physics(self._model, gpu, self.setup) if self._model and gpu else None
        self._writer = self._calibrate()

    def close(self) -> None:
        self._generator.close()

    def measure(self, load: Load) -> Iterator[Run]:
        """Yields the run so far after each repeat, so that the caller can save it."""
        if load.trace and not load.max_model_len:
            load = with_fields(load, max_model_len=self._context_limit)
        shapes = plan_requests(load)
        if load.trace and load.max_model_len:
            self._console.print(f"Replaying the {len(shapes):,} requests that fit in {load.max_model_len:,} tokens.")
        self._warm_up(load, shapes)
        streams = min(load.max_concurrency or len(shapes), len(shapes)) if shapes[0].due is None else 1
        processes = self._fixed_processes or min(ceil(streams / STREAMS_PER_PROCESS), _spare_cores())
        repeats: list[Metrics] = []
        samples: list[Samples] = []
        errors: Counter[str] = Counter()
        for attempt in range(load.repeats + _spare_cores()):
            salt = secrets.randbits(63) if load.seed is None else (load.seed << 20) + attempt
            with self._progress(f"{load.describe()}: repeat {len(repeats) + 1} of {load.repeats}", len(shapes)):
                trial, metrics, latencies = self._repeat(load, shapes, salt, processes)
            saturated = trial.cpu_share > BUSY_CORE and client_fell_behind(metrics)
            if saturated and not self._fixed_processes and trial.processes == processes < _spare_cores():
                processes = min(2 * processes, _spare_cores())
                self._console.print(f"The client could not keep up. Measuring again with {processes} processes.")
                continue
            repeats.append(metrics)
            samples.append(latencies)
            errors.update(outcome.error for outcome in trial.outcomes if outcome.error)
            run = combine(load, repeats, samples)
            run.warnings += check_run(run, errors, self._writer.template_tokens)
            if self.physics:
                self.physics.check(run)
            yield run
            if len(repeats) == load.repeats or not metrics["completed"]:
                return

    def _repeat(self, load: Load, shapes: list[Shape], salt: int, processes: int) -> tuple[Trial, Metrics, Samples]:
        due = None if shapes[0].due is None else [shape.due or 0.0 for shape in shapes]
        job = replace(self._job(self._writer.write(shapes, salt), shapes), due=due, concurrency=load.max_concurrency)
        before = self._server.cache_counters()
        trial = self._generator.run(job, processes)
        metrics, latencies = summarise(trial, shapes, load.goodput)
        if metrics["cached_token_share"] is None and before and (after := self._server.cache_counters()):
            hits, queries = after[0] - before[0], after[1] - before[1]
            metrics["cached_token_share"] = hits / queries if queries > 0 else 0.0
        return trial, metrics, latencies

    def _job(self, prompts: list[Prompt], shapes: list[Shape]) -> Job:
        return Job(
            self._server.base_url + route(self.setup),
            [request_body(self.setup, prompt, shape.output_len) for prompt, shape in zip(prompts, shapes, strict=True)],
            headers=self._server.headers,
            has_end_marker=self.setup.backend != "triton",
            timeout_s=self._timeout_s,
        )

    def _send_untimed(self, writer: PromptWriter, shapes: list[Shape], concurrency: int) -> list[Outcome]:
        job = replace(self._job(writer.write(shapes, secrets.randbits(63)), shapes), concurrency=concurrency)
        outcomes = self._generator.run(job).outcomes
        if all(300 <= (outcome.status or 0) < 500 and outcome.status != 429 for outcome in outcomes):
            raise InputError(f"{job.url} refused a test request: {outcomes[0].error}")
        return outcomes

    def _warm_up(self, load: Load, shapes: list[Shape]) -> None:
        """Short answers to prompts of the load's lengths, so that compiles and first allocations are not timed."""
        count = min(load.max_concurrency or 8, len(shapes), 128) if load.num_warmups is None else load.num_warmups
        chosen = (shapes[index % len(shapes)] for index in range(count))
        if warmups := [Shape(shape.input_len, min(shape.output_len, WARMUP_OUTPUT_TOKENS)) for shape in chosen]:
            self._send_untimed(self._writer, warmups, load.max_concurrency or count)

    def _identify(self, setup: Setup) -> Setup:
        models = self._server.models()
        if not setup.model and not models:
            raise InputError(f"{self._server.base_url}/v1/models lists no model. Name it with --model.")
        name = setup.model or str(models[0]["id"])
        served = next((model for model in models if model["id"] == name), {})
        self._context_limit = limit if isinstance(limit := served.get("max_model_len"), int) and limit > 0 else None
        gpu = find_datasheet(setup.gpu).key if setup.gpu else None
        if gpu is None and self._server.is_local and (device := local_device_name()):
            gpu = sheet.key if (sheet := match_device(device)) else device
        root = str(served.get("root") or name)
        # A Hub id is looked up only when there is a GPU to hold it against.
        findable = os.path.isfile(Path(root, "config.json")) or (gpu in DATASHEETS and root.count("/") == 1)
        return with_fields(
            setup,
            model=name,
            gpu=gpu,
            model_config=setup.model_config or (root if findable else None),
            base_url=self._server.base_url,
            server_version=self._server.version(setup.backend),
        )

    def _read_model(self, asked: bool) -> Footprint | None:
        setup = self.setup
        try:
            if setup.model_config:
                return read_footprint(setup.model_config, setup.quantization, setup.kv_cache_dtype)
        except EveryflopError as error:
            if asked:
                raise
            self._console.print(f"The model's size is unknown. {error}")
        return None

    def _calibrate(self) -> PromptWriter:
        """Learn the server's tokens a word, and its template's length, from its own counts: no tokenizer is needed."""
        if self.setup.prompt_format == "tokens":
            return PromptWriter(vocab_size=self._model.spec.vocab_size if self._model else DEFAULT_VOCAB_SIZE)
        writer = PromptWriter(chat=self.setup.backend == "openai-chat")
        few, many = PROBE_WORDS
        short, long = (o.prompt_tokens for o in self._send_untimed(writer, [Shape(few, 2), Shape(many, 2)], 1))
        if not short or not long or long <= short:
            return writer
        slope = (long - short) / (many - few)
        return replace(writer, tokens_per_word=slope, template_tokens=max(round(short - slope * few), 0))

    @contextmanager
    def _progress(self, description: str, total: int) -> Iterator[None]:
        if not self._console.is_terminal:
            self._console.print(f"{description}, {total:,} requests")
            yield
            return
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        # Drawing holds the interpreter's lock, which the timing loop needs: once a second is enough.
        with Progress(*columns, console=self._console, transient=True, refresh_per_second=1) as progress:
            task = progress.add_task(description, total=total)
            self._advance = lambda count: progress.advance(task, count)
            try:
                yield
            finally:
                self._advance = lambda count: None


def _spare_cores() -> int:
    """Half of the cores: the server is often on the same machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // 2, 1)
