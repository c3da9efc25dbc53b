"""`adaptdiv demo`: generate a small synthetic log, run on it, and show lists before and after."""

from argparse import Namespace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import tomlkit

from adaptdiv_spark import api
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.publishing.publish import publish
from adaptdiv_spark.report.console import print_run, print_table, say
from adaptdiv_spark.report.items import sample_tables
from adaptdiv_spark.synthetic import Shop

_MARK = "# Written by `adaptdiv demo`. The data beside it is synthetic.\n"


def main(options: Namespace) -> None:
    config = write_example(Path(options.folder))
    with api.recommend(None, config) as result:
        run = publish(result)
        samples = sample_tables(result.dataset, result.totals.samples, most=2)
    say("A synthetic shop. Two typical users' lists, before and after re-ranking:")
    for table in samples:
        say("", table.title)
        print_table([table.header, *table.rows])
        say(f"  {table.note}")
    say("")
    print_run(run)
    say(
        "The data is synthetic. Its users mostly want one category, so variety has a price:",
        f"`adaptdiv evaluate {config}` shows it, and `adaptdiv tune` holds it to a budget.",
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
    shop = Shop.generate(items=1_200)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(_MARK + tomlkit.dumps(config), "utf-8")
        pyarrow.csv.write_csv(shop.browsing_log(users=3_000), log)
        pyarrow.csv.write_csv(_category_first(shop.catalogue), offers)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Use another --folder.") from None
    return path


def _category_first(catalogue: pa.Table) -> pa.Table:
    """Titles such as `Laptop 54, Brand3`, so that a repetitive list is seen at once."""
    titles = pc.replace_substring_regex(catalogue["title"], r"^(\w+) (.+)", r"\2, \1")
    return catalogue.set_column(catalogue.column_names.index("title"), "title", titles)
