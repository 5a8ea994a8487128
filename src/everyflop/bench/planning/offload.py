"""What the engine would keep in host memory on one card, and the speed to expect of that."""

from dataclasses import dataclass

from everyflop.bench.planning.plan import Deployment
from everyflop.core.errors import ModelError
from everyflop.hardware.datasheets import Datasheet
from everyflop.models.placement import GIB, Placement, Sizes, default_batch, place_weights

# Pinned copies reach about this much of PCIe 4 x16 and of PCIe 5 x16.
PCIE_4_GB_S, PCIE_5_GB_S = 25.0, 50.0


@dataclass(frozen=True)
class Offload:
    """With no `placement`, the model fits in neither, and `summary` says so."""

    summary: str
    placement: Placement | None = None
    tokens_s: float | None = None


def usual_link_gb_s(gpu: Datasheet) -> float:
    return PCIE_4_GB_S if gpu.key.startswith(("a100", "l40s")) else PCIE_5_GB_S


def plan_offload(deployment: Deployment, host_bytes: float, link_gb_s: float, asked_bytes: float) -> Offload | None:
    model, gpu, card_bytes = deployment.model, deployment.gpu, deployment.gpu.memory_gib * GIB
    # A DGX Spark's memory is the host's.
    if deployment.tp > 1 or gpu.key == "gb10":
        return None
    sizes = Sizes.of(model.spec, model.weight_bytes, model.movable_bytes, None, model.kv_element_bytes)
    usable = card_bytes * deployment.memory_utilization
    try:
        placement = place_weights(sizes, usable, default_batch(card_bytes), host_bytes, asked_bytes)
    except ModelError as refusal:
        return Offload(f"Host memory does not make it fit. {refusal}")
    if placement is None:
        return None
    rates = gpu.memory_gb_s * 1e9, link_gb_s * 1e9
    return Offload(
        f"It runs with host memory. {placement.describe(*rates)}", placement, placement.tokens_per_second(*rates)
    )
