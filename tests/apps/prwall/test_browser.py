from datetime import timedelta

import pytest
from playwright.sync_api import expect

from tests.apps.prwall.fake_github import START

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)


@pytest.fixture
def address(github, build, site):
    github.add(title="Speed up the café parser", created=START - timedelta(days=800))
    for _ in range(8):
        github.add()
    github.add("pytorch/pytorch", "closed", "Fuse the norm", ["Merged", "module: cuda"])
    github.add("pytorch/pytorch", "open", "<img src=x onerror=alert(1)>" + "long" * 60)
    github.add(state="draft", title="Sketch a parser")
    github.add(state="closed", title="Rewrite everything")
    build()
    return (site / "index.html").as_uri()


@pytest.mark.parametrize("width", [1280, 360])
def test_filters_narrow_the_wall(browser, address, width):
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", errors.append)
        page.goto(address)
        titles = page.locator("li a:visible")
        expect(titles).to_have_count(8)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("img").count() == 0

        search = page.get_by_role("searchbox")
        search.fill("PARSER")
        expect(titles).to_have_text(["Speed up the café parser", "Sketch a parser"])
        page.get_by_label("Status").select_option("draft")
        page.reload()
        expect(titles).to_have_text(["Sketch a parser"])
        expect(page.locator("output")).to_have_text("1 of 13 match.")
        page.get_by_role("button", name="Clear").click()
        expect(titles).to_have_count(8)

        for query, title in (("cafe speed", "Speed up the café parser"), ("cuda", "Fuse the norm")):
            search.fill(query)
            expect(titles).to_have_text([title])
        search.fill("")
        page.get_by_label("Project").select_option("pytorch/pytorch")
        expect(titles).to_have_count(2)
        page.get_by_label("Year").select_option("2023")
        expect(page.locator("output")).to_have_text("Nothing matches.")
        page.get_by_label("Project").select_option("")
        expect(titles).to_have_text(["Speed up the café parser"])
        assert errors == []


def test_every_row_can_be_reached_without_javascript(browser, address):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(address)
        expect(page.locator("form")).to_be_hidden()
        for text in ("3 earlier", "Draft 1", "Closed unmerged 1"):
            page.locator("summary", has_text=text).click()
        expect(page.locator("li a:visible")).to_have_count(13)


def test_the_theme_follows_the_system_until_switched(browser, address):
    with browser.new_context(color_scheme="dark") as context:
        page = context.new_page()
        page.goto(address)
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 22)")
        page.get_by_label("Switch between light and dark").click()
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
