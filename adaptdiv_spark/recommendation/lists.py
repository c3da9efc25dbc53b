"""Makes every user's list, keeps it by block, and offers it as a table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.engine.interface import Blocks, BlockTable
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.recommendation import exposure, outputs
from adaptdiv_spark.recommendation.exposure import AFTER
from adaptdiv_spark.recommendation.outputs import ServedBlock
from adaptdiv_spark.recommendation.planning import USER_BATCH_PARTS, make_plan, reranker_of
from adaptdiv_spark.recommendation.summary import Totals, summarise, totals_of
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.rerank.settings import SettingArrays


@dataclass(frozen=True)
class Recommendations:
    """Finished lists, held by the engine until `release` or the end of a `with` block."""

    dataset: Dataset
    model: TrainedModel | None
    plan: Plan
    settings: SettingArrays
    blocks: Blocks[ServedBlock]
    totals: Totals
    summary: dict[str, Any]
    """Users served, medians, quadrant sizes, and diversity before and after re-ranking."""

    @property
    def lists(self) -> Any:
        """`user`, `item`, `rank`, `score`, `source`, in the kind of table that the caller uses."""
        return self._for_caller(self.list_table())

    @property
    def profiles(self) -> Any:
        """`user`, `attribute`, `length`, `entropy`, `quadrant`, `weight`."""
        return self._for_caller(self.profile_table())

    def list_table(self) -> BlockTable:
        return outputs.list_table(self.dataset, self.blocks, self._user_type)

    def profile_table(self) -> BlockTable:
        return outputs.profile_table(self.dataset, self.plan, self._user_type)

    def release(self) -> None:
        """Free the engine's memory. The lists cannot be asked for after this."""
        self.dataset.job.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _for_caller(self, table: BlockTable) -> Any:
        """A DataFrame on the caller's session; without one, Arrow for Arrow, and else pandas."""
        job = self.dataset.job
        if job.session is not None and job.engine.name == "spark":
            return job.engine.frames("A DataFrame").of_blocks(table)
        rows = table.collect()
        return rows if isinstance(job.given.get("interactions"), pa.Table) else rows.to_pandas()

    @property
    def _user_type(self) -> pa.DataType:
        if not self.dataset.job.is_open:
            raise AdaptdivError(
                "These lists have been released. Use them inside the `with` block, or publish them."
            )
        return outputs.id_type(self.dataset.inputs.id_types["user"], not self.totals.untyped_ids)


def serve(dataset: Dataset, model: TrainedModel | None) -> Recommendations:
    """Profile, price and re-rank. Lists that pass an exposure cap are made again."""
    job, config = dataset.job, dataset.job.config
    plan = make_plan(dataset, model)
    batches = dataset.blocks.only("ids", *USER_BATCH_PARTS)
    made: list[Blocks[ServedBlock]] = []

    def make(settings: SettingArrays) -> tuple[Totals, Array, int]:
        if made:
            made.pop().release()
        shared = (plan, dataset.item_ids, settings, dataset.inputs.id_types["user"])
        made.append(batches.derive(_serve_block, shared, ServedBlock))
        totals = made[0].only("totals").sum(lambda block, _: block.totals, None)
        return totals, totals.exposure, totals.users - totals.without_list

    with job.stage("rerank"):
        settings, totals = exposure.settle(dataset, plan, config, make)
    blocks = made[0]
    summary = summarise(dataset, plan, totals)
    return Recommendations(dataset, model, plan, settings, blocks, totals, summary)


def _serve_block(
    block: Block, shared: tuple[Plan, pa.StringArray, SettingArrays, pa.DataType]
) -> ServedBlock:
    plan, item_ids, settings, user_type = shared
    served, reranker = reranker_of(block, plan, item_ids)
    lists, ids = reranker.lists(settings), block.ids.take(served)
    totals = totals_of(reranker, lists, ids)._replace(
        untyped_ids=int(not outputs.fits(ids, user_type))
    )
    kept = (
        np.ascontiguousarray(part[:, AFTER])
        for part in (lists.items, lists.scores, lists.from_model)
    )
    return ServedBlock(outputs.BlockLists(ids, *kept), totals)
