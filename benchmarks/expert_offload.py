"""One user's speed on an expert model that does not fit, against the limit that the link and the misses set.

    python -m benchmarks.expert_offload CONFIG_FOLDER results.json [--card-gib 24]

The weights are random, so routing is nearly even. For the second row, row r of each router is scaled by r ** -SKEW,
which makes some experts far likelier than others, as training does.
"""

import argparse
import time
from pathlib import Path

import torch

from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.hardware.pinned import measure_link
from everyflop.layers.moe import Experts
from everyflop.layers.parts import find_parts
from everyflop.models.placement import GIB, default_batch
from everyflop.support.files import write_json

SKEW, WARM_UP_TOKENS, TOKENS = 0.25, 32, 64


def decode(llm, blocks, link, seed):
    """Sampled, so that the tokens differ. The time and the counts are of decoding steps alone."""
    state, marks = blocks[0].host.state, []
    params = SamplingParams(temperature=10, seed=seed, max_tokens=WARM_UP_TOKENS + TOKENS + 2, ignore_eos=True)
    with llm.run() as run:
        run.add(llm.frontend.prompt_job([list(range(100, 228))], params))
        for steps in (WARM_UP_TOKENS, TOKENS):
            for _ in range(steps):
                run.step()
            marks.append((*state.totals.tolist(), time.perf_counter()))
    needed, fetched, seconds = (after - before for before, after in zip(*marks, strict=True))
    experts = len(blocks[0].routing.owned)
    assert needed == TOKENS * len(blocks) * blocks[0].routing.rule.top_k
    heats = state.heats.view(len(blocks), experts).sort(descending=True).values
    limit = TOKENS * link / (fetched * blocks[0].host.nbytes / experts)
    return {
        "busiest_quarter_share": (heats[:, : experts // 4].sum() / heats.sum()).item(),
        "miss_rate": fetched / needed,
        "tokens_per_second": TOKENS / seconds,
        "limit_tokens_per_second": limit,
        "share_of_limit": TOKENS / seconds / limit,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--card-gib", type=float, default=24)
    options = parser.parse_args()
    card, total, start = options.card_gib * GIB, torch.cuda.mem_get_info()[1], time.perf_counter()
    batch = dict(zip(("max_num_seqs", "max_num_batched_tokens"), default_batch(card), strict=True))
    llm = LLM(options.model, load_format="dummy", gpu_memory_utilization=0.92 * card / total, **batch)
    record = {"format": "everyflop.expert_offload", "format_version": 1, **provenance(llm.engine.info.device_name)}
    record |= {"start_s": time.perf_counter() - start, "link_bytes_per_second": measure_link(llm.engine.runner.device)}
    blocks = [block for block in find_parts(llm.engine.runner.decoder, Experts) if block.host]
    record["cached_share"] = len(blocks[0].host.state.owners) / len(blocks[0].host.state.places)
    record["even"] = decode(llm, blocks, record["link_bytes_per_second"], 0)
    with torch.inference_mode():
        for block in blocks:
            rows = block.router.weight.values
            rows *= torch.arange(1, len(rows) + 1, device=rows.device)[:, None] ** -SKEW
        blocks[0].host.state.heats.zero_()
    record["skewed"] = decode(llm, blocks, record["link_bytes_per_second"], 1)
    record["card_bytes_used"] = total - torch.cuda.mem_get_info()[0]
    print(*record.items(), sep="\n")
    write_json(options.output, record)
