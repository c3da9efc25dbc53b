"""Writes synthetic logs of PANDOR's shape, and the config of the benchmark's work on them."""

import math
from dataclasses import dataclass
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import tomlkit

from adaptdiv_spark.synthetic import PANDOR_ITEMS, PANDOR_USERS, Shop
from benchmarks.peers import work

PLAIN = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")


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

    def config(self, name, **sections):
        """Write the work's config, with each keyword's keys laid over that section."""
        config = {
            "engine": self.engine,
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
            "output": {"path": str(self.folder / "out" / name)},
        }
        config |= {section: config.get(section, {}) | keys for section, keys in sections.items()}
        path = self.folder / f"{name}.toml"
        path.write_text(tomlkit.dumps(config))
        return path


def write_table(table, path, form):
    if form == "csv":
        pyarrow.csv.write_csv(table, path, PLAIN)
    else:
        pyarrow.parquet.write_table(table, path)
