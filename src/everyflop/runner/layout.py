"""Which group each layer belongs to, and where its tensors lie within that group's pages.

The cache is one tensor of planes, [planes, pages, width]. A layer's keys are a run of columns in one plane, so the
pages that a kernel reads lie close together. Groups overlay each other, since a page serves only one at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from everyflop.core.errors import ModelError
from everyflop.core.groups import LayerGroups
from everyflop.models.spec import ModelSpec

# Each group costs the host a page table to keep.
MAX_WINDOW_GROUPS = 16


class Place(NamedTuple):
    """`column` and the layout's `width` count elements for each token of a page."""

    plane: int
    column: int
    heads: int
    size: int


@dataclass(frozen=True)
class PageLayout:
    """By layer, for those that attend. One that reads another's cache has that layer's group and places."""

    groups: dict[int, int]
    places: dict[int, list[Place]]
    planes: int
    width: int

    @property
    def elements_per_token(self) -> int:
        return self.planes * self.width


def lay_out(spec: ModelSpec, groups: LayerGroups, held: range | None = None) -> PageLayout:
    """Window layers are dealt to the window groups in turn. `held` are the layers on this device."""
    held = range(len(spec.layers)) if held is None else held
    windows = {index: window for index, window in _kept_windows(spec).items() if index in held}
    dealt = [index for index, window in windows.items() if window and window <= groups.window]
    group_of = dict.fromkeys(windows, 0)
    group_of |= {index: groups.full + turn % groups.windowed for turn, index in enumerate(dealt)}
    width = max((heads * size for index in windows for heads, size in spec.layers[index].mixer.paged), default=0)
    filled: list[list[int]] = [[] for _ in range(groups.count)]
    places = {
        index: [_pack(filled[group], width, *shape) for shape in spec.layers[index].mixer.paged]
        for index, group in group_of.items()
    }
    for index in held:
        if (source := spec.layers[index].mixer.cache_source) is not None:
            if source not in held:
                raise ModelError(f"Layer {index} reads the cache of layer {source}, so one device must hold both.")
            group_of[index], places[index] = group_of[source], places[source]
    return PageLayout(group_of, places, max(map(len, filled)), width)


def choose_groups(specs: Sequence[ModelSpec], max_length: int) -> LayerGroups:
    """The grouping that wastes least, on short and long sequences alike. The models share their page tables."""
    kept = [window for spec in specs for window in _kept_windows(spec).values()]
    windows = [window for window in kept if window and window < max_length]
    if not windows:
        return LayerGroups()
    full, window = int(len(windows) < len(kept)), max(windows)
    choices = [LayerGroups(full, count, window) for count in range(1, min(len(windows), MAX_WINDOW_GROUPS) + 1)]
    sizes = {}
    for groups in LayerGroups(), *choices:
        elements = sum(lay_out(spec, groups).elements_per_token for spec in specs)
        sizes[groups] = elements * groups.count, elements * (groups.full * max_length + groups.windowed * window)
    least_short, least_long = map(min, zip(*sizes.values(), strict=True))
    return min(sizes, key=lambda groups: sizes[groups][0] / least_short + sizes[groups][1] / least_long)


def _kept_windows(spec: ModelSpec) -> dict[int, int | None]:
    """For each layer with pages of its own, the widest window of the layers that read them."""
    windows = {index: layer.mixer.window for index, layer in enumerate(spec.layers) if layer.mixer.paged}
    for mixer in (layer.mixer for layer in spec.layers):
        if mixer.cache_source is not None:
            window = windows[mixer.cache_source]
            windows[mixer.cache_source] = window and mixer.window and max(window, mixer.window)
    return windows


def _pack(filled: list[int], width: int, heads: int, size: int) -> Place:
    """Take the first plane with room. `filled` has each plane's columns in use."""
    plane = next((plane for plane, used in enumerate(filled) if used + heads * size <= width), len(filled))
    if plane == len(filled):
        filled.append(0)
    filled[plane] += heads * size
    return Place(plane, filled[plane] - heads * size, heads, size)
