"""Plain text for the console. Control characters in users' text are shown, and never obeyed."""

import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from adaptdiv_spark.errors import printable
from adaptdiv_spark.redaction import without_passwords
from adaptdiv_spark.report import Cell, TextTable, Verdict, text_of
from adaptdiv_spark.report.runs import run_overview

if TYPE_CHECKING:
    from adaptdiv_spark.publishing.runs import Run

_WIDEST = 100
_UNMATCHED = {"users": "users with no row in the log", "items": "items outside the catalogue"}


def say(*lines: str, file: TextIO | None = None) -> None:
    """In place of `print`, for any line that may hold users' text or paths."""
    for line in lines:
        print(printable(without_passwords(line)), file=file or sys.stdout)


def print_table(rows: Sequence[Sequence[object]], indent: int = 2) -> None:
    """Left-aligned columns."""
    texts = [[printable(text_of(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        say(" " * indent + "  ".join(cells).rstrip())


def print_overview(verdict: Verdict, tables: Sequence[TextTable]) -> None:
    say(verdict.headline, "")
    margin = max(map(len, verdict.points), default=0) + 4
    width = min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else 10**6
    for label, text in verdict.points.items():
        first, later = f"  {label}".ljust(margin), " " * margin
        say(*textwrap.wrap(printable(text), width, initial_indent=first, subsequent_indent=later))
    for table in tables:
        say("")
        cells = [cell if isinstance(cell, Cell) else Cell(str(cell)) for cell in table.header]
        header = [[cell.text for cell in cells], [cell.key and f"({cell.key})" for cell in cells]]
        print_table([*filter(any, header), *table.rows])
    say("")


def print_run(run: "Run") -> None:
    print_overview(*run_overview(run.record))
    print_remarks(run.record)
    say(f"Lists: {run.lists}", f"Report: {run.folder}/report.html")


def print_remarks(record: dict[str, Any], file: TextIO | None = None) -> None:
    say(*remarks(record), *(f"Note: {note}" for note in record["notes"]), file=file)


def remarks(record: dict[str, Any]) -> list[str]:
    """Sentences on the rows that a job left out or could not match."""
    found = []
    for key, rows in record["rows"].items():
        if rows["left_out"]:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in rows["left_out"].items())
            found.append(f"Left out of {key}: {reasons}.")
        counts = rows.get("unmatched", {}).items()
        if unmatched := [f"{n:,} {_UNMATCHED[kind]}" for kind, n in counts if n]:
            found.append(f"Not matched in {key}: {', '.join(unmatched)}.")
        if future := rows.get("future"):
            found.append(f"Rows of {key} that are dated in the future: {future:,}.")
    return found
