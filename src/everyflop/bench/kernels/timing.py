"""Times calls on a GPU. Rivals take turns, because the card's clock moves with its power draw."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

import torch

TURNS = 12
TURN_SECONDS = 0.004
MAX_CALLS = 64
# Once a call is this slow, two turns say enough.
SLOW_SECONDS = 0.015

Calls = Sequence[Callable[[], object]]


def time_in_turns(rivals: Mapping[str, Calls], turns: int = TURNS) -> dict[str, float]:
    """The median seconds of each rival. A turn replays a CUDA graph that rotates through its calls."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    with torch.cuda.stream(stream):
        graphs = {}
        for name, calls in rivals.items():
            calls[0]()
            graph = _capture(calls, 1)
            estimate = _replay_seconds(graph)
            count = max(1, min(MAX_CALLS, round(TURN_SECONDS / estimate)))
            graphs[name] = graph if count == 1 else _capture(calls, count), count, estimate > SLOW_SECONDS
        for turn in range(turns):
            for name in reversed(graphs) if turn % 2 else graphs:
                graph, count, is_slow = graphs[name]
                if turn < 2 or not is_slow:
                    samples[name].append(_replay_seconds(graph) / count)
    return {name: median(seconds) for name, seconds in samples.items()}


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that one call takes beyond what is already allocated, its result included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def _capture(calls: Calls, count: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for index in range(count):
            calls[index % len(calls)]()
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
