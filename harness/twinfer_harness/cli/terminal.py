"""What the commands print, and how they exit."""

import enum
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.text import Text

from twinfer.errors import ArgumentError, DeviceError, ExecutionError, OperandError, TwinferError
from twinfer_harness.system.text import plain


class Exit(enum.IntEnum):
    """From the least to the most pressing, which is what a command with several models gives."""

    AGREE = 0
    INCONCLUSIVE = 4
    BAD_INPUT = 2
    NO_DEVICE = 3
    DISAGREE = 1


_STYLES = {Exit.AGREE: "green", Exit.DISAGREE: "red", Exit.INCONCLUSIVE: "yellow"}


def most_pressing(statuses: Iterable[Exit]) -> Exit:
    return max(statuses, key=list(Exit).index, default=Exit.AGREE)


def say(line: str, style: str = "", *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True)
    encodable = plain(line).encode(console.encoding, "backslashreplace").decode(console.encoding)
    # Under a progress bar, `sys.stderr` is a stand-in that writes above the bar.
    stream = (stderr and sys.stderr) or console.file
    try:
        with console.capture() as styled:
            console.print(Text(encodable, style))
        stream.write(styled.get())
        stream.flush()
    except OSError as error:
        # A reader such as `head` may leave early. The files and the exit status are still due.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), console.file.fileno())
        if not (stderr or isinstance(error, BrokenPipeError)):
            raise ArgumentError(f"cannot write the output: {error.strerror or error}") from None


def say_report(lines: Iterator[str], status: Exit) -> None:
    """Print a report, with its first line in the colour of the status."""
    say(next(lines), f"bold {_STYLES[status]}")
    for line in lines:
        say(line)


def complain(error: TwinferError, about: str = "") -> Exit:
    subject = "" if about in str(error) else f"{about}: "
    for line in f"twinfer: {subject}{error}".split("\n"):
        say(line, stderr=True)
    if isinstance(error, DeviceError | ExecutionError) and not isinstance(error, OperandError):
        return Exit.NO_DEVICE
    return Exit.BAD_INPUT


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numbers: range) -> None:
    """Columns at the positions in `numbers` are aligned right. No cell is cut or wrapped."""
    lines = [[plain(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for index, line in enumerate(lines):
        cells = (
            cell.rjust(width) if column in numbers else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(line, widths))
        )
        say("  ".join(cells).rstrip(), "" if index else "bold")


@contextmanager
def progress(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal's stderr, which pulses until it is told how much is done of how much."""
    console = Console(stderr=True, soft_wrap=True)
    if not console.file.isatty():
        yield lambda done, total: None
        return
    from rich.progress import Progress

    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(plain(what)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
