"""The TOML file that says what the parts of an MJCF model mean. Units are metres, radians, kilograms and seconds."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from everyflop.apps.physgate.documents import MAX_FILE_BYTES, Triple, convert
from everyflop.core.errors import InputError
from everyflop.support.files import read_text, without_code_fence

# Goals are short sentences, so a name is one word.
Name = Annotated[str, Meta(pattern=r"^\S+$", max_length=80)]
Limit = Annotated[float, Meta(ge=0.01, le=10_000)]
Share = Annotated[float, Meta(ge=0, le=0.9)]


class Section(Struct, forbid_unknown_fields=True, frozen=True):
    """A misspelt rule must not be silently ignored. An UNSET field stays out of the scene's hash, which logs hold."""


class GripperSection(Section, frozen=True):
    actuator: str | Annotated[list[str], Meta(min_length=1)]
    fingers: tuple[str, str]
    open: float | list[float]
    closed: float | list[float]

    def __post_init__(self) -> None:
        count = len(self.actuators)
        if any(isinstance(values, list) and len(values) != count for values in (self.open, self.closed)):
            raise ValueError("open and closed each need one value for every actuator")

    @property
    def actuators(self) -> list[str]:
        return [self.actuator] if isinstance(self.actuator, str) else self.actuator


class Tool(Section, frozen=True):
    """The tool's frame within a body, for a model that has no site there. The quaternion has w first."""

    body: str
    position: Triple
    quaternion: tuple[float, float, float, float] = (1.0, 0.0, 0.0, 0.0)


class Attachment(Section, frozen=True):
    """A gripper that has an MJCF file of its own, and the arm's site that takes it."""

    mjcf: str
    site: str


class RobotSection(Section, frozen=True):
    joints: Annotated[list[str], Meta(min_length=1)]
    home: list[float]
    gripper: GripperSection
    tool_site: str | UnsetType = UNSET
    tool: Tool | UnsetType = UNSET
    base_joints: tuple[str, str, str] | None = None

    def __post_init__(self) -> None:
        if (self.tool_site is UNSET) == (self.tool is UNSET):
            raise ValueError("give either tool_site or tool")


class Zone(Section, frozen=True):
    min: Triple
    max: Triple

    def __post_init__(self) -> None:
        if any(low >= high for low, high in zip(self.min, self.max, strict=True)):
            raise ValueError("min must lie below max in x, y and z")


class Rules(Section, frozen=True):
    max_tool_speed: Limit = 0.5
    max_joint_speed: Limit = 2.0
    max_base_speed: Limit = 1.0
    max_payload: Limit | None = None
    keep_out: dict[Name, Zone] = {}
    clearance: Annotated[float, Meta(ge=0.001, le=0.025)] = 0.005
    tolerance: Annotated[float, Meta(ge=0.001, le=0.5)] = 0.02
    min_success_rate: Annotated[float, Meta(gt=0, le=1)] = 1.0


class Variation(Section, frozen=True):
    """Each is the half-width of a uniform draw; mass and friction are shares of the model's values."""

    mass: Share = 0.2
    friction: Share = 0.2
    position: Annotated[float, Meta(ge=0, le=0.5)] = 0.003
    yaw: Annotated[float, Meta(ge=0, le=3.2)] = 0.05


class SceneFile(Section, frozen=True):
    version: Literal[1]
    mjcf: str
    robot: RobotSection
    description: str = ""
    objects: Annotated[tuple[Name, ...], Meta(max_length=100)] = ()
    surfaces: tuple[Name, ...] = ()
    markers: tuple[str, ...] | UnsetType = UNSET
    attach: Attachment | UnsetType = UNSET
    stations: dict[Name, Triple] = {}
    rules: Rules = Rules()
    variation: Variation = Variation()


def read_scene_file(path: Path) -> SceneFile:
    try:
        document = tomllib.loads(without_code_fence(read_text(path, MAX_FILE_BYTES)))
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to read.") from error
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if document.get("version", 1) not in (1, "1"):
        raise InputError(f"{path} has version {document['version']!r:.20}, and this release reads version 1.")
    return convert(document, SceneFile, str(path))
