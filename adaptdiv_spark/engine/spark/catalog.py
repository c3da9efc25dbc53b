"""Tables of Spark's catalog, and Delta and Iceberg folders through the session's connectors."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from adaptdiv_spark.engine.spark.session import setting
from adaptdiv_spark.engine.spark.tasks import SPARK_ERRORS, spark_errors
from adaptdiv_spark.errors import InputError

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark import SparkEngine

_OURS = "Recommendation lists. adaptdiv points this table at its latest run."
_LAKE_FORMATS = ("delta", "iceberg")


def quoted(name: str) -> str:
    """So that a dot or a space stays part of the name."""
    return "`" + name.replace("`", "``") + "`"


def literal(path: str) -> str:
    """So that no character of the path is read as a glob."""
    return "".join("\\" + letter if letter in "\\*?[]{}" else letter for letter in path)


def pinned(spark: SparkSession, name: str) -> tuple[DataFrame, str | None]:
    """A table's rows and, for Delta and Iceberg, the snapshot to which they are fixed."""
    provider = _provider(spark, name)
    if provider not in _LAKE_FORMATS:
        return spark.table(name), None
    # Databricks refuses time travel on a table with a row filter or a column mask, and an empty
    # Iceberg table has no snapshot. One query on such a table still reads one version of it.
    with suppress(AnalysisException, ValueError):
        if provider == "delta":
            snapshot = _delta_version(spark, name)
        else:
            properties = spark.sql(f"SHOW TBLPROPERTIES {name} ('current-snapshot-id')")
            snapshot = int(properties.collect()[0]["value"])
        rows = spark.sql(f"SELECT * FROM {name} VERSION AS OF {snapshot}")
        rows.schema  # noqa: B018 (Connect checks the query only when asked for this)
        return rows, str(snapshot)
    return spark.table(name), "latest"


def pinned_folder(spark: SparkSession, kind: str, path: str) -> tuple[DataFrame, str] | None:
    """As `pinned`. None if the session has no connector that opens the folder."""
    try:
        if kind == "delta":
            snapshot = _delta_version(spark, f"delta.{quoted(path)}")
        else:
            branches = spark.read.format(kind).load(f"{path}#refs").where("name = 'main'")
            snapshot = branches.collect()[0]["snapshot_id"]
    except (*SPARK_ERRORS, IndexError):
        return None
    return spark.read.format(kind).option("versionAsOf", snapshot).load(path), str(snapshot)


def _delta_version(spark: SparkSession, name: str) -> int:
    """Open-source Delta parses this only as a statement of its own, and not as a subquery."""
    return spark.sql(f"DESCRIBE HISTORY {name} LIMIT 1").collect()[0]["version"]


def _provider(spark: SparkSession, name: str) -> str | None:
    rows = spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()
    return next((row[1].lower() for row in reversed(rows) if row[0] == "Provider"), None)


class OutputTable:
    """The table that shows the published lists, and changes in one step.

    A plain table is pointed at a run's folder, as overwriting would leave it half-written for a
    while. A Delta or Iceberg table has commits, so there the rows are copied in one.
    """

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

    @property
    def outlives_session(self) -> bool:
        in_memory = setting(self._spark, "spark.sql.catalogImplementation") == "in-memory"
        return not in_memory or self._format() in _LAKE_FORMATS

    def _format(self) -> str:
        """That of the table or, before there is one, that which its catalog holds."""
        if self._spark.catalog.tableExists(self.name):
            return _provider(self._spark, self.name) or "parquet"
        first, *others = self.name.split(".")
        named = others and setting(self._spark, f"spark.sql.catalog.{first}")
        catalog = first if named or len(others) > 1 else self._spark.catalog.currentCatalog()
        if catalog in ("spark_catalog", "hive_metastore"):
            return "parquet"
        plugin = setting(self._spark, f"spark.sql.catalog.{catalog}")
        kind = plugin or setting(self._spark, "spark.sql.sources.default")
        if found := re.search("|".join(_LAKE_FORMATS), kind.replace("unitycatalog", "delta")):
            return found[0]
        raise InputError(
            f"{self.name} would be in the catalog {catalog} ({kind}), where it cannot be replaced "
            "in one step. Name a table of the session's own catalog, or of Delta or Iceberg."
        )

    def _lists(self, folder: str) -> DataFrame:
        return self._spark.read.parquet(literal(self._storage.absolute(folder)))
