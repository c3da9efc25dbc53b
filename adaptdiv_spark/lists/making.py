"""Makes every user's list, keeps it by block, and offers it as a table."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset import saved_counts
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import Blocks, BlockTable, add
from adaptdiv_spark.exposure import solver as exposure
from adaptdiv_spark.exposure.solver import AFTER
from adaptdiv_spark.lists import outputs
from adaptdiv_spark.lists.arms import plans_of
from adaptdiv_spark.lists.outputs import BlockLists, ServedBlock
from adaptdiv_spark.lists.planning import USER_BATCH_PARTS, make_plan, rerankers_of
from adaptdiv_spark.lists.summary import Totals, summarise, totals_of
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.report.display import Displayed
from adaptdiv_spark.report.page import Table, Verdict
from adaptdiv_spark.report.runs import run_overview
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.rerank.settings import SettingArrays

PRICES = "prices.json"


@dataclass(frozen=True, repr=False)
class Recommendations(Displayed):
    """Finished lists, held by the engine until `release` or the end of a `with` block."""

    dataset: Dataset
    model: TrainedModel | None
    plan: Plan
    """Of the config without its experiment."""
    arms: dict[str, Plan]
    settings: dict[str, SettingArrays]
    """By arm. Without an experiment there is one, named ""."""
    blocks: Blocks[ServedBlock]
    totals: Totals
    summary: dict[str, Any]
    """Users served, medians, quadrant sizes, and diversity before and after re-ranking."""

    @property
    def lists(self) -> Any:
        """`user`, `item`, `rank`, `score`, `source` and, in an experiment, `arm`."""
        return self._for_caller(self.list_table())

    @property
    def profiles(self) -> Any:
        """`user`, `attribute`, `length`, `entropy`, `quadrant`, `weight`."""
        return self._for_caller(self.profile_table())

    def overview(self) -> tuple[Verdict, list[Table]]:
        return run_overview(self.summary)

    def list_table(self) -> BlockTable:
        return outputs.list_table(self.dataset, self.blocks, self._user_type)

    def profile_table(self) -> BlockTable:
        return outputs.profile_table(self.dataset, self.arms, self._user_type)

    def files(self) -> dict[str, bytes]:
        """By name, what a run's folder needs for `explain`."""
        dataset, config = self.dataset, self.dataset.job.config
        populations = [plan.population for plan in (self.plan, *self.arms.values())]
        unsaved = config.needs_embeddings and (not self.model or self.model.embeddings is None)
        files = {saved_counts.FILE: saved_counts.to_bytes(dataset, populations, unsaved)}
        prices = {
            name: exposure.saved_prices(settings, dataset.item_ids)
            for name, settings in self.settings.items()
        }
        if any(prices.values()):
            files[PRICES] = json.dumps(
                {"arms": prices} if config.experiment else prices[""]
            ).encode()
        return files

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
        assert self.dataset.job.engine  # which raises once the lists have been released
        return outputs.id_type(self.dataset.inputs.id_types["user"], not self.totals.untyped_ids)


def serve(
    dataset: Dataset, model: TrainedModel | None, adjust: Callable[[Plan], Plan] = lambda plan: plan
) -> Recommendations:
    """Profile, price and re-rank, for every arm in the same pass."""
    plan = adjust(make_plan(dataset, model))
    passes = _Passes(dataset, plans_of(dataset, plan))
    with dataset.job.stage("rerank"):
        passes.settle(list(passes.plans))
    assert passes.blocks
    totals = reduce(add, passes.totals.values())
    summary = summarise(dataset, plan, totals, passes.totals)
    return Recommendations(
        dataset, model, plan, passes.plans, passes.settings, passes.blocks, totals, summary
    )


class _Passes:
    """Makes everybody's lists, again whenever exposure control changes an arm's prices."""

    def __init__(self, dataset: Dataset, plans: dict[str, Plan]) -> None:
        self._dataset, self.plans = dataset, plans
        self.settings: dict[str, SettingArrays] = {}
        self.blocks: Blocks[ServedBlock] | None = None
        self.totals: dict[str, Totals] = {}

    def settle(self, arms: list[str]) -> None:
        """The later arms are settled within the first arm's first try, so they share its pass."""
        name, *later = arms

        def make(settings: SettingArrays) -> tuple[None, Array, int]:
            self.settings[name] = settings
            if later and later[0] not in self.settings:
                self.settle(later)
            else:
                self._serve()
            totals = self.totals[name]
            return None, totals.exposure, totals.users - totals.without_list

        exposure.settle(self._dataset, self.plans[name], self._dataset.job.config.arms[name], make)

    def _serve(self) -> None:
        dataset = self._dataset
        if self.blocks:
            self.blocks.release()
        shared = (self.plans, self.settings, dataset.item_ids, dataset.inputs.id_types["user"])
        users = dataset.blocks.only("ids", *USER_BATCH_PARTS)
        self.blocks = users.derive(_serve_block, shared, ServedBlock)
        self.totals = self.blocks.only("totals").sum(lambda block, _: block.totals, None)


def _serve_block(
    block: Block,
    shared: tuple[Mapping[str, Plan], Mapping[str, SettingArrays], pa.StringArray, pa.DataType],
) -> ServedBlock:
    plans, settings, item_ids, user_type = shared
    names, shape = list(plans), (max(plan.rerank.count for plan in plans.values()), len(item_ids))
    parts, totals = [], dict[str, Totals]()
    for arm, users, reranker in rerankers_of(block, plans.values(), item_ids):
        lists, ids = reranker.lists(settings[names[arm]]), block.ids.take(users)
        untyped = int(not outputs.fits(ids, user_type))
        own = totals_of(reranker, lists, ids)._replace(untyped_ids=untyped)
        totals = add(totals, {names[arm]: own})
        parts.append(BlockLists.of(ids, lists, AFTER, arm, shape))
    return ServedBlock(BlockLists.stack(parts), totals)
