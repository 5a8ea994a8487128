"""everyflop perplexity."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from everyflop.core.config import EngineConfig

if TYPE_CHECKING:
    from everyflop.quantize.perplexity import Quality

FORMAT = "everyflop-perplexity"
VERSION = 1

app = typer.Typer(add_completion=False)


@app.command()
def perplexity(
    model: Annotated[str, typer.Argument(help="A folder or a Hub id.")],
    text: Annotated[Path, typer.Argument(help="A text file, gzipped or not.")],
    against: Annotated[str | None, typer.Option(help="A reference model, which runs as it is stored.")] = None,
    quantization: Annotated[str | None, typer.Option(help="fp8 quantises MODEL while it loads.")] = None,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto, fp8 or nvfp4, for MODEL alone.")] = "auto",
    lm_head_dtype: Annotated[str, typer.Option(help="auto or fp8, for MODEL alone.")] = "auto",
    context: Annotated[int | None, typer.Option(min=2, help="Tokens a window. Default: up to 2,048.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Read only this many tokens of the text.")] = None,
    dtype: Annotated[str, typer.Option(help="auto, bfloat16, float16 or float32.")] = "auto",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of MODEL on the Hub.")] = None,
    device: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Show what quantising cost: perplexity and, against a reference, KL divergence and top-1 agreement."""
    from everyflop.quantize.perplexity import measure

    config = EngineConfig(
        model=model,
        revision=revision,
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        lm_head_dtype=lm_head_dtype,
        device=device,
    )
    quality = measure(config, text, against, context, max_tokens)
    if as_json:
        print(json.dumps({"format": FORMAT, "version": VERSION, **asdict(quality)}, indent=2))
    else:
        print("\n".join(f"{label:<17}{value}" for label, value in _rows(quality)))


def _rows(quality: "Quality") -> list[tuple[str, str]]:
    cache = quality.dtype if quality.kv_cache_dtype == "auto" else quality.kv_cache_dtype
    head = "" if quality.lm_head_dtype == "auto" else f", {quality.lm_head_dtype} head"
    rows = [
        ("Model", f"{quality.model} ({quality.quantization or quality.dtype} weights, {cache} cache{head})"),
        ("Scored", f"{quality.tokens:,} tokens in windows of {quality.context:,}, on {quality.device}"),
        ("Perplexity", f"{quality.perplexity:,.3f}"),
    ]
    if (against := quality.against) is not None:
        error = (
            ""
            if against.increase_standard_error is None
            else f" (standard error {against.increase_standard_error:.2%})"
        )
        rows += [
            ("Reference", f"{against.perplexity:,.3f} ({against.model})"),
            ("Change", f"{against.perplexity_increase:+.2%}{error}"),
            ("KL divergence", f"{against.kl_divergence:.5f} nats a token"),
            ("Top-1 agreement", f"{against.top1_agreement:.2%}"),
        ]
    return rows
