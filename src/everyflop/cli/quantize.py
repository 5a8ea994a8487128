"""everyflop quantize."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from everyflop.core.config import EngineConfig

app = typer.Typer(add_completion=False)


@app.command()
def quantize(
    model: Annotated[str, typer.Argument(help="A folder or a Hub id, with 16-bit weights.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    scheme: Annotated[str, typer.Option(help="fp8, int8, w4a16, w4a8, nvfp4 or mxfp4.")],
    calibration: Annotated[Path | None, typer.Option(help="A text file, for GPTQ's error correction.")] = None,
    calibration_tokens: Annotated[int, typer.Option(min=2, help="The most of that text to use.")] = 131_072,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    device: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
) -> None:
    """Write a quantised copy of a model, in the compressed-tensors format that other engines load too."""
    from everyflop.quantize.writer import quantize_model

    source = EngineConfig(model=model, revision=revision, device=device)
    with _exiting_on_signals():
        written = quantize_model(source, out, scheme.lower(), calibration, calibration_tokens)
    scales = f"groups of {written.format.group}" if written.format.group else "a scale a row"
    rounding = f"calibrated on {written.calibration_tokens:,} tokens" if calibration else "rounded to nearest"
    sizes = f"{written.written_bytes / 1e6:,.1f} MB, from {written.source_bytes / 1e6:,.1f} MB"
    print(f"Wrote {out}: {written.format.scheme}, {scales}, {rounding}; {sizes}.")
    if written.unreached_experts:
        print(
            f"No token was routed to {written.unreached_experts:,} of the experts. Those were fitted to all the text."
        )
    print(f"To see what it cost: everyflop perplexity {shlex.join([str(out), 'TEXT', '--against', model])}")


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Left alone, these end the process before it can remove its partial folder. One that nohup ignores stays so."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
