"""The feed-forward block in which a router sends each token to a few of many experts."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from everyflop.kernels.elementwise.norm import Norm, rms_norm
from everyflop.kernels.moe.expert_gemv import expert_gemv, suits
from everyflop.kernels.moe.expert_weights import ExpertWeights
from everyflop.kernels.moe.gating import Gating
from everyflop.kernels.moe.grouped_gemm import grouped_gemm, grouped_mlp
from everyflop.kernels.moe.routing import Choices, Groups, Routing, choose_experts, combine, group_pairs
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.layers.batch import Batch
from everyflop.layers.host_weights import HostExperts
from everyflop.layers.linear import Linear
from everyflop.layers.mlp import GatedMlp, UngatedMlp


@dataclass(frozen=True)
class ExpertLinear:
    """One linear layer of every expert that is held. `column_order` is [experts, k], as in a `PackedWeight`.

    `adapters` has the down matrices, then the up ones. Each is [lora indices x experts, n, k].
    """

    matrices: ExpertWeights
    gating: Gating | None = None
    column_order: Tensor | None = None
    adapters: tuple[ExpertWeights, ExpertWeights] | None = None

    def __call__(self, x: Tensor, experts: Tensor, groups: Groups, adapter_groups: Groups | None) -> Tensor:
        """`x` has a row for each token or for each pair, and the result one for each pair."""
        change = None
        if adapter_groups is not None and self.adapters is not None:
            change = x.new_zeros(experts.numel(), self.matrices.shape[1])
            shrunk = grouped_gemm(x, self.adapters[0], adapter_groups)
            grouped_gemm(shrunk, self.adapters[1], adapter_groups, out=change)
        if self.column_order is not None:
            orders = self.column_order[experts.flatten()]
            x = x.gather(1, orders.view(len(x), -1).long()).view_as(orders)
        return grouped_gemm(x, self.matrices, groups, self.gating, change)


@dataclass(frozen=True)
class Experts:
    """Experts that are not in `routing.owned` add nothing: another rank has them."""

    norm: Norm
    router: Linear
    routing: Routing
    gate_up: ExpertLinear
    down: ExpertLinear
    # Set where the router does not read what the experts do.
    router_norm: Norm | None = None
    shared: GatedMlp | UngatedMlp | None = None
    shared_gate: Linear | None = None
    # The grouped GEMMs give a token the same bits in any batch. The GEMV for one token rounds in another way.
    repeatable: bool = False
    name: str = field(default="", compare=False)
    # Set where the experts are in host memory. The matrices above are then a pool that several layers share.
    host: HostExperts | None = None

    @property
    def routed_bytes(self) -> int:
        return self.host.nbytes if self.host else self.gate_up.matrices.nbytes + self.down.matrices.nbytes

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None:
        tiles, chip = batch.adapter_tiles, kernel_chip(x, "moe")
        shared, shared_gate = self._shared(x, batch)
        reordered = self.gate_up.column_order is not None or self.down.column_order is not None
        alone = len(x) == 1 and tiles is None and not (self.repeatable or reordered)
        matrices = self.gate_up.matrices, self.gate_up.gating or Gating(), self.down.matrices
        if chip and alone and suits(self.gate_up.matrices, self.down.matrices):
            routed = self.logits(x), self.routing, batch.kv_slots
            places = self._groups(choose_experts(*routed)).places if self.host else None
            return expert_gemv(
                chip, x, self.norm, *routed, *matrices, shared, shared_gate, out, accumulate, None, places
            )

        normed = rms_norm(x, self.norm)
        choices, grouping = self._route(x, normed, batch)
        if tiles is None and not reordered:
            results = grouped_mlp(normed, *matrices, grouping[1])
        else:
            results = self.down(self.gate_up(normed, *grouping), *grouping)
        combine(results, choices, shared, shared_gate, out, accumulate)

    def logits(self, x: Tensor, normed: Tensor | None = None, adapter_tiles: Tensor | None = None) -> Tensor:
        if normed is not None and self.router_norm is None:
            return self.router(normed, None, torch.float32, adapter_tiles)
        return self.router(x, self.router_norm or self.norm, torch.float32, adapter_tiles)

    def _route(self, x: Tensor, normed: Tensor, batch: Batch) -> tuple[Choices, tuple[Tensor, Groups, Groups | None]]:
        """The choices, and what an `ExpertLinear` takes after its input."""
        tiles = batch.adapter_tiles
        choices = choose_experts(self.logits(x, normed, tiles), self.routing, batch.kv_slots)
        return choices, (choices.experts, self._groups(choices), self._adapter_groups(choices.experts, tiles))

    def _groups(self, choices: Choices) -> Groups:
        groups = group_pairs(choices.experts, len(self.routing.owned), self.router.weight.rows)
        return groups._replace(places=self.host.bring(groups)) if self.host else groups

    def _shared(self, x: Tensor, batch: Batch) -> tuple[Tensor | None, Tensor | None]:
        if self.shared is None:
            return None, None
        shared = torch.empty_like(x)
        self.shared.write(x, shared, False, batch)
        return shared, self.shared_gate(x, self.norm, adapter_tiles=batch.adapter_tiles) if self.shared_gate else None

    def _adapter_groups(self, experts: Tensor, tiles: Tensor | None) -> Groups | None:
        """The pairs by adapter and expert."""
        if tiles is None or self.down.adapters is None:
            return None
        # The tiles' unused places are -1, which lands on the spare entry at the end.
        lora_indices = experts.new_full((len(experts) + 1, 1), -1)
        lora_indices[tiles[:, 1:], 0] = tiles[:, :1]
        own = lora_indices[:-1]
        adapted = torch.where((experts >= 0) & (own >= 0), own * len(self.routing.owned) + experts, -1)
        return group_pairs(adapted, self.down.adapters[0].shape[0], self.router.weight.rows)
