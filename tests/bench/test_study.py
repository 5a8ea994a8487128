"""Studies with real child processes, which run the mock server."""

import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil
import pytest
from typer.main import get_command

from everyflop.bench.saved import read_results
from everyflop.bench.study.definition import read_study
from everyflop.bench.study.launch import displayed
from everyflop.core.errors import EveryflopError, InputError
from tests.bench.harness import command

STUDIES = Path(__file__).parents[2] / "benchmarks/studies"
MOCK = f'"{sys.executable}" "{Path(__file__).with_name("mock_server.py")}" --port {{port}}'
LOAD = "[load]\nnum_prompts = 2\nmax_concurrency = [1, 2]\ninput_len = 8\noutput_len = 2\n"


def write_study(tmp_path, cases, head=""):
    (tmp_path / "study.toml").write_text(f"command = '{MOCK}'\n{head}\n{LOAD}\n{cases}")
    return tmp_path / "study.toml", "--json", tmp_path / "out.json"


def runs_by_label(path):
    return {case.label: case.runs for case in read_results(path).cases}


def servers_of(tmp_path):
    processes = psutil.process_iter(["cmdline", "status"])
    return [p for p in processes if f"--tag={tmp_path}" in (p.info["cmdline"] or []) and p.info["status"] != "zombie"]


def test_a_failed_case_spares_the_rest_and_a_rerun_does_only_what_is_missing(tmp_path):
    cases = f"""
        [[case]]
        label = "broken"
        flags = "--ttft {{ttft}} --tag={tmp_path}"
        [[case]]
        label = "sound"
        flags = "--tag={tmp_path}"
    """
    arguments = write_study(tmp_path, cases)
    with pytest.raises(EveryflopError, match="Failed: broken"):
        command("bench_study", *arguments, "--set", "ttft=soon")
    broken, sound = read_results(tmp_path / "out.json").cases
    assert "exited with status 2" in broken.error
    assert "invalid float value: 'soon'" in broken.error
    assert [run.metrics["completed"] for run in sound.runs] == [2, 2]

    result = command("bench_study", *arguments, "--set", "ttft=0")
    assert "sound: already measured" in result.stderr
    runs = runs_by_label(tmp_path / "out.json")
    assert (len(runs["broken"]), runs["sound"]) == (2, sound.runs)
    assert servers_of(tmp_path) == []

    with pytest.raises(InputError, match="under another command"):
        command("bench_study", *arguments, "--set", "ttft=1")
    command("bench_study", arguments[0], "--json", tmp_path / "new.json", "--set", "ttft=0", "--reuse", arguments[2])
    assert runs_by_label(tmp_path / "new.json") == runs == runs_by_label(tmp_path / "out.json")


@pytest.mark.slow
def test_an_interrupted_study_stops_its_server_and_resumes(tmp_path):
    # The second server answers only once the gate exists, so the signal always finds it starting.
    gate, script = tmp_path / "gate", tmp_path / "start.sh"
    script.write_text(f'touch "{gate}.reached"; until [ -e "{gate}" ]; do sleep 0.1; done; "$@"')
    cases = f"[[case]]\nlabel = 'one'\n[[case]]\nlabel = 'two'\ncommand = 'sh \"{script}\" {MOCK} --tag={tmp_path}'"
    arguments = write_study(tmp_path, cases)
    with subprocess.Popen([sys.executable, "-m", "everyflop", "bench", "study", *map(str, arguments)]) as study:
        while not gate.with_suffix(".reached").exists() and study.poll() is None:
            time.sleep(0.05)
        assert servers_of(tmp_path)
        study.send_signal(signal.SIGTERM)
    assert study.returncode != 0
    assert servers_of(tmp_path) == []
    before = runs_by_label(tmp_path / "out.json")
    assert (len(before["one"]), before["two"]) == (2, [])

    gate.touch()
    command("bench_study", *arguments)
    after = runs_by_label(tmp_path / "out.json")
    assert (after["one"], len(after["two"])) == (before["one"], 2)
    assert servers_of(tmp_path) == []


