"""The commands, through the real entry point."""

import io
import json
import signal
import subprocess
import sys
import time

import pytest

from everyflop import LLM, SamplingParams
from everyflop.cli.main import main
from tests.tiny import save_tiny_model

COMMAND = [sys.executable, "-m", "everyflop"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def everyflop(monkeypatch, capsys):
    def call(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["everyflop", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return call


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_help_imports_no_torch():
    for arguments in ([], ["generate"], ["bench", "throughput"]):
        command = [sys.executable, "-X", "importtime", "-m", "everyflop", *arguments, "--help"]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "typer" in imports
        assert "torch" not in imports


def test_answer_is_the_apis_and_the_speed_goes_to_stderr(everyflop, tiny):
    llm, params = LLM(tiny), SamplingParams(temperature=0, max_tokens=9)
    chatted, raw = llm.chat([{"role": "user", "content": "Hi"}], params), llm.generate("Hi", params)
    status, out, err = everyflop("generate", "Hi", "--model", tiny, "--max-tokens", 9)
    assert (status, out) == (0, chatted[0].outputs[0].text + "\n")
    assert "tokens/s" in err.splitlines()[-1]
    assert "% of the measured limit" in err.splitlines()[-1]
    _, out, _ = everyflop("generate", "-", "--model", tiny, "--max-tokens", 9, "--raw", "--json", stdin="Hi")
    answer = raw[0].outputs[0]
    assert json.loads(out) == {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "finish_reason": answer.finish_reason,
    }


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["x" * 600], "the maximum context length is 512"),
        (["Hi", "--dtype", "int3"], "dtype must be one of"),
        (["Hi", "--temperature", "-1"], "temperature"),
        (["Hi", "--model", "./nowhere"], "not a folder"),
        (["Hi", "--speculative-config", "{"], "not valid JSON"),
        (["--input", "nowhere.jsonl", "--output", "out.jsonl"], "Cannot read nowhere.jsonl"),
        ([], "Give either a prompt"),
    ],
)
def test_bad_input_is_one_line_and_a_failing_status(everyflop, tiny, arguments, named):
    status, out, err = everyflop("generate", "--model", tiny, *arguments)
    assert (status > 0, out, len(err.splitlines())) == (True, "", 1)
    assert named in err


@pytest.mark.parametrize("command", [("generate", "x" * 100), ("chat",)])
def test_the_flags_that_say_how_to_load_a_model_reach_it(everyflop, tiny, command):
    shorter = ("--hf-overrides", '{"max_position_embeddings": 64}', "--chat-template", "{{ messages[0].content }}")
    _, _, errors = everyflop(*command, "--model", tiny, *shorter, stdin="x" * 100)
    assert "has 100 tokens, and the maximum context length is 64" in errors


