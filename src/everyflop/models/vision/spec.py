"""A vision tower and its projector as data. No torch."""

from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from everyflop.core.activations import IDENTITY
from everyflop.models.encoder_spec import EncoderSpec
from everyflop.models.linears import LinearSpec


class NormStep(NamedTuple):
    """LayerNorm if it is `centred`, else RMSNorm. With no name it has no weights. `offset` is added to those stored."""

    name: str | None
    width: int
    eps: float
    centred: bool = True
    offset: float = 0.0


class MergeStep(NamedTuple):
    """Makes one token of each square of patches: their mean, or their values in a row, by patch or by channel."""

    kind: Literal["mean", "by_patch", "by_channel"]


class LinearStep(NamedTuple):
    """A `transposed` one is stored as a bare tensor, [columns, rows]."""

    linear: LinearSpec
    activation: int = IDENTITY
    transposed: bool = False


class StandardizeStep(NamedTuple):
    """(x * gain - bias) * scale, in float32. `names` are those of the last two, if they are stored."""

    gain: float
    names: tuple[str, str] | None


Step = NormStep | MergeStep | LinearStep | StandardizeStep


class PatchSpec(NamedTuple):
    """A convolution over `frames` copies of the image. A `flat` one takes pixels in [-1, 1], channels last."""

    name: str
    side: int
    biased: bool = True
    frames: int | None = None
    flat: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row of its weights."""
        return (3 * self.side**2,) if self.flat else (3, *([self.frames] if self.frames else []), self.side, self.side)


class PositionSpec(NamedTuple):
    """Learned positions: a square of `side` patches, which is stretched to the image, or one table for each axis."""

    name: str
    side: int
    by_axis: bool = False


class AxialRope(NamedTuple):
    """Half of a head's pairs turn with the patch's row, and half with its column.

    The two use the same frequencies, unless they are `alternating`. With `column_first`, as in Gemma 4, each axis has
    its own half of the head.
    """

    theta: float
    alternating: bool = False
    column_first: bool = False


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A square of `merge` patches makes a token. All of the tower's tensors lie under `prefixes`."""

    prefixes: tuple[str, ...]
    patches: PatchSpec
    encoder: EncoderSpec
    merge: int
    projector: tuple[Step, ...]
    positions: PositionSpec | None = None
    rope: AxialRope | None = None
    class_token: str | None = None
    input_norm: NormStep | None = None
    # In pixels, if every tile has one size.
    tile_side: int | None = None
    # The most that the family's preprocessing makes of one tile.
    most_tokens: int | None = None
    # The n-th of these encoder layers is also projected, and added after the language model's n-th layer.
    deepstack: tuple[tuple[int, tuple[Step, ...]], ...] = ()
    # M-RoPE: how many of the language model's rotary pairs follow the row, and the column.
    grid_pairs: tuple[int, int] | None = None
    # The language model's layers in which an image's tokens see each other.
    bidirectional: Literal["none", "all", "windowed"] = "none"
    # What the language model looks up for an image's tokens, where it has more embeddings than the one they replace.
    stand_in_token: int | None = None
    unused_tensors: tuple[str, ...] = ()

    @property
    def patch_linear(self) -> LinearSpec:
        patches = self.patches
        return LinearSpec(((patches.name, self.encoder.hidden_size),), prod(patches.shape), patches.biased)

    @property
    def linears(self) -> list[LinearSpec]:
        """All that an adapter may change."""
        steps = [*self.projector, *(step for _, own in self.deepstack for step in own)]
        layers = [linear for index in range(self.encoder.layer_count) for linear in self.encoder.linears(index)]
        if self.encoder.clipped:
            layers = [part for linear in layers for part in apart(linear)]
        projector = [step.linear for step in steps if isinstance(step, LinearStep) and not step.transposed]
        return [self.patch_linear, *layers, *projector]

    def uses(self, tensor: str) -> bool:
        return tensor.startswith(self.prefixes) and not tensor.startswith(self.unused_tensors)


def apart(linear: LinearSpec) -> list[LinearSpec]:
    return [linear._replace(parts=(part,)) for part in linear.parts]
