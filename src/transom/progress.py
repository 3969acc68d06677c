"""Progress of slow work, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PATIENCE = 1.0  # seconds; quicker work shows nothing


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that reports how much more is done."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    task, show_from = bar.add_task(label, total=total), time.monotonic() + PATIENCE

    def advance(amount: int) -> None:
        nonlocal show_from
        bar.advance(task, amount)
        if time.monotonic() > show_from:
            show_from = float("inf")
            bar.start() if console.is_terminal else console.print(f"{label}...", highlight=False)

    try:
        yield advance
    finally:
        if not bar.disable:
            bar.stop()
