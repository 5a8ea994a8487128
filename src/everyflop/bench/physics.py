"""Holds a run against what its GPUs could possibly do with its model."""

from dataclasses import dataclass

from everyflop.bench.planning.footprint import Footprint
from everyflop.bench.results import Finding, Roofline, RooflinePlace, Run, Setup
from everyflop.hardware.datasheets import Datasheet
from everyflop.hardware.roofline import Ceilings, Work

FAR_BELOW = 0.5
# Launching a layer's kernels from a graph takes about this long, which bounds a small model before its bytes do.
LAYER_FLOOR_MS = 0.02
ABOVE = 1.02  # Leaves room for the client's own error.


def place_on_roofline(work: Work, ceilings: Ceilings, share: float) -> RooflinePlace:
    flops = work.flops + work.fp8_flops
    return RooflinePlace(
        flops_per_byte=flops / work.bytes_moved,
        achieved_tflops=share * flops / work.seconds(ceilings) / 1e12,
        peak_tflops=flops / work.compute_seconds(ceilings) / 1e12,
        peak_tb_s=ceilings.bytes_per_second / 1e12,
    )


@dataclass(frozen=True)
class Physics:
    model: Footprint
    gpu: Datasheet
    setup: Setup

    def check(self, run: Run) -> None:
        """Sets the run's roofline, and adds a warning if its figures are past or far short of it."""
        figures = {key: value or 0 for key, value in run.metrics.items()}
        completed, tokens = figures["completed"], figures["total_output_tokens"]
        if not completed:
            return
        requests, output_len = max(round(completed), 1), max(round(tokens / completed), 1)
        # Shared prompt tokens are taken as free, to compute and to read, so that no cache can beat the bound.
        input_len = max(round(figures["total_input_tokens"] * (1 - figures["shareable_token_share"]) / completed), 1)
        batch = min(figures["max_concurrent_requests"], requests)
        steps = requests * output_len / batch
        ceilings = self.model.ceilings(self.gpu, self.setup.tp)
        work = self.model.work(requests, input_len, output_len, steps, batch)
        ceiling = requests * output_len / work.seconds(ceilings)
        share = figures["output_throughput"] / ceiling
        run.roofline = Roofline(ceiling_tokens_s=ceiling, share=share, place=place_on_roofline(work, ceilings, share))

        # For a verdict, assume the luckiest routing among experts, and that speculation makes decoding free.
        least = self.model.work(requests, input_len, output_len, steps, 1)
        least_s = least.compute_seconds(ceilings) if self.setup.speculative else least.seconds(ceilings)
        step_ms = 1000 * self.model.step_bytes(1) / ceilings.bytes_per_second
        tpot_ms = figures.get("median_tpot_ms", 0)
        context_ms = 1000 * self.model.kv_read_bytes(input_len) / ceilings.bytes_per_second
        expected_ms = max(step_ms + context_ms, self.model.layers * LAYER_FLOOR_MS)
        if figures["output_throughput"] > ABOVE * requests * output_len / least_s:
            run.warnings.append(
                self._above(f"{figures['output_throughput']:,.0f} tokens/s is {share:.0%} of the roofline")
            )
        elif 0 < tpot_ms * ABOVE < step_ms and not self.setup.speculative:
            run.warnings.append(
                self._above(f"A token every {tpot_ms:.2f} ms beats the {step_ms:.2f} ms to read the weights")
            )
        elif batch == 1 and tpot_ms * FAR_BELOW > expected_ms:
            message = (
                f"One request alone takes {tpot_ms:.2f} ms a token, where {self._hardware} allows about "
                f"{expected_ms:.2f} ms. CUDA graphs are probably off (--enforce-eager), or the GPU is shared."
            )
            run.warnings.append(Finding("far_below_roofline", message))

    @property
    def _hardware(self) -> str:
        return f"{self.setup.tp} x {self.gpu.name} in {self.model.precision.name}"

    def _above(self, claim: str) -> Finding:
        return Finding(
            "above_roofline",
            f"{claim} of {self._hardware}, which cannot be. A cache or a buffering proxy is in the way, or the server "
            "is not as described: see --gpu, --tp, --quantization, --kv-cache-dtype and --speculative.",
        )
