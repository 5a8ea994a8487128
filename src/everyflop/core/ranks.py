"""Where a process stands among those that share one model."""

import os
from dataclasses import dataclass

from everyflop.core.errors import EveryflopError, InputError

LEADER = 0
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class RankError(EveryflopError):
    """One of a model's ranks has failed, and the others cannot go on without it."""


@dataclass(frozen=True)
class Place:
    """Neighbouring ranks share a stage. The leader is in the last one, so tokens are sampled where they are read."""

    rank: int
    tensor_size: int
    stages: int

    @property
    def size(self) -> int:
        return self.tensor_size * self.stages

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def stage(self) -> int:
        return self.stages - 1 - self.rank // self.tensor_size

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1


def launched_rank(size: int) -> int | None:
    """This process's rank if torchrun started all `size` of them, and None if the others are ours to start."""
    if size == 1 or not all(name in os.environ for name in _LAUNCHER_VARIABLES) or os.environ["WORLD_SIZE"] == "1":
        return None
    if os.environ["WORLD_SIZE"] != str(size):
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, and the tensor and pipeline parallel sizes multiply to {size}. "
            "Have torchrun start one process for each rank."
        )
    return int(os.environ["RANK"])
