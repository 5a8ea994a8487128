"""One OpenTelemetry span a stage. Spans carry counts and scores, never a question or a document's text."""

import os
import sys
from contextlib import AbstractContextManager

from opentelemetry import trace

from everyflop.core.errors import InputError


def stage(name: str, **attributes: int | float | bool) -> AbstractContextManager[trace.Span]:
    return trace.get_tracer("everyflop.rag").start_as_current_span(
        f"rag.{name}",
        attributes={f"rag.{key}": value for key, value in attributes.items()},
        record_exception=False,
    )


def configure_export() -> None:
    """Export only if OpenTelemetry's own variables ask for it."""
    has_endpoint = os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    kind = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if kind == "none":
        return
    if kind not in ("otlp", "console"):
        raise InputError(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {kind!r}.")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    service = os.getenv("OTEL_SERVICE_NAME", "everyflop-rag")
    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    exporter = OTLPSpanExporter() if kind == "otlp" else ConsoleSpanExporter(out=sys.stderr)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
