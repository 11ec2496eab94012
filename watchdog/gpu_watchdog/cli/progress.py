"""A progress bar for commands that read a long history."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float, float | None], None]]:
    """Call it with how much is done, and of how much if that is known. It shows only if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)

        def show(done: float, total: float | None) -> None:
            bar.tasks[0].total = total  # `update` cannot take it back.
            bar.update(task, completed=done)

        yield show
