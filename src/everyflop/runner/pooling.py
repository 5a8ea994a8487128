"""Runs one packed pass of a pooling model. On a GPU it returns at once, and the rows are read later."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyflop.models.pooling.head import PoolingHead
from everyflop.models.pooling.packed import Backbone, Packed

# Up to here a pass takes as long as its launches or its weights do, and smaller ones would need kernels of their own.
MIN_GPU_TOKENS = 128


class Launched(NamedTuple):
    host_rows: Tensor
    done: torch.cuda.Event | None

    def rows(self) -> np.ndarray:
        if self.done is not None:
            self.done.synchronize()
        return self.host_rows.numpy()


class PoolingRunner:
    def __init__(self, backbone: Backbone, head: PoolingHead, device: torch.device) -> None:
        self.backbone, self._head, self.device = backbone, head, device

    @torch.inference_mode()
    def launch(self, token_ids: np.ndarray, lengths: np.ndarray, second_starts: np.ndarray) -> Launched:
        packed = self._send(token_ids, lengths, second_starts)
        rows = self._head(self.backbone(packed), packed)[: len(lengths)]
        if self.device.type != "cuda":
            return Launched(rows, None)
        host_rows, done = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True), torch.cuda.Event()
        host_rows.copy_(rows, non_blocking=True)
        done.record()
        return Launched(host_rows, done)

    def warm_up(self, max_tokens: int, max_length: int) -> None:
        """Compiles the kernels, and shows that the largest pass fits."""
        sizes = {size * step // 4 for size in (MIN_GPU_TOKENS << power for power in range(12)) for step in (4, 5)}
        for tokens in sorted({min(size, max_tokens) for size in sizes} | {max(max_tokens, max_length)}, reverse=True):
            lengths = np.diff([*range(0, tokens, max_length), tokens])
            self.launch(np.zeros(tokens, np.int32), lengths, lengths).rows()

    def _send(self, token_ids: np.ndarray, lengths: np.ndarray, second_starts: np.ndarray) -> Packed:
        """One copy, of four rows that each start on 16 bytes."""
        on_gpu, given = self.device.type == "cuda", len(token_ids)
        tokens = max(given, MIN_GPU_TOKENS * on_gpu)
        if tokens > given:
            filler = np.ones(tokens - given, np.int32)
            lengths, second_starts = np.concatenate([lengths, filler]), np.concatenate([second_starts, filler])
        buffer = torch.zeros(4, tokens // 4 * 4 + 4, dtype=torch.int32, pin_memory=on_gpu)
        ids, positions, types, starts = buffer.numpy()
        ids[:given], starts[1 : len(lengths) + 1] = token_ids, lengths.cumsum()
        positions[:tokens] = np.arange(tokens, dtype=np.int32) - starts[: len(lengths)].repeat(lengths)
        types[:tokens] = positions[:tokens] >= second_starts.repeat(lengths)
        sent = buffer.to(self.device, non_blocking=True)
        return Packed(sent[0, :tokens], sent[1, :tokens], sent[2, :tokens], sent[3, : len(lengths) + 1])
