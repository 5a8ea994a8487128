"""Files of prompts and OpenAI batch files, through the commands."""

import json
import resource
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from everyflop import LLM, SamplingParams
from everyflop.api.batch.answer_file import AnswerFile
from everyflop.api.batch.prompt_file import Entry
from everyflop.core.errors import EveryflopError
from tests.bench.harness import command

MODEL = str(Path(__file__).parents[1] / "stored/0.1.0/model")
ENGINE = "--model", MODEL, "--dtype", "float32", "--max-num-seqs", 2
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm():
    return LLM(MODEL, dtype="float32", max_num_seqs=2)


def greedy(llm, messages, tokens):
    return llm.chat(messages, SamplingParams(temperature=0, max_tokens=tokens), use_tqdm=False)[0].outputs[0]


def records(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_bytes().splitlines()]


def generate(source, *flags):
    target = source.with_name("out.jsonl")
    try:
        command("generate", *ENGINE, "--input", source, "--output", target, "--max-tokens", 4, *flags)
    except EveryflopError as error:
        assert "prompts failed" in str(error)
    return records(target)


def test_a_tables_system_and_max_tokens_count(llm, tmp_path):
    (source := tmp_path / "in.csv").write_text("prompt;System;Max tokens\nHello;Be brief.;7,0\nHello;;\nHello;;many\n")
    first, second, third = generate(source)
    assert first["token_ids"] == greedy(llm, [{"role": "system", "content": "Be brief."}, *HELLO], 7).token_ids
    assert second["token_ids"] == greedy(llm, HELLO, 4).token_ids != first["token_ids"][:4]
    assert "max_tokens must be a whole number" in third["error"]


def test_json_as_exports_write_it_gives_the_clean_answer(llm, tmp_path):
    rows = [{"messages": [{"role": "User ", "content": "Hello"}], "max_tokens": limit} for limit in (6.0, "6")]
    (source := tmp_path / "in.json").write_text(f"```json\n{json.dumps(rows, indent=1)}\n```")
    assert [row["token_ids"] for row in generate(source)] == [greedy(llm, HELLO, 6).token_ids] * 2


