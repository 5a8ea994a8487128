"""Images on every protocol, with the official clients, and on the page."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pictures import data_url, file_of, image_part, noise, save_image_tokenizer
from tests.server.running import PATIENCE_S, running_server

WIDE, TALL = data_url(noise(64, 32)), data_url(noise(32, 96))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_image_tokenizer(tmp_path_factory.mktemp("qwen"), {"model_type": "qwen3_vl"})
    flags = "--limit-mm-per-prompt", "image=3", "--mm-processor-kwargs.min_pixels", 1024
    with running_server(
        folder, *flags, "--allowed-media-domains", "127.0.0.1", scripted="tests.server.seeing_engine"
    ) as it:
        yield it


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def test_chat_completions_take_images_and_count_their_tokens(server):
    body = chat(image_part(WIDE), {"type": "text", "text": "and"}, image_part(TALL))
    answer = server.openai().chat.completions.create(model=server.model, **body)
    assert answer.choices[0].message.content == "64x32 32x96"
    text_alone = server.ok("/tokenize", chat("and"))["count"]
    assert answer.usage.prompt_tokens == server.ok("/tokenize", body)["count"] == text_alone + (2 + 2) + (3 + 2)


def test_responses_take_images_in_results_and_recall_them(server):
    client = server.openai()
    items = [
        {"role": "user", "content": [{"type": "input_image", "image_url": WIDE, "detail": "auto"}]},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": TALL}]},
    ]
    first = client.responses.create(model=server.model, input=items, truncation="auto")
    later = client.responses.create(model=server.model, input="Again?", previous_response_id=first.id)
    assert first.output_text == later.output_text == "64x32 32x96"


def test_messages_take_images_in_results(server):
    wide, tall = (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
        for url in (WIDE, TALL)
    )
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [tall]}
    messages = [
        {"role": "user", "content": [wide]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [result, {"type": "image", "source": {"type": "url", "url": WIDE}}]},
    ]
    client = server.anthropic()
    answer = client.messages.create(model=server.model, max_tokens=50, messages=messages)
    assert answer.content[0].text == "64x32 32x96 64x32"
    usage, counted = answer.usage, client.messages.count_tokens(model=server.model, messages=messages)
    assert counted.input_tokens == usage.input_tokens + usage.cache_creation_input_tokens


def test_a_refusal_names_the_image_as_the_client_wrote_it(server):
    broken = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    by_id = {"type": "input_image", "file_id": "file-1"}
    for path, body, words in (
        ("/v1/chat/completions", chat(*[image_part(WIDE)] * 4), "allows 3"),
        ("/v1/chat/completions", chat(image_part(WIDE)) | {"mm_processor_kwargs": {"a": 1}}, "--mm-processor-kwargs"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [by_id]}], "instructions": "a"},
            "input[0].content[0]",
        ),
        (
            "/v1/messages",
            chat({"type": "tool_result", "content": [broken]}) | {"max_tokens": 1, "system": "a"},
            "messages[0].content[0].content[0] cannot be used: it is not a PNG",
        ),
    ):
        status, answer = server.call(path, body)
        assert status == 400 and words in answer["error"]["message"], answer


def test_a_body_of_images_may_pass_the_limit_for_text(server):
    large = image_part(file_of(noise(1600, 1600), compress_level=0))
    assert server.ok("/v1/chat/completions", chat(large))["choices"][0]["message"]["content"] == "1600x1600"


def test_others_are_answered_while_images_are_awaited(server):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(6) as pool:
        silent.settimeout(PATIENCE_S)
        body = chat(image_part(f"http://127.0.0.1:{silent.getsockname()[1]}/a.png"))
        waiting = [pool.submit(server.ok, "/v1/chat/completions", body) for _ in range(6)]
        connections = [silent.accept()[0] for _ in waiting]
        for part, said in (("Hello", "none"), (image_part(TALL), "32x96")):
            assert server.ok("/v1/chat/completions", chat(part))["choices"][0]["message"]["content"] == said
        for connection in connections:
            with connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + file_of(noise(64, 32)))
        assert [one.result()["choices"][0]["message"]["content"] for one in waiting] == ["64x32"] * 6


@pytest.mark.slow
def test_the_page_takes_uploads_and_pastes_and_keeps_them(server, browser):
    from playwright.sync_api import expect

    def upload(name, kind, data):
        page.set_input_files("#files", {"name": name, "mimeType": kind, "buffer": data})

    expect.set_options(timeout=PATIENCE_S * 1000)
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.locator("#attach")).to_be_visible()
    upload("notes.txt", "text/plain", b"words")
    expect(page.locator("#notice")).to_contain_text("notes.txt is not a PNG")
    upload("broken.png", "image/png", b"words")
    expect(page.locator("#attached img")).to_have_count(1)
    page.click("#send")
    expect(page.locator("#notice")).to_contain_text("cannot be used")
    page.click("#attached button")
    upload("a.jpg", "image/jpeg", file_of(noise(64, 32), "JPEG"))
    expect(page.locator("#attached img")).to_have_count(1)
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.locator("#question").evaluate(paste, list(file_of(noise(32, 96))))
    expect(page.locator("#attached img")).to_have_count(2)
    page.fill("#question", "What are these?")
    page.click("#send")
    expect(page.locator(".note")).to_contain_text("tokens")
    page.reload()
    expect(page.locator("article img")).to_have_count(2)
    expect(page.locator("#attach")).to_be_visible()
    upload("large.png", "image/png", file_of(noise(1280, 1280), compress_level=0))
    expect(page.locator("#notice")).to_contain_text("cannot store the images")
    page.click("#send")
    expect(page.locator(".content").last).to_have_text("64x32 32x96 1280x1280")
    assert not errors
    page.close()
