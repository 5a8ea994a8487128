"""everyflop rag: index documents, ask about them, serve them, and measure the answers."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from everyflop.apps.rag.settings import EMBEDDING_MODEL, GENERATOR_MODEL, RERANK_MODEL, Settings
from everyflop.apps.rag.terminal import converse, say, show
from everyflop.core.errors import EveryflopError
from everyflop.support.extras import require_extra

app = typer.Typer(help="Answer from your documents, or say that it cannot.", add_completion=False, no_args_is_help=True)

StoreFolder = Annotated[Path, typer.Option("--store", help="The store's folder.", envvar="EVERYFLOP_RAG_STORE")]
Questions = Annotated[
    Path, typer.Argument(metavar="QUESTIONS.json", help="Questions with their answers: see docs/rag.md.")
]

_MODULES = (
    *("transformers", "usearch", "httpx", "tenacity", "opentelemetry", "pdfplumber", "docx", "openpyxl", "lxml"),
    *("sentencex", "semantic_text_splitter", "Stemmer", "simplemma", "py3langid"),
)
_EMBEDDING_HELP = {
    "embedding_model": f"Default: the store's own, or {EMBEDDING_MODEL}.",
    "embedding_base_url": "Embed on this endpoint.",
    "embedding_api_key": "Sent to --embedding-base-url only.",
    "timeout": "Seconds to wait for an endpoint.",
    "retries": "Further tries after a time-out, 429 or passing 5xx.",
    "device": "For local models: auto, cpu or cuda.",
}
_ANSWERING_HELP = {
    "threshold": "The support that an answer needs. Higher refuses more.",
    "generate": "Without a generator, answers are in the documents' own words.",
    "model": f"The generator. Default: the endpoint's only model; or {GENERATOR_MODEL} on a GPU, and none on a CPU.",
    "base_url": "Generate on this OpenAI-compatible or NIM endpoint.",
    "api_key": "Sent to --base-url only.",
    "max_tokens": "The longest draft. Raise it for a model that always reasons first.",
    "rerank_model": f"Default: {RERANK_MODEL}, or the endpoint's only model.",
    "rerank_base_url": "Rerank on this endpoint.",
    "rerank_api_key": "Sent to --rerank-base-url only.",
    "reader_model": "An extractive reader that can say 'no answer'.",
    "entailment_model": "A classifier with an 'entailment' label.",
    **_EMBEDDING_HELP,
}


def _command(name: str, helps: dict[str, str]) -> Callable[[Callable[..., None]], object]:
    """Register a command whose first argument, `settings`, is gathered from one flag for each entry of `helps`."""
    fields = {field.name: field for field in dataclasses.fields(Settings)}

    def flag(key: str) -> inspect.Parameter:
        option = typer.Option(help=helps[key], envvar=f"EVERYFLOP_RAG_{key.upper()}", show_envvar=key.endswith("key"))
        annotated: Any = Annotated
        annotation = annotated[fields[key].type, option]
        return inspect.Parameter(
            key, inspect.Parameter.KEYWORD_ONLY, default=fields[key].default, annotation=annotation
        )

    def register(function: Callable[..., None]) -> object:
        @functools.wraps(function, assigned=("__doc__",))
        def run(**arguments: Any) -> None:
            require_extra("rag", *_MODULES)
            from everyflop.apps.rag.tracing import configure_export

            configure_export()
            function(Settings(**{key: arguments.pop(key) for key in helps}), **arguments)

        own = list(inspect.signature(function).parameters.values())[1:]
        run.__signature__ = inspect.Signature([*own, *map(flag, helps)])  # type: ignore[attr-defined]
        run.__annotations__ = {}
        return app.command(name)(run)

    return register


@_command("index", _EMBEDDING_HELP)
def index(
    settings: Settings,
    paths: Annotated[list[Path], typer.Argument(help="Files and folders: Markdown, text, HTML, PDF, DOCX, CSV, XLSX.")],
    store: StoreFolder,
) -> None:
    """Add new and changed files to a store, and drop deleted ones."""
    from everyflop.apps.rag.indexing import check_paths, index_paths
    from everyflop.apps.rag.opening import open_for_indexing

    check_paths(paths, store)
    with open_for_indexing(store, settings) as (opened, embedders):
        report = index_paths(paths, opened, embedders)
        documents, chunks = opened.counts()
    for source, reason in report.skipped.items():
        say(f"Skipped {source}: {reason}", to_stderr=True)
    for source, pages in report.scanned_pages.items():
        listed = ", ".join(map(str, pages))
        say(f"Pages of {source} that are only pictures, and need OCR to be read: {listed}", to_stderr=True)
    others = f", {report.other_kinds:,} of other kinds ignored" if report.other_kinds else ""
    say(
        f"Files: {report.indexed:,} indexed, {report.unchanged:,} unchanged, {report.removed:,} removed, "
        f"{len(report.skipped):,} skipped{others}. In the store: documents {documents:,}, passages {chunks:,}."
    )
    if report.lost:
        raise EveryflopError(
            f"These files were in the store and can no longer be read, so they have left it: {', '.join(report.lost)}. "
            "Repair them and index again."
        )


@_command("ask", _ANSWERING_HELP)
def ask(
    settings: Settings,
    store: StoreFolder,
    question: Annotated[
        str | None, typer.Argument(help="Leave it out for a conversation, one question a line.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer and its citations as JSON.")] = False,
) -> None:
    """Answer a question with quotes, or abstain."""
    from everyflop.apps.rag.answering.planning import plan
    from everyflop.apps.rag.opening import open_pipeline

    if question is not None:
        plan(question)
    with open_pipeline(store, settings) as pipeline:
        if question is None:
            converse(pipeline.ask, as_json)
        elif as_json:
            print(json.dumps(dataclasses.asdict(pipeline.ask(question)), indent=2))
        else:
            show(pipeline.ask(question))


@_command("serve", _ANSWERING_HELP)
def serve(
    settings: Settings,
    store: StoreFolder,
    host: Annotated[str, typer.Option(help="Whoever reaches this address can read the documents.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8100,
) -> None:
    """Serve a page and an HTTP API for a store."""
    from everyflop.apps.rag import server
    from everyflop.apps.rag.models import warm_up
    from everyflop.apps.rag.opening import open_pipeline

    with server.listen(host, port) as listener, open_pipeline(store, settings) as pipeline:
        say("Loading the models.", to_stderr=True)
        warm_up(pipeline.models)
        if pipeline.models.multilingual and pipeline.store.has_multilingual_vectors():
            warm_up(pipeline.models.multilingual)
        server.serve(pipeline, host, listener)


@_command("eval", _ANSWERING_HELP)
def evaluate(
    settings: Settings,
    questions: Questions,
    count: Annotated[int, typer.Option("--n", min=1, help="Questions to draw, half of them unanswerable.")] = 200,
    seed: int = 0,
    split: Annotated[str, typer.Option(help="all; or tune or test, which take alternate articles.")] = "all",
    out: Annotated[Path, typer.Option(help="The folder for results. A run resumes from it.")] = Path("rag-eval"),
    documents: Annotated[Path | None, typer.Option(help="Ask all of a file of questions about this folder.")] = None,
) -> None:
    """Compare unguarded, self-judged and validated answers."""
    from everyflop.apps.rag.evaluation import command, report

    if documents:
        result = command.evaluate_documents(questions, documents, out, settings)
    else:
        result = command.evaluate_squad(questions, out, settings, count, seed, split)
    say(f"{result['data']['n']:,} questions over {result['data']['passages']:,} passages\n")
    say(f"{report.render(result)}\n\nWrote report.json, answers.jsonl and risk.png in {out}.")


@_command("bench", _EMBEDDING_HELP)
def bench(
    settings: Settings,
    questions: Questions,
    chunks: Annotated[int, typer.Option(min=1, help="The size of the store to time.")] = 100_000,
) -> None:
    """Time search before reranking, and print the result as JSON."""
    from everyflop.apps.rag.evaluation.speed import time_search

    print(json.dumps(time_search(questions, settings, chunks), indent=2))
