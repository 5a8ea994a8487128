"""Builds a layer's MLP or block of experts from a checkpoint, in any weight format."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.kernels.elementwise.layer_norm import AnyNorm
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.moe.expert_weights import RUN, ExpertWeights, pack_codes
from everyflop.kernels.moe.gating import Gating
from everyflop.kernels.moe.routing import Routing, Rule
from everyflop.layers.mlp import GatedMlp, UngatedMlp
from everyflop.layers.moe import ExpertLinear, Experts
from everyflop.layers.moe_variants import InputWeighedExperts, UngatedExperts
from everyflop.models.layer_specs import ExpertSpec, MlpSpec
from everyflop.models.linears import (
    LinearSpec,
    expert_latent_linears,
    mlp_linears,
    routed_linears,
    router_linears,
    shared_expert,
)
from everyflop.models.loading.checkpoint import DummyCheckpoint
from everyflop.models.loading.modules import ModuleLoader
from everyflop.models.loading.quantized.blocks import pack_experts
from everyflop.models.loading.quantized.matrix import Matrix, form_of, join, same_order, scale_values
from everyflop.models.loading.stacked_checkpoint import StackedCheckpoint, has_stacks

# Experts are repacked together up to this many weights: few launches, and little memory beside the model.
BATCH_WEIGHTS = 1 << 26
# Rounding is slow, so a quantised dummy layer repeats this many experts. Each copy has memory of its own.
DISTINCT_DUMMIES = 8


def load_mlp(loader: ModuleLoader, layer_name: str, spec: MlpSpec, norm: AnyNorm) -> GatedMlp | UngatedMlp:
    up, down = map(loader.linear, mlp_linears(spec, loader.spec.hidden_size, layer_name))
    return GatedMlp(norm, up, down) if spec.gate else UngatedMlp(norm, up, down, spec.activation)


def load_experts(loader: ModuleLoader, layer_name: str, spec: ExpertSpec, norm: Norm) -> Experts:
    hidden, held = loader.spec.hidden_size, spec.held or range(spec.count)
    router, *shared_gate = router_linears(spec, hidden, layer_name)
    usual_name = router.name
    if spec.naming == "mixtral" and f"{layer_name}.mlp.gate.weight" in loader.checkpoint:
        router = router._replace(parts=((f"{layer_name}.mlp.gate", spec.count),))
    router_norm = expert_scale = correction = None
    if spec.naming == "gemma":
        scale = loader.checkpoint.tensor(f"{layer_name}.router.scale", (hidden,), torch.float32)
        router_norm = Norm(scale * hidden**-0.5, norm.eps)
        expert_scale = loader.checkpoint.tensor(f"{layer_name}.router.per_expert_scale", (spec.count,), torch.float32)
    if (name := f"{router.name}.e_score_correction_bias") in loader.checkpoint:
        correction = loader.checkpoint.tensor(name, (spec.count,), torch.float32)
    sigmoid = spec.scoring == "sigmoid"
    rule = Rule(spec.active, sigmoid, spec.renormalize, spec.scale, spec.groups, spec.kept_groups, spec.group_best)
    shared = load_mlp(loader, layer_name, shared_expert(spec), norm) if spec.shared_width else None
    build: Callable[..., Experts] = InputWeighedExperts if spec.weighs_inputs else Experts
    if not spec.gate:
        latent = tuple(map(loader.linear, expert_latent_linears(spec, hidden, layer_name)))
        build = partial(UngatedExperts, activation=spec.activation, latent=latent)
    return build(
        norm,
        replace(loader.unrounded(router), name=usual_name),
        Routing(rule, held, correction, expert_scale),
        *_routed(loader, layer_name, spec, held),
        router_norm=router_norm,
        shared=shared,
        shared_gate=loader.unrounded(shared_gate[0]) if shared_gate else None,
        repeatable=loader.options.repeatable,
        name=layer_name,
    )


def _routed(loader: ModuleLoader, layer_name: str, spec: ExpertSpec, held: range) -> tuple[ExpertLinear, ExpertLinear]:
    members = [routed_linears(spec, loader.spec.hidden_size, layer_name, expert) for expert in held]
    parent, sources = members[0][0].name.rsplit(".", 2)[0], {}
    if len(held) < spec.count:
        others = tuple(f"{parent}.{expert}." for expert in range(spec.count) if expert not in held)
        for name in loader.checkpoint.unread():
            if name.startswith(parent) and name.startswith(others):
                loader.checkpoint.view(name)
    for place in (parent, f"{layer_name}.mlp.experts"):
        if has_stacks(loader.checkpoint, place):
            loader = copy(loader)
            loader.checkpoint = stacked = StackedCheckpoint(loader.checkpoint, place, spec)
            sources = stacked.sources
            break
    gate_ups, downs = zip(*members, strict=True)
    try:
        gating = Gating(spec.gate, spec.limit, spec.steepness) if spec.gate else None
        return _expert_linear(loader, gate_ups, gating), _expert_linear(loader, downs, None)
    except ModelError as error:
        if source := sources.get(str(error).split()[0]):
            raise ModelError(f"{error} It is a part of {source}.") from error
        raise


def _expert_linear(loader: ModuleLoader, linear_specs: Sequence[LinearSpec], gating: Gating | None) -> ExpertLinear:
    repeats = isinstance(loader.checkpoint, DummyCheckpoint) and loader.rounded_to is not None
    read = linear_specs[:DISTINCT_DUMMIES] if repeats else linear_specs
    batches, orders = [], []
    for batch in _batches(loader, read):
        batches.append(_block_experts(batch) if batch[0][0].block_type else experts_of([runs[0] for runs in batch]))
        orders += [runs[0].column_order for runs in batch]
    biases = [bias for linear_spec in read if (bias := loader.bias(linear_spec)) is not None]
    batches[0] = batches[0]._replace(bias=torch.stack(biases) if biases else None, repeatable=loader.options.repeatable)

    def joined(parts: Sequence[Tensor | None]) -> Tensor | None:
        if not (present := [part for part in parts if part is not None]):
            return None
        whole = torch.cat(present)
        return torch.cat([whole] * -(-len(linear_specs) // len(read)))[: len(linear_specs)] if repeats else whole

    values, *rest = map(joined, zip(*(matrices[:5] for matrices in batches), strict=True))
    assert values is not None
    scale, zeros, row_scale, bias = rest
    matrices = batches[0]._replace(values=values, scale=scale, zeros=zeros, row_scale=row_scale, bias=bias)
    banks = _banks(loader, matrices, len(linear_specs[0].parts))
    if all(order is None for order in orders):
        return ExpertLinear(matrices, gating, None, banks)
    plain = torch.arange(matrices.shape[2], dtype=torch.int32, device=values.device)
    return ExpertLinear(matrices, gating, torch.stack([plain if order is None else order for order in orders]), banks)


def _banks(loader: ModuleLoader, matrices: ExpertWeights, parts: int) -> tuple[ExpertWeights, ExpertWeights] | None:
    """Gate and up may each use the whole rank."""
    if not loader.options.max_loras:
        return None
    experts, n, k = matrices.shape
    count, rank = loader.options.max_loras * experts, parts * loader.options.bank_rank
    bank = partial(ExpertWeights, repeatable=matrices.repeatable)
    return bank(loader.bank_zeros(count, rank, k)), bank(loader.bank_zeros(count, n, rank))


def _batches(loader: ModuleLoader, linear_specs: Sequence[LinearSpec]) -> Iterator[list[list[Matrix]]]:
    """In lists of about `BATCH_WEIGHTS`: each expert's matrix, or its gate and up if they are of two GGUF types."""
    batch, forms = [], None
    for linear_spec in linear_specs:
        parts = [loader.matrix(module, rows, linear_spec.columns) for module, rows in linear_spec.parts]
        forms = forms or [form_of(part if part.block_type else parts[0]) for part in parts]
        for (module, _), part, form in zip(linear_spec.parts, parts, forms, strict=True):
            if form_of(part) != form:
                raise ModelError(
                    f"{module} is not stored like {linear_specs[0].name}. A layer's experts need one format."
                )
            if part.kind in ("int4", "fp4") and part.codes.shape[1] % RUN:
                raise ModelError(f"{module} has {part.codes.shape[1]:,} columns. With 4 bits, {RUN} must divide them.")
            if not same_order(part, parts[0]):
                raise ModelError(
                    f"{module} and {linear_spec.name} differ in their act-order, which an expert's must not."
                )
        batch.append([join(parts, interleave=True)] if linear_spec.gated and forms[0] == forms[-1] else parts)
        if len(batch) * linear_spec.rows * linear_spec.columns >= BATCH_WEIGHTS:
            yield batch
            batch = []
    if batch:
        yield batch


def _block_experts(batch: list[list[Matrix]]) -> ExpertWeights:
    values, layout = pack_experts(batch)
    return ExpertWeights(values, layout=layout)


def experts_of(matrices: Sequence[Matrix]) -> ExpertWeights:
    """The matrices must share a form. Their column orders are left to the caller."""
    whole = join(matrices).map_rows(lambda tensor: tensor.unflatten(0, (len(matrices), -1)))
    if whole.scale is None:
        return ExpertWeights(whole.codes)
    if whole.kind in ("fp8", "int8"):
        return ExpertWeights(whole.held_codes(), scale_values(whole.scale).mT.contiguous())
    scale = whole.scale.view(torch.int8) if whole.scale.dtype == torch.float8_e4m3fn else whole.scale
    zeros, fp4 = None if whole.zeros is None else whole.zeros.mT.contiguous(), whole.kind == "fp4"
    return ExpertWeights(pack_codes(whole.codes, fp4), scale.mT.contiguous(), zeros, whole.row_scale, fp4=fp4)