def test_failed_rows_are_tried_again_in_place_and_no_row_stops_the_rest(tmp_path):
    lines = ['{"id": NaN, "prompt": "a", "seed": NaN}', json.dumps({"prompt": "x" * 100}), "{oops"]
    lines += [
        json.dumps({"id": "huge", "prompt": "1" * (9 << 20)}),
        '{"id": %s, "prompt": "a"}' % ("[" * 99 + "]" * 99),
    ]
    lines += ['{"messages": [3]}', '{"prompt": "a", "max_tokens": "x"}', '{"id": 1e999, "prompt": "b"}']
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    before = generate(source, "--max-model-len", 64)
    assert [int("error" in row) for row in before] == [0, 1, 1, 1, 1, 1, 1, 0]
    assert "--max-model-len" in before[1]["error"] and "longer than" in before[3]["error"]
    source.write_text("\n".join(lines).replace("{oops", '"mended"'))
    after = generate(source, "--max-model-len", 256)
    assert [int("error" in row) for row in after] == [0, 0, 0, 1, 1, 1, 1, 0]
    assert (after[0], after[2]["prompt"], after[3:]) == (before[0], "mended", before[3:])
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def answer(path, failing=(), room=None):
    """Four entries, on a disk that has `room` bytes for each file. Returns those that were asked for."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room or limits[0], limits[1]))
    try:
        with AnswerFile(path, [Entry(line, "p") for line in range(4)], None, lambda line: None) as answers:
            asked = list(answers.pending)
            for index in asked:
                answers.put(index, {"error": "no"} if index in failing else {"text": f"answer {index}"})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return asked


@pytest.mark.parametrize("failed_before", [None, (1, 2)])
def test_a_disk_that_fills_at_any_byte_names_the_file_and_loses_nothing(tmp_path, failed_before):
    answer(tmp_path / "clean")
    whole = (tmp_path / "clean").read_bytes()
    for room in range(1, len(whole), 23):
        path = tmp_path / str(room)
        if failed_before:
            answer(path, failed_before)
        with pytest.raises(EveryflopError, match=f"Cannot write {path}: .* same command resumes"):
            answer(path, room=room)
        asked = answer(path)
        assert path.read_bytes() == whole
    assert asked == ([] if failed_before else [3])


def request(name, url="/v1/chat/completions", **body):
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", "temperature": 0} | body}
    )


@pytest.mark.slow
def test_run_batch_writes_what_openais_client_reads_and_resumes(llm, tmp_path):
    lines = [
        request("chat", messages=HELLO, max_completion_tokens=5),
        request("text", "/v1/completions", prompt="Hello", max_tokens=3, n=2),
        request("response", "/v1/responses", input="Hello", max_output_tokens=5),
        request("other model", messages=HELLO, model="n", max_tokens=1),
        request("streamed", messages=HELLO, stream=True),
        request("embedding", "/v1/embeddings", input="a"),
        request("wrong", messages="Hello"),
    ]
    (source := tmp_path / "in").write_text("\n".join(lines))
    (target := tmp_path / "out").write_text("last night's\n")
    arguments = "-i", source, f"--output_file={target}", *ENGINE, "-tp", 1, "--override-generation-config", "{}"
    assert command("run_batch", *arguments, "--served-model-name", "m").exit_code == 0
    rows = records(target)
    assert (tmp_path / "out.1").read_text() == "last night's\n"
    assert {tuple(row) for row in rows} == {("id", "custom_id", "response", "error")}
    assert [row["custom_id"] for row in rows] == [json.loads(line)["custom_id"] for line in lines]
    assert [row["response"]["status_code"] for row in rows] == [200, 200, 200, 404, 400, 400, 400]
    assert [row["error"]["error"]["param"] for row in rows[3:]] == ["model", "stream", "model", "messages"]
    chat, text, response = (row["response"]["body"] for row in rows[:3])
    assert ChatCompletion.model_validate(chat).choices[0].message.content == greedy(llm, HELLO, 5).text
    assert len(Completion.model_validate(text).choices) == 2
    assert Response.model_validate(response).output_text == greedy(llm, HELLO, 5).text

    source.write_text("\n".join([*lines, '{"body": {}}']))
    with pytest.raises(EveryflopError, match=r"line 8: .*custom_id"):
        command("run_batch", *arguments, "--served-model-name", "m", "n")
    again = records(target)
    assert (again[:3], again[3]["response"]["status_code"], len(again)) == (rows[:3], 200, 8)


@pytest.mark.slow
def test_generate_answers_an_openai_batch_with_its_own_model_and_flags(llm, tmp_path):
    lines = [request("a", messages=HELLO, model="gpt-4o-mini"), request("b", messages=HELLO, max_tokens=2)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    texts = [row["response"]["body"]["choices"][0]["message"]["content"] for row in generate(source)]
    assert texts == [greedy(llm, HELLO, 4).text, greedy(llm, HELLO, 2).text]


@pytest.mark.slow
def test_run_batch_reads_and_writes_signed_urls(tmp_path):
    uploads = {}

    class Store(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/in?sig=a%2Fb" else 403)
            self.end_headers()
            self.wfile.write(request("a", messages=HELLO, model=MODEL, max_tokens=1).encode())

        def do_PUT(self):
            uploads[self.path] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Store) as store:
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{store.server_port}"
        flags = "-o", f"{root}/out?sig=c", "--output-tmp-dir", tmp_path, *ENGINE
        try:
            with pytest.raises(EveryflopError, match=rf"^GET {root}/in failed \(403\)\.$"):
                command("run_batch", "-i", f"{root}/in?sig=secret", *flags)
            command("run_batch", "-i", f"{root}/in?sig=a%2Fb", *flags)
        finally:
            store.shutdown()
    assert uploads["/out?sig=c"]["response"]["status_code"] == 200 and not list(tmp_path.iterdir())
