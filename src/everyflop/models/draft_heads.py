"""Learned drafters: small networks that guess the next tokens from the target's hidden states.

A chain pairs the hidden state at one position with the token at the next, and feeds its own output back for the draft
after. A block drafter guesses all its drafts in one pass, from keys and values that the target's states give it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from everyflop.kernels.elementwise.copy_rows import copy_rows
from everyflop.kernels.elementwise.layer_norm import AnyNorm, normalize
from everyflop.kernels.elementwise.norm import Norm
from everyflop.layers.attention import Attention
from everyflop.layers.batch import Batch
from everyflop.layers.latent import Latent
from everyflop.layers.layer import Layer
from everyflop.layers.linear import Linear
from everyflop.models.decoder import Decoder
from everyflop.models.draft_specs import DraftSpec


class ChainHead(Protocol):
    """A row's `state` is the target's, after `read`, or what the pass before gave back."""

    @property
    def state_width(self) -> int: ...

    def read(self, features: Tensor, hidden: Tensor) -> Tensor:
        """From the target's tapped and last hidden states."""

    def store(self, tokens: Tensor, states: Tensor, batches: Sequence[Batch], caches: Sequence[Any]) -> None:
        """Only as much as fills the KV cache."""

    def forward(
        self, tokens: Tensor, states: Tensor, picked: Tensor, batches: Sequence[Batch], caches: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        """Logits over the target's vocabulary, and the next states. Row i has the state `states[picked[i]]`."""


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """`decoder` holds its layers, norm and head, and the embedding that it takes tokens from.

    With a smaller vocabulary, `draft_ids` has each of the target's tokens' place in it, or the place after its end.
    """

    spec: DraftSpec
    decoder: Decoder
    draft_ids: Tensor | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.decoder.head(hidden, self.decoder.final_norm, torch.float32)
        if self.spec.logit_scale != 1:
            logits *= self.spec.logit_scale
        if (cap := self.spec.model.logit_cap) is not None:
            logits.div_(cap).tanh_().mul_(cap)
        if self.draft_ids is None:
            return logits
        return torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).index_select(1, self.draft_ids)

    def _joined(self, tokens: Tensor, states: Tensor, picked: Tensor | None, norms: tuple[Norm, Norm] | None) -> Tensor:
        """Each token's embedding, then its state."""
        embedding, scale = self.decoder.embedding, self.decoder.embedding_scale
        joined, width = states.new_empty(len(tokens), embedding.shape[1] + states.shape[1]), embedding.shape[1]
        copy_rows(joined[:, :width], embedding, tokens, norm=norms and norms[0], scale=scale, is_barrier=True)
        copy_rows(joined[:, width:], states, picked, norm=norms and norms[1])
        return joined


def _attention(layer: Layer) -> Attention | Latent:
    assert isinstance(layer.mixer, Attention | Latent)
    return layer.mixer


def _run(layers: Sequence[Layer], residual: Tensor, batches: Sequence[Batch], caches: Sequence[Any]) -> Tensor:
    for layer, batch, cache in zip(layers, batches, caches, strict=False):
        layer.forward(residual, batch, cache)
    return residual


