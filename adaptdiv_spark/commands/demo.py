"""`adaptdiv demo`: generate a small synthetic log, run on it, and show lists before and after."""

from argparse import Namespace
from pathlib import Path

import pandas as pd
import tomlkit

from adaptdiv_spark import api
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.publishing.publish import publish
from adaptdiv_spark.report.console import print_run, print_table, say
from adaptdiv_spark.report.sections import sample_tables
from adaptdiv_spark.synthetic import EXAMPLES, browsing_tables

_MARK = "# Written by `adaptdiv demo`. The data beside it is synthetic.\n"


def main(options: Namespace) -> None:
    folder = Path(options.folder)
    if options.example:
        tables = {folder / f"{name}.csv": t for name, t in EXAMPLES[options.example]().items()}
        if taken := [path for path in tables if path.exists()]:
            raise InputError(f"{taken[0]} exists, and is left alone. Choose another --folder.")
        _write(folder, tables)
        say(*(f"Wrote {path}: {len(rows):,} synthetic rows." for path, rows in tables.items()))
        return
    config = write_example(folder)
    with api.recommend(None, config) as result:
        run = publish(result)
        users = sorted(result.totals.samples, key=lambda one: len({*one.after} - {*one.before}))
        samples = sample_tables(result.dataset, users[-len(users) // 5 :], most=2)
    say("A synthetic shop. Two of the lists that re-ranking changed most:")
    for table in samples:
        say("", table.title)
        marks = ["<- brought in" * (getattr(row[1], "tone", "") == "good") for row in table.rows]
        print_table(
            [
                [*row, mark]
                for row, mark in zip([table.header, *table.rows], ["", *marks], strict=True)
            ]
        )
        say(f"  {table.note}")
    say("")
    print_run(run)
    say(
        "The data is synthetic. To see on held-out rows what variety gains and costs:",
        f"  adaptdiv evaluate {config}",
    )


def write_example(folder: Path) -> Path:
    """A log, a catalogue and a config that runs on them. Returns the config's path."""
    path, log, offers = folder / "demo.toml", folder / "log.csv", folder / "offers.csv"
    ours = path.is_file() and path.read_bytes().startswith(_MARK.encode())
    if not ours and (folder.is_file() or any(folder.glob("*"))):
        raise InputError(f"{folder} holds files of yours. Choose another with --folder.")
    config = {
        "interactions": {
            "path": str(log),
            "user": "userId",
            "item": "offerId",
            "time": "utcDate",
            "value": "wasClicked",
        },
        "items": {"path": str(offers), "item": "offerId"},
        "attributes": {
            "category": {"column": "category"},
            "brand": {"column": "brand"},
        },
        "output": {"path": str(folder / "out")},
    }
    _write(folder, dict(zip((log, offers), browsing_tables(users=3_000), strict=True)))
    path.write_text(_MARK + tomlkit.dumps(config), "utf-8")
    return path


def _write(folder: Path, tables: dict[Path, pd.DataFrame]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, rows in tables.items():
            rows.to_csv(path, index=False)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Use another --folder.") from None
