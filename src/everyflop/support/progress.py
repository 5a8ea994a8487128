"""Progress bars on stderr, drawn only when it is a terminal."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")

_hidden = False


def hide_progress() -> None:
    """For a process that shares its terminal with one that draws the same bars."""
    global _hidden
    _hidden = True


@contextmanager
def progress_bar(label: str, total: int, enabled: bool = True, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that moves the bar on by some count."""
    if _hidden or not (enabled and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(label, total=total, completed=done)
        yield lambda count: progress.advance(task, count)


def track(items: Collection[Item], label: str) -> Iterator[Item]:
    with progress_bar(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
