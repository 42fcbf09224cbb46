"""Tables and complaints. Users' text is shown as it is, and never read as markup."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def complain(message: str) -> None:
    print("hlprims:", printable(" ".join(message.split())), file=sys.stderr)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A header that starts with ">" is for a column of numbers."""
    columns = [
        Column(
            h.removeprefix(">"), justify="right" if h.startswith(">") else "left", overflow="fold"
        )
        for h in headers
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
