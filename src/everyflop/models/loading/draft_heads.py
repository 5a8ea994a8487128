"""Builds a learned drafter from its spec and checkpoint."""

from dataclasses import replace

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.kernels.elementwise.norm import Norm
from everyflop.layers.attention import Attention
from everyflop.layers.layer import Layer
from everyflop.layers.linear import Linear
from everyflop.layers.weights import Weight
from everyflop.models.decoder import Decoder
from everyflop.models.draft_heads import Assistant, DFlash, DraftHead, Eagle3, PredictionHead
from everyflop.models.draft_specs import HEAD_AS_LAYER_FAMILIES, DraftSpec
from everyflop.models.linears import LinearSpec
from everyflop.models.loading.checkpoint import Checkpoint, DummyCheckpoint
from everyflop.models.loading.loader import Loader

# Training's, or the same as the target's.
_UNUSED = ("t2d", "d2t", "verifier_", "rotary_emb.")


def load_draft_head(spec: DraftSpec, checkpoint: Checkpoint, target: Decoder, max_length: int) -> DraftHead:
    """`target` must have its whole embedding and head. A drafter that stores none uses those."""
    loader = _HeadLoader(spec, checkpoint, target, max_length)
    build = {
        "eagle3": loader.eagle3,
        "mtp": loader.prediction_head,
        "assistant": loader.assistant,
        "dflash": loader.dflash,
    }
    head = build[spec.kind]()
    if spec.kind != "mtp" and (unread := [name for name in checkpoint.unread() if not name.startswith(_UNUSED)]):
        raise ModelError(f"The drafter's checkpoint holds {unread[0]}, which its config.json has no place for.")
    return head


