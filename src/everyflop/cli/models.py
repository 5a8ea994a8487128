"""`everyflop models`."""

import json
from typing import Annotated

import typer

from everyflop.models.families import FAMILIES, MULTIMODAL
from everyflop.models.vision.families import TOWERS

app = typer.Typer(add_completion=False)

SHARED_FEATURES = (
    "Every family has CUDA graphs, the prefix cache, speculation, LoRA, quantised weights and an FP8 cache.\n"
    f"These take images: {', '.join(sorted(TOWERS))}."
)


@app.command()
def models(as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False) -> None:
    """List the model families, and what each supports."""
    rows = [
        {
            "model_type": name,
            "models": family.models,
            "layers": family.layers,
            "multimodal_types": [
                outer for outer, wrapper in MULTIMODAL.items() if name in (wrapper.family, *wrapper.other_families)
            ],
            "checked_with": "real weights" if family.real_weights else "random weights",
        }
        for name, family in FAMILIES.items()
    ]
    if as_json:
        print(json.dumps(rows))
        return
    table = [["model_type", "Models", "Layers", "Also inside", "Checked with"]]
    table += [[cell if isinstance(cell, str) else ", ".join(cell) for cell in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    print(f"\n{SHARED_FEATURES}")
