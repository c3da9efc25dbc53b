"""Writes what blocks hold as a folder of Parquet files."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema

from adaptdiv_spark.engine.spark.blocks import Block, Blocks
from adaptdiv_spark.engine.spark.files import Files, cause_of
from adaptdiv_spark.errors import AdaptdivError


@dataclass(frozen=True)
class BlockTable:
    """A table that is made block by block, when it is asked for."""

    blocks: Blocks
    rows: Callable[[Block, Any], pa.Table]
    """A block's rows. A column may be dictionary-encoded."""
    shared: Any
    schema: pa.Schema

    def frame(self) -> DataFrame:
        rows, schema = self.rows, self.schema

        def batches(block: Block, shared: Any) -> Iterator[pa.RecordBatch]:
            yield from (batch.cast(schema) for batch in rows(block, shared).to_batches(2**16))

        return self.blocks.to_frame(batches, self.shared, from_arrow_schema(schema))

    def write(self, folder: str) -> None:
        """On one machine each task writes its own files, which spares the rows the JVM."""
        files = Files(self.blocks.frame.sparkSession)
        try:
            if local := files.local(folder):
                files.make_folder(folder)
                self._write_parts(Path(local))
            else:
                self.frame().write.parquet(files.qualified(folder))
        except (PySparkException, Py4JJavaError) as error:
            raise AdaptdivError(f"Cannot write {folder}: {cause_of(error)}.") from error
        files.write(f"{folder}/_SUCCESS", "")  # a session may be set to write none itself

    def _write_parts(self, folder: Path) -> None:
        rows = self.rows

        def write_block(block: Block, shared: Any) -> None:
            table = rows(block, shared)
            repeating = [
                column.name for column in table.schema if not pa.types.is_floating(column.type)
            ]
            draft = folder / f".{uuid.uuid4().hex}"  # so that a retried task leaves no half file
            pq.write_table(table, draft, use_dictionary=repeating, store_schema=False)
            draft.replace(folder / f"part-{block['number']:05}.parquet")

        self.blocks.sum(write_block, self.shared)
