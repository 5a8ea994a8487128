"""What every simulator is given: the model with its sensors, the servo commands, and each world's own draws."""

import os
from dataclasses import dataclass
from typing import Protocol

import mujoco
import numpy as np
from mujoco.batch import Batch

from everyflop.apps.physgate.geometry import Array
from everyflop.apps.physgate.robot import subtree
from everyflop.apps.physgate.scene import Scene
from everyflop.apps.physgate.trajectory import Trajectory, steps_per_frame

CHUNK_FRAMES = 25
_OBJECT = mujoco.mjtObj


@dataclass(frozen=True)
class Sensors:
    """Columns of sensordata that count contacts. The lists have one column for each object, in the scene's order."""

    robot: int
    by_design: list[int]
    object_any: list[int]
    object_hand: list[int]


@dataclass(frozen=True)
class Draws:
    """Factors on each object's mass [worlds, objects] and on all friction [worlds], and the first qpos [worlds, nq]."""

    mass: Array
    friction: Array
    qpos: Array


@dataclass(frozen=True)
class Chunk:
    """Frames of some worlds: qpos at each one's end, and sensordata summed over it, so no brief touch is lost."""

    qpos: np.ndarray
    contacts: np.ndarray
    diverged: np.ndarray


@dataclass(frozen=True)
class Worlds:
    """`controls` has one row for each physics step. `body_mass` is a factor for each world and body."""

    model: mujoco.MjModel
    sensors: Sensors
    controls: Array
    substeps: int
    draws: Draws
    body_mass: Array

    @property
    def count(self) -> int:
        return len(self.draws.friction)

    def batch(self) -> Batch:
        """MuJoCo's batch of these worlds at their first frame, on every core that this process may use."""
        batch = Batch(self.model, self.count, min(self.count, usable_cores()))
        batch.expand("body_mass")[:] *= self.body_mass
        batch.expand("body_inertia")[:] *= self.body_mass[..., None]
        for name in ["geom_friction"] + ["pair_friction"] * (self.model.npair > 0):
            batch.expand(name)[:] *= self.draws.friction[:, None, None]
        batch.set_const()
        batch.bind("qpos")[:] = self.draws.qpos
        return batch


class Simulator(Protocol):
    def advance(self, first_frame: int, frames: int, worlds: np.ndarray) -> Chunk:
        """Continue the listed worlds from `first_frame`. The others are no longer needed."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def draw(scene: Scene, count: int, seed: int) -> Draws:
    """World i is the same however many worlds there are."""
    spread, objects = scene.file.variation, list(scene.objects.values())
    uniform = np.random.default_rng(seed).uniform(-1, 1, (count, 1 + 4 * len(objects)))
    mass, x, y, yaw = uniform[:, 1:].reshape(count, 4, len(objects)).transpose(1, 2, 0)
    qpos = np.tile(scene.start, (count, 1))
    for index, item in enumerate(objects):
        pose = qpos[:, item.qpos]
        pose[:, :2] += spread.position * np.column_stack([x[index], y[index]])
        cos, sin = np.cos(spread.yaw * yaw[index] / 2), np.sin(spread.yaw * yaw[index] / 2)
        w, i, j, k = scene.start[item.qpos][3:]
        pose[:, 3:] = np.column_stack([cos * w - sin * k, cos * i - sin * j, cos * j + sin * i, cos * k + sin * w])
    return Draws(1 + spread.mass * mass.T, 1 + spread.friction * uniform[:, 0], qpos)


def make_worlds(
    scene: Scene, trajectory: Trajectory, resting_geoms: set[tuple[int, int]], count: int, seed: int
) -> Worlds:
    model, sensors = _sensing_model(scene, resting_geoms)
    draws = draw(scene, count, seed)
    body_mass = np.ones((count, model.nbody))
    for index, item in enumerate(scene.objects.values()):
        body_mass[:, subtree(model, item.body)] = draws.mass[:, index, None]
    substeps = steps_per_frame(model.opt.timestep)
    return Worlds(model, sensors, _controls(scene, trajectory, substeps), substeps, draws, body_mass)


def _controls(scene: Scene, trajectory: Trajectory, substeps: int) -> Array:
    robot, gripper = scene.robot, scene.robot.gripper
    data, at_frames = mujoco.MjData(scene.model), np.zeros((len(trajectory), scene.model.nu))
    for frame, velocity in enumerate(trajectory.velocity(robot.qpos_index)):
        data.qpos[:] = trajectory.qpos[frame]
        at_frames[frame, robot.actuators] = robot.holding_controls(data, velocity)
    at_frames[:, gripper.actuator] = np.interp(trajectory.grip, (0, 1), (gripper.closed_control, gripper.open_control))
    moments = np.arange((len(trajectory) - 1) * substeps) / substeps
    return np.column_stack([np.interp(moments, np.arange(len(trajectory)), column) for column in at_frames.T])


def _sensing_model(scene: Scene, resting_geoms: set[tuple[int, int]]) -> tuple[mujoco.MjModel, Sensors]:
    """The scene's model, with contact counters in place of its own sensors. They work alike on a CPU and a GPU."""
    spec = scene.editable_spec()
    spec.compile()
    bodies, geoms = {body.id: body for body in spec.bodies}, {geom.id: geom for geom in spec.geoms}
    for sensor in list(spec.sensors):
        spec.delete(sensor)
    spec.option.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)

    def counter(kind: mujoco.mjtObj, *ids: int) -> int:
        parts = [(geoms if kind == _OBJECT.mjOBJ_GEOM else bodies)[index] for index in ids]
        for part in parts:
            part.name = part.name or f"physgate_{part.id}"
        # intprm: report "found" alone, with no reduction, in one slot.
        sensor = spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=[1, 0, 1], objtype=kind, objname=parts[0].name
        )
        if len(parts) == 2:
            sensor.reftype, sensor.refname = kind, parts[1].name
        return len(spec.sensors) - 1

    tree, hand = _OBJECT.mjOBJ_XBODY, scene.robot.hand
    sensors = Sensors(
        robot=counter(tree, scene.robot.root),
        by_design=[counter(tree, hand, hand), *(counter(_OBJECT.mjOBJ_GEOM, *pair) for pair in sorted(resting_geoms))],
        object_any=[counter(tree, item.body) for item in scene.objects.values()],
        object_hand=[counter(tree, hand, item.body) for item in scene.objects.values()],
    )
    return spec.compile(), sensors
