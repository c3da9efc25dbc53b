"""Writes the benchmarks' logs, and configs that describe them and set nothing else."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import tomlkit

from adaptdiv_spark.synthetic import PANDOR_ITEMS, PANDOR_USERS, Shop
from benchmarks.peers import work

PLAIN = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
ALS = {
    "candidates": {
        "model": "als",
        "count": work.CANDIDATES,
        "exclude": "all",
        "als": {
            "factors": work.FACTORS,
            "iterations": work.ITERATIONS,
            "regularization": work.REGULARIZATION,
            "alpha": 1,
        },
    },
    "rerank": {
        "count": work.LIST_LENGTH,
        "relevance_weight": work.RELEVANCE_WEIGHT,
        "quadrant_weights": work.QUADRANT_WEIGHTS.tolist(),
    },
}
"""The settings of the rows that say ALS: the peers' model, and a fixed weight on variety."""


@dataclass(frozen=True)
class Log:
    """A log is written on first use, and kept in `folder` for the next."""

    folder: Path
    users: int
    form: str = "csv"
    items: int = PANDOR_ITEMS
    stretch: float = 1
    engine: str = "auto"

    @property
    def shop(self):
        return Shop.generate(self.items)

    @property
    def catalogue(self):
        path = self.folder / f"offers-{self.items}.csv"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            pyarrow.csv.write_csv(self.shop.catalogue, path, PLAIN)
        return path

    @property
    def path(self):
        """One file; past PANDOR's size, a folder of files that each have users of their own."""
        path = self.folder / f"log-{self.users}-{self.items}-{self.stretch:g}.{self.form}"
        if not path.exists():
            draft, parts = path.with_suffix(".draft"), math.ceil(self.users / PANDOR_USERS)
            for part in range(parts):
                file = draft / f"{part}.{self.form}" if parts > 1 else draft
                file.parent.mkdir(parents=True, exist_ok=True)
                write_table(
                    self.shop.log(self.users // parts, part, stretch=self.stretch), file, self.form
                )
            draft.rename(path)
        return path

    @property
    def tables(self):
        """Rows without a click count too, as they do for the peers."""
        return {
            "interactions": {
                "path": str(self.path),
                "user": "userId",
                "item": "offerId",
                "time": "utcDate",
                "value": "wasClicked",
                "positive_weight": work.CLICK_WEIGHT,
                "other_weight": 1,
            },
            "items": {"path": str(self.catalogue), "item": "offerId"},
            "attributes": {name: {"column": name, "separator": "|"} for name in work.ATTRIBUTES},
        }

    def config(self, name, **sections):
        """Write a config with default settings, and each keyword's keys laid over that section."""
        output = {"path": str(self.folder / "out" / name)}
        config = {"engine": self.engine, **self.tables, "output": output}
        config |= {section: config.get(section, {}) | keys for section, keys in sections.items()}
        path = self.folder / f"{name}.toml"
        path.write_text(tomlkit.dumps(config))
        return path


class Globo(Log):
    """Globo's real clicks from $ADAPTDIV_DATA, joined into one file with the peers' columns."""

    @property
    def catalogue(self):
        """Only the peers need it. The articles come without attributes."""
        return self.path.with_name("globo-articles.csv")

    @property
    def path(self):
        path = self.folder / "globo.csv"
        if not path.exists():
            root = Path(os.environ.get("ADAPTDIV_DATA", "data"), "globo", "clicks")
            if not (files := sorted(root.glob("*.csv"))):
                raise SystemExit(f"{root} has no files. Set ADAPTDIV_DATA to the folder above.")
            names = {"user_id": "userId", "click_article_id": "offerId", "click_timestamp": "time"}
            options = pyarrow.csv.ConvertOptions(
                include_columns=names, column_types=dict.fromkeys(names, pa.int64())
            )
            tables = [pyarrow.csv.read_csv(file, convert_options=options) for file in files]
            log = pa.concat_tables(tables).rename_columns(names)
            self.folder.mkdir(parents=True, exist_ok=True)
            articles = pa.table({"offerId": log["offerId"].unique()})
            write_table(articles, path.with_name("globo-articles.csv"), "csv")
            write_table(log.append_column("wasClicked", pa.repeat(True, len(log))), path, "csv")
        return path

    @property
    def tables(self):
        columns = {"user": "userId", "item": "offerId", "time": "time"}
        return {"interactions": {"path": str(self.path), **columns}}


def write_table(table, path, form):
    if form == "csv":
        pyarrow.csv.write_csv(table, path, PLAIN)
    else:
        pyarrow.parquet.write_table(table, path)
