"""What a drafter learns from: the model's inner states and next-token distributions, as the engine computes them."""

from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyflop.core.request import Request
from everyflop.core.sampling import SamplingParams
from everyflop.engine.engine import Engine
from everyflop.hardware.transfer import upload
from everyflop.training.answers import Answer

LOGIT_ROWS = 1024
# Attention kernels want a mask's rows aligned.
LENGTH_MULTIPLE = 16


class Lesson(NamedTuple):
    """Padded [sequences, length]. For each round: the flat `rows` that draft, and theirs of `probabilities`."""

    features: Tensor
    embeddings: Tensor
    probabilities: Tensor
    rows: list[Tensor]
    targets: list[Tensor]


class Teacher:
    """The engine must be eager, have no prefix cache, and fit a whole batch in a step."""

    def __init__(self, engine: Engine, taps: tuple[int, ...], draft_tokens: Tensor) -> None:
        self._engine, self._model, self._ids = engine, engine.runner.model, count()
        self.device, self.decoder = self._model.device, self._model.decoder.with_whole_embedding()
        self._draft_tokens = draft_tokens.to(self.device)
        self._model.tap(taps)

    @torch.no_grad()
    def head_rows(self) -> Tensor:
        """Its output layer for the draft vocabulary, in whatever format that is stored."""
        units = torch.eye(self.decoder.spec.hidden_size, dtype=self._model.hidden.dtype, device=self.device)
        columns = [
            self.decoder.head(part, None, torch.float32)[:, self._draft_tokens] for part in units.split(LOGIT_ROWS)
        ]
        return torch.cat(columns).T

    @torch.no_grad()
    def lesson(self, batch: list[Answer], depth: int) -> Lesson:
        self._run(batch)
        lengths, prompts = np.array([[answer.length, len(answer.prompt)] for answer in batch]).T[:, :, None]
        length = -(-int(lengths.max()) // LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        places = np.arange(length + depth)
        packed = lengths.cumsum(0) - lengths + np.minimum(places, lengths - 1)
        # Nothing follows an answer's last token, so nothing is drafted from it.
        taught = (prompts <= places) & (places < lengths - 1)
        numbers = taught.cumsum().reshape(taught.shape) - 1
        drafting = [taught[:, 1 : 1 + length] & taught[:, 1 + step : 1 + step + length] for step in range(depth)]
        targets = [numbers[:, 1 + step : 1 + step + length][mask] for step, mask in enumerate(drafting)]
        tokens = np.concatenate([answer.prompt + answer.tokens for answer in batch])
        arrays = (
            packed[:, :length].ravel(),
            tokens[packed].ravel(),
            packed[taught],
            *map(np.flatnonzero, drafting),
            *targets,
        )
        padded, padded_tokens, sources, *indices = upload(self.device, *(array.astype(np.int32) for array in arrays))
        chances = [
            self.decoder.logits(part)[:, self._draft_tokens].softmax(1).to(part.dtype)
            for part in self._model.hidden[sources].split(LOGIT_ROWS)
        ]
        return Lesson(
            self._model.features[padded].unflatten(0, (len(batch), -1)),
            self.decoder.embedding[padded_tokens].unflatten(0, (len(batch), -1)),
            torch.cat(chances),
            indices[:depth],
            indices[depth:],
        )

    def _run(self, batch: list[Answer]) -> None:
        engine, params = self._engine, SamplingParams(temperature=0, max_tokens=1)
        for answer in batch:
            engine.add(Request(next(self._ids), answer.prompt + answer.tokens, params))
        finished = engine.step().finished
        assert len(finished) == len(batch), "The states are read from one step."
