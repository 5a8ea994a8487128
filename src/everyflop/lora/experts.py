"""LoRA on routed experts. An adapter has factors for every expert, and they are multiplied as the experts are."""

from collections.abc import Iterator

import torch
from torch import Tensor

from everyflop.layers.moe import Experts
from everyflop.models.layer_specs import ExpertSpec
from everyflop.models.linears import routed_linears
from everyflop.models.spec import ModelSpec

# A module's down matrix [rank, k] and its up matrix [n, rank], scale included.
Factors = dict[str, tuple[Tensor, Tensor]]


def transposed_factors(down: Tensor, up: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """PEFT's factors for a stack, as they would be if each of its matrices were transposed."""
    downs, ups = up.unflatten(1, (-1, experts)).permute(2, 1, 0), down.unflatten(0, (experts, -1)).permute(2, 1, 0)
    return downs.flatten(0, 1), ups.flatten(1)


def unstack_factors(
    down: Tensor, up: Tensor, spec: ExpertSpec, hidden: int, layer: str, index: int
) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """PEFT's factors for the stacked linear layer `index`, as those of each expert. Gate and up share one."""
    downs, ups = down.unflatten(0, (spec.count, -1)), up.unflatten(1, (-1, spec.count)).permute(2, 0, 1).contiguous()
    for expert in range(spec.count):
        parts = routed_linears(spec, hidden, layer, expert)[index].parts
        interleaved = spec.naming == "gpt_oss"
        rows = ups[expert].unflatten(0, (-1, len(parts))).unbind(1) if interleaved else ups[expert].chunk(len(parts))
        for (module, _), own in zip(parts, rows, strict=True):
            yield module, (downs[expert], own)


def place_expert_factors(block: Experts, model: ModelSpec, factors: Factors, lora_index: int) -> None:
    spec, owned = model.layers[int(block.name.rpartition(".")[2])].experts, block.routing.owned
    assert spec is not None
    members = [routed_linears(spec, model.hidden_size, block.name, expert) for expert in owned]
    for index, linear in enumerate((block.gate_up, block.down)):
        assert linear.adapters is not None
        banks = [
            matrices.values[lora_index * len(owned) : (lora_index + 1) * len(owned)] for matrices in linear.adapters
        ]
        parts = [[factors.get(module) for module, _ in linear_specs[index].parts] for linear_specs in members]
        if not any(map(any, parts)):
            for bank in banks:
                bank.zero_()
            continue
        # Filled on the host, so that a layer takes two copies and not some for each expert.
        downs, ups = (torch.zeros_like(bank, device="cpu") for bank in banks)
        for down, up, own in zip(downs, ups, parts, strict=True):
            _fill(down, up, own)
        for bank, filled in zip(banks, (downs, ups), strict=True):
            bank.copy_(filled)


def _fill(down: Tensor, up: Tensor, parts: list[tuple[Tensor, Tensor] | None]) -> None:
    """The parts' rows alternate. Each takes the next ranks, unless it has the down matrix of the one before."""
    ranks = slice(0, 0)
    for part, pair in enumerate(parts):
        if pair is None:
            continue
        if not torch.equal(down[ranks], pair[0]):
            ranks = slice(ranks.stop, ranks.stop + len(pair[0]))
        down[ranks], up[part :: len(parts), ranks] = pair
