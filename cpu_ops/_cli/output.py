"""What the commands print. Results go to standard output, and progress to standard error."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

_T = TypeVar("_T")
_SECONDS_BETWEEN_LINES = 15


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def progress(items: Iterable[_T], total: int, description: str) -> Iterable[_T]:
    """Shows a progress bar. It is redrawn only between items, since a refresh thread would disturb the timing.

    Where the output is no terminal, it prints a line now and then instead.
    """
    console, last_line = Console(stderr=True), time.monotonic()
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=total)
        for done, item in enumerate(items, 1):
            yield item
            if not console.is_terminal and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
                print(f"{description}: {done} of {max(done, total)}", file=sys.stderr)
                last_line = time.monotonic()
            bar.update(task, advance=1, refresh=True)


def print_table(
    rows: Iterable[Sequence[str]], header: Sequence[str] = (), title: str | None = None, left: int = 1
) -> None:
    """The first `left` columns are aligned left, for text, and the others right, for numbers."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, show_header=bool(header))
    for i, name in enumerate(header):
        table.add_column(name, justify="left" if i < left else "right")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))
