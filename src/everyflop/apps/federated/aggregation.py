"""Turning a round's updates into one, and stepping the shared weights along it."""

import numpy as np
import torch
from torch import Tensor

from everyflop.apps.federated.config import Config

ADAM_BETAS = (0.9, 0.99)
ADAM_TAU = 1e-3
ADAM_LEARNING_RATE = 0.02


def weighted_sum(updates: Tensor, weights: Tensor) -> Tensor:
    """`updates` is [clients, values] here and below."""
    return weights.double() @ updates.double()


def trimmed_mean(updates: Tensor, trim: int) -> Tensor:
    """For each value, the mean of what is left without the `trim` lowest and the `trim` highest."""
    # NumPy sorts many short rows several times faster than torch.
    ordered = torch.from_numpy(np.sort(updates.T.contiguous().numpy()))
    return ordered[:, trim : len(updates) - trim].double().mean(dim=1)


def median(updates: Tensor) -> Tensor:
    return trimmed_mean(updates, (len(updates) - 1) // 2)


def krum(updates: Tensor, hostile: int, keep: int) -> Tensor:
    """The mean of the `keep` updates that lie closest to their neighbours (Blanchard et al., 2017)."""
    updates = updates.double()
    distances = torch.cdist(updates, updates).square().fill_diagonal_(torch.inf)
    scores = distances.topk(len(updates) - hostile - 2, largest=False).values.sum(dim=1)
    return updates[scores.argsort(stable=True)[:keep]].mean(dim=0)


def robust_aggregate(updates: Tensor, config: Config) -> Tensor:
    """Every client counts once: a hostile one could claim any number of examples."""
    if config.aggregation == "median":
        return median(updates)
    if config.aggregation == "trimmed_mean":
        return trimmed_mean(updates, config.tolerated)
    return krum(updates, config.tolerated, 1 if config.aggregation == "krum" else len(updates) - config.tolerated)


def adam_step(update: Tensor, momentum: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """FedAdam as Reddi et al. (2021) give it, without bias correction. Returns the direction and the new moments."""
    momentum = momentum.lerp(update, 1 - ADAM_BETAS[0])
    variance = variance.lerp(update.square(), 1 - ADAM_BETAS[1])
    return momentum / (variance.sqrt() + ADAM_TAU), momentum, variance
