"""`evaluate`: how accurate and how diverse lists are, on rows that nothing has learnt from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from adaptdiv_spark.candidates import training
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import TrainingPart, read_split
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation import model_search
from adaptdiv_spark.evaluation.checks import check_lists, check_reach
from adaptdiv_spark.evaluation.measuring import (
    Columns,
    baselines_of,
    measure,
    measure_solved,
    metric_names,
    only_measuring,
)
from adaptdiv_spark.evaluation.model_search import GridPoint
from adaptdiv_spark.exposure.solver import AFTER, BEFORE
from adaptdiv_spark.lists.making import models_for
from adaptdiv_spark.lists.planning import Shelf, make_plan, make_plans
from adaptdiv_spark.metrics import find
from adaptdiv_spark.metrics.results import Pair, Results
from adaptdiv_spark.publishing.publish import check_writable
from adaptdiv_spark.report import measured as reports
from adaptdiv_spark.report.html import Displayed
from adaptdiv_spark.report.measured import Overview
from adaptdiv_spark.report.verdicts import Judged
from adaptdiv_spark.workflows.check import check_before_training

STAGES = ("candidates", "reranked")


@dataclass(frozen=True, repr=False)
class Evaluation(Displayed):
    """What `evaluate` found."""

    folder: str
    """Holds `evaluation.json` and `report.html`."""
    metrics: dict[str, Any]
    """Each metric of `candidates` and `reranked`, or of `lists`. With several models or with
    shelves, the same for each of them by name."""
    results: Results
    """With shelves, the first one's."""
    record: dict[str, Any]
    """What `evaluation.json` holds: also the simple rules, intervals, paired tests and groups."""
    config: Config
    _overview: Overview

    def overview(self) -> Overview:
        return self._overview


def evaluate(job: Job) -> Evaluation:
    """Measure the config's lists before and after re-ranking, or those of `evaluate.lists`."""
    check_writable(job.engine, job.config.output.path, "evaluations")
    if job.config.evaluate.lists:
        rerank = {"count": job.config.rerank.count, "method": "none"}
        return _of_given_lists(job.with_config(only_measuring(job.config, rerank)))
    job = job.with_config(job.config.model_copy(update={"experiment": None}))
    return _of_shelves(job) if job.config.shelves else _of_models(job)


def wants_eild(config: Config, points: Sequence[GridPoint] = ()) -> bool:
    """Whether Item2Vec is trained for `eild`. Raises if a model lacks its library."""
    configs = [point.config for point in points] or [config]
    eild = config.evaluate.eild
    if eild is None:
        eild = any(one.needs_embeddings for one in configs)
    asked = [*config.evaluate.choose_by, *config.evaluate.metrics]
    eild |= any(find(key).needs == "embeddings" for key in asked)
    for one in configs:
        training.check_libraries(one)
    return eild


def write_results(job: Job, kind: str, texts: Mapping[str, str]) -> str:
    """Write the job's own folder under `<output>/<kind>`, and return it."""
    folder = f"{job.config.output.path}/{kind}/{job.id}"
    for name, text in texts.items():
        job.storage.write(f"{folder}/{name}", text.encode())
    return folder


def _of_given_lists(job: Job) -> Evaluation:
    eild = wants_eild(job.config)
    names = metric_names(job.config, eild)
    dataset = read_split(job, keep_log=eild)
    check_lists(dataset)
    check_reach(dataset, job.config)
    plan = make_plan(dataset, None, job.config)
    results = measure(dataset, [Columns(plan, None, ["lists"])], names).results
    report = reports.report_of_lists(dataset, results)
    return _finish(dataset, results, {"lists": results.values(0)}, results.record(), *report)


def _of_shelves(job: Job) -> Evaluation:
    """Each shelf is measured by itself, on what the earlier ones have left."""
    config = job.config
    if config.evaluate.models or config.evaluate.grids:
        raise InputError(
            "evaluate.models and evaluate.grids compare models for one list, and this config has "
            "[shelves]. Remove them, or compare the models in a config without shelves."
        )
    points = {variant: GridPoint({}, own) for variant, own in config.variants.items()}
    eild = wants_eild(config, list(points.values()))
    dataset = read_split(job, keep_log=eild or any(one.needs_log for one in points.values()))
    check_before_training(dataset, config)
    for point in points.values():
        check_reach(dataset, point.config)
    shelves, earlier = {}, list[Shelf]()
    for variant, plan in make_plans(dataset, models_for(dataset, None)).items():
        own = points[variant].config
        setting, baselines = (
            {STAGES[AFTER]: (own.rerank, own.exposure)},
            baselines_of(dataset, plan, own),
        )
        solved = measure_solved(
            dataset, plan, setting, metric_names(own, eild), (), baselines, earlier=earlier
        )
        shelves[variant.shelf] = Judged(solved, 0, own, {"budget": solved.budgets[0]})
        assert solved.settings
        earlier = [*earlier, Shelf(plan, solved.settings)]
    metrics = {name: _metrics_of(judged) for name, judged in shelves.items()}
    record = {
        name: {**one.measured.results.record(), **one.record} for name, one in shelves.items()
    }
    first, report = next(iter(shelves.values())), reports.report_of_shelves(dataset, shelves)
    return _finish(dataset, first.measured.results, metrics, {"shelves": record}, *report)


