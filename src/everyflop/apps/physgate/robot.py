"""The robot within a model: its joints and servos, and a gripper measured by opening and closing it."""

from dataclasses import dataclass

import mujoco
import numpy as np

from everyflop.apps.physgate.documents import require_known
from everyflop.apps.physgate.geometry import Array, Pose, enclosing_box, geom_box
from everyflop.apps.physgate.scene_file import RobotSection
from everyflop.core.errors import InputError

SETTLE_SECONDS = 0.5
HINGE, SLIDE = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)


def find(model: mujoco.MjModel, kind: str, name: str, place: str) -> int:
    """The id of the model's body, joint, geom, site or actuator with this name."""
    count = len(getattr(model, f"name_{'jnt' if kind == 'joint' else kind}adr"))
    ids = {getattr(model, kind)(index).name: index for index in range(count)}
    ids.pop("", None)
    require_known(name, ids, kind, place)
    return ids[name]


def subtree(model: mujoco.MjModel, root: int) -> list[int]:
    bodies = [root]
    for body in range(root + 1, model.nbody):
        if model.body_parentid[body] in bodies:
            bodies.append(body)
    return bodies


def solid_geoms(model: mujoco.MjModel, root: int) -> list[int]:
    """The geoms under a body that can collide."""
    solid = (model.geom_contype | model.geom_conaffinity) != 0
    return np.flatnonzero(solid & np.isin(model.geom_bodyid, subtree(model, root))).tolist()


@dataclass(frozen=True)
class Gripper:
    """`tip` and `nose` say how far the closed fingers reach beyond the tool site, along its z and its x."""

    actuator: int
    open_control: float
    closed_control: float
    geoms: list[int]
    joints: list[int]
    open_qpos: Array
    closed_qpos: Array
    width: float
    tip: float
    nose: float


