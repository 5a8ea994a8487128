"""Compiles every kernel that a step can need and captures the CUDA graphs, so that no request waits for either."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from everyflop.core.image_steps import ImageTokens
from everyflop.core.step import ScoreRequest
from everyflop.kernels.attention.tiles import MAX_GRAPH_TOKENS
from everyflop.kernels.runtime.launch import arrival_counters, compiling_ahead
from everyflop.layers.parts import kind_of
from everyflop.runner.buckets import Bucket, RowBucket
from everyflop.runner.paged_model import PagedModel
from everyflop.runner.runner import ModelRunner
from everyflop.sampling.logprobs import SCORE_ROWS
from everyflop.support.progress import progress_bar, track

_NO_IMAGE_TOKENS = ImageTokens(*(np.zeros(shape, np.int32) for shape in (0, 0, (0, 2), 0)))


@torch.inference_mode()
def warm_up(runner: ModelRunner, graphs: bool) -> None:
    arrival_counters(runner.device)
    with progress_bar("Compiling kernels", 1), compiling_ahead():
        launch_everything(runner)
    # cuBLAS sets up a workspace for each stream on first use, which a capture must not see.
    stream = torch.cuda.Stream(runner.device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        launch_everything(runner)
        if runner.decoder.has_head:
            runner.score_known_tokens(ScoreRequest(0, np.zeros(1, np.int32), 1))
        stream.synchronize()
        torch.cuda.empty_cache()
        if graphs:
            _capture_graphs(runner)
    torch.cuda.synchronize()


def launch_everything(runner: ModelRunner) -> None:
    """Run every part of a step on padding at every size, with one layer of each kind."""
    with _one_layer_of_each_kind(runner.model):
        for bucket, rows in _sizes(runner):
            runner.inputs.send_padding(bucket, rows)
            bucket.resolve(runner.state)
            for key, part in runner.parts(bucket, rows).items():
                # A decode is a forward pass and a tail.
                if key[0] != "decode":
                    part(None)
            if runner.images and runner.images.limits.bidirectional:
                batches = bucket.batches(runner.model.views, None, runner.paths[0])
                runner.model.forward(runner.images.show(runner.model.decoder, batches, _NO_IMAGE_TOKENS))
            if runner.decoder.has_head and rows.size < bucket.size <= SCORE_ROWS:
                runner.decoder.logits(runner.model.hidden[: bucket.size])
    if runner.images:
        runner.images.warm_up(runner.capacity.adapters > 0, runner.capacity.max_length)
    runner.model.hidden.zero_()


def _sizes(runner: ModelRunner) -> list[tuple[Bucket, RowBucket]]:
    buckets, row_buckets = runner.inputs.buckets, runner.inputs.row_buckets
    return [(bucket, row_buckets[min(index, len(row_buckets) - 1)]) for index, bucket in enumerate(buckets)]


@contextmanager
def _one_layer_of_each_kind(model: PagedModel) -> Iterator[None]:
    decoder, caches, views, taps = model.decoder, model.caches, model.views, model.taps
    chosen = list({kind_of(layer): index for index, layer in enumerate(decoder.layers)}.values())
    model.decoder = replace(decoder, layers=tuple(decoder.layers[index] for index in chosen))
    model.caches, model.views = [caches[index] for index in chosen], [views[index] for index in chosen]
    model.taps = tuple(0 for _ in taps)
    try:
        yield
    finally:
        model.decoder, model.caches, model.views, model.taps = decoder, caches, views, taps


def _capture_graphs(runner: ModelRunner) -> None:
    """Largest first into one pool, so that the smaller graphs reuse its memory."""
    pool = torch.cuda.graph_pool_handle()
    sizes = [(bucket, rows) for bucket, rows in reversed(_sizes(runner)) if bucket.size <= MAX_GRAPH_TOKENS]
    parts = [pair for bucket, rows in sizes for pair in runner.parts(bucket, rows).items()]
    for key, part in track(parts, "Capturing CUDA graphs"):
        runner.graphs[key] = _capture(partial(part, None), pool)
    if runner.images and (tower := runner.images.plan_graphs(runner.capacity.max_length)):
        # A size may need a kernel that no image of the warm-up did, and none can be loaded during a capture.
        for run in tower.parts(layers=2).values():
            run()
        torch.cuda.current_stream().synchronize()
        tower.replays = {size: _capture(run, pool).replay for size, run in tower.parts().items()}


def _capture(run: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        run()
    finally:
        graph.capture_end()
    return graph
