import html
import random
import re
from datetime import timedelta
from html.parser import HTMLParser
from xml.etree import ElementTree

import feedparser
import pytest
from markdown_it import MarkdownIt

from everyflop.core.errors import InputError
from tests.apps.prwall.fake_github import START

PIECES = [
    *"\\|`*_[]()<>&\"'~$#!@:",
    "<b>",
    "</script>",
    "]]>",
    "&amp;",
    "<!-- prwall:end -->",
    "{{ 1 }}",
    "é",
    "漢",
    "🚀",
]


class Links(HTMLParser):
    """The text of each link to a pull request, and every tag of the document."""

    def __init__(self, source):
        super().__init__()
        self.titles, self.tags, self._inside = [], [], False
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._inside = "/pull/" in dict(attrs).get("href", "")
        if self._inside:
            self.titles.append("")

    def handle_endtag(self, tag):
        self._inside = False

    def handle_data(self, data):
        if self._inside:
            self.titles[-1] += data


def test_titles_stay_text_in_every_format(github, build, site):
    chance = random.Random(14)
    titles = ["".join(chance.choices(PIECES, k=8)) for _ in range(120)]
    for title in [*titles, "a\x00b\x1b\r\nc\td\u202e\ud800\uffff"]:
        github.add(title=title, labels=[title])
    expected = ["a\ufffdb\ufffd c d\ufffd\ufffd\ufffd", *reversed(titles)]
    data = build(toml='title = "<u>&\\u0001"\nreadme_rows = 500\nrepos."*".name = "<u>|\\""')

    assert [pull["title"] for pull in data["pull_requests"]] == expected
    page = Links((site / "index.html").read_text())
    assert page.titles == expected
    assert page.tags.count("script") == 1 and "u" not in page.tags
    table = Links(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((site / "prs.md").read_text()))
    assert table.titles == expected
    assert table.tags.count("td") == 4 * len(expected) and "u" not in table.tags
    items = ElementTree.parse(site / "feed.xml").findall(".//item")
    assert [item.findtext("title").split(": ", 1)[1] for item in items] == expected
    assert [html.unescape(item.findtext("description")).split(": ", 1)[1] for item in items] == expected
    assert not any("<" in item.findtext("description") for item in items)
    assert not feedparser.parse((site / "feed.xml").read_bytes()).bozo
    badge = ElementTree.parse(site / "badge.svg")
    assert badge.findtext("{*}title").startswith("<u>&\ufffd: 121 merged")
    assert [text.text for text in badge.findall(".//{*}text")] == ["upstream", "121 merged"]


def test_a_merge_enters_the_feed_once(github, build, site):
    def read_feed():
        build(site_url="https://wall.example/me")
        feed = feedparser.parse((site / "feed.xml").read_bytes())
        assert (feed.bozo, feed.version, feed.feed.link) == (False, "rss20", "https://wall.example/me/")
        return feed.entries

    item = github.add(state="open")
    assert read_feed() == []
    github.merge(item)
    [first] = read_feed()
    assert (first.link, first.published_parsed[:3]) == (item["html_url"], (2026, 3, 1))
    item.update(title="Retitled", repository_url=f"{github.url}/repos/new/name")
    [second] = read_feed()
    assert second.title == "new/name#1: Retitled"
    assert first.id == second.id == "prwall:127.0.0.1:1:merged"


@pytest.mark.parametrize(("days", "first", "bars"), [(80, "Dec 2025", 4), (1800, "Q1 2021", 21), (5000, "2012", 15)])
def test_the_timeline_keeps_quiet_periods_and_fits(github, build, site, days, first, bars):
    github.add(created=START - timedelta(days=days))
    github.add(state="open", created=START)
    build()
    periods = re.findall(r'role="img" aria-label="(.*?): (\d+) merged, (\d+) in', (site / "index.html").read_text())
    assert periods[0][0] == first
    assert [period[1:] for period in periods] == [("1", "0"), *[("0", "0")] * (bars - 2), ("0", "1")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_readme_changes_only_between_its_markers(github, build, tmp_path, encoding, newline):
    head, tail = f"# Café €{newline}<!-- prwall:start -->", f"<!--prwall:end-->{newline}Bye  "
    readme = tmp_path / "README.md"
    readme.write_bytes(f"{head}stale{tail}".encode(encoding))
    github.add(title="漢 <!-- prwall:end -->")
    build(readme=readme)
    written = readme.read_bytes()
    text = written.decode(encoding)
    assert written == text.encode(encoding)
    assert text.startswith(head) and text.endswith(tail) and "stale" not in text
    assert text.count("\n") == text.count(newline)
    assert Links(MarkdownIt().enable("table").render(text)).titles == ["漢 <!-- prwall:end -->"]
    build(readme=readme)
    assert readme.read_bytes() == written


@pytest.mark.parametrize("markers", [[], ["start"], ["end", "start"], ["start", "end", "start", "end"]])
def test_a_readme_with_wrong_markers_is_left_alone(github, build, tmp_path, markers):
    readme = tmp_path / "README.md"
    text = "".join(f"<!-- prwall:{word} -->\n" for word in markers)
    readme.write_text(text)
    with pytest.raises(InputError, match="needs one"):
        build(readme=readme)
    assert (readme.read_text(), github.requests) == (text, [])


def test_someone_elses_page_is_not_overwritten(build, site):
    site.mkdir()
    (site / "index.html").write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        build()
    assert (site / "index.html").read_text() == "mine"


def test_a_file_that_cannot_be_written_changes_no_other(github, build, site, tmp_path):
    build()
    (site / "prs.md").unlink()
    (tmp_path / "file").touch()
    (site / "prs.md").symlink_to(tmp_path / "file" / "below")
    before = {path: path.read_bytes() for path in site.iterdir() if path.is_file()}
    github.add(created=github.now)
    with pytest.raises(OSError):
        build()
    assert {path: path.read_bytes() for path in site.iterdir() if path.is_file()} == before
