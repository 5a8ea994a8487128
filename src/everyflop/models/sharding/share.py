"""Divides a model among ranks: heads, widths, experts and the vocabulary within a stage, and layers among stages.

Linear layers that read the residual are cut by rows, and those that write it by columns. So each block leaves a partial
sum, and needs one all-reduce. No torch.
"""

import re
from dataclasses import dataclass, replace

from everyflop.core.errors import ModelError
from everyflop.core.ranks import Place
from everyflop.models.layer_specs import AttentionSpec, DeltaSpec, ExpertSpec, LatentSpec, LayerSpec, MambaSpec
from everyflop.models.linears import LinearSpec, delta_linears, mlp_linears, routed_linears, shared_expert_linears
from everyflop.models.quantization import weight_bytes
from everyflop.models.quantized.formats import Quantization
from everyflop.models.sharding.cuts import Cut, even_share, head_cut, vocabulary_cut, width_cut
from everyflop.models.spec import ModelSpec

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


@dataclass(frozen=True)
class Share:
    """`spec` has every layer, at this rank's sizes. The rank holds those in `layers`."""

    place: Place
    spec: ModelSpec
    layers: range
    # By module, or by tensor for one that is in no module. The first expert stands for all.
    cuts: dict[str, Cut]

    def cut(self, name: str) -> Cut | None:
        return self.cuts.get(_EXPERT_NUMBER.sub("0", name))


def share_of(spec: ModelSpec, place: Place, expert_parallel: bool = False) -> Share:
    _check_heads(spec, place.tensor_size)
    layers = _stage_layers(spec, place)
    elsewhere = [f"model.layers.{index}." for index in range(len(spec.layers)) if index not in layers]
    elsewhere += ["model.embed_tokens.", "model.embed_positions."] * (not place.is_first_stage) + ["lm_head."] * (
        not place.is_last_stage
    )
    spec = replace(spec, unused_tensors=(*spec.unused_tensors, *elsewhere))
    if place.tensor_size == 1:
        return Share(place, spec, layers, {})
    divider = _Divider(spec, place.tensor_rank, place.tensor_size, expert_parallel)
    divided = tuple(divider.layer(layer, f"model.layers.{index}") for index, layer in enumerate(spec.layers))
    vocabulary = vocabulary_cut(spec.vocab_size, place.tensor_rank, place.tensor_size)
    cuts = divider.cuts | dict.fromkeys(("model.embed_tokens", "lm_head"), vocabulary)
    return Share(place, replace(spec, layers=divided), layers, cuts)


def held_spec(share: Share) -> ModelSpec:
    """Only the layers and the experts that the rank holds. It is for counting."""

    def as_held(layer: LayerSpec) -> LayerSpec:
        experts = layer.experts
        return replace(layer, experts=replace(experts, count=len(experts.held))) if experts and experts.held else layer

    return replace(share.spec, layers=tuple(as_held(share.spec.layers[index]) for index in share.layers))


def share_weight_bytes(share: Share, quantization: Quantization | None, element_bytes: int) -> int:
    """An estimate from below, to refuse early what cannot fit."""
    spec, place, vocabulary = held_spec(share), share.place, share.cut("lm_head")
    tables = min(place.is_first_stage + place.is_last_stage, 1 if spec.tied_head else 2)
    table_bytes = (vocabulary.size if vocabulary else spec.vocab_size) * spec.hidden_size * element_bytes
    return tables * table_bytes + weight_bytes(replace(spec, vocab_size=0), quantization, element_bytes)


def _check_heads(spec: ModelSpec, size: int) -> None:
    def divides(size: int, heads: int, shared: int) -> bool:
        return heads % size == 0 and (shared % size == 0 or size % shared == 0)

    counts = sorted({pair for layer in spec.layers if (pair := layer.mixer.head_counts)})
    for heads, shared in counts:
        if not divides(size, heads, shared):
            sizes = [str(each) for each in range(1, heads + 1) if all(divides(each, *pair) for pair in counts)]
            raise ModelError(
                f"A tensor parallel size of {size} does not divide the model's {heads} heads"
                f"{f' and {shared} key heads' if shared > 1 else ''}. These sizes do: {', '.join(sizes)}. "
                "--pipeline-parallel-size need not divide anything."
            )


def _stage_layers(spec: ModelSpec, place: Place) -> range:
    count = len(spec.layers)
    if place.stages > count:
        raise ModelError(f"A pipeline parallel size of {place.stages} is more than the model's {count} layers.")
    if place.stages > 1 and spec.layer_input_size:
        raise ModelError("Per-layer embeddings are not supported in a pipeline. Use --tensor-parallel-size.")
    # The last stage also runs the head, so it never gets a spare layer.
    stages = [even_share(count, stage, place.stages) for stage in range(place.stages)]
    for held in stages:
        for index in held:
            if (source := spec.layers[index].mixer.cache_source) is not None and source not in held:
                raise ModelError(
                    f"Layer {index} shares the KV cache of layer {source}, and {place.stages} pipeline stages would "
                    "put them on different ranks. Use --tensor-parallel-size."
                )
    return stages[place.stage]


