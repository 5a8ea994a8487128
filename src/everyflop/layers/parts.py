"""Walks a layer, which is frozen dataclasses and tuples all the way down."""

from collections.abc import Callable, Hashable, Iterator
from copy import copy
from dataclasses import fields, is_dataclass
from typing import TypeVar, cast

from torch import Tensor

Part = TypeVar("Part")
Whole = TypeVar("Whole")


def find_parts(whole: object, kind: type[Part]) -> Iterator[Part]:
    if isinstance(whole, kind):
        yield whole
    elif is_dataclass(whole) or type(whole) is tuple:
        for member in whole if isinstance(whole, tuple) else vars(whole).values():
            yield from find_parts(member, kind)


def kind_of(value: object) -> Hashable:
    """Equal for two layers only if they launch the same kernels. Floats are arguments, and names are not compared."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    if is_dataclass(value):
        return type(value).__name__, *(kind_of(getattr(value, field.name)) for field in fields(value) if field.compare)
    if isinstance(value, tuple):
        return tuple(map(kind_of, value))
    return float if isinstance(value, float) else repr(value)


def map_parts(whole: Whole, kind: type[Part], change: Callable[[Part], object]) -> Whole:
    """A copy in which each part of that kind is changed. No `__post_init__` runs."""
    if isinstance(whole, kind):
        return cast(Whole, change(whole))
    if isinstance(whole, tuple):
        members = [map_parts(member, kind, change) for member in whole]
        return cast(Whole, getattr(whole, "_make", tuple)(members))
    if is_dataclass(whole):
        changed = copy(whole)
        vars(changed).update({name: map_parts(member, kind, change) for name, member in vars(whole).items()})
        return cast(Whole, changed)
    return whole
