"""Times calls on a GPU. Rivals take turns, because the card's clock moves with its power draw."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch

TURNS = 7
TURN_SECONDS = 0.004
MAX_CALLS = 64
# Once a call is this slow, a few turns say enough.
SLOW_SECONDS = 0.02


def time_in_turns(
    calls: dict[str, Callable[..., object]], input_sets: Sequence[tuple[Any, ...]], turns: int = TURNS
) -> dict[str, float]:
    """The median seconds of each call. A turn replays a CUDA graph whose calls rotate through `input_sets`."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graphs = {}
        for name, call in calls.items():
            call(*input_sets[0])
            estimate = _replay_seconds(_capture(call, input_sets, 1))
            count = max(1, min(MAX_CALLS, round(TURN_SECONDS / estimate)))
            graphs[name] = _capture(call, input_sets, count), count, 2 if estimate > SLOW_SECONDS else turns
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for turn in range(turns):
            for name in reversed(graphs) if turn % 2 else graphs:
                graph, count, wanted = graphs[name]
                if turn < wanted:
                    samples[name].append(_replay_seconds(graph) / count)
    return {name: median(seconds) for name, seconds in samples.items()}


def peak_bytes(call: Callable[..., object], inputs: tuple[Any, ...]) -> int:
    """The most memory that one call takes beyond what is already allocated, its result included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call(*inputs)
    return torch.cuda.max_memory_allocated() - before


def _capture(call: Callable[..., object], input_sets: Sequence[tuple[Any, ...]], count: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for index in range(count):
            call(*input_sets[index % len(input_sets)])
    finally:
        graph.capture_end()
    return graph


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # Keeps the device busy while the timed replay is queued.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
