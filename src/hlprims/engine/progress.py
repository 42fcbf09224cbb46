"""Progress bars, on a terminal or in a notebook. They move only when told, to disturb no timing."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from hlprims.runtime import locks

Item = TypeVar("Item")


@contextlib.contextmanager
def bar(doing: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that is told the share of the work that is done."""
    with locks.no_fork:  # A call that finds its kernels should not wait for these.
        from rich.console import Console
        from rich.progress import Progress

    console = Console(stderr=True)
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(console=console, auto_refresh=False, transient=True, disable=is_hidden) as bars:
        task = bars.add_task(doing, total=1)
        yield lambda share: bars.update(task, completed=share, refresh=True)


def progress(items: Iterable[Item], total: int, doing: str) -> Iterator[Item]:
    with bar(doing) as show:
        for done, item in enumerate(items, 1):
            yield item
            show(done / total)
