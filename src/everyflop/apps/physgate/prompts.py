"""What a model is told about a scene, and the JSON schema that holds its plans to that scene's names."""

import re
from typing import Any

from everyflop.apps.physgate.geometry import point_text
from everyflop.apps.physgate.scene import Scene

MAX_MODEL_STEPS = 16


def steps_text(scene: Scene) -> str:
    lines = [
        "The robot has one gripper. Units are metres, radians and kilograms. Its steps:",
        "pick: grasp an object and lift it.",
        'place: set the picked object "on" a surface or an object, at its middle or "at" [x, y].',
        'push: slide an object "to" [x, y], with an empty gripper.',
        'move_joints: move the arm to joint "positions". wait: stand still for "seconds".',
    ]
    if scene.robot.mobile:
        lines.append('navigate: drive "to" a station or to [x, y, yaw]. The arm only reaches what is near the robot.')
    return "\n".join(lines)


def _extent(fact: dict[str, Any]) -> str:
    return f"{point_text(fact['at'])}, size {point_text(fact['size'])}"


def scene_text(scene: Scene) -> str:
    """The objects come last, so that scenes that differ only in them share a cached prefix."""
    facts, rules = scene.describe(), scene.rules
    joints = ", ".join(f"{name} {limits or 'unlimited'}" for name, limits in facts["robot"]["joints"].items())
    lines = [scene.file.description, f"Joints: {joints}. The gripper opens to {facts['robot']['gripper_width']:g}."]
    lines.append(
        f"Top speeds: tool {rules.max_tool_speed:g}, joint {rules.max_joint_speed:g}, base {rules.max_base_speed:g}."
    )
    if rules.max_payload:
        lines.append(f"Payload limit: {rules.max_payload:g}.")
    lines += [
        f"Keep out of {name}: {point_text(zone.min)} to {point_text(zone.max)}."
        for name, zone in rules.keep_out.items()
    ]
    if scene.robot.mobile:
        lines.append(f"The robot is at {point_text(facts['robot']['base'])}.")
        lines += [f"Station {name}: {point_text(pose)}." for name, pose in scene.stations.items()]
    for name, fact in facts["surfaces"].items():
        lines.append(f"Surface {name}: middle {_extent(fact)}, height {fact['height']:g}.")
    for name, fact in facts["objects"].items():
        lines.append(
            f"Object {name}: on {fact['on'] or 'the ground'} at {_extent(fact)}, "
            f"mass {fact['mass']:g}, friction {fact['friction']:g}."
        )
    return "\n".join(filter(None, lines))


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def one_of(*names: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(names)}


def _numbers(count: int) -> dict[str, Any]:
    return {
        "type": "array",
        "items": {"type": "number", "minimum": -1000, "maximum": 1000},
        "minItems": count,
        "maxItems": count,
    }


def _goal_pattern(scene: Scene) -> str:
    def either(names: Any) -> str:
        return "(" + "|".join(re.sub(r"([.^$*+?()\[\]{}|\\])", r"\\\1", name) for name in names) + ")"

    item, number = either(scene.objects), r"-?[0-9]{1,3}(\.[0-9]{1,3})?"
    forms = [
        f"{item} on {either([*scene.surfaces, *scene.objects])}",
        f"{item} at {number}, {number}",
        f"holding {item}",
    ]
    forms = forms * bool(scene.objects) + [f"robot at {either(scene.stations)}"] * (
        scene.robot.mobile and bool(scene.stations)
    )
    return f"^({'|'.join(forms)})$" if forms else ""


def plan_schema(scene: Scene, with_goal: bool) -> dict[str, Any]:
    """Every field is required, as strict servers demand, so a step with an optional field appears in two forms."""
    item, support = one_of(*scene.objects), one_of(*scene.surfaces, *scene.objects)
    steps = [
        record(action=one_of("move_joints"), positions=_numbers(len(scene.file.robot.joints))),
        record(action=one_of("wait"), seconds={"type": "number", "minimum": 0, "maximum": 60}),
    ]
    if scene.objects:
        steps += [
            record(action=one_of("pick"), object=item),
            record(action=one_of("place"), object=item, on=support),
            record(action=one_of("place"), object=item, on=support, at=_numbers(2)),
            record(action=one_of("push"), object=item, to=_numbers(2)),
        ]
    if scene.robot.mobile:
        steps.append(record(action=one_of("navigate"), to=_numbers(3)))
        if scene.stations:
            steps.append(record(action=one_of("navigate"), to=one_of(*scene.stations)))
    fields = {"steps": {"type": "array", "items": {"anyOf": steps}, "minItems": 1, "maxItems": MAX_MODEL_STEPS}}
    if with_goal and (pattern := _goal_pattern(scene)):
        fields = {
            "goal": {"type": "array", "items": {"type": "string", "pattern": pattern}, "minItems": 1, "maxItems": 4}
        } | fields
    return record(**fields)
