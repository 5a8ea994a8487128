"""The report, from results whose figures are known, in Chromium."""

import json
import re
from xml.etree import ElementTree

import pytest

from everyflop.bench.load.metrics import combine, summarise
from everyflop.bench.load.workload import plan_requests
from everyflop.bench.physics import Physics
from everyflop.bench.planning.footprint import read_footprint
from everyflop.bench.results import Case, Load, Published, Results, Setup, write_results
from everyflop.core.errors import InputError
from everyflop.hardware.datasheets import DATASHEETS
from tests.bench.harness import LLAMA_8B, command, made_up_log, virtual_trial
from tests.bench.mock_server import Mock

AWKWARD = "_</svg><script>alert(1)</script> $x^$ 模型"

# As `bench throughput --json` wrote it at version 1.
OFFLINE = {
    "format": "everyflop.throughput",
    "format_version": 1,
    "hardware": "NVIDIA H100 80GB HBM3",
    "versions": {"everyflop": "0.1.0"},
    "commit": None,
    "measured_at": "2026-01-01T00:00:00+00:00",
    "engine": {"model": "m", "max_num_seqs": 4},
    "workload": {"input_len": 16, "output_len": 10, "num_prompts": 8},
    "ceilings": {"bytes_per_second": 3e12, "flops_per_second": 7e14, "fp8_flops_per_second": None},
    "work": {"bytes_moved": 3e11, "flops": 3e12, "fp8_flops": 0},
    "duration": 0.125,
    "total_output_tokens": 80,
    "output_throughput": 640,
    "roofline_throughput": 800,
    "roofline_share": 0.8,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    physics = Physics(read_footprint(str(folder)), DATASHEETS["h100"], Setup())
    cases = []
    for label, step_s in (("Eager", 0.02), (AWKWARD, 0.005)):
        cases.append(Case(label=label, setup=Setup(command=f"serve {label}", provenance={"commit": "abc123"})))
        for users in (1, 4):
            load = Load(num_prompts=users, max_concurrency=users, input_len=16, output_len=10)
            trial, _ = virtual_trial(Mock(ttft_s=step_s, itl_s=step_s), load)
            metrics, samples = summarise(trial, plan_requests(load), {})
            cases[-1].runs.append(combine(load, [metrics, metrics], [samples]))
            physics.check(cases[-1].runs[-1])
    cases.append(Case(label="Broken", setup=Setup(), error="It exited with status 3."))
    peer = Published(label="Peer", input_len=16, output_len=10, output_throughput=1234, source="its manual")
    write_results(folder / "study.json", Results(title=AWKWARD, waterfall=True, cases=cases, published=[peer]))
    (folder / "offline.json").write_text(json.dumps(OFFLINE))
    (folder / "log").write_text(made_up_log())
    command("bench_collectives", "--from-log", folder / "log", "--json", folder / "links.json")
    return [folder / name for name in ("study.json", "offline.json", "links.json")]


@pytest.mark.slow
def test_results_with_nothing_to_draw_still_make_a_page(tmp_path):
    load = Load(num_prompts=1, input_len=4, output_len=1)
    runs = [combine(load, [virtual_trial(Mock(ttft_s=0.1, fault=fault), load)[1]]) for fault in (None, "eof")]
    write_results(tmp_path / "a.json", Results(cases=[Case(label="only", setup=Setup(), runs=runs)]))
    command("bench_report", tmp_path / "a.json", "--output", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<td>only</td>") == 2
    with pytest.raises(InputError, match="would replace it"):
        command("bench_report", tmp_path / "a.json", "--output", tmp_path / "a.json")


@pytest.mark.slow
def test_the_front_drops_points_that_lose_on_both_counts():
    from everyflop.bench.report.charts import pareto_front

    assert pareto_front([(9, 50), (5, 10), (7, 8), (5, 12), (20, 50), (30, 60)]) == [(5, 12), (9, 50), (30, 60)]


def test_offline_results_can_be_gated(tmp_path):
    for name, throughput in (("old", 640), ("same", 630), ("slower", 576)):
        (tmp_path / name).write_text(json.dumps(OFFLINE | {"output_throughput": throughput}))
    statuses = [command("bench_compare", tmp_path / "old", tmp_path / new).exit_code for new in ("same", "slower")]
    assert statuses == [0, 1]


# Last, because the browser keeps an event loop running until the module ends.
@pytest.mark.slow
def test_the_page_in_chromium(saved, browser, tmp_path):
    command("bench_report", *saved, "--output", tmp_path / "report.html", "--plots", tmp_path / "plots")
    page, events = browser.new_page(viewport={"width": 400, "height": 800}), []
    for event in ("request", "console", "dialog"):
        page.on(event, lambda happened: events.append(happened))
    page.goto((tmp_path / "report.html").as_uri())
    assert len(events) == 1  # The page itself.
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    assert (page.inner_text("h1"), page.locator("script").count()) == (AWKWARD, 0)

    for section in ("waterfall", "throughput", "pareto-fronts", "roofline", "percentiles", "collectives"):
        assert page.locator(f"#{section} svg").first.bounding_box()["height"] > 50
    assert re.search(r"200\s+\(\+(299|300)%\),\s+(89|90)% of the roofline", page.text_content("#waterfall svg"))
    assert AWKWARD in page.text_content("#pareto-fronts svg")
    assert "Peer (published)" in page.text_content("#throughput svg")
    assert "80% of measured" in page.inner_text("#results")
    assert "CUDA graphs are probably off" in page.inner_text("#warnings")
    assert "It exited with status 3." in page.inner_text("#warnings")
    page.click("summary >> nth=0")
    assert re.search(r"abc123.*serve Eager", page.inner_text("details >> nth=0"), re.DOTALL)
    assert len([ElementTree.parse(path) for path in (tmp_path / "plots").iterdir()]) == page.locator("svg").count()
