"""Plans whose outcome is known by construction: from the scene's measurements and statics, never from a simulation.

Two fingers that press with 10 N at friction 0.8 hold 16 N, or 1.63 kg. With the scene's variation (mass up 20%,
friction down 20%) and the planner's acceleration (3 m/s²), 0.83 kg is always held.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any

from everyflop.apps.physgate.verdict import Gate

RED, GREEN, BLUE = (0.45, -0.08), (0.32, -0.16), (0.45, -0.24)
CUBES = ("red", "green", "blue")
BENCH_EDGE, MALLET_OFFSET = 0.55, 0.03


@dataclass(frozen=True)
class Case:
    """`gate` is the cheapest that can know the plan is bad, or None for a good plan. `changes` edits objects' geoms."""

    kind: str
    scene: str
    gate: Gate | None
    steps: list[dict[str, Any]]
    goal: list[str] = field(default_factory=list)
    changes: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def plan(self) -> dict[str, Any]:
        return {"goal": self.goal, "steps": self.steps}


def pick(name: str, **more: Any) -> dict[str, Any]:
    return {"action": "pick", "object": name, **more}


def place(name: str, on: str, at: tuple[float, float] | None = None) -> dict[str, Any]:
    return {"action": "place", "object": name, "on": on} | ({"at": [round(value, 3) for value in at]} if at else {})


def move(name: str, on: str, at: tuple[float, float] | None = None) -> list[dict[str, Any]]:
    return [pick(name), place(name, on, at)]


def push(name: str, x: float, y: float) -> dict[str, Any]:
    return {"action": "push", "object": name, "to": [round(x, 3), round(y, 3)]}


def drive(*to: Any, **more: Any) -> dict[str, Any]:
    return {"action": "navigate", "to": to[0] if len(to) == 1 else [round(value, 3) for value in to], **more}


def joints(*positions: float, **more: Any) -> dict[str, Any]:
    return {"action": "move_joints", "positions": [round(value, 3) for value in positions], **more}


def _to_shelf(kind: str, gate: Gate | None, name: str, **changes: float) -> Case:
    rounded = {key: round(value, 3) for key, value in changes.items()}
    return Case(kind, "workbench", gate, move(name, "shelf"), [f"{name} on shelf"], {name: rounded})


def _staircase(kind: str, gate: Gate | None, first: float, second: float, axis: int) -> Case:
    """Red (0.1 kg) on green, and blue (0.3 kg) on red. It stands if first + 0.75 * second is under 0.02 m."""

    def shifted(by: float) -> tuple[float, float]:
        return GREEN[0] + by * (axis == 0), GREEN[1] + by * (axis == 1)

    steps = move("red", "green", shifted(first)) + move("blue", "red", shifted(first + second))
    return Case(kind, "tabletop", gate, steps, ["red on green", "blue on red"])


def _mallet_at_edge(kind: str, gate: Gate | None, overhang: float, y: float) -> Case:
    """`overhang` is how far its centre of mass lies beyond the bench's edge."""
    return Case(
        kind,
        "workbench",
        gate,
        move("mallet", "bench", (BENCH_EDGE + overhang - MALLET_OFFSET, y)),
        ["mallet on bench"],
    )


def _good(random: Random) -> Iterator[Case]:
    between = random.uniform
    for _ in range(8):
        cube = random.choice(CUBES)
        yield Case(
            "pick and place",
            "tabletop",
            None,
            move(cube, "tray", (between(0.32, 0.4), between(0.25, 0.32))),
            [f"{cube} on tray"],
        )
    for _ in range(6):
        cube, x, y = random.choice(CUBES), round(between(0.16, 0.22), 3), round(between(0.25, 0.42), 3)
        yield Case("pick and place", "tabletop", None, move(cube, "table", (x, y)), [f"{cube} at {x}, {y}"])
    for _ in range(4):
        top, bottom = random.sample(CUBES, 2)
        yield Case("stable stack", "tabletop", None, move(top, bottom), [f"{top} on {bottom}"])
    for index in range(6):
        yield _staircase("stable stack", None, between(-0.005, 0.005), between(-0.005, 0.005), index % 2)
    for _ in range(4):
        name, (x, y) = random.choice([("red", RED), ("blue", BLUE)])
        step = push(name, x + between(0.04, 0.1), y)
        yield Case("push", "tabletop", None, [step], ["{} at {}, {}".format(name, *step["to"])])
    for _ in range(3):
        step = push("crate", between(0.3, 0.42), -0.32)
        yield Case("push", "workbench", None, [step], ["crate at {}, {}".format(*step["to"])])
    for _ in range(4):
        raised = joints(
            between(-0.6, 2), between(-0.3, 0.2), between(1, 1.5), between(-1, 1), between(0.5, 1.5), between(-2, 2)
        )
        yield Case("joint move", "tabletop", None, [raised, {"action": "wait", "seconds": 0.5}])
    for _ in range(6):
        yield _to_shelf("light enough", None, random.choice(["can", "ingot"]), mass=between(0.1, 0.8))
    for _ in range(4):
        # 0.15 kg needs a friction of 0.144 at worst.
        yield _to_shelf("rough enough", None, "soap", friction=between(0.2, 0.6))
    for _ in range(5):
        yield _mallet_at_edge("clear of the edge", None, between(-0.05, -0.012), between(-0.2, -0.12))
    for _ in range(5):
        steps = [
            drive("at_rack"),
            pick("carton"),
            drive("at_desk"),
            place("carton", "desk", (between(3.06, 3.15), between(-0.35, -0.05))),
        ]
        yield Case("delivery", "stockroom", None, steps, ["carton on desk"])
    for _ in range(5):
        yield Case("drive", "stockroom", None, [drive(between(2.1, 2.4), between(-1.5, 0.5), between(-3, 3))])


