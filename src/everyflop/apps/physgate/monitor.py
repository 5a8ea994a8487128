"""Compares simulated frames with the planned ones, for many worlds at once, and finds the first thing to go wrong."""

from dataclasses import dataclass

import numpy as np

from everyflop.apps.physgate.scene import SceneObject
from everyflop.apps.physgate.trajectory import Phase, Trajectory
from everyflop.apps.physgate.workspace import SIGHT, Workspace
from everyflop.apps.physgate.worlds import Chunk, Sensors

TRACKING_RAD = 0.06
TRACKING_M = 0.025
TILT_RAD = 0.35
# While it is being pushed, an object may wander this many tolerances. Once left alone, it must be within one.
PUSH_SLACK = 2.0
REST_SPEED = 0.01


@dataclass(frozen=True)
class Fault:
    """`subject` is the object or joint concerned."""

    frame: int
    cause: str
    subject: str = ""


def rotate(quaternions: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    twice = 2 * np.cross(quaternions[..., 1:], vectors)
    return vectors + quaternions[..., :1] * twice + np.cross(quaternions[..., 1:], twice)


def centres(item: SceneObject, qpos: np.ndarray) -> np.ndarray:
    pose = qpos[..., item.qpos]
    return pose[..., :3] + rotate(pose[..., 3:], item.shape.centre)


def tilt_cosines(item: SceneObject, qpos: np.ndarray, planned: np.ndarray) -> np.ndarray:
    """How much of the direction that should point up still does. A ball has no such direction."""
    shape = item.shape
    if shape.round and np.ptp(shape.half) < 1e-9:
        return np.ones(qpos.shape[:-1])
    up_in_body = rotate(planned[..., item.qpos][..., 3:] * [1, -1, -1, -1], np.array([0.0, 0.0, 1.0]))
    return rotate(qpos[..., item.qpos][..., 3:], up_in_body)[..., 2]


class Monitor:
    def __init__(self, workspace: Workspace, trajectory: Trajectory, sensors: Sensors) -> None:
        self.workspace, self.scene = workspace, workspace.scene
        self.trajectory, self.sensors = trajectory, sensors

    def first_faults(self, chunk: Chunk, first_frame: int) -> dict[int, Fault]:
        """By the world's row in the chunk. The chunk's first frame is the one after `first_frame`."""
        frames = slice(first_frame + 1, first_frame + 1 + chunk.qpos.shape[1])
        with np.errstate(invalid="ignore", over="ignore"):
            checks = self._checks(chunk, frames)
        alarms = np.stack([alarm for _, _, alarm in checks], axis=-1)
        faults = {}
        for row in np.flatnonzero(alarms.any(axis=(1, 2))).tolist():
            frame, check = divmod(int(alarms[row].argmax()), len(checks))
            faults[row] = Fault(frames.start + frame, *checks[check][:2])
        # Whatever else a diverged world seems to show is not to be believed.
        for row in np.flatnonzero(chunk.diverged | ~np.isfinite(chunk.qpos).all(axis=(1, 2))).tolist():
            faults[row] = Fault(faults[row].frame if row in faults else frames.stop - 1, "diverged")
        return faults

    def _checks(self, chunk: Chunk, frames: slice) -> list[tuple[str, str, np.ndarray]]:
        """Cause, subject and an alarm [worlds, frames]. Within one frame, the earlier in the list is reported."""
        scene, robot, sensors = self.scene, self.scene.robot, self.sensors
        planned, phase = self.trajectory.qpos[frames], self.trajectory.phase[frames]
        qpos, contacts = chunk.qpos, chunk.contacts
        stray = contacts[..., sensors.robot] - contacts[..., sensors.by_design].sum(axis=-1)
        checks = []
        for index, (name, item) in enumerate(scene.objects.items()):
            handled = self.trajectory.handled[frames] == index
            held, pushed = handled & np.isin(phase, (Phase.HOLD, Phase.CARRY)), handled & (phase == Phase.PUSH)
            in_hand = contacts[..., sensors.object_hand[index]]
            stray = stray - in_hand * handled
            centre = centres(item, qpos)
            error = np.linalg.norm(centre - centres(item, planned), axis=-1) / scene.rules.tolerance
            tilted = tilt_cosines(item, qpos, planned) < np.cos(TILT_RAD)
            bumped = handled & (phase == Phase.CARRY) & (contacts[..., sensors.object_any[index]] > in_hand)
            checks += [
                ("slipped", name, held & ((error > 1) | tilted | (in_hand == 0))),
                ("collision", name, bumped),
                ("toppled", name, ~held & tilted),
                ("push_failed", name, pushed & (error > PUSH_SLACK)),
                ("displaced", name, ~held & ~pushed & (error > 1)),
            ]
        lag = np.abs(qpos[..., robot.qpos_index] - planned[:, robot.qpos_index])
        behind = lag > np.where(robot.slides, TRACKING_M, TRACKING_RAD)
        tracking = [("tracking", name, behind[..., index]) for index, name in enumerate(robot.joint_names)]
        return [("collision", "", stray > 0), ("keep_out", "", self._in_zones(qpos, frames)), *tracking, *checks]

    def handled(self, frame: int) -> SceneObject | None:
        index = self.trajectory.handled[frame]
        return list(self.scene.objects.values())[index] if index >= 0 else None

    def _in_zones(self, qpos: np.ndarray, frames: slice) -> np.ndarray:
        """Zones are not solid in the simulation, so each world is looked at wherever the plan passes close to one."""
        inside, workspace = np.zeros(qpos.shape[:2], bool), self.workspace
        for column, frame in enumerate(range(frames.start, frames.stop) if self.scene.rules.keep_out else ()):
            workspace.watch_zones(self.handled(frame))
            if workspace.nearest_in(self.trajectory.qpos[frame]).distance < SIGHT:
                for row in np.flatnonzero(np.isfinite(qpos[:, column]).all(axis=1)):
                    inside[row, column] = workspace.nearest_in(qpos[row, column]).distance < 0
        return inside

    def still_moving(self, last_frames: np.ndarray) -> dict[int, Fault]:
        """Worlds, by row, in which an object has not come to rest. `last_frames` is qpos [worlds, frames, nq]."""
        seconds, faults = (last_frames.shape[1] - 1) * self.trajectory.period, {}
        for index, (name, item) in enumerate(self.scene.objects.items()):
            if index != self.trajectory.handled[-1]:
                path = np.linalg.norm(np.diff(centres(item, last_frames), axis=1), axis=-1).sum(axis=1)
                for row in np.flatnonzero(path > REST_SPEED * seconds):
                    faults[int(row)] = Fault(len(self.trajectory) - 1, "not_at_rest", name)
        return faults
