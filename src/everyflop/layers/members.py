"""Lists all that a layer or a model is made of, to move its tensors or to fill them anew."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import NamedTuple

from torch import Tensor

# The fields whose tensors come from no checkpoint.
_NOT_WEIGHTS = ("adapters", "rotations", "query_gains")


class Member(NamedTuple):
    """A tensor, or a setting. `place` reads like `mixer.qkv.bias`."""

    place: str
    value: object
    is_weight: bool


def members(whole: object, place: str = "", is_weight: bool = True) -> Iterator[Member]:
    parts: list[tuple[object, object]]
    if is_dataclass(whole):
        parts = [(own.name, getattr(whole, own.name)) for own in fields(whole) if own.compare and own.name != "spec"]
    elif isinstance(whole, tuple):
        parts = list(zip(getattr(whole, "_fields", range(len(whole))), whole, strict=True))
    else:
        yield Member(place, whole, is_weight)
        return
    for name, part in parts:
        yield from members(part, f"{place}.{name}".lstrip("."), is_weight and name not in _NOT_WEIGHTS)


def tensors_of(whole: object, weights: bool | None = None) -> list[Tensor]:
    """All of them, or only those that are, or are not, `weights`."""
    return [
        member.value
        for member in members(whole)
        if isinstance(member.value, Tensor) and weights in (None, member.is_weight)
    ]
