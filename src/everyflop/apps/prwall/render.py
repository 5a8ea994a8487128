"""Turns a wall into the files of its site."""

from email.utils import format_datetime
from functools import cache
from importlib.resources import files
from urllib.parse import urlsplit

import jinja2
import msgspec

from everyflop.apps.prwall.markdown import render_table
from everyflop.apps.prwall.wall import STATUS_NAMES, Wall

DATA_VERSION = 1
FEED_ITEMS = 200
GENERATOR = "everyflop prwall"


def read_template(name: str) -> str:
    return (files("everyflop.apps.prwall") / "templates" / name).read_text(encoding="utf-8")


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(thousands="{:,}".format, rfc822=format_datetime)
    environment.globals.update(generator=GENERATOR, status_names=STATUS_NAMES, asset=read_template)
    return environment


def _render_data(wall: Wall) -> str:
    pulls = [
        {
            "id": entry.pull.id,
            "repository": entry.pull.repository,
            "number": entry.pull.number,
            "project": entry.project,
            "title": entry.pull.title,
            "url": entry.pull.url,
            "status": entry.status,
            "ground": entry.ground,
            "labels": entry.pull.labels,
            "created_at": entry.pull.created_at,
            "closed_at": entry.pull.closed_at,
            "merged_at": entry.date if entry.status == "merged" else None,
        }
        for entry in wall.entries
    ]
    data = {"version": DATA_VERSION, "user": wall.login, "updated_at": wall.read_at, "totals": wall.totals}
    return msgspec.json.format(msgspec.json.encode(data | {"pull_requests": pulls}), indent=1).decode() + "\n"


def render_site(wall: Wall, table_rows: int) -> dict[str, str]:
    """Each file's name and content."""
    template = _templates().get_template
    merges = [entry for entry in wall.entries if entry.status == "merged"][:FEED_ITEMS]
    return {
        "index.html": template("index.html").render(wall=wall),
        "feed.xml": template("feed.xml").render(wall=wall, merges=merges, host=urlsplit(wall.profile_url).hostname),
        "badge.svg": template("badge.svg").render(wall=wall),
        "prs.json": _render_data(wall),
        "prs.md": render_table(wall, table_rows),
    }
