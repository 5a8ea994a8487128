"""Published limits of GPUs, for planning and for checking figures from a machine that is not this one.

Rates are dense: a vendor's headline is often twice as much, with sparsity. Links are for one direction.
"""

import re
import subprocess
from dataclasses import dataclass, field
from functools import cache

from everyflop.core.errors import InputError

FIGURES = ("memory_gib", "memory_gb_s", "bf16_tflops", "fp8_tflops", "fp4_tflops", "link_gb_s")

_NVIDIA_SYSTEMS = "NVIDIA's system files, github.com/ai-dynamo/aiconfigurator, systems/"
_A100_LINK = "github.com/calculon-ai/calculon, systems/a100_80g.json"


@dataclass(frozen=True)
class Datasheet:
    """A rate of None means that the tensor cores lack the format. `source` covers all but `other_sources`."""

    key: str
    name: str
    memory_gib: float
    memory_gb_s: float
    bf16_tflops: float
    fp8_tflops: float | None
    fp4_tflops: float | None
    link: str
    link_gb_s: float
    device_pattern: str
    source: str
    other_sources: dict[str, str] = field(default_factory=dict)

    def source_of(self, figure: str) -> str:
        return self.other_sources.get(figure, self.source)


# fmt: off
_SHEETS = (
    Datasheet("a100", "A100 SXM 80 GB", 80, 2039, 312, None, None, "NVLink", 300, "A100-SXM4-80GB",
              _NVIDIA_SYSTEMS + "a100_sxm.yaml", {"link_gb_s": _A100_LINK}),
    Datasheet("a100-40gb", "A100 SXM 40 GB", 40, 1555, 312, None, None, "NVLink", 300, "A100-SXM4-40GB",
              "huggingface.co/RajBhope/gpu-runtime-predictor, gpu_catalog.json", {"link_gb_s": _A100_LINK}),
    Datasheet("l40s", "L40S", 44.99, 864, 362, 733, None, "PCIe 4", 32, "L40S", _NVIDIA_SYSTEMS + "l40s.yaml"),
    Datasheet("h100", "H100 SXM", 80, 3350, 989, 1978, None, "NVLink", 450, "H100.*(HBM3|SXM)",
              _NVIDIA_SYSTEMS + "h100_sxm.yaml"),
    Datasheet("h200", "H200 SXM", 141, 4800, 989, 1978, None, "NVLink", 450, r"\bH200(?! NVL)",
              _NVIDIA_SYSTEMS + "h200_sxm.yaml"),
    Datasheet("b200", "B200 SXM", 180, 8000, 2250, 4500, 9000, "NVLink", 900, r"\bB200",
              _NVIDIA_SYSTEMS + "b200_sxm.yaml",
              {"fp4_tflops": "github.com/stas00/ml-engineering, compute/accelerator/README.md"}),
    Datasheet("rtx5090", "GeForce RTX 5090", 31.84, 1792, 209.5, 838, 1676, "PCIe 5", 64, "RTX 5090$",
              _NVIDIA_SYSTEMS + "rtx_5090.yaml",
              {"bf16_tflops": _NVIDIA_SYSTEMS + "rtx_5090.yaml, halved: GeForce accumulates in FP32 at half rate"}),
    Datasheet("rtx-pro-6000", "RTX PRO 6000 Blackwell", 95.59, 1792, 467.8, 935.6, 1871.2, "PCIe 5", 64,
              "RTX PRO 6000(?!.*Max-Q)", _NVIDIA_SYSTEMS + "rtx_pro_6000_server.yaml"),
    Datasheet("gb10", "GB10 (DGX Spark)", 119.7, 273, 213, 214, 427, "ConnectX-7", 25, r"\bGB10\b",
              _NVIDIA_SYSTEMS + "gb10.yaml (its tensor rates are measured, not the maker's)"),
)
# fmt: on

DATASHEETS = {sheet.key: sheet for sheet in _SHEETS}


def match_device(device_name: str) -> Datasheet | None:
    """The sheet for a name as the driver gives it. A variant with other limits, such as the H100 PCIe, has none."""
    return next((sheet for sheet in _SHEETS if re.search(sheet.device_pattern, device_name.strip())), None)


def find_datasheet(name: str) -> Datasheet:
    def plain(text: str) -> str:
        return re.sub(r"[\W_]|nvidia", "", text.lower())

    found = next((s for s in _SHEETS if plain(name) in (plain(s.key), plain(s.name))), None) or match_device(name)
    if found is None:
        raise InputError(f"There is no datasheet for {name!r}. Choose one of {', '.join(DATASHEETS)}.")
    return found


@cache
def local_device_name() -> str | None:
    """The name of this machine's GPUs, if they are all alike. It asks nvidia-smi, which takes no memory on them."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = set(subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines())
    except (OSError, subprocess.SubprocessError):
        return None
    return names.pop().strip() if len(names) == 1 else None
