"""Some checkpoints stack a layer's experts in 3D tensors. Here they appear as a module for each expert."""

import re

from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.models.layer_specs import ExpertSpec
from everyflop.models.loading.checkpoint import Checkpoint

_MEMBER = re.compile(r".*\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)([._].*)")
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
_STACKED = ("gate_up_proj", "gate_up_proj_blocks", "down_proj", "down_proj_blocks")


def has_stacks(checkpoint: Checkpoint, parent: str) -> bool:
    return any(f"{parent}.{name}" in checkpoint for name in _STACKED)


class StackedCheckpoint(Checkpoint):
    """The stacks are under `parent`. gpt-oss interleaves gate and up, and transposes what it does not pack."""

    def __init__(self, inner: Checkpoint, parent: str, spec: ExpertSpec) -> None:
        self.device = inner.device
        self._inner, self._parent, self._spec = inner, parent, spec
        self._first = "gate_up" if spec.gate else "up"
        # What each name that was handed out is a part of.
        self.sources: dict[str, str] = {}
        # Llama 4's and Qwen3-VL's are published with each matrix and its scales transposed.
        shapes = [
            inner.view(name).shape for stack in ("gate_up", "down") if (name := f"{parent}.{stack}_proj") in inner
        ]
        width = spec.whole_width or spec.width
        self._transposed = (
            spec.naming in ("qwen", "llama4")
            and len(shapes) == 2
            and shapes[0][2:] + shapes[1][1:2] == (2 * width, width)
        )

    def __contains__(self, name: str) -> bool:
        return self._source(name) in self._inner

    def view(self, name: str) -> Tensor:
        source, spec = self._source(name), self._spec
        stack = self._inner.view(source)
        if not (member := _MEMBER.fullmatch(name)):
            return stack
        if stack.shape[:1] != (spec.count,):
            raise ModelError(f"{source} has shape {list(stack.shape)}, and config.json implies {spec.count} experts.")
        self.sources[name] = source
        part, interleaved = stack[int(member[1])], spec.naming == "gpt_oss"
        if (self._transposed or (interleaved and member[3] == ".weight")) and part.ndim == 2:
            part = part.T
        if member[2] not in _HALVES or not spec.gate or part.ndim == 0 or len(part) == 1:
            return part
        # A scale that covers a block of rows must not straddle gate and up.
        width = spec.whole_width or spec.width
        block, rest = divmod(2 * width, len(part) or 1)
        if len(part) % 2 or rest or block.bit_count() != 1 or (interleaved and block > 1):
            raise ModelError(
                f"{source} has shape {list(stack.shape)}, which does not part into gate and up of {width:,} rows."
            )
        return part[_HALVES[member[2]] :: 2] if interleaved else part.chunk(2)[_HALVES[member[2]]]

    def unread(self) -> list[str]:
        return self._inner.unread()

    def _source(self, name: str) -> str:
        if not (member := _MEMBER.fullmatch(name)):
            return name
        stack, suffix = f"{self._parent}.{self._first if member[2] in _HALVES else 'down'}_proj", member[3]
        spelled_out = stack + suffix.replace(".", "_")
        return spelled_out if spelled_out in self._inner else stack + suffix.removeprefix(".weight").replace(".", "_")
