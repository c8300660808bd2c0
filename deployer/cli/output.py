"""Prints: data on stdout, progress on stderr."""

import contextlib
import json
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
Cell = str | tuple[str, str]  # text, or text and its colour


def harmless(text: object) -> str:
    """Names come from specs and brokers, and must not steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def say(text: object = "", colour: str | None = None, *, err: bool = False) -> None:
    click.secho(harmless(text), fg=colour, err=err)


def notices(texts: Iterable[str]) -> None:
    for text in texts:
        say(f"Note: {text}", "yellow", err=True)


def as_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def table(heads: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    cells = [[(it, "") if isinstance(it, str) else it for it in row] for row in (heads, *rows)]
    cells = [[(harmless(text).replace("\n", r"\n"), colour) for text, colour in row] for row in cells]
    widths = [max(len(row[column][0]) for row in cells) for column in range(len(heads))]
    widths[-1] = 0
    return "\n".join(
        "  ".join(
            click.style(text.ljust(width), fg=colour or None, bold=number == 0 or None)
            for (text, colour), width in zip(row, widths, strict=True)
        )
        for number, row in enumerate(cells)
    )


class _Lines(logging.Handler):
    """One plain line for each event, as a CI log wants it."""

    def __init__(self) -> None:
        super().__init__()
        self.started = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            notices([record.getMessage()])
        elif record.levelno >= logging.INFO:
            say(f"[{time.monotonic() - self.started:5.1f}s] {record.getMessage()}", err=True)


class _Live(_Lines):
    """The same lines, and below them a spinner with what is going on now."""

    def __init__(self) -> None:
        from rich.console import Console

        super().__init__()
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.spinner = self.console.status("", refresh_per_second=6)

    def emit(self, record: logging.LogRecord) -> None:
        from rich.text import Text

        text = harmless(record.getMessage())
        if record.levelno >= logging.WARNING:
            self.console.print(f"Note: {text}", style="yellow")
        elif record.levelno >= logging.INFO:
            self.console.print(f"[{time.monotonic() - self.started:5.1f}s] {text}", style="dim")
        self.spinner.update(Text(text.partition(": ")[0] if record.levelno >= logging.INFO else text))
        self.spinner.start()

    def close(self) -> None:
        self.spinner.stop()
        super().close()


@contextlib.contextmanager
def progress() -> Iterator[None]:
    handler, log = _Live() if sys.stderr.isatty() else _Lines(), logging.getLogger("mqdeploy")
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
