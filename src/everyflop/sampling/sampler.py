"""The device's share of sampling: it owns each request's words, and turns rows of logits into tokens."""

import numpy as np
import torch
from torch import Tensor

from everyflop.core import device_state as words
from everyflop.core.step import Ints
from everyflop.hardware.transfer import upload
from everyflop.kernels.sampling.draw import draw
from everyflop.kernels.sampling.logit_edits import edit_logits
from everyflop.kernels.sampling.request_state import RequestState, Rows
from everyflop.kernels.sampling.watermark import Secret, watermark_keys
from everyflop.sampling.processed import ProcessedLogits


class Sampler:
    def __init__(
        self,
        state: RequestState,
        vocab_size: int,
        logit_rows: int,
        watermark_key: str | None,
        logprobs_mode: str = "raw_logprobs",
    ) -> None:
        self.processed = ProcessedLogits(len(state.words)) if logprobs_mode.startswith("processed") else None
        self.normalizes = logprobs_mode.endswith("logprobs")
        self.state, device = state, state.words.device
        self._secret = Secret.of(watermark_key, device) if watermark_key else None
        self._masks = state.words.new_zeros(logit_rows, -(-vocab_size // 32))
        self._staged_masks = torch.empty_like(self._masks, device="cpu", pin_memory=device.type == "cuda")
        self._drafts = torch.zeros(logit_rows, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._drafts_sent = torch.cuda.Event() if device.type == "cuda" else None

    def admit(self, state_writes: Ints) -> None:
        if self.processed:
            self.processed.admit(state_writes)
        request_indices, columns, values = upload(self.state.words.device, *state_writes)
        self.state.words.view(-1)[request_indices.long() * self.state.layout.width + columns] = values

    def mask_buffer(self, count: int) -> np.ndarray:
        """To fill before `send_masks`. The step before has been read by then, so no copy is still reading it."""
        return self._staged_masks.numpy()[:count]

    def send_drafts(self, rows: Rows) -> None:
        """Start copying the token before each row to the host, where its mask depends on it."""
        state, requests = self.state, rows.requests.clamp(min=0)
        positions = state.words[requests, words.LENGTH] + rows.offsets - 1
        drafts = state.words[requests, words.RING + positions % state.layout.ring]
        self._drafts[: len(drafts)].copy_(drafts, non_blocking=True)
        if self._drafts_sent is not None:
            self._drafts_sent.record()

    def read_drafts(self) -> Ints:
        if self._drafts_sent is not None:
            self._drafts_sent.synchronize()
        return self._drafts.numpy()

    def send_masks(self, count: int) -> None:
        self._masks[:count].copy_(self._staged_masks[:count], non_blocking=True)

    def draw(self, logits: Tensor, rows: Rows) -> Tensor:
        """It changes `logits`, and no state, so a drafter can draw with the very noise that the model will."""
        marks = watermark_keys(self.state, rows, self._secret) if self._secret else None
        edit_logits(logits, self.state, rows)
        return draw(logits, self.state, rows, self._masks, marks)
