"""Writes what blocks hold as a folder of Parquet files."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema

from adaptdiv_spark.spark.blocks import Block, Blocks
from adaptdiv_spark.spark.files import Files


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
        if not (local := files.local(folder)):
            self.frame().write.parquet(files.qualified(folder))
            return
        rows = self.rows

        def write_block(block: Block, shared: Any) -> None:
            draft = Path(
                local, f".{uuid.uuid4().hex}"
            )  # so that a retried task leaves no half file
            table = rows(block, shared)
            repeating = [
                column.name for column in table.schema if not pa.types.is_floating(column.type)
            ]
            pq.write_table(table, draft, use_dictionary=repeating, store_schema=False)
            draft.replace(Path(local, f"part-{block['number']:05}.parquet"))

        files.make_folder(folder)
        self.blocks.sum(write_block, self.shared)
        files.write(f"{folder}/_SUCCESS", "")
