"""Makes every user's list, keeps it by block, and offers it as a table."""

from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.engine.spark.blocks import Block, Blocks
from adaptdiv_spark.engine.spark.writing import BlockTable
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.recommendation import exposure, outputs
from adaptdiv_spark.recommendation.exposure import AFTER
from adaptdiv_spark.recommendation.planning import USER_BATCH_PARTS, make_plan, reranker_of
from adaptdiv_spark.recommendation.summary import Totals, summarise, totals_of
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.rerank.settings import SettingArrays


@dataclass(frozen=True)
class Recommendations:
    """Finished lists, held on the executors until `release` or the end of a `with` block."""

    dataset: Dataset
    model: TrainedModel | None
    plan: Plan
    settings: SettingArrays
    blocks: Blocks
    """With the part `lists`, a `BlockLists`."""
    totals: Totals
    summary: dict[str, Any]
    """Users served, medians, quadrant sizes, and diversity before and after re-ranking."""

    @property
    def lists(self) -> DataFrame:
        """`user`, `item`, `rank`, `score`, `source`."""
        return self.list_table().frame()

    @property
    def profiles(self) -> DataFrame:
        """`user`, `attribute`, `length`, `entropy`, `quadrant`, `weight`."""
        return self.profile_table().frame()

    def list_table(self) -> BlockTable:
        return outputs.list_table(self.dataset, self.blocks, self._user_type)

    def profile_table(self) -> BlockTable:
        return outputs.profile_table(self.dataset, self.plan, self._user_type)

    def release(self) -> None:
        """Free the executors' memory. The DataFrames cannot be read after this."""
        self.dataset.job.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def _user_type(self) -> pa.DataType:
        return outputs.id_type(self.dataset.inputs.id_types["user"], not self.totals.untyped_ids)


def serve(dataset: Dataset, model: TrainedModel | None) -> Recommendations:
    """Profile, price and re-rank. Lists that pass an exposure cap are made again."""
    job, config = dataset.job, dataset.job.config
    plan = make_plan(dataset, model)
    settings = exposure.before_and_after(dataset, plan, config)
    batches = dataset.blocks.only("ids", *USER_BATCH_PARTS)
    with job.stage("rerank"):
        for attempt in count():
            shared = (plan, dataset.item_ids, settings, dataset.inputs.id_types["user"])
            blocks = batches.derive(_serve_block, shared, ["lists", "totals"])
            totals = blocks.only("totals").sum(lambda block, _: block["totals"], None)
            shares = totals.exposure[AFTER] / max(totals.users - totals.without_list, 1)
            if not (better := exposure.corrected(dataset, config, settings, shares, attempt)):
                break
            settings = better
            blocks.frame.unpersist()
    summary = summarise(dataset, plan, totals)
    return Recommendations(dataset, model, plan, settings, blocks, totals, summary)


def _serve_block(
    block: Block, shared: tuple[Plan, pa.StringArray, SettingArrays, pa.DataType]
) -> Block:
    plan, item_ids, settings, user_type = shared
    served, reranker = reranker_of(block, plan, item_ids)
    lists, ids = reranker.lists(settings), block["ids"].take(served)
    totals = totals_of(reranker, lists, ids)._replace(
        untyped_ids=int(not outputs.fits(ids, user_type))
    )
    kept = (
        np.ascontiguousarray(part[:, AFTER])
        for part in (lists.items, lists.scores, lists.from_model)
    )
    return {"lists": outputs.BlockLists(ids, *kept), "totals": totals}
