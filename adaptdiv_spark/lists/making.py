"""Makes every user's list, keeps it by block, and offers it as a table."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from adaptdiv_spark.candidates.training import fit
from adaptdiv_spark.config.schema import Variant
from adaptdiv_spark.dataset import saved_counts
from adaptdiv_spark.dataset.block import BATCH_FIELDS, Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import Blocks, BlockTable, add
from adaptdiv_spark.exposure.solver import Solution, solve
from adaptdiv_spark.lists import outputs
from adaptdiv_spark.lists.outputs import BlockLists, ServedBlock
from adaptdiv_spark.lists.planning import (
    Models,
    Shelf,
    batches_of,
    fill_shelves,
    make_plans,
    model_names,
)
from adaptdiv_spark.lists.summary import RunTotals, Totals, UserCounts, repeats_before, summarise
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.report import TextTable, Verdict
from adaptdiv_spark.report.html import Displayed
from adaptdiv_spark.report.runs import run_overview
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.serving import files_for_serving

PRICES = "prices.json"


@dataclass(frozen=True, repr=False)
class Recommendations(Displayed):
    """Finished lists, held by the engine until `release` or the end of a `with` block."""

    dataset: Dataset
    models: Models
    plans: dict[Variant, Plan]
    solutions: dict[Variant, Solution]
    blocks: Blocks[ServedBlock]
    counted: RunTotals
    summary: dict[str, Any]
    """Users served, medians, quadrant sizes, the expected cost, and diversity before and after."""

    @property
    def model(self) -> TrainedModel | None:
        """The config's own. None where candidates come from a file."""
        return self.models.get("model")

    @property
    def totals(self) -> Totals:
        return self.counted.pooled()

    @property
    def lists(self) -> Any:
        """`user`, `item`, `rank`, `score` and `source`; `arm` and `shelf` where there are any."""
        return self._for_caller(self.list_table())

    @property
    def profiles(self) -> Any:
        """`user`, `attribute`, `length`, `entropy`, `quadrant`, `weight`."""
        return self._for_caller(self.profile_table())

    def overview(self) -> tuple[Verdict, list[TextTable]]:
        return run_overview(self.summary)

    def list_table(self) -> BlockTable:
        return outputs.list_table(self.dataset, self.blocks, self._user_type)

    def profile_table(self) -> BlockTable:
        return outputs.profile_table(self.dataset, self.plans, self._user_type)

    def files(self) -> dict[str, bytes]:
        """By name, what a run's folder needs for `explain` and for `Reranker.load`."""
        dataset, config = self.dataset, self.dataset.job.config
        unsaved = config.needs_embeddings and (not self.model or self.model.embeddings is None)
        prices: dict[str, Any] = {}
        for variant, solution in self.solutions.items():
            own = prices
            for key in price_path(variant):
                own = own.setdefault(key, {})
            own |= solution.saved(dataset.item_ids)
        return {
            saved_counts.FILE: saved_counts.to_bytes(dataset, unsaved),
            PRICES: json.dumps(prices).encode(),
            **files_for_serving(dataset, self.plans, self.solutions),
        }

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
        return outputs.id_type(self.dataset.inputs.id_types["user"], not self.counted.untyped_ids)


def price_path(variant: Variant) -> list[str]:
    """The keys under which `prices.json` has a variant's solution."""
    return ["arms", variant.arm] * bool(variant.arm) + ["shelves", variant.shelf] * bool(
        variant.shelf
    )


def shelves_by_arm(shelves: Mapping[Variant, Shelf]) -> dict[str, dict[Variant, Shelf]]:
    arms: dict[str, dict[Variant, Shelf]] = {}
    for variant, shelf in shelves.items():
        arms.setdefault(variant.arm, {})[variant] = shelf
    return arms


def serve(
    dataset: Dataset, given: TrainedModel | None, adjust: Callable[[Plan], Plan] = lambda plan: plan
) -> Recommendations:
    """Solve each shelf of each arm on a sample, and then make everybody's lists in one pass.

    Only a cap that everybody's lists break costs another pass. A model that is `given` stands for
    the config's own; any other that is needed is trained first.
    """
    models = models_for(dataset, given)
    plans = {variant: adjust(plan) for variant, plan in make_plans(dataset, models).items()}
    solutions: dict[Variant, Solution] = {}
    for variant, config in dataset.job.config.variants.items():
        earlier = [
            Shelf(plans[v], one.settings) for v, one in solutions.items() if v.arm == variant.arm
        ]
        solutions[variant] = solve(dataset, plans[variant], config, earlier)
    with dataset.job.stage("rerank"):
        while True:
            blocks, totals = _make_lists(dataset, plans, solutions)
            corrected = {
                variant: again
                for variant, solution in solutions.items()
                if (again := solution.corrected(totals.variants[variant].outcome, dataset))
            }
            if not corrected:
                break
            blocks.release()
            solutions |= corrected
    summary = summarise(dataset, plans, solutions, totals)
    return Recommendations(dataset, models, plans, solutions, blocks, totals, summary)


def models_for(dataset: Dataset, given: TrainedModel | None) -> Models:
    """Each is trained once, however many arms and shelves share it."""
    config, models = dataset.job.config, {"model": given} if given else {}
    for variant, name in model_names(config).items():
        if name not in models and (model := fit(dataset, config.variants[variant])):
            models[name] = model
    return models


def _make_lists(
    dataset: Dataset, plans: Mapping[Variant, Plan], solutions: Mapping[Variant, Solution]
) -> tuple[Blocks[ServedBlock], RunTotals]:
    shelves = {variant: Shelf(plan, solutions[variant].settings) for variant, plan in plans.items()}
    user_type, length = dataset.inputs.id_types["user"], dataset.job.config.page_length
    shared = (shelves_by_arm(shelves), dataset.items, user_type, length)
    blocks = dataset.blocks.only("ids", *BATCH_FIELDS).derive(_serve_block, shared, ServedBlock)
    return blocks, blocks.only("totals").sum(lambda block, _: block.totals, None)


def _serve_block(
    block: Block, shared: tuple[dict[str, dict[Variant, Shelf]], int, pa.DataType, int]
) -> ServedBlock:
    arms, items, user_type, length = shared
    parts, totals = [], RunTotals({}, {}, {}, 0)
    for number, (arm, shelves) in enumerate(arms.items()):
        for users in batches_of(block, [shelf.plan for shelf in shelves.values()]):
            ids = block.ids.take(users)
            filled = fill_shelves(block, users, list(shelves.values()))
            page = [lists for _, lists in filled]
            own = {v: Totals.of(*made, ids) for v, made in zip(shelves, filled, strict=True)}
            untyped = int(not outputs.fits(ids, user_type))
            by_arm = {arm: UserCounts.of(page)}, {arm: repeats_before(page, items)}
            totals = add(totals, RunTotals(own, *by_arm, untyped))
            parts.append(BlockLists.of(ids, page, number, length, items))
    return ServedBlock(BlockLists.stack(parts), totals)