@dataclass(frozen=True, kw_only=True)
class Eagle3(DraftHead):
    """Its first layer's attention takes the embedding and the state side by side."""

    fc: Linear
    pair_norms: tuple[Norm, Norm]
    input_norm: Norm | None
    stream_norms: tuple[Norm, ...]

    @property
    def state_width(self) -> int:
        return self.spec.model.hidden_size

    def read(self, features: Tensor, hidden: Tensor) -> Tensor:
        for stream, norm in zip(features.split(hidden.shape[1], 1), self.stream_norms, strict=False):
            copy_rows(stream, stream, norm=norm)
        return self.fc(features, self.input_norm)

    def store(self, tokens: Tensor, states: Tensor, batches: Sequence[Batch], caches: Sequence[Any]) -> None:
        joined, (*others, last) = self._joined(tokens, states, None, self.pair_norms), self.decoder.layers
        x = self._through(others, joined, states, None, batches, caches) if others else joined
        _attention(last).append(x, batches[-1], caches[-1])

    def forward(
        self, tokens: Tensor, states: Tensor, picked: Tensor, batches: Sequence[Batch], caches: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        joined = self._joined(tokens, states, picked, self.pair_norms)
        out = self._through(self.decoder.layers, joined, states, picked, batches, caches)
        return self.logits(out), normalize(out, self.decoder.final_norm) if self.spec.norm_output else out

    def _through(
        self,
        layers: Sequence[Layer],
        joined: Tensor,
        states: Tensor,
        picked: Tensor | None,
        batches: Sequence[Batch],
        caches: Sequence[Any],
    ) -> Tensor:
        residual = joined.new_empty(len(joined), self.state_width)
        copy_rows(residual, states, picked, norm=self.pair_norms[1] if self.spec.norm_before_residual else None)
        layers[0].mixer.write(joined, residual, True, batches[0], caches[0])
        layers[0].feeds[0].write(residual, residual, True, batches[0])
        return _run(layers[1:], residual, batches[1:], caches[1:])


@dataclass(frozen=True, kw_only=True)
class PredictionHead(DraftHead):
    """Multi-token prediction: a projection of the pair, then a layer like the target's."""

    target_norm: AnyNorm
    pair_norms: tuple[Norm, Norm]
    projection: Linear
    # DeepSeek's has no token at the first position.
    blank_start: bool

    @property
    def state_width(self) -> int:
        return self.spec.model.hidden_size

    def read(self, features: Tensor, hidden: Tensor) -> Tensor:
        return normalize(hidden, self.target_norm)

    def store(self, tokens: Tensor, states: Tensor, batches: Sequence[Batch], caches: Sequence[Any]) -> None:
        _attention(self.decoder.layers[0]).append(
            self._projected(tokens, states, None, batches[0]), batches[0], caches[0]
        )

    def forward(
        self, tokens: Tensor, states: Tensor, picked: Tensor, batches: Sequence[Batch], caches: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        out = _run(self.decoder.layers, self._projected(tokens, states, picked, batches[0]), batches, caches)
        return self.logits(out), normalize(out, self.decoder.final_norm)

    def _projected(self, tokens: Tensor, states: Tensor, picked: Tensor | None, batch: Batch) -> Tensor:
        tokens = torch.where(batch.rotation_rows == 0, -1, tokens) if self.blank_start else tokens
        return self.projection(self._joined(tokens, states, picked, self.pair_norms))


@dataclass(frozen=True, kw_only=True)
class Assistant(DraftHead):
    """Gemma 4's. It has no cache of its own. `cluster_of` has each token's cluster, of which only the best count."""

    target_norm: AnyNorm
    pre_projection: Linear
    post_projection: Linear
    centroids: Linear | None
    cluster_of: Tensor | None

    @property
    def state_width(self) -> int:
        return self.post_projection.weight.rows

    def read(self, features: Tensor, hidden: Tensor) -> Tensor:
        return normalize(hidden, self.target_norm)

    def store(self, tokens: Tensor, states: Tensor, batches: Sequence[Batch], caches: Sequence[Any]) -> None:
        pass

    def forward(
        self, tokens: Tensor, states: Tensor, picked: Tensor, batches: Sequence[Batch], caches: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        out = _run(
            self.decoder.layers, self.pre_projection(self._joined(tokens, states, picked, None)), batches, caches
        )
        logits, norm = self.logits(out), self.decoder.final_norm
        if self.centroids is not None and self.cluster_of is not None:
            scores = self.centroids(out, norm, torch.float32)
            dropped = scores < scores.topk(self.spec.kept_clusters).values[:, -1:]
            logits.masked_fill_(dropped.index_select(1, self.cluster_of), -torch.inf)
        return logits, self.post_projection(out, norm)


@dataclass(frozen=True, kw_only=True)
class DFlash(DraftHead):
    fc: Linear
    context_norm: Norm

    def store(self, features: Tensor, batches: Sequence[Batch], caches: Sequence[Any]) -> None:
        """Every layer takes its keys and values from the same context."""
        context = self.fc(features)
        for layer, batch, cache in zip(self.decoder.layers, batches, caches, strict=True):
            replace(_attention(layer), norm=self.context_norm).append(context, batch, cache)

    def forward(self, tokens: Tensor, batches: Sequence[Batch], caches: Sequence[Any]) -> Tensor:
        """The block's own keys and values go where the target's states for those positions will overwrite them."""
        residual = self.decoder.embedding.new_empty(len(tokens), self.spec.model.hidden_size)
        copy_rows(residual, self.decoder.embedding, tokens, scale=self.spec.input_scale, is_barrier=True)
        return self.logits(_run(self.decoder.layers, residual, batches, caches))
