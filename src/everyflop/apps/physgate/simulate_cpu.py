"""Rollouts in MuJoCo, on the CPU."""

from contextlib import suppress

import numpy as np
from mujoco.batch import SimulationError

from everyflop.apps.physgate.worlds import Chunk, Worlds

# Bounds the buffer of per-step records, however small the scene's timestep is.
_RECORDS_PER_CALL = 1 << 17


class CpuSimulator:
    def __init__(self, worlds: Worlds) -> None:
        self.worlds, self.batch = worlds, worlds.batch()

    def advance(self, first_frame: int, frames: int, worlds: np.ndarray) -> Chunk:
        substeps = self.worlds.substeps
        controls = self.worlds.controls[first_frame * substeps : (first_frame + frames) * substeps]
        groups = np.array_split(worlds, min(len(worlds), 1 + len(worlds) * len(controls) // _RECORDS_PER_CALL))
        parts = [self._roll(controls, group) for group in groups]
        diverged = self.batch.warning[worlds].reshape(len(worlds), -1).any(axis=1)
        qpos, contacts, crashed = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return Chunk(qpos, contacts, diverged | crashed)

    def _roll(self, controls: np.ndarray, worlds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        model, substeps, steps = self.worlds.model, self.worlds.substeps, len(controls)
        qpos, sensed = np.zeros((len(worlds), steps, model.nq)), np.zeros((len(worlds), steps, model.nsensordata))
        # The other worlds have run to the end, and `status` says which did not.
        with suppress(SimulationError):
            records = {"qpos": qpos, "sensordata": sensed}
            self.batch.rollout(steps, controls, record=tuple(records), ids=worlds, out=records)
        contacts = sensed.reshape(len(worlds), -1, substeps, model.nsensordata).sum(axis=2)
        return qpos[:, substeps - 1 :: substeps].astype(np.float32), contacts, self.batch.status[worlds] != 0
