"""`bench serve` as a user runs it, against a mock on a real port."""

import json
import socket

import pytest

from everyflop.bench.load import session
from everyflop.bench.load.server import normalise_url
from everyflop.bench.saved import read_results
from everyflop.core.errors import EveryflopError, InputError
from tests.bench.harness import LLAMA_8B, command
from tests.bench.mock_server import Mock, serving

SMALL = ("--num-prompts", 6, "--max-concurrency", 2, "--input-len", 64, "--output-len", 4)
VLLM_KEYS = {
    *("duration", "completed", "failed", "total_input_tokens", "total_output_tokens", "request_throughput"),
    *("request_goodput", "output_throughput", "total_token_throughput"),
    *(f"{s}_{name}_ms" for s in ("mean", "median", "std", "p99") for name in ("ttft", "tpot", "itl", "e2el")),
}


@pytest.fixture
def bench(tmp_path):
    def run(url, *flags):
        result = command("bench_serve", "--base-url", url, *SMALL, "--json", tmp_path / "out.json", *flags)
        saved = json.loads((tmp_path / "out.json").read_text())
        # Whether the client keeps up depends on the machine's load, so test_timing.py covers that warning.
        saved["codes"] = {warning["code"] for warning in saved["warnings"]} - {"client_overloaded"}
        return saved | {"stdout": result.stdout, "stderr": result.stderr, "exit_code": result.exit_code}

    return run


@pytest.mark.parametrize(
    "flags",
    [(), ("--backend", "openai-chat"), ("--backend", "triton", "--model", "mock"), ("--prompt-format", "tokens")],
)
def test_results_carry_vllms_keys_and_a_version(bench, flags):
    with serving(Mock()) as url:
        saved = bench(f"{url}/v1/", "--repeats", 2, "--goodput", "ttft:60000", *flags)
    assert all(saved[key] is not None for key in VLLM_KEYS)
    assert (saved["version"], saved["completed"], saved["total_input_tokens"], saved["total_output_tokens"]) == (
        1,
        6,
        384,
        24,
    )
    low, high = saved["intervals"]["output_throughput"]
    assert low < saved["output_throughput"] < high
    assert saved["codes"] == set()
    assert "Output tokens/s" in saved["stdout"]


def test_prompts_reach_their_length_without_a_tokenizer(bench):
    with serving(Mock(tokens_per_word=2, template_tokens=30)) as url:
        assert bench(url, "--backend", "openai-chat")["total_input_tokens"] == 6 * 64


def test_prompts_that_cannot_reach_their_length_are_flagged(bench):
    with serving(Mock(tokens_per_word=2)) as url:
        assert bench(url, "--prompt-format", "tokens")["codes"] == {"prompt_length"}


@pytest.mark.parametrize("cache", ["usage", "metrics"])
def test_a_warm_cache_is_flagged_and_by_default_avoided(bench, cache):
    with serving(Mock(cache=cache)) as url:
        for flags in (("--repeats", 2), (), ("--seed", 1), ("--prefix-len", 48)):
            assert bench(url, *flags)["codes"] == set()
        shared = bench(url, "--prefix-len", 48)
        again = bench(url, "--seed", 1, "--strict")
    assert shared["cached_token_share"] == pytest.approx(5 * 48 / (6 * 64), abs=0.02)
    assert (again["codes"], again["cached_token_share"], again["exit_code"]) == ({"warm_cache"}, 1, 1)
    assert "100% of prompt tokens came from the server's cache" in again["stderr"]


def test_a_seed_with_no_word_on_the_cache_is_flagged(bench):
    with serving(Mock()) as url:
        assert bench(url, "--seed", 1)["codes"] == {"cache_unknown"}


def test_short_outputs_are_flagged_and_counted_as_they_were(bench):
    with serving(Mock(max_output=3)) as url:
        saved = bench(url)
    assert (saved["codes"], saved["total_output_tokens"]) == ({"short_outputs"}, 18)


def test_the_roofline_check_finds_the_config_that_the_server_names(bench, tmp_path):
    # Slowness, unlike speed, cannot be undone by a busy machine.
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    with serving(Mock(itl_s=0.1, card={"root": str(tmp_path)})) as url:
        saved = bench(url, "--gpu", "H100", "--max-concurrency", 1, "--num-prompts", 3, "--num-warmups", 0)
    assert saved["codes"] == {"far_below_roofline"}
    assert saved["cases"][0]["runs"][0]["roofline"]["ceiling_tokens_s"] == pytest.approx(223, rel=0.01)