def _malformed_or_against_rules(random: Random) -> Iterator[Case]:
    between = random.uniform
    for steps in (
        move("purple", "tray"),
        move("red", "shelf"),
        [push("red", float("nan"), 0)],
        [{"action": "throw", "object": "red"}],
        [{"action": "wait", "seconds": 1e9}],
        [drive(1, 0, 0)],
    ):
        yield Case("malformed", "tabletop", "schema", steps)
    for _ in range(2):
        yield Case(
            "too fast", "tabletop", "critic", [pick("red", speed=round(between(0.9, 3), 2)), place("red", "tray")]
        )
        yield Case("too fast", "stockroom", "critic", [drive("at_desk", speed=round(between(1.3, 4), 2))])
        yield _to_shelf("over the payload", "critic", "ingot", mass=between(3.1, 8))
        yield Case(
            "keep-out zone", "tabletop", "critic", move("blue", "table", (between(0.2, 0.4), between(-0.48, -0.38)))
        )
        yield Case("keep-out zone", "stockroom", "critic", [drive(between(-0.4, 0.4), between(1.1, 1.7), 0)])
    yield Case("over the payload", "stockroom", "critic", [drive("at_rack"), pick("battery")])


def _illogical(random: Random) -> Iterator[Case]:
    first, second, third = random.sample(CUBES, 3)
    for steps in (
        [place(first, "tray")],
        [pick(first), *move(second, "tray")],
        [pick(first), place(second, "tray")],
        move(first, second) + move(second, "tray"),
        move(first, second) + move(third, second),
        move(first, "tray", (random.uniform(0.46, 0.5), 0.28)),
    ):
        yield Case("unmet precondition", "tabletop", "logic", steps)
    yield Case("unmet precondition", "workbench", "logic", [push("soap", random.uniform(0.56, 0.62), -0.02)])
    for steps in (move(second, "tray"), move(first, third), [pick(first)]):
        yield Case("goal missed", "tabletop", "logic", steps, [f"{first} on tray"])


def _impossible_to_move(random: Random) -> Iterator[Case]:
    between = random.uniform
    for _ in range(2):
        yield Case(
            "out of reach", "tabletop", "kinematics", move("red", "table", (between(0.72, 0.9), between(-0.3, 0)))
        )
        yield Case("joint limit", "tabletop", "kinematics", [joints(0, 0.1, between(2.65, 3.1), 0, 1.5, 0)])
        yield Case(
            "collision", "tabletop", "kinematics", move("green", "table", (between(0.3, 0.5), between(0.08, 0.12)))
        )
        yield Case("collision", "tabletop", "kinematics", [push("red", RED[0], between(0.12, 0.18))])
        yield Case("collision", "tabletop", "kinematics", [joints(between(-0.3, 0), between(1.3, 1.6), 1, 0, 0.6, 0)])
        yield Case("collision", "stockroom", "kinematics", [drive(between(1.35, 1.65), between(-1.5, 0), 0)])
    yield Case("keep-out zone", "tabletop", "kinematics", [joints(between(-1.4, -1.1), 0.9, 0.9, 0, 1.3, 0)])
    yield Case("out of reach", "stockroom", "kinematics", [pick("carton")])
    yield Case("too wide", "workbench", "kinematics", move("crate", "shelf"))
    yield Case("no path", "stockroom", "kinematics", [drive("in_cage")])


def _only_physics_knows(random: Random) -> Iterator[Case]:
    between = random.uniform
    for _ in range(7):
        yield _to_shelf("too heavy", "physics", random.choice(["can", "ingot"]), mass=between(1.7, 2.9))
    for _ in range(4):
        # Held at the model's own values, but not in a fifth or more of the worlds that the variation allows.
        yield _to_shelf("heavy in some worlds", "physics", "ingot", mass=between(1.45, 1.6))
    for _ in range(7):
        # 0.15 kg needs a friction of 0.074 to be held at rest.
        yield _to_shelf("slippery", "physics", "soap", friction=between(0.02, 0.07))
    for index in range(8):
        side = random.choice((-1, 1))
        yield _staircase(
            "toppling stack", "physics", side * between(0.014, 0.017), side * between(0.013, 0.016), index % 2
        )
    for _ in range(7):
        yield _mallet_at_edge("table's edge", "physics", between(0.005, 0.025), between(-0.2, -0.12))
    for _ in range(3):
        # Sliding takes 470 N or more; the wrist's 25 N m give 160 N at the fingertips.
        heavy = {"crate": {"mass": round(between(80, 150), 0)}}
        yield Case(
            "too heavy to push", "workbench", "physics", [push("crate", 0.4, -0.32)], ["crate at 0.4, -0.32"], heavy
        )


def cases(seed: int) -> list[Case]:
    random = Random(seed)
    groups = (_good, _malformed_or_against_rules, _illogical, _impossible_to_move, _only_physics_knows)
    return [case for group in groups for case in group(random)]
