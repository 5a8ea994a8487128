"""One step's tokens on the device, laid end to end. It is passed to every layer; nothing is global."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from everyflop.kernels.attention.paged import AttentionPlan
from everyflop.kernels.attention.tiles import TilePlanner


class LayerView(NamedTuple):
    """What a layer sees of a step: its group's pages, and the tiles of its planner if it runs attention kernels."""

    group: int = 0
    planner: TilePlanner | None = None


class ImageInputs(NamedTuple):
    """The step's `tokens` take these `rows` of `embeddings`, and after the n-th layer gain those of `additions[n]`."""

    tokens: Tensor
    rows: Tensor
    embeddings: Tensor | None
    additions: list[Tensor]

    def place(self, residual: Tensor) -> None:
        if self.embeddings is not None:
            residual.index_copy_(0, self.tokens, self.embeddings.index_select(0, self.rows))

    def add(self, residual: Tensor, layer: int) -> None:
        if layer < len(self.additions):
            addition = self.additions[layer].index_select(0, self.rows)
            residual.index_copy_(0, self.tokens, addition.add_(residual.index_select(0, self.tokens)))


@dataclass(frozen=True)
class Batch:
    """The tensors hold one int32 a token. Padding has a KV slot of -1, and belongs to no sequence."""

    token_ids: Tensor
    rotation_rows: Tensor
    kv_slots: Tensor
    attention: AttentionPlan
    # None takes the fused path, which has no adapters.
    adapter_tiles: Tensor | None = None
    # For recurrent layers, a row a sequence: see core.step.
    state_rows: Tensor | None = None
    images: ImageInputs | None = None
    # In place of the layer's own rotary table.
    rotations: Tensor | None = None