class Robot:
    """A configuration lists the base's x, y and yaw joints, if there is a base, then the arm's."""

    def __init__(self, model: mujoco.MjModel, section: RobotSection, place: str) -> None:
        self.model = model
        self.place = f"{place}, robot"
        self.joint_names = [*(section.base_joints or ()), *section.joints]
        if len(set(self.joint_names)) < len(self.joint_names):
            raise InputError(f"{self.place}: a joint is named twice.")
        self.mobile = section.base_joints is not None
        self.arm = slice(3 * self.mobile, None)
        self.joints = np.array([find(model, "joint", name, self.place) for name in self.joint_names])
        self.actuators = np.array([self._servo(joint) for joint in self.joints])
        self.qpos_index = model.jnt_qposadr[self.joints]
        self.dof_index = model.jnt_dofadr[self.joints]
        self.slides = model.jnt_type[self.joints] == SLIDE
        self.low, self.high = self._limits()

        self.tool_site = find(model, "site", section.tool_site, f"{self.place}.tool_site")
        bodies = model.jnt_bodyid[self.joints]
        self.root, self.hand = int(bodies.min()), int(bodies.max())
        self.bodies = subtree(model, self.root)
        self.hand_bodies = subtree(model, self.hand)
        if any(self.hand not in subtree(model, body) for body in bodies):
            raise InputError(f"{self.place}.joints: the joints must lie along one chain of bodies.")
        if model.site_bodyid[self.tool_site] not in self.hand_bodies:
            raise InputError(f"{self.place}.tool_site: {section.tool_site!r} is not on the arm's last link.")

        if len(section.home) != len(section.joints):
            raise InputError(f"{self.place}.home has {len(section.home)} values for {len(section.joints)} joints.")
        self.home = model.qpos0[self.qpos_index].copy()
        self.home[self.arm] = section.home
        if problem := self.limit_problem(self.home):
            raise InputError(f"{self.place}.home: {problem}.")
        self._base_origin, self.base_height = self._measure_base() if self.mobile else (np.zeros(3), 0.0)
        self.gripper = self._measure_gripper(section)

    def limit_problem(self, configuration: Array) -> str | None:
        for name, value, low, high in zip(self.joint_names, configuration, self.low, self.high, strict=True):
            if not low <= value <= high:
                return f"joint {name} would be at {value:.3g}, outside its range of {low:.3g} to {high:.3g}"
        return None

    def base_pose(self, configuration: Array) -> Array:
        """The base's x, y and yaw in the world."""
        return configuration[..., :3] + self._base_origin

    def base_joint_values(self, pose: Array) -> Array:
        return pose - self._base_origin

    def tool_pose(self, data: mujoco.MjData) -> Pose:
        return Pose(data.site_xpos[self.tool_site].copy(), data.site_xmat[self.tool_site].reshape(3, 3).copy())

    def holding_controls(self, data: mujoco.MjData, velocity: Array) -> Array:
        """Servo targets for `data`'s pose, with what a trajectory controller feeds forward: speed and weight."""
        model = self.model
        mujoco.mj_fwdKinematics(model, data)
        mujoco.mj_fwdVelocity(model, data)
        weight = (data.qfrc_bias - data.qfrc_gravcomp)[self.dof_index]
        gear, (_, stiffness, damping) = (
            model.actuator_gear[self.actuators, 0],
            -model.actuator_biasprm[self.actuators, :3].T,
        )
        return gear * data.qpos[self.qpos_index] + (weight / gear + damping * gear * velocity) / stiffness

    def settle(self, grip_control: float) -> mujoco.MjData:
        """The world after the robot has stood at home for a moment."""
        data = mujoco.MjData(self.model)
        data.qpos[self.qpos_index] = self.home
        data.ctrl[self.actuators] = self.holding_controls(data, np.zeros(len(self.joints)))
        data.ctrl[self._grip_actuator] = grip_control
        mujoco.mj_step(self.model, data, round(SETTLE_SECONDS / self.model.opt.timestep))
        if data.warning.number.any():
            raise InputError(
                f"{self.place}: the simulation diverges while the robot stands still. Try a smaller timestep."
            )
        mujoco.mj_kinematics(self.model, data)
        return data

    def _servo(self, joint: int) -> int:
        model = self.model
        name = model.joint(joint).name
        if model.jnt_type[joint] not in (HINGE, SLIDE):
            raise InputError(f"{self.place}: joint {name!r} must be a hinge or a slide.")
        servos = np.flatnonzero(
            (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT)
            & (model.actuator_trnid[:, 0] == joint)
            & (model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE)
            & (model.actuator_gainprm[:, 0] > 0)
            & (model.actuator_gainprm[:, 0] == -model.actuator_biasprm[:, 1])
        )
        if len(servos) != 1:
            raise InputError(f"{self.place}: joint {name!r} needs exactly one <position> actuator.")
        return int(servos[0])

    def _limits(self) -> tuple[Array, Array]:
        limited = self.model.jnt_limited[self.joints].astype(bool)
        for name, unbounded in zip(self.joint_names, self.slides & ~limited, strict=True):
            if unbounded:
                raise InputError(f"{self.place}: slide joint {name!r} needs a range.")
        low, high = self.model.jnt_range[self.joints].T
        return np.where(limited, low, -np.inf), np.where(limited, high, np.inf)

    def _measure_base(self) -> tuple[Array, float]:
        """The base's world pose when its joints are at zero, and the height of its centre of mass."""
        data = mujoco.MjData(self.model)
        mujoco.mj_kinematics(self.model, data)
        joints = self.joints[:3]
        in_order = joints[2] > joints[:2].max() and self.slides[:3].tolist() == [True, True, False]
        if not in_order or not np.allclose(data.xaxis[joints], np.eye(3), atol=1e-6):
            raise InputError(
                f"{self.place}.base_joints must be slides along the world's x and y, then a hinge about its z."
            )
        chassis = self.model.jnt_bodyid[joints[2]]
        heading = data.xmat[chassis]
        pose = np.append(data.xanchor[joints[2], :2], np.arctan2(heading[3], heading[0]))
        return pose - data.qpos[self.qpos_index[:3]], float(data.xipos[chassis, 2])

    def _measure_gripper(self, robot: RobotSection) -> Gripper:
        model, section, place = self.model, robot.gripper, f"{self.place}.gripper"
        self._grip_actuator = find(model, "actuator", section.actuator, place)
        bodies = [find(model, "body", name, place) for name in section.fingers]
        fingers = [solid_geoms(model, body) for body in bodies]
        if not all(fingers) or not set(bodies) <= set(self.hand_bodies):
            raise InputError(
                f"{place}.fingers: each must be a body under the arm's last link, with a geom that collides."
            )
        opened, closed = self.settle(section.open), self.settle(section.closed)

        def gap(data: mujoco.MjData) -> float:
            frame = self.tool_pose(data)
            left, right = (enclosing_box([geom_box(model, data, geom) for geom in geoms], frame) for geoms in fingers)
            across = np.array([0.0, 1.0, 0.0])
            return abs(left.centre[1] - right.centre[1]) - left.extent(across) - right.extent(across)

        if gap(opened) < gap(closed) + 0.005:
            raise InputError(
                f"{place}: along the tool site's y axis the fingers are {gap(opened):.3f} m apart when open and "
                f"{gap(closed):.3f} m when closed. Check `open`, `closed` and the site's orientation."
            )
        boxes = [geom_box(model, closed, geom) for geoms in fingers for geom in geoms]
        pair = enclosing_box(boxes, self.tool_pose(closed))
        in_hand = np.flatnonzero(np.isin(model.jnt_bodyid, self.hand_bodies) & np.isin(model.jnt_type, (HINGE, SLIDE)))
        joints = [int(joint) for joint in in_hand if joint not in self.joints]
        addresses = model.jnt_qposadr[joints]
        return Gripper(
            actuator=self._grip_actuator,
            open_control=section.open,
            closed_control=section.closed,
            geoms=fingers[0] + fingers[1],
            joints=joints,
            open_qpos=opened.qpos[addresses],
            closed_qpos=closed.qpos[addresses],
            width=gap(opened),
            tip=pair.centre[2] + pair.half[2],
            nose=pair.half[0],
        )
