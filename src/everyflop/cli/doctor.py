"""`everyflop doctor`."""

import json
from typing import Annotated

import typer

app = typer.Typer(add_completion=False)


@app.command()
def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Say what the device is, which kernels it gets, and what is missing."""
    import torch

    from everyflop.bench.provenance import provenance
    from everyflop.hardware.ceilings import measure_ceilings
    from everyflop.hardware.chip import OLDEST_CAPABILITY, chip_of
    from everyflop.hardware.device import choose_device, device_name, memory_bytes
    from everyflop.hardware.diagnosis import kernel_choices, missing_pieces

    card = chip_of(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None
    chip = card if card and card.capability >= OLDEST_CAPABILITY else None
    device = choose_device("cuda" if chip else "cpu")
    free, total = memory_bytes(device)
    ceilings = measure_ceilings(device, torch.bfloat16 if chip else torch.float32)
    rates = f"{ceilings.bytes_per_second / 1e9:,.0f} GB/s, {ceilings.flops_per_second / 1e12:,.2f} TFLOP/s"
    facts = {
        "Device": device_name(device) + (f" (sm_{chip.capability}, {chip.sm_count} SMs)" if chip else ""),
        "Memory": f"{free / 2**30:,.1f} GiB free of {total / 2**30:,.1f}",
        "Measured limits": f"{rates} in {'bfloat16' if chip else 'float32'}",
        "Versions": ", ".join(" ".join(pair) for pair in provenance("")["versions"].items()),
        **kernel_choices(chip),
    }
    missing = missing_pieces(card)
    if as_json:
        print(
            json.dumps({name.lower().replace(" ", "_"): value for name, value in facts.items()} | {"missing": missing})
        )
        return
    for name, value in [*facts.items(), *(("Missing", piece) for piece in missing or ["nothing"])]:
        print(f"{name:<18}{value}")
