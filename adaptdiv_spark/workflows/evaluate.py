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
from adaptdiv_spark.evaluation.given_lists import check_lists, only_measuring
from adaptdiv_spark.evaluation.measuring import (
    Entry,
    Measurement,
    measure,
    measure_settled,
    metric_names,
)
from adaptdiv_spark.evaluation.model_search import Variant
from adaptdiv_spark.evaluation.reach import check_reach
from adaptdiv_spark.exposure.solver import AFTER, BEFORE, check_cap
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.metrics import find
from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.publishing.publish import check_writable
from adaptdiv_spark.report.display import Displayed
from adaptdiv_spark.report.measured import evaluation_overview, evaluation_report
from adaptdiv_spark.report.page import Table, Verdict
from adaptdiv_spark.rules.building import check_rules

STAGES = ("candidates", "reranked")


@dataclass(frozen=True, repr=False)
class Evaluation(Displayed):
    """What `evaluate` found."""

    folder: str
    """Holds `evaluation.json` and `report.html`."""
    metrics: dict[str, Any]
    """Each metric of `candidates` and `reranked`, or of `lists`. With several models, by model."""
    results: Results
    record: dict[str, Any]
    """What `evaluation.json` holds: also intervals, paired tests and groups of users."""
    config: Config

    def overview(self) -> tuple[Verdict, list[Table]]:
        return evaluation_overview(self.results, self.record["models"], self.config)


def evaluate(job: Job) -> Evaluation:
    """Measure the config's lists before and after re-ranking, or those of `evaluate.lists`."""
    check_writable(job.engine, job.config.output.path, "evaluations")
    if job.config.evaluate.lists:
        return _of_given_lists(job)
    return _of_models(job)


def wants_eild(config: Config, variants: Sequence[Variant] = ()) -> bool:
    """Whether Item2Vec is trained for `eild`. Raises if a model lacks its library."""
    configs = [variant.config for variant in variants] or [config]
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
    rerank = {"count": job.config.rerank.count, "method": "none"}
    config = job.config = only_measuring(job.config, rerank)
    eild = wants_eild(config)
    names = metric_names(config, eild)
    dataset = read_split(job, keep_log=eild or config.needs_embeddings)
    check_lists(dataset)
    check_reach(dataset)
    entry = Entry(make_plan(dataset, None), None, ["lists"])
    measured = measure(dataset, [entry], names)
    return _finish(dataset, measured, {"lists": measured.results.values(0)}, {})


def _of_models(job: Job) -> Evaluation:
    config, choose_by = job.config, job.config.evaluate.choose_by
    variants = model_search.variants_of(config)
    everyone = [variant for some in variants.values() for variant in some]
    eild, undecided = wants_eild(config, everyone), len(everyone) > len(variants)
    names = metric_names(config, eild)
    for key in choose_by:
        if key not in names or find(key).lower_is_better:
            raise InputError(
                f"evaluate.choose_by names {key}. Choose a metric on which higher is better, and "
                "for which the config has the attributes."
            )
    embeds = eild or any(variant.config.needs_embeddings for variant in everyone)
    dataset = read_split(job, keep_log=embeds or undecided)
    check_rules(dataset, config)
    check_cap(dataset, config)
    for variant in everyone:
        training.check_limits(dataset, variant.config)
    check_reach(dataset)

    if undecided:
        validation = dataset.for_validation(keep_log=embeds)
        plan = make_plan(validation, None)
        for model, some in variants.items():
            if len(some) > 1:
                variants[model] = list(model_search.try_out(validation, plan, some, choose_by))

    plan, entries, scores, models = make_plan(dataset, None), [], [], {}
    several = len(variants) > 1
    at_first = choose_by[:1] if several else names
    for model, some in variants.items():
        chosen, before = model_search.best_of(some, choose_by), job.seconds.get("train", 0)
        own = model_search.with_model(plan, training.fit(dataset, chosen.config), chosen.config)
        columns = [f"{model} {stage}" if config.evaluate.models else stage for stage in STAGES]
        entry, measured = measure_settled(dataset, own, config, columns, at_first)
        entries.append(entry)
        scores.append(measured.results.value(choose_by[0], BEFORE) or 0)
        models[model] = {
            "chosen": chosen.keys,
            "seconds_to_train": round(job.seconds.get("train", 0) - before, 2),
            "validation": [{**one.keys, **one.scores} for one in some if one.scores],
        }
    if several:  # paired tests need all models' lists in one pass
        measured = measure(dataset, entries, names, _pairs(scores))
    by_model = {
        model: {stage: measured.results.values(2 * n + row) for row, stage in enumerate(STAGES)}
        for n, model in enumerate(models)
    }
    metrics = by_model if config.evaluate.models else by_model[config.candidates.model]
    return _finish(dataset, measured, metrics, models)


def _pairs(scores: Sequence[float]) -> list[tuple[int, int]]:
    """From each model's score: each re-ranking against its candidates, those against the first
    model's, and the best model's against the next."""
    firsts = range(0, 2 * len(scores), 2)
    best, second, *_ = sorted(firsts, key=lambda first: -scores[first // 2])
    pairs = [(first + AFTER, first + BEFORE) for first in firsts]
    pairs += [(first + BEFORE, BEFORE) for first in firsts[1:]]
    return pairs + ([(best + BEFORE, second + BEFORE)] if best and second else [])


def _finish(
    dataset: TrainingPart, measured: Measurement, metrics: dict[str, Any], models: dict[str, Any]
) -> Evaluation:
    job = dataset.job
    record = {"split": dataset.record(), **measured.results.record(), "models": models}
    record |= job.record()
    texts = {
        "evaluation.json": json.dumps(record, indent=2) + "\n",
        "report.html": evaluation_report(dataset, measured, models),
    }
    folder = write_results(job, "evaluations", texts)
    return Evaluation(folder, metrics, measured.results, record, job.config)
