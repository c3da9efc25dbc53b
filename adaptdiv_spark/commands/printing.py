"""Plain text for the console."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from adaptdiv_spark.errors import printable
from adaptdiv_spark.redaction import without_passwords

if TYPE_CHECKING:
    from adaptdiv_spark.publishing.runs import Run


def print_table(rows: Sequence[Sequence[object]], indent: int = 2) -> None:
    """Left-aligned columns. Control characters in users' text are shown, not obeyed."""
    texts = [[_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(" " * indent + "  ".join(cells).rstrip())


def print_run(run: "Run") -> None:
    record, users = run.record, run.record["users"]
    kinds = {"popular": "with popular items only", "short": "short", "without_list": "got none"}
    details = [f"{users[kind]:,} {words}" for kind, words in kinds.items() if users[kind]]
    print(f"Served {users['served']:,} users" + (f" ({', '.join(details)})." if details else "."))
    before, after = record["diversity"]["candidates"], record["diversity"]["reranked"]
    names = {"ild": "ILD", "coverage": "Coverage", "gini_equity": "Gini equity"}
    print_table([["", "before", "after"], *([n, before[k], after[k]] for k, n in names.items())])
    print_remarks(record)
    print(without_passwords(f"Lists: {run.lists}\nReport: {run.folder}/report.html"))


def print_remarks(record: dict[str, Any]) -> None:
    """The rows that a job left out, and its notes."""
    for key, rows in record["rows"].items():
        if rows["left_out"]:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in rows["left_out"].items())
            print(f"Left out of {key}: {reasons}.")
    for note in record["notes"]:
        print(printable(f"Note: {note}"))


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.4f}"
    return printable("-" if cell is None else str(cell))
