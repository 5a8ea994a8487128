"""Cases for routing and for the experts' GEMMs, with a token count for each choice of tiles."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from everyflop.core.gates import GELU
from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm, rms_norm_reference
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.linear import dense_linear, dense_linear_reference
from everyflop.kernels.gemm.unpacking import WEIGHT_ONLY_FP8
from everyflop.kernels.moe.expert_cache import CacheState, admit, admit_reference, as_rows, fetch, fetch_reference
from everyflop.kernels.moe.expert_gemv import expert_gemv
from everyflop.kernels.moe.expert_weights import ExpertWeights, pack_codes
from everyflop.kernels.moe.gating import Gating
from everyflop.kernels.moe.grouped_gemm import grouped_gemm, grouped_gemm_reference, grouped_mlp
from everyflop.kernels.moe.routing import (
    Choices,
    Groups,
    Routing,
    Rule,
    choose_experts,
    choose_experts_reference,
    combine,
    combine_reference,
    group_pairs,
    group_pairs_reference,
)
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.validation.case import FP8_SUMS, ROUNDING, Case, Draw

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
EXPERTS, TOP_K = 6, 3
CLAMPED = Gating(limit=1.5, steepness=1.702)
# The number of experts, and how they are chosen.
RULES = {
    "softmax": (128, Rule(8)),
    "softmax in groups": (160, Rule(6, renormalize=False, scale=16.0, groups=8, top_groups=3)),
    "sigmoid in groups": (256, Rule(8, sigmoid=True, scale=2.5, groups=8, top_groups=4, group_best=2)),
}


def draw_experts(draw: Draw, kind: str, experts: int, n: int, k: int, dtype: torch.dtype = BF16) -> ExpertWeights:
    """Random experts with a bias, whose results are near 1 for inputs near 1."""
    values, bias, unit = draw.normal(experts, n, k, dtype=FP32), draw.normal(experts, n, dtype=dtype), k**-0.5
    if kind == "plain":
        return ExpertWeights((values * unit).to(dtype), bias=bias)
    if kind.startswith(("fp8", "int8", "weight-only")):
        scale = draw.scales(experts, k // 128 if "blocks" in kind else 1, n) * unit / 16
        codes = (values * 16).clamp(-127, 127).to(torch.int8 if kind == "int8" else E4M3)
        return ExpertWeights(codes.view(WEIGHT_ONLY_FP8) if "weight-only" in kind else codes, scale, bias=bias)
    if kind == "mxfp8":
        scale = (draw.scales(experts, k // 32, n) * unit / 16).log2().round().exp2()
        return ExpertWeights((values * 16).to(E4M3), scale, bias=bias)
    words = pack_codes((values * 4 + 8).clamp(0, 15).to(torch.uint8), fp4=kind != "int4")
    if kind == "int4":
        zeros = (draw.scales(experts, k // 64, n) * 6).to(torch.uint8)
        return ExpertWeights(words, (draw.scales(experts, k // 64, n) * unit / 6).half(), zeros, bias=bias)
    if kind == "mxfp4":
        exponents = (draw.scales(experts, k // 32, n) * unit / 3).log2() + 127
        return ExpertWeights(words, exponents.to(torch.uint8), bias=bias, fp4=True)
    scale = draw.scales(experts, k // 16, n).to(E4M3).view(torch.int8)
    return ExpertWeights(words, scale, None, draw.scales(experts, n) * unit / 4, bias, fp4=True)


def _draw_routing(draw: Draw, tokens: int, count: int, rule: Rule, owned: range) -> tuple[Tensor, Routing, Tensor]:
    """Logits in steps of BF16 are either equal or far enough apart for any rounding. Some tokens are padding."""
    kv_slots = draw.integers([-1 if token % 7 == 3 else token for token in range(tokens)])
    logits = draw.normal(tokens, count).float().masked_fill(kv_slots[:, None] < 0, torch.nan)
    if rule.sigmoid:
        # The correction decides, so that no two merits are close.
        correction = draw.normal(count, dtype=FP32).argsort().float().square()
        return logits, Routing(rule, owned, correction), kv_slots
    return logits, Routing(rule, owned, expert_scale=draw.scales(count)), kv_slots


def _groups(experts: Tensor, count: int, group: Callable[..., Groups]) -> tuple[Tensor, Tensor]:
    counts, pairs, *_ = group(experts, count, count)
    return counts, pairs.masked_fill(torch.arange(len(experts), device=pairs.device) >= counts[:, None], -1)


def routing_case(name: str, tokens: int) -> Case:
    count, rule = RULES[name]

    def route(choose: Callable[..., Choices], group: Callable[..., Groups], *inputs: Any) -> tuple[Tensor, ...]:
        choices = choose(*inputs)
        return *choices, *_groups(choices.experts, count - 5, group)

    inputs = partial(_draw_routing, tokens=tokens, count=count, rule=rule, owned=range(2, count - 3))
    run, reference = partial(route, choose_experts, group_pairs), (choose_experts_reference, group_pairs_reference)
    return Case(f"expert_routing {name} {tokens} tokens", inputs, run, partial(route, *reference), ROUNDING[FP32])


def gemm_case(kind: str, tokens: int, gated: bool, dtype: torch.dtype = BF16, n: int = 720, k: int = 0) -> Case:
    """An expert's first GEMM, or its second with the weighted sum after it. No tile divides the sizes."""
    k = k or (640 if "blocks" in kind else 704)

    def inputs(draw: Draw) -> tuple[Any, ...]:
        routed = _draw_routing(draw, tokens, EXPERTS + 1, Rule(TOP_K), range(EXPERTS))
        # Signs survive quantisation exactly, so the reference need not round as the kernel does.
        x = draw.normal(tokens * (1 if gated else TOP_K), k, dtype=dtype).sign()
        others = (draw.normal(tokens, width, dtype=dtype) for width in (n, 1, n))
        return x, draw_experts(draw, kind, EXPERTS, n, k, dtype), choose_experts_reference(*routed), *others

    def finish(results: Tensor, add: Callable[..., None], choices: Choices, *others: Tensor) -> Tensor:
        if gated:
            return results.masked_fill(choices.experts.view(-1, 1) < 0, 0)
        add(results, choices, *others, True)
        return others[-1]

    def run(x: Tensor, matrices: ExpertWeights, choices: Choices, *others: Tensor) -> Tensor:
        groups = group_pairs(choices.experts, EXPERTS, EXPERTS + 1)
        return finish(grouped_gemm(x, matrices, groups, CLAMPED if gated else None), combine, choices, *others)

    def reference(x: Tensor, matrices: ExpertWeights, choices: Choices, *others: Tensor) -> Tensor:
        groups = group_pairs_reference(choices.experts, EXPERTS, EXPERTS + 1)
        results = x.new_zeros(tokens * TOP_K, n // (1 + gated), dtype=FP32)
        grouped_gemm_reference(x.float(), matrices, groups, results, CLAMPED if gated else None, None)
        return finish(results, combine_reference, choices, *(other.float() for other in others))

    name = f"expert_gemm {kind} {str(dtype).removeprefix('torch.')} {tokens} tokens {'gated' if gated else 'summed'}"
    # Integer weights and their scales are rounded to the type, and the gate doubles an error.
    tolerance = (8 if kind == "int4" else 3) * ROUNDING[dtype] + FP8_SUMS * ("fp8" in kind)
    return Case(name, inputs, run, reference, tolerance, lambda chip: chip.has_fp8 or "fp8" not in kind)


def _on_hopper(chip: Chip) -> bool:
    return chip.has_wgmma


def hopper_gemm_case(kind: str, tokens: int, gating: Gating | None, adapted: bool = False, k: int = 640) -> Case:
    """Sizes that Hopper's kernel takes, with the last tile of rows nearly empty. The experts lie in another order."""
    n = 288

    def inputs(draw: Draw) -> tuple[Any, ...]:
        choices = choose_experts_reference(*_draw_routing(draw, tokens, EXPERTS + 1, Rule(TOP_K), range(EXPERTS)))
        groups = group_pairs_reference(choices.experts, EXPERTS, EXPERTS + 1)
        groups = groups._replace(pairs=groups.pairs.contiguous(), places=draw.integers([6, 0, 5, 1, 3, 2]))
        x, addend = draw.normal(tokens, k).sign(), draw.normal(tokens * TOP_K, n) if adapted else None
        out = x.new_zeros(tokens * TOP_K, n // (2 if gating else 1))
        return x, draw_experts(draw, kind, EXPERTS + 1, n, k), groups, gating, addend, out

    def reference(x: Tensor, matrices: ExpertWeights, groups: Groups, *rest: Any) -> Tensor:
        grouped_gemm_reference(x.float(), matrices, groups, out := rest[-1].float(), *rest[:2])
        return out

    name = f"expert_gemm {kind} on Hopper {tokens} tokens {'gated' if gating else 'plain'}{' adapted' * adapted}"
    tolerance = (8 if kind == "int4" else 3) * ROUNDING[BF16] + FP8_SUMS * kind.startswith("fp8")
    return Case(name, inputs, grouped_gemm, reference, tolerance, _on_hopper)


def mlp_case(kind: str, tokens: int, hidden: int, width: int, dtype: torch.dtype = BF16) -> Case:
    """Both GEMMs, with sorted rows between them."""

    def inputs(draw: Draw) -> tuple[Any, ...]:
        choices = choose_experts_reference(*_draw_routing(draw, tokens, EXPERTS + 1, Rule(TOP_K), range(EXPERTS)))
        groups = group_pairs_reference(choices.experts, EXPERTS, EXPERTS + 1)
        gate_up, down = (
            draw_experts(draw, kind, EXPERTS, *size, dtype) for size in ((2 * width, hidden), (hidden, width))
        )
        x, groups = draw.normal(tokens, hidden, dtype=dtype).sign(), groups._replace(pairs=groups.pairs.contiguous())
        return choices.experts.view(-1, 1) < 0, x, gate_up, CLAMPED, down, groups

    def reference(unused: Tensor, x: Tensor, gate_up: Any, gating: Gating, down: Any, groups: Groups) -> Tensor:
        activated, out = (x.new_zeros(tokens * TOP_K, size, dtype=FP32) for size in (width, hidden))
        grouped_gemm_reference(x.float(), gate_up, groups, activated, gating, None)
        grouped_gemm_reference(activated.to(dtype).float(), down, groups, out, None, None)
        return out

    def run(unused: Tensor, *operands: Any) -> Tensor:
        return grouped_mlp(*operands).masked_fill(unused, 0)

    name = f"expert_gemm {kind} {str(dtype).removeprefix('torch.')} both {tokens} tokens"
    return Case(name, inputs, run, reference, 3 * ROUNDING[dtype], _on_hopper)


def dense_case(tokens: int, n: int, k: int, router: bool) -> Case:
    """The dense layers beside experts, with a bias: a router after its norm, or what adds to the residual."""

    def inputs(draw: Draw) -> tuple[Any, ...]:
        epilogue = Epilogue(
            draw.normal(tokens, n, dtype=FP32 if router else BF16), draw.normal(n), accumulate=not router
        )
        norm = Norm(draw.normal(k).sign(), 1e-12) if router else None
        return draw.normal(tokens, k).sign() * 4, draw.normal(n, k) * k**-0.5 / 4, norm, epilogue

    def run(*operands: Any) -> Tensor:
        dense_linear(*operands)
        return operands[-1].out

    def reference(x: Tensor, weight: Tensor, norm: Norm | None, epilogue: Epilogue) -> Tensor:
        dense_linear_reference(x.float(), weight.float(), norm, epilogue._replace(out=(out := epilogue.out.float())))
        return out

    name = f"expert_gemm router {tokens} tokens" if router else f"linear biased {tokens} tokens"
    return Case(name, inputs, run, reference, ROUNDING[FP32] if router else 3 * ROUNDING[BF16])


def gemv_case(kind: str, rule_name: str, dtype: torch.dtype = BF16, hidden: int = 0, width: int = 0) -> Case:
    unit = 8 if kind in ("plain", "fp8", "int8") else 128
    hidden, width = hidden or 2048 + unit, width or 768 + unit
    count, rule = RULES[rule_name]
    owned, gating = range(8, 40), Gating(GELU) if rule.sigmoid else CLAMPED

    def inputs(draw: Draw) -> tuple[Any, ...]:
        logits, routing, kv_slots = _draw_routing(draw, 1, count, rule, owned)
        # Most choices fall on the experts that are held.
        logits[:, owned.start - 2 : owned.stop] += 2
        if routing.correction is not None:
            routing.correction[owned.start - 2 : owned.stop] += count**2
        sizes = (2 * width, hidden), (hidden, width)
        gate_up, down = (draw_experts(draw, kind, len(owned), *size, dtype) for size in sizes)
        x, weight, shared, out = (draw.normal(1, hidden, dtype=dtype) for _ in range(4))
        return (
            x,
            Norm(weight[0], 1e-5),
            logits,
            routing,
            kv_slots,
            gate_up,
            gating,
            down,
            shared,
            draw.scales(1, 1).to(dtype),
            out,
        )

    def run(x: Tensor, *rest: Any) -> Tensor:
        chip = kernel_chip(x)
        assert chip is not None
        expert_gemv(chip, x, *rest, True)  # type: ignore[call-arg]
        return rest[-1]

    def reference(x: Tensor, norm: Norm, logits: Tensor, routing: Routing, kv_slots: Tensor, *rest: Any) -> Tensor:
        gate_up, _, down, shared, shared_gate, out = rest
        choices, values = choose_experts_reference(logits, routing, kv_slots), rms_norm_reference(x.float(), norm)
        groups = group_pairs_reference(choices.experts, len(owned), count)
        for matrices, gate, size in ((gate_up, gating, width), (down, None, hidden)):
            plain = ExpertWeights(
                torch.stack([matrices.matrix(expert) for expert in range(len(owned))]), bias=matrices.bias
            )
            results = values.new_zeros(rule.top_k, size)
            grouped_gemm_reference(values, plain, groups, results, gate, None)
            values = results
        combine_reference(values, choices, shared, shared_gate, total := out.float(), True)
        return total

    name = f"expert_gemv {kind} {rule_name}"
    return Case(name, inputs, run, reference, 3 * ROUNDING[dtype], lambda chip: chip.has_fp8 or "fp8" not in kind)


def cache_case(experts: int, places: int, layers: int = 3) -> Case:
    """Some steps through every layer. The pool is too small for them, so experts evict each other."""

    def inputs(draw: Draw) -> tuple[Any, ...]:
        counts = (draw.normal(2, layers, experts, dtype=FP32) * 40).clamp(min=0).int()
        sources = [as_rows(draw.normal(experts, size)) for size in (4200, 7)]
        return counts, sources, CacheState.empty(layers, experts, places, draw.device)

    def steps(admit: Callable[..., None], fetch: Callable[..., None], *inputs: Any) -> tuple[Tensor, ...]:
        counts, sources, state = inputs
        targets = [source.new_zeros(places, source.shape[1]) for source in sources]
        for turn, own in enumerate(counts.flatten(0, 1)):
            admit(own.clone(), state, turn % layers * experts, 0.5)
            fetch(sources, targets, state.moves)
        return *targets, state.places, state.heats, state.owners, state.totals

    run, reference = partial(steps, admit, fetch), partial(steps, admit_reference, fetch_reference)
    return Case(f"expert_cache {places} places", inputs, run, reference, ROUNDING[FP32])


def _cases() -> Iterator[Case]:
    yield cache_case(20, 27)
    for name, tokens in zip(RULES, (1500, 40, 40), strict=True):
        yield routing_case(name, tokens)
    for kind, token_counts in (
        ("plain", (9, 40, 70, 330)),
        ("fp8", (9, 330)),
        ("fp8 blocks", (330,)),
        ("int8", (70,)),
        ("weight-only", (9,)),
        ("weight-only blocks", (330,)),
        ("int4", (9, 330)),
        ("mxfp4", (1, 40, 70, 330)),
        ("nvfp4", (70,)),
    ):
        yield from (gemm_case(kind, tokens, gated=True) for tokens in token_counts)
    yield from (gemm_case(kind, 400, gated=False) for kind in ("plain", "mxfp4"))
    # Enough tiles to keep every tensor core busy, which is when a race for its registers would show.
    yield from (gemm_case(kind, 2000, gated=True, n=5776, k=2880) for kind in ("mxfp4", "int4"))
    yield from (mlp_case("plain", 700, 320, 192), mlp_case("mxfp4", 2000, 2880, 2880))
    yield from (hopper_gemm_case(kind, 500, Gating()) for kind in ("fp8 blocks", "mxfp8", "int4"))
    yield from (hopper_gemm_case("fp8", 500, None), hopper_gemm_case("nvfp4", 500, Gating(GELU), adapted=True))
    yield from (dense_case(tokens, 40, 2088, router=True) for tokens in (1, 70))
    yield from (dense_case(tokens, 1032, 1200, router=False) for tokens in (1, 70))
    yield gemm_case("int4", 70, gated=True, dtype=torch.float16)
    yield gemm_case("plain", 330, gated=True, dtype=FP32)
    kinds = "plain", "plain", "fp8", "mxfp4", "int4", "nvfp4", "fp8 blocks", "weight-only blocks"
    yield from (gemv_case(kind, name) for kind, name in zip(kinds, cycle(RULES)))


def expert_cases(chip: Chip) -> list[Case]:
    return [case for case in _cases() if case.applies(chip)]
