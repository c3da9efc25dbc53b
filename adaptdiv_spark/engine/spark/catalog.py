"""A table of Spark's catalog that shows the published lists, and changes in one step.

A plain table is pointed at a run's folder, as overwriting would leave it half-written for a while.
A Delta or Iceberg table has commits, so there the rows are copied in one.
"""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from adaptdiv_spark.engine.spark.failures import SPARK_ERRORS, spark_errors
from adaptdiv_spark.engine.spark.types import literal, quoted
from adaptdiv_spark.errors import InputError

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark.engine import SparkEngine

_OURS = "Recommendation lists. adaptdiv points this table at its latest run."
_LAKE_FORMATS = ("delta", "iceberg")


class OutputTable:
    def __init__(self, engine: "SparkEngine", name: str) -> None:
        self._storage, self._spark, self.name = engine.storage, engine.spark, name

    def check(self, folder: str | None = None) -> None:
        """Raise unless the table can be made, or is ours and has the columns of `folder`."""
        catalog, database = self._spark.catalog, self.name.rpartition(".")[0]
        with spark_errors(f"output.catalog_table, {self.name}"):
            if database and not catalog.databaseExists(database):
                raise InputError(
                    f"The catalog has no database {database}. Create it, or change "
                    "output.catalog_table."
                )
            if not catalog.tableExists(self.name):
                self._format()
                return
            if catalog.getTable(self.name).description != _OURS:
                raise InputError(
                    f"{self.name} exists and adaptdiv did not make it, so it is left alone. Drop "
                    "it, or name another in output.catalog_table."
                )
            old = self._spark.table(self.name).dtypes
            if folder and (new := self._lists(folder).dtypes) != old:
                raise InputError(
                    f"{self.name} has the columns {dict(old)}, but these lists have {dict(new)}. "
                    "Cast the ids with interactions.query, or drop the table, which loses no data."
                )

    def show(self, folder: str) -> None:
        """Make the table show the Parquet files of `folder`."""
        catalog = self._spark.catalog
        location = self._storage.absolute(folder).replace("\\", "\\\\").replace("'", "\\'")
        name = ".".join(map(quoted, self.name.split(".")))
        with spark_errors(self.name):
            exists, form = catalog.tableExists(self.name), self._format()
            if form in _LAKE_FORMATS:
                writer = self._lists(folder).writeTo(name)
                if exists:
                    writer.overwrite(F.lit(True))
                else:
                    writer.using(form).tableProperty("comment", _OURS).create()
                return
            if not exists:
                try:
                    self._spark.sql(
                        f"CREATE TABLE {name} USING parquet COMMENT '{_OURS}' LOCATION '{location}'"
                    )
                    return
                except AnalysisException:
                    if not catalog.tableExists(self.name):  # else another run has just made it
                        raise
            self._spark.sql(f"ALTER TABLE {name} SET LOCATION '{location}'")
            catalog.refreshTable(self.name)

    def snapshot(self) -> str | None:
        """The present version of a Delta or Iceberg table."""
        statements = {
            "delta": f"SELECT version FROM (DESCRIBE HISTORY {self.name} LIMIT 1)",
            "iceberg": f"SELECT snapshot_id FROM {self.name}.refs WHERE name = 'main'",
        }
        statement = statements.get(self._provider() or "")
        rows = self._spark.sql(statement).collect() if statement else []
        return str(rows[0][0]) if rows else None

    @property
    def outlives_session(self) -> bool:
        in_memory = self._setting("spark.sql.catalogImplementation") == "in-memory"
        return not in_memory or self._format() in _LAKE_FORMATS

    def _format(self) -> str:
        """That of the table or, before there is one, that which its catalog holds."""
        if self._spark.catalog.tableExists(self.name):
            return self._provider() or "parquet"
        first, *others = self.name.split(".")
        named = others and self._setting(f"spark.sql.catalog.{first}")
        catalog = first if named or len(others) > 1 else self._spark.catalog.currentCatalog()
        if catalog in ("spark_catalog", "hive_metastore"):
            return "parquet"
        plugin = self._setting(f"spark.sql.catalog.{catalog}")
        kind = plugin or self._setting("spark.sql.sources.default")
        if found := re.search("|".join(_LAKE_FORMATS), kind.replace("unitycatalog", "delta")):
            return found[0]
        raise InputError(
            f"{self.name} would be in the catalog {catalog} ({kind}), where it cannot be replaced "
            "in one step. Name a table of the session's own catalog, or of Delta or Iceberg."
        )

    def _provider(self) -> str | None:
        rows = self._spark.sql(f"DESCRIBE TABLE EXTENDED {self.name}").collect()
        return next((row[1].lower() for row in reversed(rows) if row[0] == "Provider"), None)

    def _setting(self, name: str) -> str:
        with suppress(*SPARK_ERRORS):  # serverless compute hides most settings
            return self._spark.conf.get(name) or ""
        return ""

    def _lists(self, folder: str) -> DataFrame:
        return self._spark.read.parquet(literal(self._storage.absolute(folder)))
