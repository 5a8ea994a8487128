"""The page at /, in Chromium."""

import re

import pytest

from tests.server.running import PATIENCE_S, running_server
from tests.server.scripted_engine import say

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="window.hit=1"><script>window.hit=1</script> <b>bold</b> &amp; 世界'


def test_chat_and_gauges_behind_a_key(script_folder, browser, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_S * 1000)
    with running_server(script_folder, "--api-key", "k", "--served-model-name", "<i>m</i>", scripted=True) as server:
        page = browser.new_page(viewport={"width": 1200, "height": 700})
        page.set_default_timeout(PATIENCE_S * 1000)
        urls, errors = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        expect(page.locator("#status")).to_have_text("This server needs an API key.")
        page.fill("#key", "k")
        page.press("#key", "Enter")
        expect(page.locator("#status")).to_have_text("<i>m</i> · script · float32")

        def ask(text):
            page.fill("#question", text)
            page.press("#question", "Enter")
            return page.locator(".assistant").last

        answer = ask(say(f"<think>Careful.</think>{MARKUP}"))
        expect(answer.locator(".note")).to_contain_text("tokens/s")
        assert answer.locator(".content").text_content() == MARKUP
        assert answer.locator(".reasoning").text_content() == "Careful."
        assert page.locator("#log img, #log script, #log b").count() == 0 and page.evaluate("window.hit") is None

        endless = {"prompt": "a", "ignore_eos": True, "max_tokens": None, "stream": True, "n": 3}
        with server.open("/v1/completions", endless, {"x-api-key": "k"}):
            expect(page.locator("#running output")).to_have_text("3")
            expect(page.locator("#cache output")).to_have_text("0.3%")
            for gauge in ("rate", "roofline", "token-gap"):
                expect(page.locator(f"#{gauge} output")).to_have_text(re.compile("[1-9]"))
            page.screenshot(path=tmp_path / "page.png")
        expect(ask("REFUSE").locator(".failed")).to_have_text("The engine refuses this prompt.")
        assert all(url.startswith(server.url) for url in urls) and not errors
        page.close()
