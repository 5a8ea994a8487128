"""The table of cosines and sines that a RopeSpec describes, one row a position."""

import math

import torch
from torch import Tensor

from everyflop.models.layer_specs import QueryGain, RopeSpec


def rotation_table(rope: RopeSpec, length: int, device: torch.device) -> Tensor:
    """Longrope gets two runs of rows: the short frequencies for its original length, then the long ones."""
    periods = rope.theta ** (torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims)
    if rope.kind == "longrope":
        runs = [(1 / (torch.tensor(rope.short_factors) * periods), rope.original_length)]
        runs.append((1 / (torch.tensor(rope.long_factors) * periods), length))
    elif rope.kind == "divided":
        runs = [(1 / (torch.tensor(rope.long_factors) * periods), length)]
    else:
        kept = _unstretched_share(rope, periods)
        turning = torch.arange(len(periods)) < len(periods) - rope.still_pairs
        runs = [(turning * ((1 - kept) / (periods * rope.factor) + kept / periods), length)]
    # Angles are multiplied out in float32, as they were when the models were trained.
    angles = torch.cat(
        [torch.outer(torch.arange(rows, device=device).float(), rates.to(device)) for rates, rows in runs]
    )
    return torch.cat([angles.cos(), angles.sin()], 1) * rope.amplitude


def gain_table(gain: QueryGain, length: int, device: torch.device) -> Tensor:
    periods = (torch.arange(length, device=device) + gain.first_position) // gain.period
    return 1 + gain.rate * periods.float().log1p()


def _unstretched_share(rope: RopeSpec, periods: Tensor) -> Tensor:
    if rope.kind == "llama3":
        turns = rope.original_length / (2 * math.pi * periods)
        return ((turns - rope.slow_turns) / max(rope.fast_turns - rope.slow_turns, 1e-9)).clamp(0, 1)
    if rope.kind == "yarn":
        first, last = (
            rope.dims / 2 * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rope.dims - 1)
        return 1 - ((torch.arange(len(periods)) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.zeros_like(periods)