def test_failed_download_is_one_line(everyflop, monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    assert everyflop("generate", "Hi") == (
        1,
        "",
        "error: Could not download HuggingFaceTB/SmolLM2-135M-Instruct: no route\n",
    )


def test_bad_lines_are_reported_and_the_rest_run_in_order(everyflop, tiny, tmp_path):
    lines = ['{"prompt": "a", "id": "x"}', "{oops", "", '{"messages": [{"role": "user", "content": "a"}]}']
    lines += [json.dumps({"prompt": "x" * 600}), r'{"prompt": "\ud800"}', '{"prompt": "b", "max_tokens": 1}']
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    status, _, err = everyflop(
        "generate", "--model", tiny, "--input", source, "--output", tmp_path / "out.jsonl", "--max-tokens", 8
    )
    written = records(tmp_path / "out.jsonl")
    assert status == 1
    assert [(row["line"], "error" in row) for row in written] == [(1, 0), (2, 1), (4, 0), (5, 1), (6, 1), (7, 0)]
    assert all(f"line {number}:" in err for number in (2, 5, 6))
    assert (written[0]["id"], written[0]["token_ids"]) == ("x", written[2]["token_ids"])
    assert len(written[-1]["token_ids"]) == 1


def test_run_cut_off_at_any_byte_resumes_to_the_same_file(everyflop, tiny, tmp_path):
    (source := tmp_path / "in.txt").write_text("one\ntwo\nthree\n")
    target = tmp_path / "out.jsonl"
    arguments = ["generate", "--model", tiny, "--input", source, "--output", target, "--max-tokens", 5]
    everyflop(*arguments)
    whole = target.read_bytes()
    for length in (4, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 9, len(whole)):
        target.write_bytes(whole[:length])
        assert everyflop(*arguments)[0] == 0
        assert target.read_bytes() == whole
    assert "other prompts or settings" in everyflop(*arguments[:-1], 6)[2]
    target.write_text("my notes")
    assert "not an answer that everyflop wrote" in everyflop(*arguments)[2]
    assert target.read_text() == "my notes"


@pytest.mark.slow
def test_ctrl_c_ends_a_batch_quietly_and_it_resumes(everyflop, tiny, tmp_path):
    (source := tmp_path / "in.txt").write_text("".join(f"prompt {number}\n" for number in range(400)))
    target = tmp_path / "out.jsonl"
    arguments = ["generate", "--model", tiny, "--input", source, "--output", target, "--max-tokens", "8"]
    # A shell's background job inherits an ignored SIGINT.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        [*COMMAND, *arguments, "--max-num-seqs", "1"], stderr=subprocess.PIPE, preexec_fn=restore
    ) as run:
        while run.poll() is None and not (target.exists() and target.stat().st_size):
            time.sleep(0.01)
        run.send_signal(signal.SIGINT)
        assert b"Traceback" not in run.communicate(timeout=60)[1]
    assert run.returncode == 130
    assert 0 < len(records(target)) < 400
    assert everyflop(*arguments)[0] == 0
    assert [row["prompt"] for row in records(target)] == source.read_text().splitlines()


def test_chat_remembers_until_cleared_and_survives_an_overlong_turn(everyflop, tiny):
    def said(*turns):
        arguments = "--model", tiny, "--temperature", 0, "--max-tokens", 6
        status, out, _ = everyflop("chat", *arguments, stdin="\n".join(turns))
        assert status == 0
        return out

    assert said("Hi", "/clear", "Hi") == said("Hi") * 2 != said("Hi", "Hi")
    assert said("x" * 600, "Hi") == "\n" + said("Hi")


def test_doctor_names_the_device_and_its_kernels(everyflop):
    status, out, _ = everyflop("doctor", "--json")
    facts = json.loads(out)
    assert status == 0
    assert "GB/s" in facts["measured_limits"]
    assert ("kernels" in facts) == ("CPU" in facts["device"])


def test_throughput_counts_every_token_against_the_roofline(everyflop, tiny, tmp_path):
    (tmp_path / "config.json").write_bytes(open(f"{tiny}/config.json", "rb").read())  # noqa: SIM115
    sizes = "--input-len", 10, "--output-len", 6, "--num-prompts", 4, "--max-num-seqs", 2, "--dtype", "float32"
    status, out, _ = everyflop(
        "bench", "throughput", "--model", tmp_path, "--load-format", "dummy", *sizes, "--json", tmp_path / "r.json"
    )
    result = json.loads((tmp_path / "r.json").read_text())
    assert (status, result["total_output_tokens"], result["cached_prompt_tokens"]) == (0, 24, 0)
    assert "CUDA graphs" in out
    # Two layers of 36,864 weights and a head of 20,480. A request reads 10 keys for its prompt, then 11 to 15.
    assert result["work"]["bytes_moved"] == 12 * (2 * 36_864 + 20_480) * 4 + 4 * 75 * 2 * 64 * 4
    assert result["work"]["flops"] == 4 * (15 * 2 * 2 * 36_864 + 6 * 2 * 20_480 + 120 * 2 * 4 * 64)
