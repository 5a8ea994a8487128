"""Each figure against a server whose timing is known."""

from collections import Counter

import numpy as np
import pytest

from everyflop.bench.load.checks import check_run
from everyflop.bench.load.client import Job
from everyflop.bench.load.generator import Generator
from everyflop.bench.load.metrics import combine, summarise
from everyflop.bench.load.search import find_max_rate, sweep_concurrency
from everyflop.bench.load.shapes import Shape
from everyflop.bench.load.workload import plan_requests
from everyflop.bench.results import Load
from tests.bench.harness import virtual_trial
from tests.bench.mock_server import Mock, serving


def warning_codes(load, trial, metrics):
    errors = Counter(outcome.error for outcome in trial.outcomes if outcome.error)
    return [finding.code for finding in check_run(combine(load, [metrics]), errors, 0)]


@pytest.mark.parametrize("backend", ["openai", "openai-chat", "triton"])
def test_every_metric_matches_the_known_timing(backend):
    """In chat a role-only chunk comes at once and the first token is reasoning: neither may move TTFT."""
    mock, load = Mock(ttft_s=0.2, itl_s=0.02), Load(num_prompts=12, max_concurrency=4, input_len=30, output_len=11)
    trial, metrics = virtual_trial(mock, load, backend)
    expected = {"duration": 1.2, "request_throughput": 10, "output_throughput": 110, "total_token_throughput": 410}
    for name, ms in {"ttft": 200, "tpot": 20, "itl": 20, "e2el": 400}.items():
        expected |= {f"{statistic}_{name}_ms": ms for statistic in ("mean", "median", "p99")}
        assert metrics[f"std_{name}_ms"] < 0.005 * ms
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=0.005)
    counts = [metrics[key] for key in ("completed", "failed", "total_input_tokens", "total_output_tokens")]
    assert counts == [12, 0, 360, 132]
    assert mock.peak_in_flight == metrics["max_concurrent_requests"] == 4
    assert warning_codes(load, trial, metrics) == []


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_real_clock_agrees_within_3_percent(processes):
    """Seconds long, so that a busy machine's delays stay far inside the margin."""
    body, generator = b'{"prompt": "a", "max_tokens": 3}', Generator()
    with serving(Mock(ttft_s=6, itl_s=4)) as url:
        trial = generator.run(Job(f"{url}/v1/completions", [body] * 5, concurrency=5), processes)
        generator.close()
    metrics, _ = summarise(trial, [Shape(1, 3)] * 5, {})
    expected = {"median_ttft_ms": 6000, "median_tpot_ms": 4000, "median_itl_ms": 4000, "output_throughput": 15 / 14}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=0.03)
    assert metrics["client_processes"] == processes


def test_goodput_counts_the_requests_that_meet_every_limit():
    # One slot: first tokens come at 0.1, 0.3, 0.5 and 0.7 s.
    load = Load(num_prompts=4, input_len=4, output_len=2, goodput={"ttft": 600, "e2el": 450})
    _, metrics = virtual_trial(Mock(ttft_s=0.1, itl_s=0.1, slots=1), load)
    assert metrics["request_goodput"] == pytest.approx(2 / 0.8, rel=0.005)


def test_arrivals_leave_when_due_and_are_poisson():
    mock, load = Mock(ttft_s=0.05), Load(num_prompts=200, request_rate=50, input_len=4, output_len=1)
    virtual_trial(mock, load)
    assert np.array(mock.arrivals) - mock.arrivals[0] == pytest.approx([s.due for s in plan_requests(load)], abs=2e-4)
    gaps = np.diff([shape.due for shape in plan_requests(Load(num_prompts=20_000, request_rate=50))])
    assert (gaps.mean(), gaps.std(), np.median(gaps)) == pytest.approx((0.02, 0.02, 0.02 * np.log(2)), rel=0.03)


def test_time_spent_waiting_in_the_client_counts_from_the_due_time():
    load = Load(num_prompts=10, request_rate=100, max_concurrency=1, input_len=4, output_len=1)
    _, metrics = virtual_trial(Mock(ttft_s=0.5), load)
    waits = [0.5 * (index + 1) - shape.due for index, shape in enumerate(plan_requests(load))]
    assert metrics["mean_ttft_ms"] == pytest.approx(1000 * np.mean(waits), rel=0.005)


@pytest.mark.parametrize("rate", [None, 40])
def test_a_stalled_client_says_so(rate):
    load = Load(num_prompts=20, request_rate=rate, max_concurrency=10, input_len=4, output_len=8)
    assert warning_codes(load, *virtual_trial(Mock(ttft_s=0.1, itl_s=0.01), load)) == []
    stalled = virtual_trial(Mock(ttft_s=0.1, itl_s=0.01), load, stall=(0.15, 0.2))
    assert warning_codes(load, *stalled) == ["client_overloaded"]


@pytest.mark.parametrize(
    ("fault", "backend", "cause"),
    [
        ("error", "openai", "the engine died"),
        ("error", "triton", "the engine died"),
        ("eof", "openai", "before its end marker"),
        ("reset", "openai", "closed in mid-stream"),
        ("reset", "triton", "closed in mid-stream"),
        ("empty", "openai-chat", "no token"),
        ("http500", "openai", "HTTP 500: out of memory"),
        ("hang", "openai", "no complete answer in 2 s"),
    ],
)
def test_failed_streams_stay_out_of_the_figures(fault, backend, cause):
    load = Load(num_prompts=6, max_concurrency=1, input_len=4, output_len=11)
    trial, metrics = virtual_trial(Mock(ttft_s=0.1, itl_s=0.01, fault=fault, fault_every=3), load, backend, timeout_s=2)
    assert (metrics["completed"], metrics["failed"], metrics["total_output_tokens"]) == (4, 2, 44)
    assert metrics["mean_e2el_ms"] == pytest.approx(200, rel=0.005)
    assert cause in trial.outcomes[2].error
    assert warning_codes(load, trial, metrics) == ["failed_requests"]


def test_the_sweep_stops_once_throughput_levels_off():
    tried = []

    def measure(load):
        tried.append(load.max_concurrency)
        return combine(load, [virtual_trial(Mock(ttft_s=0.02, slots=4), load)[1]])

    sweep_concurrency(measure, Load(input_len=4, output_len=1))
    assert tried == [1, 2, 4, 8, 16]


def test_the_search_finds_the_rate_that_a_queue_predicts():
    def share_within_limit(rate):
        """One slot and 50 ms a request, by Lindley's recursion."""
        free, good = 0.0, []
        for shape in plan_requests(Load(num_prompts=40, request_rate=rate)):
            free = max(free, shape.due) + 0.05
            good.append(free - shape.due <= 0.2)
        return np.mean(good)

    def measure(load):
        return combine(load, [virtual_trial(Mock(ttft_s=0.05, slots=1), load)[1]])

    load = Load(num_prompts=40, request_rate=8, input_len=4, output_len=1, goodput={"ttft": 200})
    met, missed = find_max_rate(measure, load, attainment=0.9)
    assert share_within_limit(met) >= 0.9 > share_within_limit(missed * 1.001)
    assert missed / met <= 1.05
