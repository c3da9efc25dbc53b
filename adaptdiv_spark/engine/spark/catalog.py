"""A table of Spark's catalog that points at a folder of Parquet files.

Overwriting a table would leave it half-written for a while. Moving its location is one step.
"""

from dataclasses import dataclass

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from adaptdiv_spark.engine.spark.files import Files
from adaptdiv_spark.engine.spark.scans import literal, quoted
from adaptdiv_spark.engine.spark.tables import data_errors
from adaptdiv_spark.errors import InputError

_OURS = "Recommendation lists. adaptdiv points this table at its latest run."


@dataclass(frozen=True)
class PointerTable:
    spark: SparkSession
    name: str

    def check(self, folder: str | None = None) -> None:
        """Raise unless the table can be made, or is ours and has the columns of `folder`."""
        catalog, database = self.spark.catalog, self.name.rpartition(".")[0]
        with data_errors(f"output.catalog_table, {self.name}"):
            if database and not catalog.databaseExists(database):
                raise InputError(
                    f"The catalog has no database {database}. Create it, or change "
                    "output.catalog_table."
                )
            if not catalog.tableExists(self.name):
                return
            if catalog.getTable(self.name).description != _OURS:
                raise InputError(
                    f"{self.name} exists and adaptdiv did not make it, so it is left alone. Drop "
                    "it, or name another in output.catalog_table."
                )
        if folder:
            old = self.spark.table(self.name).dtypes
            if (new := read_parquet(self.spark, folder).dtypes) != old:
                raise InputError(
                    f"{self.name} has the columns {dict(old)}, but these lists have {dict(new)}. "
                    "Cast the ids with interactions.query, or drop the table, which loses no data."
                )

    def point_at(self, folder: str) -> None:
        catalog, location = self.spark.catalog, Files(self.spark).qualified(folder)
        if not catalog.tableExists(self.name):
            try:
                catalog.createTable(self.name, location, "parquet", description=_OURS)
                return
            except AnalysisException:
                if not catalog.tableExists(self.name):  # else another run has just made it
                    raise
        name = ".".join(map(quoted, self.name.split(".")))
        text = location.replace("\\", "\\\\").replace("'", "\\'")
        self.spark.sql(f"ALTER TABLE {name} SET LOCATION '{text}'")
        catalog.refreshTable(self.name)

    @property
    def outlives_session(self) -> bool:
        return self.spark.conf.get("spark.sql.catalogImplementation") != "in-memory"


def read_parquet(spark: SparkSession, folder: str) -> DataFrame:
    return spark.read.parquet(literal(Files(spark).qualified(folder)))
