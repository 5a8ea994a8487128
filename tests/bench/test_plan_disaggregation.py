"""`plan --trace`: the replay against a step-by-step one and queueing theory, and its advice at the extremes."""

import json
import random
from itertools import accumulate, pairwise
from statistics import mean

import pytest

from everyflop.bench.disaggregation import advice
from everyflop.bench.disaggregation.replay import ReplicaModel
from everyflop.bench.planning.footprint import read_footprint
from everyflop.bench.planning.plan import Deployment
from everyflop.core.errors import InputError
from everyflop.hardware.datasheets import find_datasheet
from tests.bench.harness import LLAMA_8B, command


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return Deployment(read_footprint(str(tmp_path)), find_datasheet("h100"))


@pytest.fixture
def advise(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(advice, "_REQUESTS_A_REPLICA", 100)

    def run(lengths, *flags):
        rng = random.Random(0)
        times = accumulate(rng.expovariate(1) for _ in range(100))
        rows = [{"timestamp": 1000 * at, "input_length": lengths[0], "output_length": lengths[1]} for at in times]
        (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
        result = command("plan", tmp_path, "--gpu", "h100", "--trace", trace, "--json", tmp_path / "plan.json", *flags)
        return json.loads((tmp_path / "plan.json").read_text())["disaggregation"] | {"stdout": result.stdout}

    return run


def token_times(arrivals, demands, budget, weights_s):
    now, left, times = 0.0, [demand.prompt_tokens for demand in demands], [[] for _ in demands]
    while open_ := [index for index, demand in enumerate(demands) if len(times[index]) < demand.output_tokens]:
        now = max(now, arrivals[open_[0]])
        writers = [index for index in open_ if times[index]]
        room, memory_s = budget - len(writers), sum(demands[index].token_memory_s for index in writers)
        compute_s = sum(demands[index].token_compute_s for index in writers)
        for index in open_:
            if arrivals[index] <= now and (chunk := min(left[index], room)):
                left[index], room = left[index] - chunk, room - chunk
                compute_s += demands[index].prompt_compute_s * chunk / demands[index].prompt_tokens
                writers += [index] * (not left[index])
        now += (weights_s**2 + compute_s**2) ** 0.5 + memory_s
        for index in writers:
            times[index].append(now)
    return times


def test_skipping_over_equal_steps_changes_no_time(llama):
    model, rng = ReplicaModel(llama, 1), random.Random(0)
    arrivals = list(accumulate(rng.expovariate(15) for _ in range(60)))
    demands = [model.demand(rng.randint(1, 3000), rng.randint(1, 60), 0) for _ in arrivals]
    expected = token_times(arrivals, demands, 1024, llama.model.step_bytes(1) / 3.35e12)
    for served, times in zip(model.replay(arrivals, demands, 1024), expected, strict=True):
        gaps = [later - earlier for earlier, later in pairwise(times)]
        assert served == pytest.approx((times[0], times[-1], max(gaps, default=0)))


def test_a_prefill_replica_is_an_m_d_1_queue(llama):
    model, rng, service_s = ReplicaModel(llama, 1), random.Random(0), llama.prefill_s(8192)
    arrivals = list(accumulate(rng.expovariate(0.5 / service_s) for _ in range(20_000)))
    served = model.replay(arrivals, [model.demand(8192, 1, 0)] * len(arrivals), 8192)
    # Pollaczek and Khinchine: at half load, the wait is half of the service.
    assert mean(one.ended_at - at for one, at in zip(served, arrivals, strict=True)) == pytest.approx(
        1.5 * service_s, rel=0.03
    )


def test_long_prompts_under_tight_limits_are_split_unless_the_link_is_slow(advise):
    flags = "--gpus", 4, "--goodput", "ttft:1000,itl:10"
    advice = advise((16_000, 50), *flags)
    best = advice["best_split"]
    assert advice["splitting_pays"] and best["prefill"] > best["decode"]
    assert f"--disaggregate {best['prefill']}:{best['decode']}" in advice["stdout"]
    assert advise((16_000, 50), *flags, "--kv-link-gb-s", 1)["best_split"]["requests_s"] == 0


def test_short_prompts_and_long_answers_are_not(advise):
    advice = advise((50, 1000), "--gpus", 3, "--goodput", "ttft:500,tpot:20")
    assert not advice["splitting_pays"] and advice["best_split"]["prefill"] == 1
    assert "--data-parallel-size 3" in advice["stdout"]
    assert "No fleet meets" in advise((50, 1000), "--gpus", 2, "--goodput", "tpot:1")["stdout"]


@pytest.mark.parametrize(
    ("lengths", "flags", "message"),
    [
        ((9, 9), [], "needs latency targets"),
        ((9, 9), ["--goodput", "first:1"], "not first:1"),
        ((9, 9), ["--goodput", "ttft:nan"], "above 0 ms"),
        ((9, 9), ["--goodput", "ttft:1", "--gpus", 1], "2 to 16 replicas"),
        ((9, 9), ["--goodput", "ttft:1", "--efficiency", 65], "up to 1"),
        ((999_999, 9), ["--goodput", "ttft:1"], "No request of the trace fits"),
    ],
)
def test_what_cannot_be_planned_is_refused(advise, lengths, flags, message):
    with pytest.raises(InputError, match=message):
        advise(lengths, *flags)