def _of_models(job: Job) -> Evaluation:
    config, choose_by = job.config, job.config.evaluate.choose_by
    grids = model_search.grid_points(config)
    points = [point for grid in grids.values() for point in grid]
    eild, undecided = wants_eild(config, points), len(points) > len(grids)
    names = metric_names(config, eild)
    for key in choose_by:
        if key not in names or find(key).lower_is_better:
            raise InputError(
                f"evaluate.choose_by names {key}. Choose a metric on which higher is better, and "
                "for which the config has the attributes."
            )
    keep_log = eild or any(point.needs_log for point in points)
    dataset = read_split(job, keep_log=keep_log or undecided)
    for point in points:
        check_before_training(dataset, point.config)
    check_reach(dataset, config)

    if undecided:
        validation = dataset.for_validation(keep_log)
        plan = make_plan(validation, None, config)
        for model, grid in grids.items():
            if len(grid) > 1:
                grids[model] = list(model_search.try_out(validation, plan, grid, choose_by))
    models = _measure_models(dataset, grids, names)

    results = next(iter(models.values())).measured.results
    by_model = {model: _metrics_of(judged) for model, judged in models.items()}
    metrics = by_model if config.evaluate.models or len(models) > 1 else by_model.popitem()[1]
    record = results.record() | {"models": {name: one.record for name, one in models.items()}}
    return _finish(dataset, results, metrics, record, *reports.report_of_models(dataset, models))


def _measure_models(
    dataset: TrainingPart, grids: Mapping[str, Sequence[GridPoint]], names: Sequence[str]
) -> dict[str, Judged]:
    """Train each model at the best point of its grid, and measure all in one pass."""
    job, config = dataset.job, dataset.job.config
    plan, choose_by = make_plan(dataset, None, config), config.evaluate.choose_by
    baselines = baselines_of(dataset, plan, config)
    is_named = len(grids) > 1 or bool(config.evaluate.models)
    models, columns = dict[str, Judged](), []
    for model, grid in grids.items():
        (keys, own, _), seconds = model_search.best_of(grid, choose_by), job.seconds.get("train", 0)
        trained = make_plan(dataset, training.fit(dataset, own), own, like=plan)
        titles = [f"{model} {stage}" if is_named else stage for stage in STAGES]
        setting = {titles[AFTER]: (own.rerank, own.exposure)}
        # Several models are measured again together, for the paired tests.
        wanted, beside = (names, baselines) if len(grids) == 1 else (choose_by[:1], [])
        solved = measure_solved(dataset, trained, setting, wanted, (), beside, titles[BEFORE])
        columns.append(Columns(trained, solved.settings, titles))
        record = {
            "chosen": keys,
            "seconds_to_train": round(job.seconds.get("train", 0) - seconds, 2),
            "validation": [{**point.keys, **point.scores} for point in grid if point.scores],
            "budget": solved.budgets[0],
        }
        models[model] = Judged(solved, len(STAGES) * len(models), own, record)
    if len(models) == 1:
        return models
    scores = [one.measured.results.value(choose_by[0], BEFORE) or 0 for one in models.values()]
    measured = measure(dataset, columns, names, _pairs(scores), baselines)
    return {model: judged._replace(measured=measured) for model, judged in models.items()}


def _pairs(scores: Sequence[float]) -> list[Pair]:
    """From each model's score: each re-ranking against its candidates, those against the first
    model's, and the best model's against the next."""
    firsts = range(0, 2 * len(scores), 2)
    best, second, *_ = sorted(firsts, key=lambda first: -scores[first // 2])
    pairs = [(first + AFTER, first + BEFORE) for first in firsts]
    pairs += [(first + BEFORE, BEFORE) for first in firsts[1:]]
    return pairs + ([(best + BEFORE, second + BEFORE)] if best and second else [])


def _metrics_of(judged: Judged) -> dict[str, dict[str, float]]:
    values = map(judged.measured.results.values, judged.columns)
    return dict(zip(STAGES, values, strict=True))


def _finish(
    dataset: TrainingPart,
    results: Results,
    metrics: dict[str, Any],
    found: dict[str, Any],
    overview: Overview,
    page: str,
) -> Evaluation:
    job = dataset.job
    record = {"split": dataset.record(), "models": {}} | found | job.record()
    texts = {"evaluation.json": json.dumps(record, indent=2) + "\n", "report.html": page}
    folder = write_results(job, "evaluations", texts)
    return Evaluation(folder, metrics, results, record, job.config, overview)