class _HeadLoader(Loader):
    def __init__(self, spec: DraftSpec, checkpoint: Checkpoint, target: Decoder, max_length: int) -> None:
        super().__init__(spec.model, checkpoint, target.embedding.dtype, max_length)
        self._draft, self._target = spec, target
        self._hidden, self._target_hidden = spec.model.hidden_size, target.spec.hidden_size
        self._takes_pairs = ""

    def weight(self, linear_spec: LinearSpec) -> Weight:
        doubled = linear_spec.name == f"{self._takes_pairs}.self_attn.q_proj"
        return super().weight(linear_spec._replace(columns=2 * self._hidden) if doubled else linear_spec)

    def eagle3(self) -> Eagle3:
        spec, features = self._draft, len(self._draft.taps) * self._target_hidden
        first = self._takes_pairs = "midlayer" if "midlayer.hidden_norm.weight" in self.checkpoint else "layers.0"
        layers = [
            self.named_layer(index, f"layers.{index}" if index else first) for index in range(len(self.spec.layers))
        ]
        attention = layers[0].mixer
        assert isinstance(attention, Attention) and isinstance(attention.norm, Norm)
        layers[0] = replace(layers[0], mixer=replace(attention, norm=None))
        streams = range(len(spec.taps) * spec.fc_norm)
        return Eagle3(
            spec=spec,
            decoder=self._decoder(layers, "norm", "embed_tokens", "lm_head"),
            draft_ids=self._draft_ids(),
            fc=self._plain("fc", self._hidden, features),
            pair_norms=(attention.norm, self.norm(f"{first}.hidden_norm")),
            input_norm=self.norm("input_norm", features) if spec.norm_before_fc else None,
            stream_norms=tuple(self.norm(f"fc_norm.{index}", self._target_hidden) for index in streams),
        )

    def prediction_head(self) -> PredictionHead:
        is_deepseek, own = self.spec.family in HEAD_AS_LAYER_FAMILIES, f"model.layers.{len(self._target.spec.layers)}"
        if is_deepseek:
            layer, names = own, [f"{own}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        else:
            layer, names = "mtp.layers.0", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        return PredictionHead(
            spec=self._draft,
            decoder=self._decoder([self.named_layer(0, layer)], names[3], "", f"{own}.shared_head.head"),
            target_norm=self._target.final_norm,
            pair_norms=(self.norm(names[0]), self.norm(names[1])),
            projection=self._plain(names[2], self._hidden, 2 * self._hidden),
            blank_start=is_deepseek,
        )

    def assistant(self) -> Assistant:
        spec, layers = self._draft, [self.layer(index) for index in range(len(self.spec.layers))]
        for index, layer in enumerate(layers):
            # Its newest key is the one before the target's, whose window has already moved on.
            if isinstance(layer.mixer, Attention) and layer.mixer.window:
                window = min(layer.mixer.window, self._target.spec.layers[spec.borrowed[index]].mixer.window or 0)
                layers[index] = replace(layer, mixer=replace(layer.mixer, window=max(window - 1, 1)))
        decoder = self._decoder(layers, "model.norm", "", "")
        return Assistant(
            spec=spec,
            decoder=replace(decoder, head=self.head(self.embedding()), embedding_scale=self._target.embedding_scale),
            target_norm=self._target.final_norm,
            pre_projection=self._plain("pre_projection", self._hidden, 2 * self._target_hidden),
            post_projection=self._plain("post_projection", self._target_hidden, self._hidden),
            centroids=self._plain("masked_embedding.centroids", spec.clusters, self._hidden) if spec.clusters else None,
            cluster_of=self._cluster_of() if spec.clusters else None,
        )

    def dflash(self) -> DFlash:
        layers = [self.named_layer(index, f"layers.{index}") for index in range(len(self.spec.layers))]
        return DFlash(
            spec=self._draft,
            decoder=self._decoder(layers, "norm", "embed_tokens", "lm_head"),
            draft_ids=self._draft_ids(),
            fc=self._plain("fc", self._hidden, len(self._draft.taps) * self._target_hidden),
            context_norm=self.norm("hidden_norm"),
        )

    def _decoder(self, layers: list[Layer], norm: str, embedding: str, head: str) -> Decoder:
        """It takes the target's embedding and head unless the checkpoint has them under these names."""
        target, vocabulary = self._target, self._draft.draft_vocab_size
        is_narrow = self._hidden != self._target_hidden and not self._draft.borrowed
        table, own_head = target.embedding, target.head
        if is_narrow or f"{embedding}.weight" in self.checkpoint:
            stored = self.tensor(f"{embedding}.weight", self.spec.vocab_size, self._hidden)
            table = table if stored.shape == table.shape and torch.equal(stored, table) else stored
        if is_narrow or vocabulary != self.spec.vocab_size or f"{head}.weight" in self.checkpoint:
            own_head = self._plain(head, vocabulary, self._hidden)
        return Decoder(self._draft.paged or self.spec, table, tuple(layers), self.norm(norm), own_head)

    def _plain(self, name: str, rows: int, columns: int) -> Linear:
        return self.linear(LinearSpec(((name, rows),), columns))

    def _permuted(self, name: str, count: int, offsets: bool) -> Tensor:
        """Distinct ids of the target's tokens. With `offsets`, each is stored less its own place."""
        places = torch.arange(count, device=self.checkpoint.device)
        if isinstance(self.checkpoint, DummyCheckpoint):
            return places
        stored = self.checkpoint.stored(name).long()
        ids = stored + places * offsets if stored.shape == places.shape else None
        if ids is None or ids.min() < 0 or ids.max() >= self.spec.vocab_size or len(ids.unique()) < count:
            raise ModelError(f"The drafter's {name} must give {count:,} distinct tokens of the model's vocabulary.")
        return ids

    def _draft_ids(self) -> Tensor | None:
        count = self._draft.draft_vocab_size
        if count == self.spec.vocab_size:
            return None
        ids = self._permuted("d2t", count, offsets=True)
        places = ids.new_full((self.spec.vocab_size,), count)
        return places.scatter_(0, ids, torch.arange(count, device=ids.device))

    def _cluster_of(self) -> Tensor:
        ordering = self._permuted("masked_embedding.token_ordering", self.spec.vocab_size, offsets=False)
        return ordering.argsort() // (self.spec.vocab_size // self._draft.clusters)
