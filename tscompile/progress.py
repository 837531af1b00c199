"""Progress bars, on standard error when that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def bar(title: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the work done and the total."""
    console = Console(stderr=True)
    with Progress(console=console, disable=not (shown and console.is_terminal), redirect_stdout=False) as progress:
        task = progress.add_task(title, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
