"""The logic gate: what each step needs, what it changes, and whether the goal follows. No motion is planned yet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from everyflop.apps.physgate.geometry import UP, Array, Box, point_text, wrap_angle
from everyflop.apps.physgate.plan import Condition, Navigate, Pick, Place, Plan, Push, Step, parse_condition
from everyflop.apps.physgate.scene import Scene, support_of
from everyflop.apps.physgate.verdict import Failure

STATION_TOLERANCE_M = 0.05
STATION_TOLERANCE_RAD = 0.1


@dataclass(frozen=True)
class State:
    """`boxes` has every surface and object. `base` is x, y and yaw, for a mobile robot."""

    boxes: dict[str, Box]
    holding: str | None
    base: Array | None

    @staticmethod
    def observe(scene: Scene, qpos: Array, holding: str | None) -> "State":
        robot = scene.robot
        return State(scene.boxes(qpos), holding, robot.base_pose(qpos[robot.qpos_index]) if robot.mobile else None)

    def support(self, name: str) -> str | None:
        if name == self.holding:
            return None
        return support_of(name, {key: box for key, box in self.boxes.items() if key != self.holding})


def destination(step: Navigate, scene: Scene) -> Array:
    return np.array(scene.stations[step.to] if isinstance(step.to, str) else step.to)


def placed(step: Place, boxes: dict[str, Box]) -> Box:
    """Where the object's box ends up."""
    support, box = boxes[step.on], boxes[step.object]
    point = support.centre[:2] if step.at is None else step.at
    return replace(box, centre=np.append(point, support.top + box.extent(UP)))


def _apply(step: Step, state: State, scene: Scene) -> State:
    match step:
        case Navigate():
            return replace(state, base=destination(step, scene))
        case Pick():
            return replace(state, holding=step.object)
        case Place():
            return replace(state, boxes=state.boxes | {step.object: placed(step, state.boxes)}, holding=None)
        case Push():
            box = state.boxes[step.object]
            return replace(
                state, boxes=state.boxes | {step.object: replace(box, centre=np.append(step.to, box.centre[2]))}
            )
    return state


def forecast(plan: Plan, scene: Scene) -> Iterator[tuple[int, Step, State, State]]:
    """Each step with its number and the states before and after it, supposing that every step works."""
    state = State.observe(scene, scene.start, None)
    for number, step in enumerate(plan.steps, 1):
        before, state = state, _apply(step, state, scene)
        yield number, step, before, state


def _unmet_precondition(step: Step, before: State, after: State, scene: Scene) -> str | None:
    if isinstance(step, Pick | Push):
        if before.holding:
            return f"the gripper is still holding {before.holding}"
        for name in scene.objects:
            if before.support(name) == step.object:
                return f"{name} is on top of {step.object}"
    if isinstance(step, Push):
        support = before.support(step.object)
        if support and not before.boxes[support].covers(np.array(step.to)):
            return f"{point_text(step.to)} is beyond the edge of {support}"
    if isinstance(step, Place):
        if before.holding != step.object:
            return f"the gripper is holding {before.holding or 'nothing'}, not {step.object}"
        if step.on == step.object:
            return f"{step.object} cannot be placed on itself"
        centre = after.boxes[step.object].centre
        if not before.boxes[step.on].covers(centre):
            return f"{point_text(centre[:2])} is beyond the edge of {step.on}"
        for name in scene.objects:
            if before.support(name) == step.on and before.boxes[name].covers(centre):
                return f"{name} already stands at {point_text(centre[:2])} on {step.on}"
    return None


def goal_conditions(plan: Plan, scene: Scene) -> dict[str, Condition]:
    return {sentence: parse_condition(sentence, scene, "goal") for sentence in plan.goal}


def unmet_goal(goal: dict[str, Condition], state: State, scene: Scene) -> str | None:
    for sentence, condition in goal.items():
        if problem := _violation(condition, state, scene):
            return f'the goal "{sentence}" is not met: {problem}'
    if state.holding and goal and Condition("holding", state.holding) not in goal.values():
        return f"the plan ends with {state.holding} still in the gripper, which the goal does not ask for"
    return None


def _violation(condition: Condition, state: State, scene: Scene) -> str | None:
    name = condition.object
    if condition.kind == "holding":
        return None if state.holding == name else f"the gripper is holding {state.holding or 'nothing'}"
    if condition.kind == "robot":
        assert state.base is not None
        error = state.base - scene.stations[condition.target]
        arrived = np.hypot(*error[:2]) <= STATION_TOLERANCE_M and abs(wrap_angle(error[2])) <= STATION_TOLERANCE_RAD
        return None if arrived else f"the robot is at {point_text(state.base)}"
    if name == state.holding:
        return f"{name} is in the gripper"
    if condition.kind == "on":
        support = state.support(name)
        return None if support == condition.target else f"{name} is on {support or 'no named support'}"
    centre = state.boxes[name].centre[:2]
    return (
        None if np.hypot(*(centre - condition.point)) <= scene.rules.tolerance else f"{name} is at {point_text(centre)}"
    )


def check_logic(plan: Plan, scene: Scene) -> Failure | None:
    for number, step, before, after in forecast(plan, scene):
        if problem := _unmet_precondition(step, before, after, scene):
            return Failure("logic", "precondition", problem, number)
    problem = unmet_goal(goal_conditions(plan, scene), after, scene)
    return Failure("logic", "goal", problem) if problem else None
