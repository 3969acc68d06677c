"""Writing a model's text, and progress, to the terminal."""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from transom.engine.completion import Stream

T = TypeVar("T")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(stream: "Stream") -> None:
    """Print text as it comes. A terminal gets no control characters, with which a document could steer it."""
    on_terminal = sys.stdout.isatty()
    with stream:
        for piece in stream:
            print(_CONTROLS.sub("", piece) if on_terminal else piece, end="", flush=True)
    print(flush=True)
    if stream.completion and stream.completion.finish_reason == "length":
        print(f"Stopped at the length limit, after {len(stream.completion.token_ids):,} tokens.", file=sys.stderr)


def progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    if not sys.stderr.isatty():
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, label, total, console=Console(stderr=True), transient=True, refresh_per_second=2))