class _Divider:
    """Each method returns its part's spec for this rank, and notes the cuts that give it."""

    def __init__(self, spec: ModelSpec, rank: int, size: int, expert_parallel: bool) -> None:
        self.cuts: dict[str, Cut] = {}
        self._spec, self._rank, self._size, self._expert_parallel = spec, rank, size, expert_parallel

    def layer(self, layer: LayerSpec, name: str) -> LayerSpec:
        spec, mixer, mlp = self._spec, layer.mixer, layer.mlp
        if isinstance(mixer, AttentionSpec):
            mixer = self._attention(mixer, f"{name}.{mixer.names.block}")
        elif isinstance(mixer, LatentSpec):
            mixer = self._latent(mixer, f"{name}.self_attn")
        elif isinstance(mixer, DeltaSpec):
            mixer = self._delta(mixer, f"{name}.linear_attn")
        elif isinstance(mixer, MambaSpec):
            mixer = self._mamba(mixer, f"{name}.mixer")
        if mlp:
            mlp = replace(mlp, width=self._mlp(*mlp_linears(mlp, spec.hidden_size, name)))
        return LayerSpec(mixer, mlp, layer.experts and self._experts(layer.experts, name))

    def _heads(self, count: int) -> Cut:
        return head_cut(count, self._rank, self._size)

    def _note(self, parent: str, **cuts: Cut) -> None:
        self.cuts |= {f"{parent}.{name}": cut for name, cut in cuts.items()}

    def _attention(self, spec: AttentionSpec, name: str) -> AttentionSpec:
        heads, kv_heads = self._heads(spec.heads), self._heads(spec.kv_heads)
        queries, keys = heads.times(spec.head_dim * (2 if spec.gated else 1)), kv_heads.times(spec.head_dim)
        self._note(name, q_proj=queries, k_proj=keys, v_proj=keys, sinks=heads)
        self._note(name, **{spec.names.output: heads.times(spec.head_dim).across()})
        if spec.names.joined:
            self._note(name, **{spec.names.joined: queries.then(keys).then(keys)})
        return replace(spec, heads=heads.size, kv_heads=kv_heads.size)

    def _latent(self, spec: LatentSpec, name: str) -> LatentSpec:
        """All heads read the one latent vector, so every rank computes and caches it."""
        heads = self._heads(spec.heads)
        queries, expanded = heads.times(spec.plain_dim + spec.rope.dims), heads.times(spec.plain_dim + spec.value_dim)
        self._note(
            name, q_proj=queries, q_b_proj=queries, kv_b_proj=expanded, o_proj=heads.times(spec.value_dim).across()
        )
        return replace(spec, heads=heads.size)

    def _delta(self, spec: DeltaSpec, name: str) -> DeltaSpec:
        heads, key_heads = self._heads(spec.value_heads), self._heads(spec.key_heads)
        keys, values = key_heads.times(spec.key_dim), heads.times(spec.value_dim)
        channels = keys.then(keys).then(values)
        self._note(name, in_proj_qkv=channels, conv1d=channels, in_proj_z=values, out_proj=values.across())
        self._note(name, in_proj_a=heads, in_proj_b=heads, A_log=heads, dt_bias=heads)
        if spec.stored_by_head and self._size > spec.key_heads:
            raise ModelError(f"{name} is stored by key head, and {self._size} ranks cannot share {spec.key_heads}.")
        inputs = delta_linears(spec, 0, name.rpartition(".")[0])[0]
        for (module, _), sizes in zip(inputs.parts, inputs.pieces, strict=False):
            self.cuts[module] = key_heads.times(sum(sizes))
        return replace(spec, key_heads=key_heads.size, value_heads=heads.size)

    def _mamba(self, spec: MambaSpec, name: str) -> MambaSpec:
        heads, groups = self._heads(spec.heads), self._heads(spec.groups)
        values, shared = heads.times(spec.head_dim), groups.times(spec.state_dim)
        channels = values.then(shared).then(shared)
        self._note(name, in_proj=values.then(channels).then(heads), conv1d=channels, norm=values)
        self._note(name, A_log=heads, dt_bias=heads, D=heads, out_proj=values.across())
        return replace(spec, heads=heads.size, groups=groups.size)

    def _mlp(self, gate_up: LinearSpec, down: LinearSpec) -> int:
        if down.columns < self._size:
            raise ModelError(f"{down.name} is {down.columns} wide, too narrow for {self._size} ranks.")
        cut = width_cut(down.columns, self._rank, self._size)
        self.cuts |= {module: cut if rows == down.columns else cut.then(cut) for module, rows in gate_up.parts}
        self.cuts[down.name] = cut.across()
        return cut.size

    def _experts(self, spec: ExpertSpec, layer: str) -> ExpertSpec:
        hidden = self._spec.hidden_size
        if spec.shared_width:
            spec = replace(spec, shared_width=self._mlp(*shared_expert_linears(spec, hidden, layer)))
        if not self._expert_parallel:
            return replace(spec, width=self._mlp(*routed_linears(spec, hidden, layer)), whole_width=spec.width)
        if spec.count < self._size:
            raise ModelError(f"{self._size} ranks cannot share {spec.count} experts. Drop --enable-expert-parallel.")
        return replace(spec, held=even_share(spec.count, self._rank, self._size))
