"""The scene without dynamics: forward and inverse kinematics, and how close the robot comes to anything."""

from collections.abc import Iterator
from dataclasses import dataclass

import mujoco
import numpy as np

from everyflop.apps.physgate.geometry import Array, Pose, geom_box
from everyflop.apps.physgate.robot import subtree
from everyflop.apps.physgate.scene import Scene, SceneObject

# Distances are known up to here. A move through free space keeps this much room if its two ends have it.
SIGHT = 0.03
# Links of one robot are built to pass close by each other.
SELF_CLEARANCE = 0.002
_EVERY_COLLISION_CLASS = 0x7FFFFFFF
_IK_ITERATIONS = 60
_IK_RESTARTS = 12
# Makes a radian of error count as this many metres.
_IK_ANGLE_WEIGHT = 0.3


@dataclass(frozen=True)
class Nearest:
    """The watched pair of parts that is closest, and the point between them."""

    distance: float
    parts: tuple[int, int] = (0, 0)
    point: Array | None = None


class Workspace:
    """A part is a link of the robot, an object, a keep-out zone, or one geom of the fixed world."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.robot = scene, scene.robot
        self.model = _planning_model(scene)
        self.data = mujoco.MjData(self.model)
        self.data.qpos[:] = scene.start
        self.held: SceneObject | None = None
        self._grasp = Pose(np.zeros(3), np.eye(3))
        self._name_parts()
        self._finger_index = self.model.jnt_qposadr[self.robot.gripper.joints]
        self._base_watched = self._watched = self._self_pairs = np.zeros((len(self.names),) * 2, bool)
        self.resting_geoms = self._choose_watched_pairs()

    def _name_parts(self) -> None:
        model, scene = self.model, self.scene
        owners = {body: item.name for item in scene.objects.values() for body in subtree(model, item.body)}
        keys: dict[tuple[str, object], int] = {}
        self.names: list[str] = []
        self.part_of_geom = np.empty(model.ngeom, int)
        for geom, body in enumerate(model.geom_bodyid.tolist()):
            key: tuple[str, object]
            if body in self.robot.bodies:
                key, name = ("hand" if body in self.robot.hand_bodies else "link", body), model.body(body).name
                name = f"the robot's {name or f'link {body}'}"
            elif body in owners:
                key, name = ("object", owners[body]), owners[body]
            elif body >= scene.model.nbody:
                key, name = ("zone", geom), f"the keep-out zone {list(scene.rules.keep_out)[body - scene.model.nbody]}"
            else:
                key, name = (
                    ("fixture", geom),
                    model.geom(geom).name or (body and model.body(body).name) or f"geom {geom}",
                )
            if key not in keys:
                keys[key] = len(keys)
                self.names.append(name)
            self.part_of_geom[geom] = keys[key]
        self.kinds = np.array([kind for kind, _ in keys])
        self.is_robot = np.isin(self.kinds, ("hand", "link"))
        self.object_part = {name: keys["object", name] for name in scene.objects}

    def _choose_watched_pairs(self) -> set[tuple[int, int]]:
        """Watch the robot against everything, but for what it rests on. Returns the geoms that touch by design."""
        hand = self.kinds == "hand"
        self._self_pairs = np.outer(self.is_robot, self.is_robot)
        watched = (self.is_robot[:, None] | self.is_robot) & ~np.outer(hand, hand)
        mounts = {self.robot.root, *self.model.jnt_bodyid[self.robot.joints[: self.robot.arm.start + 1]].tolist()}
        arm = set(subtree(self.model, max(mounts)))
        standing = (set(self.robot.bodies) - arm) | mounts
        self.pose(self.robot.home)
        mujoco.mj_collision(self.model, self.data)
        resting, candidates = set(), watched.copy()
        for geoms, distance in zip(self.data.contact.geom, self.data.contact.dist, strict=True):
            (first, second), bodies = self.part_of_geom[geoms], self.model.geom_bodyid[geoms].tolist()
            mounted = "fixture" in self.kinds[[first, second]] and standing.intersection(bodies)
            if self._self_pairs[first, second]:
                by_design = distance < 2 * SELF_CLEARANCE
            else:
                by_design = bool(mounted) and distance < self.scene.rules.clearance
            if candidates[first, second] and by_design:
                watched[first, second] = watched[second, first] = False
                resting.add((int(geoms[0]), int(geoms[1])))
        self._base_watched = self._watched = watched
        return resting

    def pose(self, configuration: Array) -> Pose:
        """Move the robot, and what it holds, and return the tool's pose."""
        self.data.qpos[self.robot.qpos_index] = configuration
        mujoco.mj_kinematics(self.model, self.data)
        tool = self.robot.tool_pose(self.data)
        if self.held:
            self.data.qpos[self.held.qpos] = (tool @ self._grasp).as_free_joint()
            mujoco.mj_kinematics(self.model, self.data)
        return tool

    def set_opening(self, share: float) -> None:
        gripper = self.robot.gripper
        self.data.qpos[self._finger_index] = gripper.closed_qpos + share * (gripper.open_qpos - gripper.closed_qpos)

    def hold(self, item: SceneObject | None, configuration: Array) -> None:
        """From now on, `item` moves with the tool. None leaves the held object where it is."""
        tool = self.pose(configuration)
        self.held = item
        if item:
            self._grasp = tool.inverse() @ Pose.of_free_joint(self.data.qpos[item.qpos])

    def watch(self, handled: SceneObject | None = None, carried: bool = False, floor: float = -np.inf) -> None:
        """Let the hand touch `handled`. If that is `carried`, watch it too, against all that rises above `floor`."""
        self._watched = self._base_watched.copy()
        if handled is None:
            return
        part = self.object_part[handled.name]
        if carried:
            self._watched[part] = self._watched[:, part] = self._tops() > floor
        self._watched[part, self.is_robot] = self._watched[self.is_robot, part] = self.kinds[self.is_robot] == "link"

    def watch_zones(self, handled: SceneObject | None) -> None:
        """Watch only the keep-out zones, against the robot and `handled`."""
        movers = self.is_robot.copy()
        if handled:
            movers[self.object_part[handled.name]] = True
        pairs = np.outer(movers, self.kinds == "zone")
        self._watched = pairs | pairs.T

    def nearest_in(self, qpos: Array) -> Nearest:
        """In a whole state of the scene, such as a simulated one."""
        self.data.qpos[:] = qpos
        mujoco.mj_kinematics(self.model, self.data)
        return self.nearest()

    def _tops(self) -> Array:
        tops = np.full(len(self.names), -np.inf)
        for geom, part in enumerate(self.part_of_geom):
            tops[part] = max(tops[part], geom_box(self.model, self.data, geom).top)
        return np.where(self.kinds == "zone", np.inf, tops)

    def nearest(self, configuration: Array | None = None) -> Nearest:
        """At this configuration, or wherever `data` already stands."""
        if configuration is not None:
            self.pose(configuration)
        mujoco.mj_collision(self.model, self.data)
        contact = self.data.contact
        first, second = self.part_of_geom[contact.geom].T
        distances = contact.dist
        counts = self._watched[first, second] & (~self._self_pairs[first, second] | (distances < SELF_CLEARANCE))
        if not counts.any():
            return Nearest(SIGHT)
        index = np.where(counts, distances, np.inf).argmin()
        # Links that are too close fail whatever the scene's clearance is.
        distance = min(distances[index], 0.0 if self._self_pairs[first[index], second[index]] else SIGHT)
        return Nearest(float(distance), (int(first[index]), int(second[index])), contact.pos[index].copy())

    def pair_names(self, nearest: Nearest, carried: SceneObject | None) -> tuple[str, str]:
        """The part that moves, then the part that it meets."""
        held = self.object_part[carried.name] if carried else None
        mover, other = sorted(nearest.parts, key=lambda part: (not self.is_robot[part], part != held))
        return self.names[mover], self.names[other]

    def reach(self, target: Pose, seed: Array) -> Array | None:
        """Damped least squares on the arm's joints, from `seed`."""
        robot, model, data = self.robot, self.model, self.data
        arm, dofs = robot.arm, robot.dof_index[robot.arm]
        configuration, jacobian = seed.copy(), np.zeros((6, model.nv))
        error, turn, best = np.empty(6), np.empty(4), np.inf
        for iteration in range(_IK_ITERATIONS):
            data.qpos[robot.qpos_index] = configuration
            mujoco.mj_kinematics(model, data)
            error[:3] = target.position - data.site_xpos[robot.tool_site]
            mujoco.mju_mat2Quat(turn, (target.rotation @ data.site_xmat[robot.tool_site].reshape(3, 3).T).ravel())
            mujoco.mju_quat2Vel(error[3:], turn, 1 / _IK_ANGLE_WEIGHT)
            squared = float(error @ error)
            if squared < 1e-9:
                return configuration
            if iteration % 10 == 0:
                if squared > 0.95 * best:
                    break
                best = squared
            mujoco.mj_comPos(model, data)
            mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], robot.tool_site)
            rows = jacobian[:, dofs]
            rows[3:] *= _IK_ANGLE_WEIGHT
            change = rows.T @ np.linalg.solve(rows @ rows.T + (0.1 * squared + 1e-6) * np.eye(6), error)
            change /= max(1.0, np.abs(change).max() / 0.5)
            configuration[arm] = np.clip(configuration[arm] + change, robot.low[arm], robot.high[arm])
        return None

    def solutions(self, target: Pose, current: Array, restarts: bool) -> Iterator[Array]:
        """Distinct configurations that put the tool at `target`: from `current`, or from home and random seeds."""
        seeds = [current]
        if restarts:
            random = np.random.default_rng(0)
            seeds = [self.at_home(current), *(self.random_arm(current, random) for _ in range(_IK_RESTARTS))]
        found: list[Array] = []
        for seed in seeds:
            solution = self.reach(target, seed)
            if solution is not None and all(np.abs(solution - other).max() > 0.05 for other in found):
                found.append(solution)
        yield from sorted(found, key=lambda solution: np.abs(solution - current).max())

    def at_home(self, configuration: Array) -> Array:
        folded = configuration.copy()
        folded[self.robot.arm] = self.robot.home[self.robot.arm]
        return folded

    def random_arm(self, configuration: Array, random: np.random.Generator) -> Array:
        arm, sample = self.robot.arm, configuration.copy()
        low, high = np.nan_to_num(self.robot.low, neginf=-np.pi), np.nan_to_num(self.robot.high, posinf=np.pi)
        sample[arm] = random.uniform(low[arm], high[arm])
        return sample


def _planning_model(scene: Scene) -> mujoco.MjModel:
    """The scene's model, with keep-out zones made solid and contacts reported before they happen."""
    spec = scene.editable_spec()
    for zone in scene.rules.keep_out.values():
        low, high = np.array(zone.min), np.array(zone.max)
        geom = spec.worldbody.add_body().add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX, pos=(low + high) / 2, size=(high - low) / 2
        )
        geom.contype = geom.conaffinity = _EVERY_COLLISION_CLASS
    # MuJoCo adds the gaps of the two geoms.
    for geom in spec.geoms:
        geom.margin, geom.gap = 0.0, SIGHT / 2
    for pair in spec.pairs:
        pair.margin, pair.gap = 0.0, SIGHT
    return spec.compile()
