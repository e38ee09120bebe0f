"""Progress bars, and tables of results."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import groupby
from typing import TYPE_CHECKING, Any

from dinokit.cli.processes import is_first_process

if TYPE_CHECKING:
    from dinokit.data.support.progress import Progress

_SECONDS_BETWEEN_LINES = 15.0


def say(text: str = "") -> None:
    """Print a line, once for the whole job."""
    if is_first_process():
        print(text, flush=True)


@contextlib.contextmanager
def progress_display() -> Iterator[Progress]:
    """Show progress on standard error: bars on a terminal, and plain lines in a log."""
    if not is_first_process():
        yield lambda stage, done, total: None
    elif not sys.stderr.isatty():
        yield _Lines()
    else:
        from rich import console, progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        terminal, tasks = console.Console(stderr=True), {}
        with progress.Progress(*columns, console=terminal, refresh_per_second=2) as bars:

            def show(stage: str, done: int, total: int) -> None:
                if stage not in tasks:
                    tasks[stage] = bars.add_task(stage, total=total, completed=done)
                bars.update(tasks[stage], total=total, completed=done)

            yield show


class _Lines:
    def __init__(self) -> None:
        self._stage, self._start, self._first = "", 0.0, 0
        self._printed_at, self._printed = 0.0, -1

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not is_first_process():  # A rank of `train` learns that only once it has met the others.
            return
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._start, self._first = stage, now, done
        elif done == self._printed or (
            done < total and now - self._printed_at < _SECONDS_BETWEEN_LINES
        ):
            return
        self._printed_at, self._printed = now, done
        elapsed, timing = now - self._start, ""
        if done == total:
            timing = f", done in {duration(elapsed)}"
        elif done > self._first:
            timing = f", {duration(elapsed * (total - done) / (done - self._first))} left"
        print(f"{stage}: {done}/{total}{timing}", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """Return hours, minutes and seconds."""
    return str(timedelta(seconds=round(seconds)))


def file_size(count: float) -> str:
    """Return a number of bytes in a fitting unit."""
    from rich.filesize import decimal

    return decimal(int(count))


def show_record(record: Mapping[str, Any], *, as_json: bool = False) -> None:
    """Print names and values, one pair to a line."""
    if as_json:
        say(json.dumps(record, indent=2))
        return
    width = max(map(len, record))
    for key, value in record.items():
        say(f"{key.replace('_', ' '):<{width}}  {_text(value)}")


def show_rows(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print a table for each run of rows that have the same columns."""
    for columns, run in groupby(rows, key=tuple):
        lines = [columns, *([_text(value) for value in row.values()] for row in run)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            say("  ".join(map(str.ljust, line, widths, strict=False)).rstrip())
        say()


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        more = f", ... ({len(value)} in all)" if len(value) > 12 else ""
        return f"[{', '.join(map(_text, value[:12]))}{more}]"
    return "-" if value is None else str(value)
