"""The Markdown table, and its place between two markers in a README."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

from everyflop.apps.prwall.wall import STATUS_NAMES, Wall
from everyflop.core.errors import InputError

START_MARKER = "<!-- prwall:start -->"
END_MARKER = "<!-- prwall:end -->"
MAX_README_BYTES = 16 << 20

# Character references, not backslashes: renderers disagree about a backslash before a pipe.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$@{}]|:(?=\S)")
_WIDE_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def _escape(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)


def render_table(wall: Wall, rows: int) -> str:
    summary = f"[{wall.summary}]({wall.site_url})" if wall.site_url else wall.summary
    lines = [f"{summary}."]
    if wall.upstream:
        lines += ["", "| Project | Pull request | Status | Date |", "|---|---|---|---|"]
    for entry in wall.upstream[:rows]:
        link = f"[{_escape(entry.pull.title)}]({entry.pull.url})"
        lines.append(f"| {_escape(entry.project)} | {link} | {STATUS_NAMES[entry.status]} | {entry.date:%Y-%m-%d} |")
    if len(wall.upstream) > rows:
        lines += ["", f"And {len(wall.upstream) - rows:,} earlier."]
    return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class Readme:
    """A file cut at its markers. Every byte outside them is written back as it was."""

    head: str
    tail: str
    encoding: str

    def with_table(self, table: str) -> bytes:
        newline = "\r\n" if "\r\n" in self.head + self.tail else "\n"
        middle = f"\n\n{table}\n".replace("\n", newline)
        if self.encoding == "latin-1":
            middle = middle.encode("ascii", "xmlcharrefreplace").decode()
        return (self.head + middle + self.tail).encode(self.encoding)


def read_readme(path: Path) -> Readme:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Create it, with the lines {START_MARKER} and {END_MARKER}.")
    if path.stat().st_size > MAX_README_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_README_BYTES:,} bytes.")
    data = path.read_bytes()
    encoding = _WIDE_ENCODINGS.get(data[:2], "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # Latin-1 gives back any bytes unchanged, whichever code page they are in.
        encoding, text = "latin-1", data.decode("latin-1")
    starts, ends = (list(re.finditer(rf"<!--\s*prwall:{word}\s*-->", text)) for word in ("start", "end"))
    if len(starts) != 1 or len(ends) != 1 or starts[0].end() > ends[0].start():
        raise InputError(
            f"{path} needs one {START_MARKER} and, after it, one {END_MARKER}. It has {len(starts)} and {len(ends)}."
        )
    return Readme(text[: starts[0].end()], text[ends[0].start() :], encoding)