def test_a_finished_run_survives_a_later_failure(tmp_path):
    class Dying(Mock):
        async def _generate(self, request):
            self.fault = "http500" if len(self.requests) >= 6 else None
            return await super()._generate(request)

    flags = (
        "--max-concurrency",
        "1,2,3",
        "--num-warmups",
        0,
        "--prompt-format",
        "tokens",
        "--json",
        tmp_path / "r.json",
    )
    with serving(Dying()) as url, pytest.raises(EveryflopError, match=r"No request was answered at .* 2 concurrent"):
        command("bench_serve", "--base-url", url, *SMALL, *flags)
    first, second = read_results(tmp_path / "r.json").cases[0].runs
    assert (first.metrics["completed"], second.metrics["failed"]) == (6, 6)


def test_the_search_reports_the_rate_it_found(bench):
    with serving(Mock()) as url:
        saved = bench(url, "--find-max-rate", "--request-rate", 500, "--goodput", "ttft:60000", "--num-warmups", 0)
    assert saved["max_rate_within_limits"] == 500 * 2**12
    assert "no rate tried missed them" in saved["stdout"]


def test_a_replay_keeps_shared_blocks_and_skips_what_cannot_fit(bench, tmp_path):
    rows = [(1100, [1, 2, 3]), (600, [1, 4]), (9000, list(range(10, 28))), (1030, [1, 2, 5])]
    lines = [json.dumps({"timestamp": 0, "input_length": n, "output_length": 2, "hash_ids": ids}) for n, ids in rows]
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    with serving(Mock(cache="usage", card={"max_model_len": 2048})) as url:
        saved = bench(url, "--trace", tmp_path / "trace.jsonl")
    assert (saved["completed"], saved["total_input_tokens"], saved["codes"]) == (3, 2730, set())
    assert saved["cached_token_share"] == pytest.approx(3 * 512 / 2730, abs=0.005)


def test_a_saturated_client_measures_again_with_more_processes(bench, monkeypatch):
    monkeypatch.setattr(session, "_spare_cores", lambda: 2)
    monkeypatch.setattr(session, "BUSY_CORE", -1)
    monkeypatch.setattr(session, "client_fell_behind", lambda metrics: True)
    with serving(mock := Mock(itl_s=0.01)) as url:
        saved = bench(url, "--max-concurrency", 3, "--num-prompts", 7, "--range-ratio", 0.5)
    assert (saved["client_processes"], saved["completed"], saved["codes"]) == (2, 7, set())
    assert saved["total_output_tokens"] == saved["asked_output_tokens"]
    assert mock.peak_in_flight <= 3


def test_the_key_is_sent_and_never_stored(bench):
    with serving(Mock(api_key="sesame")) as url:
        with pytest.raises(InputError, match="--api-key"):
            bench(url)
        assert "sesame" not in str(bench(url, "--api-key", "sesame"))


def test_an_unreachable_server_is_one_message(bench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(EveryflopError, match=r"^Cannot reach http://127\.0\.0\.1:\d+: Connection refused\. "):
            bench(f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "other"), "HTTP 404.*no model other"),
        (("--num-prompts", 0), "num_prompts must be a number above 0"),
        (("--num-prompts", 10**9), "past the limit"),
        (("--input-len", 10**10), "past the limits"),
        (("--request-rate", "nan"), "request_rate must be"),
        (("--max-concurrency", "many"), "takes a number"),
        (("--goodput", "speed:3"), "limits on ttft, tpot, e2el"),
        (("--find-max-rate",), "needs limits"),
        (("--prefix-len", 64), "part of input_len"),
        (("--extra-body", "[]"), "JSON object"),
        (("--backend", "triton"), "needs the model's name"),
        (("--gpu", "h9000"), "no datasheet"),
        (("--json", "."), "Cannot write"),
    ],
)
def test_bad_options_are_named(bench, flags, message):
    with serving(Mock()) as url, pytest.raises(InputError, match=message):
        bench(url, *flags)


@pytest.mark.parametrize("text", ["ftp://a", "http://", "http://a:x", "http://a b", "http://user:pw@a", "http://[::1"])
def test_bad_addresses_are_refused(text):
    with pytest.raises(InputError):
        normalise_url(text)
