"""What the commands print. Users' text is never read as markup, nor sent raw to a terminal."""

import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TextIO

import msgspec

from airflow_redcap_etl.core.errors import EtlError, error_text
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import Message
from airflow_redcap_etl.core.values import time_zone
from airflow_redcap_etl.runner import OnProgress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNWRAPPED = 10_000  # columns, where the output is not a terminal


def _printable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return _CONTROL.sub("?", text).encode(encoding, "backslashreplace").decode(encoding)


def _write(text: str, stream: TextIO) -> None:
    with suppress(BrokenPipeError):  # a reader that has left must not stop a load
        print(_printable(text, stream), file=stream, flush=True)


def say(text: str = "") -> None:
    _write(text, sys.stdout)


def complain(text: str) -> None:
    _write(text, sys.stderr)


def show_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def show_message(message: Message) -> None:
    if message.level == "info" and not message.quiet:
        say(str(message))
    else:
        show_aside(message)


def show_aside(message: Message) -> None:
    """Show warnings and errors. An error is shown even if the config asks for quiet."""
    if message.level == "error":
        complain(str(message))
    elif message.level == "warning" and not message.quiet:
        complain(f"Warning: {message}")


def show_error(error: BaseException) -> None:
    complain(error_text(error))
    show_frames(error)


def show_frames(error: BaseException) -> None:
    """Show where an unforeseen error arose, without its text, which may hold data."""
    if not isinstance(error, EtlError | OSError | KeyboardInterrupt):
        complain("".join(traceback.format_tb(error.__traceback__)).rstrip())


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str | int]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading, cell in zip(headings, rows[0], strict=True):
        table.add_column(
            heading, justify="right" if isinstance(cell, int) else "left", overflow="fold"
        )
    for row in rows:
        cells = (f"{cell:,}" if isinstance(cell, int) else cell for cell in row)
        table.add_row(*(Text(_printable(cell, sys.stdout)) for cell in cells))
    say()
    Console(width=None if sys.stdout.isatty() else _UNWRAPPED).print(table)


def show_lines(rows: Iterable[Sequence[str]]) -> None:
    """Print each row as one line, however long. All but its last cell are aligned."""
    lines = [[cell.partition("\n")[0] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for *cells, last in lines:
        say("  ".join([*map(str.ljust, cells, widths), last]).rstrip())


def local_time(moment: datetime | None, process: Process) -> str:
    if moment is None:
        return "none"
    return moment.astimezone(time_zone(process.settings.timezone)).isoformat(" ", "seconds")


def show_rows(rows: Mapping[str, int], heading: str = "Rows") -> None:
    show_table(("Table", heading), rows.items())


@contextmanager
def progress_bar() -> Iterator[OnProgress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=1)
        # Rich stops the clock of a task that was ever complete.
        yield lambda step, share: bar.update(task, description=step, completed=min(share, 0.999))
