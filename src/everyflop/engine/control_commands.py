"""What a training loop asks of the engine. Each is a `Call`, and runs with no step in flight."""

from msgspec import Struct

from everyflop.core.weight_transfer import InitInfo, UpdateInfo

SLEEP_TAGS = ("weights", "kv_cache")


class ControlCommand(Struct, tag=True):
    pass


class Pause(ControlCommand):
    """Without `clear_cache`, requests under way keep their pages, even through an update."""

    clear_cache: bool


class Resume(ControlCommand):
    pass


class Sleep(ControlCommand):
    level: int


class WakeUp(ControlCommand):
    tags: list[str] | None


class InitTransfer(ControlCommand):
    info: InitInfo


class CloseTransfer(ControlCommand):
    pass


class StartUpdate(ControlCommand):
    is_checkpoint_format: bool = True


class UpdateWeights(ControlCommand):
    info: UpdateInfo


class FinishUpdate(ControlCommand):
    pass


class ReloadWeights(ControlCommand):
    """A whole update from `folder`, or from the model's own."""

    folder: str | None


class ControlState(Struct):
    paused: bool = False
    # Of `SLEEP_TAGS`, and "scheduling".
    asleep: list[str] = []
    # Why the engine has no weights to run, if it has none.
    lost: str | None = None
    # Empty for the weights that the engine started with. `folder` is where the others came from, if from one.
    fingerprint: str = ""
    folder: str | None = None

    @property
    def halted(self) -> bool:
        return self.paused or bool(self.asleep) or self.lost is not None

    def refusal(self) -> str | None:
        """Why no step runs."""
        if self.asleep:
            return "The engine is asleep. Wake it up first."
        if self.lost is not None:
            return f"The engine has no weights: {self.lost}. Update or reload them."
        return "The engine is paused. Resume it first." if self.paused else None


class Restore(ControlCommand):
    """For a new engine: take up where the last one was."""

    state: ControlState


class GetState(ControlCommand):
    pass


AnyControl = (Pause | Resume | Sleep | WakeUp | Restore | GetState) | (
    InitTransfer | CloseTransfer | StartUpdate | UpdateWeights | FinishUpdate | ReloadWeights
)
