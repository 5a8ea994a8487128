"""The critic: the scene's safety rules, held against what the plan asks for."""

import numpy as np

from everyflop.apps.physgate.geometry import Array, point_text
from everyflop.apps.physgate.logic import State, forecast
from everyflop.apps.physgate.plan import MoveJoints, Navigate, Pick, Place, Plan, Push, Step, Wait
from everyflop.apps.physgate.scene import Scene
from everyflop.apps.physgate.verdict import Failure, Rejection


def speed_limit(step: Step, scene: Scene) -> tuple[float, str]:
    if isinstance(step, Navigate):
        return scene.rules.max_base_speed, "m/s for the base"
    if isinstance(step, MoveJoints):
        return scene.rules.max_joint_speed, "rad/s for a joint"
    return scene.rules.max_tool_speed, "m/s for the tool"


def _zone_overlapping(low: Array, high: Array, scene: Scene) -> str | None:
    for name, zone in scene.rules.keep_out.items():
        if (low < zone.max).all() and (high > zone.min).all():
            return name
    return None


def _criticise(step: Step, before: State, after: State, scene: Scene) -> None:
    limit, unit = speed_limit(step, scene)
    if not isinstance(step, Wait) and step.speed and step.speed > limit:
        raise Rejection("speed", f"a speed of {step.speed:g} is above the limit of {limit:g} {unit}")
    payload = scene.rules.max_payload
    if isinstance(step, Pick) and payload and (mass := scene.objects[step.object].mass) > payload + 1e-9:
        raise Rejection("payload", f"{step.object} weighs {mass:g} kg, above the payload limit of {payload:g} kg")
    if isinstance(step, Pick | Place | Push):
        box = (before if isinstance(step, Pick) else after).boxes[step.object]
        reach = np.array([box.extent(axis) for axis in np.eye(3)])
        if zone := _zone_overlapping(box.centre - reach, box.centre + reach, scene):
            raise Rejection("keep_out", f"{step.object} at {point_text(box.centre[:2])} is in the keep-out zone {zone}")
    if isinstance(step, Navigate):
        assert after.base is not None
        point = after.base[:2]
        # A zone overhead is left to the kinematics gate, which knows how tall the robot is.
        height = scene.robot.base_height
        if zone := _zone_overlapping(np.append(point, height), np.append(point, height), scene):
            raise Rejection("keep_out", f"{point_text(point)} is in the keep-out zone {zone}")


def check_rules(plan: Plan, scene: Scene) -> Failure | None:
    for number, step, before, after in forecast(plan, scene):
        try:
            _criticise(step, before, after, scene)
        except Rejection as rejection:
            return Failure("critic", rejection.cause, str(rejection), number)
    return None
