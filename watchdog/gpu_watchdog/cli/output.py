"""Prints tables, JSON and CSV, also when time runs out. Outside text never becomes an escape code or a formula."""

import csv
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gpu_watchdog.cli.options import Format
from gpu_watchdog.model.text import one_line

_LONGEST_CELL = 4000


Row = Mapping[str, Any]


Columns = Mapping[str, Callable[[Row], object]]


def print_rows(rows: Iterable[Row], output: Format, fields: Sequence[str], columns: Columns, empty: str) -> None:
    """JSON and CSV have the `fields` as they are; the table has `columns`, worded for people."""
    if output is Format.JSON:
        print(json.dumps(every := list(rows), indent=None if len(every) > 1000 else 2))
    elif output is Format.CSV:
        print_csv(fields)
        for row in rows:
            print_csv([row[field] for field in fields])
    elif cells := [[cell(row) for cell in columns.values()] for row in rows]:
        print_table(list(columns), cells)
    else:
        print(empty)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain aligned text: nothing is cut to fit, `grep` works, and 80,000 rows take a moment."""
    columns = [_cells(column) for column in zip([head.upper() for head in heads], *rows, strict=True)]
    layout = "  ".join(f"%-{max(map(len, column))}s" for column in columns)
    print("\n".join([(layout % line).rstrip() for line in zip(*columns, strict=True)]))


def _cells(column: Iterable[object]) -> list[str]:
    texts = [(value if type(value) is str else _text(value)) or "-" for value in column]
    # Nearly every column is clean, and checking it whole is far quicker than checking each cell.
    is_clean = "".join(texts).isprintable() and max(map(len, texts)) <= _LONGEST_CELL
    return texts if is_clean else [_text(text) for text in texts]


def print_csv(values: Iterable[object]) -> None:
    cells = (
        value if isinstance(value, int | float) and not isinstance(value, bool) else _text(value) for value in values
    )
    safe = (f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell for cell in cells)
    csv.writer(sys.stdout, lineterminator="\n").writerow(safe)


def _text(value: object) -> str:
    if value is None:
        return ""
    if type(value) is int:
        return str(value)
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _LONGEST_CELL)


@contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    """A closed pipe ends the printing, and leaves the exit status alone."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again as it ends, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(one_line(line, 4000).rstrip())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


@contextmanager
def hard_timeout(seconds: float, on_timeout: Callable[[], object], status: int) -> Iterator[None]:
    def give_up() -> None:
        try:
            on_timeout()
            sys.stdout.flush()
        finally:
            os._exit(status)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