def test_a_server_that_never_comes_up_is_given_up_on(tmp_path):
    cases = (
        "[[case]]\nlabel = 'mute'\ncommand = 'sh -c \"sleep 600\" {port}'\n[[case]]\ncommand = 'no-such-engine {port}'"
    )
    with pytest.raises(EveryflopError, match="Failed: mute; server"):
        command("bench_study", *write_study(tmp_path, cases, head="start_timeout_s = 0.1"))
    mute, missing = read_results(tmp_path / "out.json").cases
    assert "did not answer 200 within 0.1 s" in mute.error
    assert "Cannot run no-such-engine" in missing.error


def test_the_matrix_expands_and_values_stay_single_arguments(tmp_path):
    cases = """[[case]]\nlabel = "{name}"\nflags = '''--tp={tp} -q fp8 {name} --speculative-config '{"n": 2}' '''"""
    path, *_ = write_study(tmp_path, cases, head="[matrix]\ntp = [1, 2, 4]")
    study = read_study(path, {"name": "a b; $(c)", "tp": "2,8"})
    assert [(case.label, case.setup.tp) for case in study.cases] == [("a b; $(c) tp=2", 2), ("a b; $(c) tp=8", 8)]
    assert study.cases[0].command[-3:] == ["a b; $(c)", "--speculative-config", '{"n": 2}']
    assert (study.cases[0].setup.quantization, study.cases[0].setup.speculative) == ("fp8", True)


def test_secrets_stay_out_of_stored_commands():
    shown = displayed(["serve", "--api-key", "a", "--hf-token=b", "--max-num-batched-tokens", "8"], {"HF_TOKEN": "c"})
    assert shown == "HF_TOKEN=HIDDEN serve --api-key HIDDEN --hf-token=HIDDEN --max-num-batched-tokens 8"


@pytest.mark.parametrize(
    ("head", "cases", "message"),
    [
        ("version = 2", "", "version is 2"),
        ("titel = 'a'", "", "unknown field `titel`"),
        ("title = ", "", "line 2"),
        ("", "repeats = 0", "repeats must be"),
        ("", "users = 4", "unknown field `users`"),
        ("", "[[case]]\nflags = '{nothing}'", "{nothing} has no value"),
        ("", "[[case]]\ncommand = 'serve'", "must hold {port}"),
        ("", "[[case]]\n[[case]]", "two cases are labelled"),
        ("", "[setup]\nbackend = 'grpc'", "backend must be one of"),
        ("", f"[matrix]\na = {list(range(99))}\nb = {list(range(99))}", "1,000 combinations"),
    ],
)
def test_a_bad_study_is_refused_before_anything_starts(tmp_path, head, cases, message):
    with pytest.raises(InputError, match=message):
        command("bench_study", *write_study(tmp_path, cases, head))


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_studies_use_flags_that_our_commands_have(path):
    assert "Loads" in command("bench_study", path, "--dry-run").stdout
    for case in read_study(path).cases:
        if case.command[0] == "everyflop":
            app = import_module("everyflop.cli.bench_throughput" if case.offline else "everyflop.cli.serve").app
            known = {name for option in get_command(app).params for name in option.opts + option.secondary_opts}
            assert {word for word in case.command if word.startswith("--")} <= known


@pytest.mark.slow
def test_our_engine_offline_and_over_http(tmp_path):
    from tests.tiny import save_tiny_model

    study = (STUDIES / "offline-vs-http.toml").read_text().replace("= 2048", "= 4").replace("= 128", "= 16")
    (tmp_path / "study.toml").write_text(study.replace("1024", "4"))
    model = save_tiny_model(tmp_path / "model")
    command("bench_study", tmp_path / "study.toml", "--json", tmp_path / "out.json", "--set", f"model={model}")
    runs = runs_by_label(tmp_path / "out.json")
    assert [runs[label][0].metrics["total_output_tokens"] for label in ("Offline", "HTTP")] == [64, 64]
    assert command("bench_compare", tmp_path / "out.json", tmp_path / "out.json").exit_code == 0
